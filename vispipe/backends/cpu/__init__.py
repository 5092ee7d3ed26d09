"""The CPU back end, in NumPy."""
