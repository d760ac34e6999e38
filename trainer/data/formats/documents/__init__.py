"""Documents for a language model: files of text, JSON Lines, Parquet or other tables."""
