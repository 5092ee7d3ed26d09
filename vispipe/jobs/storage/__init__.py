"""A job's files: their format, and the folder or bucket that holds them."""
