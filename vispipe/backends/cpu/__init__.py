"""The CPU back end: images in native code, and programs in NumPy."""
