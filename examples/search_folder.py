"""Embeds the images in a folder with DINOv2, and lists the five that are most like a query image.

Usage: python examples/search_folder.py FOLDER QUERY   (needs torch and transformers)
"""

import sys

import numpy as np

import vispipe

folder, query = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)

files, vectors = [], []
with vispipe.load("facebook/dinov2-small") as model:
    wanted = model([query]).numpy()["embedding"][0]
    for batch in model.map(folder, on_error="skip"):
        for error in batch.errors.values():
            print(error, file=sys.stderr)
        files.extend(batch.sources)
        vectors.extend(batch.numpy()["embedding"])
if not files:
    sys.exit(f"{folder} has no image that can be read")

index = np.stack(vectors)
cosines = index @ wanted / (np.linalg.norm(index, axis=1) * np.linalg.norm(wanted))
for position in np.argsort(-cosines)[:5]:
    print(f"{cosines[position]:.3f}\t{files[position]}")
