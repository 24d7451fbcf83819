"""The save and load paths of a training job."""
