"""Batch jobs: from files and folders to shards and a manifest.

`layout` and `shards` are the format. A job is divided into `parts`, which `batches` runs and
`writer` stores, in this process or on a `cluster`. The `journal` then commits the results.
`runs` puts these together, after an `audit` and a `repair` of what an earlier run stored.
"""
