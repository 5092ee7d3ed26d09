"""Pillow's own objects: a caller's PIL images, and the private copy of its modules."""
