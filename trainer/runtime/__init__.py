"""What a worker runs on: its device, its group of peers and its signs of life."""
