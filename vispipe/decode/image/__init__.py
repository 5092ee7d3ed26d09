"""Decodes images on the CPU. `formats` has the table of them."""
