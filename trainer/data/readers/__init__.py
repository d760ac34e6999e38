"""A module for each `data.type`, which joins its formats to its columns. See `base.DataReader`."""
