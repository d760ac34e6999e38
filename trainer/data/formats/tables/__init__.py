"""Reads CSV, JSON, Parquet and xlsx files into a `Table` of text. Start at `reading.py`."""
