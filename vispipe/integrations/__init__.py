"""Stands in for the preprocessing of other libraries, inside those libraries."""
