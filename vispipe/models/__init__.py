"""Pipelines with a model attached. This is the only code that runs one."""
