"""Embeds the images of a Parquet data set with DINOv2, and writes each vector beside its id.

Usage: python examples/embed_parquet.py IN.parquet OUT.parquet
It reads the columns `image` and `id`, and needs pyarrow, torch and transformers.
"""

import sys

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoModel

import vispipe

MODEL = "facebook/dinov2-small"
source, target = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)

pipe = vispipe.Pipeline.from_pretrained(MODEL, dtype="f32")
model = AutoModel.from_pretrained(MODEL).eval().to(pipe.device)

# With a buffer, pyarrow reads a row group piece by piece.
table = pq.ParquetFile(source, buffer_size=4 << 20, pre_buffer=False)
pieces = table.iter_batches(64, columns=["id", "image"])
rows = (row for piece in pieces for row in piece.to_pylist())
vector = pa.list_(pa.float32(), model.config.hidden_size)
schema = pa.schema([table.schema_arrow.field("id"), ("embedding", vector)])

with pq.ParquetWriter(target, schema) as writer, torch.inference_mode():
    for batch in pipe.map(rows, 64, on_error="skip", key=lambda row: row["image"]):
        for position, error in batch.errors.items():
            print(f"row {position}: {error.cause}", file=sys.stderr)
        if batch.sources:  # the rows that succeeded, in the order of the tensor
            vectors = model(**batch.torch()).pooler_output.cpu().numpy()
            ids = [row["id"] for row in batch.sources]
            writer.write_table(pa.table([ids, list(vectors)], schema=schema))
