"""The `train` command: its arguments, help and errors."""
