"""Which steps stay, and the removal of the others."""
