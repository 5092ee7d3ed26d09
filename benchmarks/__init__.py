"""vispipe beside its peers, in one run on one GPU: python -m benchmarks PHOTO_FOLDER."""
