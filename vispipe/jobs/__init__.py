"""Batch jobs: from files and folders to shards and a manifest.

`storage` is the format. A job is divided into `parts`, which `batches` runs through the pipeline
of one of the `workers`, in this process or on a `cluster`. The `writer` packs each batch as one of
the `outputs`, and the `journal` commits it. `runs` puts these together, after an `audit` and a
`repair` of what an earlier run stored.
"""
