"""Hugging Face's processors as configs: a table of classes, and the stages of each family."""
