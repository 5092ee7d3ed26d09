"""Images of 13 bands of u16 to normalised bf16 at 224x224, beside torch and tifffile."""

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import vispipe
from benchmarks.library.images import new_sizes
from benchmarks.measure import Row, cpu_seconds, median, once, require
from vispipe.base.threads import cores

_BANDS, _SIDE, _SIZE = 13, 512, 224
_MEAN = np.linspace(900, 2500, _BANDS, dtype=np.float32)
_STD = np.linspace(500, 1300, _BANDS, dtype=np.float32)
_CODINGS = {
    "Deflate, interleaved strips of one row": {"compression": "zlib", "rowsperstrip": 1},
    "Deflate, planar tiles": {"compression": "zlib", "tile": (256, 256), "planar": True},
    "LZW, interleaved tiles": {"compression": "lzw", "tile": (256, 256)},
    "Zstandard, planar tiles": {"compression": "zstd", "tile": (256, 256), "planar": True},
}
_SCENES = 8
_FILES_A_TASK = 4


def sample_arrays(photos: Path) -> Iterator[Row]:
    yield from _arrays(photos, "cuda", 256)


def sample_files(photos: Path) -> Iterator[Row]:
    # These processes are forks with one thread each, as a DataLoader's are.
    with multiprocessing.get_context("fork").Pool(cores(), torch.set_num_threads, [1]) as pool:
        yield from _files(photos, "cuda", 256, pool)


def samples_on_cpu(photos: Path) -> Iterator[Row]:
    """Each figure is in seconds of the CPU, on one thread, so that other programs barely count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield from _arrays(photos, "cpu", 8)
    yield from _files(photos, "cpu", 8)
    torch.set_num_threads(threads)


def _pipeline(device: str, match: str = "torch", layout: str = "hwc") -> vispipe.Pipeline:
    stages = [
        {"op": "resize", "size": _SIZE, "match": match},
        {"op": "normalize", "divisor": 1, "mean": _MEAN, "std": _STD},
    ]
    config = {"stages": stages, "input": {"samples": "keep", "layout": layout}}
    return vispipe.Pipeline(config, device, threads=1 if device == "cpu" else None)


def _scenes(photos: Path) -> list[np.ndarray]:
    """Return u16 [512, 512, 13] each: a photograph's colours mixed into bands, with some noise."""
    rng = np.random.default_rng(0)
    scenes = []
    for path in sorted(photos.glob("*.jpg"))[:_SCENES]:
        pixels = np.asarray(Image.open(path).convert("RGB").resize((_SIDE, _SIDE)))
        mixed = pixels @ rng.uniform(0, 8, (3, _BANDS))
        scenes.append((mixed + rng.uniform(0, 32, mixed.shape)).astype(np.uint16))
    return [scenes[number % len(scenes)] for number in range(_SCENES)]


