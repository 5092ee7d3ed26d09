"""The groups that time a `Pipeline` in this process."""
