"""vispipe beside its peers, in one run on one card: python -m benchmarks PHOTO_FOLDER."""
