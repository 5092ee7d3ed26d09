"""Tables whose rows hold or name inputs: Parquet and Arrow, and CSV, TSV and JSON Lines."""
