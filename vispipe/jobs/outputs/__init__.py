"""What a job stores of each batch: `tensors` in safetensors shards, or `results` in Parquet."""
