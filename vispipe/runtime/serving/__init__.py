"""`Pipeline.submit`: merges concurrent requests into batches."""
