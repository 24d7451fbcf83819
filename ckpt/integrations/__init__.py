"""Classes that plug into training frameworks. Each module needs the extra of its name."""
