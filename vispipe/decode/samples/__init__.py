"""Reads images with the type and the bands that they are stored in, for `samples = "keep"`."""
