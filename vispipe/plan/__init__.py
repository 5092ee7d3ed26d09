"""A compiled config, and how its images become the rows of a batch."""
