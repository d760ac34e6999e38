"""The config schema. It holds every default, and imports no torch, so a typo is refused at once."""
