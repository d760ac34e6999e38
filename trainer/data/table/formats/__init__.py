"""Each module reads one kind of file into a `Table` of text."""
