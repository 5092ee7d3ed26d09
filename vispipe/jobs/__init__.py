"""Batch jobs: from files and folders to shards and a manifest, through the public Pipeline."""
