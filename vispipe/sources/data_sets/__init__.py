"""Archives with their labels, and what they share with tables: kept values and zipped paths."""
