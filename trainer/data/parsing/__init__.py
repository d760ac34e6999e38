"""Parses a column's text as numbers, dates, durations, categories or truth values."""
