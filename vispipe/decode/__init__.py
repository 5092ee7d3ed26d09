"""Turns what callers pass (paths, bytes, PIL images, arrays) into pixels or tensors."""
