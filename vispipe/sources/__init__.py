"""Finds and fetches inputs: folders, patterns, lists, archives, tables and URLs."""
