"""From files to cells, picture paths and arrays. Nothing here is fitted to the data."""
