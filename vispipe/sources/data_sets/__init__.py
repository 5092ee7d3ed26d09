"""Files that hold many inputs and their labels: archives, and Parquet and Arrow tables."""
