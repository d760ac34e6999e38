"""Standard output and error, and what is drawn on a terminal."""
