"""Finds and fetches inputs: folders, patterns, lists, archives and URLs."""
