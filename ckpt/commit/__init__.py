"""How finished files become a checkpoint, whole or not at all."""