def _by_torch(images: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """Return bf16 [n, 13, 224, 224], given u16 [n, 13, height, width] with any strides."""
    resized = torch.nn.functional.interpolate(
        images.float(), _SIZE, mode="bilinear", antialias=True
    )
    return resized.sub_(mean).div_(std).bfloat16()


def _statistics(device: str) -> list[torch.Tensor]:
    return [torch.from_numpy(values).view(-1, 1, 1).to(device) for values in (_MEAN, _STD)]


def _arrays(photos: Path, device: str, count: int) -> Iterator[Row]:
    peer = partial(_by_torch, mean=_statistics(device)[0], std=_statistics(device)[1])
    sizes = np.random.default_rng(0).integers(384, _SIDE + 1, (count, 2)).tolist()
    scenes = torch.from_numpy(np.stack(_scenes(photos))).to(device)
    interleaved = torch.cat([scenes] * (count // _SCENES)).permute(0, 3, 1, 2)
    for layout, stack in [("hwc", interleaved), ("chw", interleaved.contiguous())]:
        order = (0, 2, 3, 1) if layout == "hwc" else (0, 1, 2, 3)
        parts = [image[None, :, :h, :w].clone() for image, (h, w) in zip(stack, sizes, strict=True)]
        cases = {
            "one size": (stack.permute(order), "torch, batched", partial(peer, stack)),
            "sizes that differ": (
                [part.permute(order)[0] for part in parts],
                "torch, in a loop",
                lambda parts=parts: torch.cat(list(map(peer, parts))),
            ),
        }
        for match in ("torch", "pillow-13"):
            with _pipeline(device, match, layout) as pipe:
                for case, (given, name, theirs) in cases.items():
                    measure = f"{count} arrays, {layout}, {case}, {match}"
                    _check(pipe(given).torch()["pixel_values"], theirs(), measure)
                    ours = partial(pipe, given)
                    if device == "cpu":
                        yield _cpu_row(measure, count, ours, name, theirs)
                    else:
                        with new_sizes() if isinstance(given, list) else nullcontext():
                            rates = count / median(ours), count / median(theirs)
                        yield Row(measure, "images/s", rates[0], name, rates[1])


def _read_by_peer(paths: list[Path]) -> np.ndarray:
    """Return the bits of bf16 [n, 13, 224, 224], as a worker of a DataLoader would make them."""
    import tifffile

    images = []
    for path in paths:
        image = torch.from_numpy(tifffile.imread(path, maxworkers=1))
        planes = image if len(image) == _BANDS else image.permute(2, 0, 1)
        images.append(_by_torch(planes[None], *_statistics("cpu")))
    return torch.cat(images).view(torch.int16).numpy()


def _write(folder: Path, scenes: list[np.ndarray], given: dict[str, Any]) -> list[Path]:
    import tifffile

    options = {"photometric": "minisblack", "predictor": True, **given}
    is_planar = options.pop("planar", False)
    options["planarconfig"] = "separate" if is_planar else "contig"
    stored = [scene.transpose(2, 0, 1) for scene in scenes] if is_planar else scenes
    files = [folder / f"{number}.tif" for number in range(len(scenes))]
    with ThreadPoolExecutor() as threads:
        list(threads.map(partial(tifffile.imwrite, **options), files, stored))
    return files


def _files(photos: Path, device: str, count: int, pool: Pool | None = None) -> Iterator[Row]:
    def theirs(paths: list[Path]) -> torch.Tensor:
        tasks = [paths[at : at + _FILES_A_TASK] for at in range(0, len(paths), _FILES_A_TASK)]
        results = (pool.imap if pool else map)(_read_by_peer, tasks)
        return torch.cat([torch.from_numpy(x).to(device) for x in results]).view(torch.bfloat16)

    scenes = _scenes(photos)
    with tempfile.TemporaryDirectory() as folder, _pipeline(device) as pipe:

        def ours(paths: list[Path]) -> torch.Tensor:
            return torch.cat([batch.torch()["pixel_values"] for batch in pipe.map(paths)])

        for coding, options in _CODINGS.items():
            paths = _write(Path(folder), scenes, options) * (count // _SCENES)
            measure = f"{count} TIFF files, {coding}"
            # The check also warms both sides up, with a task for each of the peer's processes.
            checked = paths[: max(_FILES_A_TASK * cores(), _SCENES)]
            _check(ours(checked), theirs(checked), measure)
            sides = partial(ours, paths), partial(theirs, paths)
            if not pool:
                yield _cpu_row(measure, count, sides[0], "tifffile and torch", sides[1])
                continue
            # A run is long enough to be steady, so each side has the better of two, taken in turns.
            rates = count / np.min([[once(side) for side in sides] for _ in range(2)], axis=0)
            peer = f"tifffile and torch, {cores()} processes"
            yield Row(measure, "images/s", rates[0], peer, rates[1])


def _check(ours: torch.Tensor, theirs: torch.Tensor, measure: str) -> None:
    """Pillow rounds to whole samples, and torch's GPU adds in its own order: a step of bf16."""
    require(torch.allclose(ours.float(), theirs.float(), rtol=2**-7, atol=0.004), measure)


def _cpu_row(
    measure: str, count: int, ours: Callable[[], Any], peer: str, theirs: Callable[[], Any]
) -> Row:
    pairs = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(5)]
    our_time, their_time = 1e3 * np.median(pairs, axis=0) / count
    return Row(measure, "ms an image", our_time, peer, their_time)
