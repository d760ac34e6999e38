"""The default model for tables, given only a file and its label, beside boosted trees."""
