"""`vispipe infer`, from files in the page cache to Parquet, beside `map` and a tuned DataLoader.

The model is ViT-B/32 with random weights. The files are links to those of `tail`. Neither peer
stores anything, and the DataLoader has its files in memory.
"""

import os
import runpy
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from transformers import CLIPImageProcessor

import vispipe
from benchmarks.commands.job import measured, write_files
from benchmarks.inputs.traffic_files import Setup, build
from benchmarks.inputs.workloads import saved
from benchmarks.library.images import RATE
from benchmarks.library.model_share import BATCH, DTYPE, vit_b32, with_data_loader
from benchmarks.library.traffic import DEVICE, PASSES
from benchmarks.measure import Row, once, require

_ROUNDS = 3
_COPIES = 200 if DEVICE == "cuda" else PASSES  # of `tail`, in a job
_TINY_FILES = 20_000
_TRIVIAL = f"""
import numpy as np

VECTORS = np.random.default_rng(0).standard_normal(({BATCH}, 768), np.float32)

def model(batch):
    return VECTORS[: len(batch.indices)]
"""


class _Job(NamedTuple):
    model: Path
    folders: list[Path]  # each has a copy of the workload
    batch_size: int
    expected: np.ndarray  # the embeddings of one copy [files, features], from `map`

    def files(self) -> list[str]:
        return [str(file) for folder in self.folders for file in sorted(folder.iterdir())]

    def run(self, *options: str) -> tuple[float, float]:
        """Return the images a second, once the model is open, and the peak megabytes."""
        out = self.model.with_name("out")
        options += ("-o", str(out), "--device", DEVICE, "--batch-size", str(self.batch_size))
        summary, megabytes = measured(self.model, *self.folders, *options, verb="infer")
        self._check(out / "results")
        shutil.rmtree(out)
        return summary["images_per_second"], megabytes

    def _check(self, results: Path) -> None:
        from pyarrow import parquet

        table = parquet.read_table(results)
        require(table["source"].to_pylist() == self.files(), "the rows are not the files, in order")
        values = table["embedding"].combine_chunks().flatten().to_numpy()
        for copy in values.reshape(-1, *self.expected.shape):
            # In bf16, a sum depends on the batch's size and on the number of threads.
            require(np.allclose(copy, self.expected, rtol=0.05, atol=0.05), "the embeddings differ")


@contextmanager
def _prepared(setup: Setup) -> Iterator[tuple[_Job, vispipe.Pipeline]]:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, "model")
        vit_b32().to(DTYPE).save_pretrained(checkpoint)
        CLIPImageProcessor().save_pretrained(checkpoint)
        folders = [Path(scratch, f"{number:03}") for number in range(_COPIES)]
        files = write_files(build(setup, "tail"), folders[0])
        for folder in folders[1:]:
            shutil.copytree(folders[0], folder, copy_function=os.link)
        size = setup.scaled(BATCH)
        with vispipe.load(checkpoint, "embed", DEVICE) as pipe:
            expected = np.concatenate([x.numpy()["embedding"] for x in pipe.map(files, size)])
            yield _Job(checkpoint, folders, size, expected), pipe


def _mapped(pipe: vispipe.Pipeline, files: list[str], batch_size: int) -> float:
    def drain() -> None:
        for _ in pipe.map(files, batch_size):
            pass

    return len(files) / once(drain)


def infer(setup: Setup) -> Iterator[Row]:
    with _prepared(setup) as (job, pipe):
        small = job._replace(folders=job.folders[: max(_COPIES // 10, 1)])
        # The job is long enough to be steady. `map` runs on both sides of it, as the host drifts.
        before = _mapped(pipe, small.files() * 2, job.batch_size)
        rate, megabytes = job.run()
        mapped = statistics.mean([before, _mapped(pipe, small.files() * 2, job.batch_size)])
        label = f"`infer`, ViT-B/32 on {len(job.files()):,} files of tail"
        yield Row(label, RATE, rate, "`map` with the same model", mapped)
        yield Row(label, RATE, rate, *with_data_loader(setup))
        yield Row(f"Peak memory, {len(small.files()):,} files", "MB", small.run()[1])
        yield Row(f"Peak memory, {len(job.files()):,} files", "MB", megabytes)


def infer_on_ray(setup: Setup) -> Iterator[Row]:
    """The cluster's time includes the start of its actors, which each open the model."""
    with _prepared(setup) as (job, _):
        label = f"`infer --ray local`, ViT-B/32 on {len(job.files()):,} files of tail"
        yield Row(label, RATE, job.run("--ray", "local")[0], "one process", job.run()[0])


def infer_host_cost(setup: Setup) -> Iterator[Row]:
    """With tiny images and a trivial function, what is left is the job's own work for each row."""
    jpeg = saved(Image.new("RGB", (8, 8)))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        Path("pixels.toml").write_text('stages = []\noutput = { layout = "hwc", dtype = "u8" }')
        Path("trivial.py").write_text(_TRIVIAL)
        function = runpy.run_path("trivial.py")["model"]
        files = write_files([jpeg] * setup.scaled(_TINY_FILES), Path("in"))
        options = ["--config", "pixels.toml", "--device", DEVICE, "--batch-size", BATCH]
        rounds = []
        with vispipe.Pipeline("pixels.toml", DEVICE) as pixels, pixels.then(function) as pipe:
            for number in range(_ROUNDS):
                summary, _ = measured("trivial:model", "in", "-o", number, *options, verb="infer")
                require(summary["succeeded"] == len(files), "a file has no row")
                rounds.append((summary["images_per_second"], _mapped(pipe, files, BATCH)))
    ours, theirs = (1e6 / statistics.median(rates) for rates in zip(*rounds, strict=True))
    yield Row("`infer`, a row of 768 f32 for a tiny image", "us", ours, "`map`", theirs)


GROUPS = {group.__name__: group for group in (infer, infer_on_ray, infer_host_cost)}
