"""Robust statistics: outliers, and whether later data is like the training data."""
