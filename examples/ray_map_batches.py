"""Runs vispipe as a step of a Ray Data pipeline, here to find each image's mean colour.

Usage: python examples/ray_map_batches.py IN.parquet OUT_FOLDER
It reads the columns `image` and `id`, and needs ray[data].
"""

import sys

import pyarrow as pa
import ray

import vispipe


class MeanColour:
    """Each actor builds one Pipeline. A model would run here too, so that no tensor travels."""

    def __init__(self) -> None:
        self.pipe = vispipe.Pipeline("clip", dtype="f32")

    def __call__(self, rows: pa.Table) -> pa.Table:
        batch = self.pipe(rows["image"].to_pylist(), on_error="skip")
        means = batch["pixel_values"].mean(axis=(2, 3)).tolist()
        good = rows.select(["id"]).take(pa.array(batch.indices, pa.int64()))
        return good.append_column("mean", pa.array(means, pa.list_(pa.float32())))


if __name__ == "__main__":
    source, target = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
    ray.init(ignore_reinit_error=True)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    ray.data.read_parquet(source).select_columns(["id", "image"]).map_batches(
        MeanColour,
        batch_size=64,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=gpus or 1),
        num_gpus=1 if gpus else 0,
        num_cpus=0.5,  # whole cores would leave none for reading on a small machine
    ).write_parquet(target)
