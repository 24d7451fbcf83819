"""The step folders of public trainers, where they are more than DCP folders side by side."""
