"""The `clip` preset from JPEG bytes and from decoded images, beside nvJPEG and torchvision."""

import io
import itertools
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2
from transformers import CLIPImageProcessor, Qwen2VLImageProcessor

import vispipe
from benchmarks import workloads
from benchmarks.measure import Row, kernel_seconds, median, once, require

SIZES = ("web", "fhd", "12mp")
RATE = "images/s"
_PROCESSOR = CLIPImageProcessor()
_GEOMETRY = v2.Compose([v2.Resize(224, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])
_VALUES = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(_PROCESSOR.image_mean, _PROCESSOR.image_std),
    ]
)


def _hugging_face(files: list[bytes]) -> torch.Tensor:
    images = [Image.open(io.BytesIO(data)) for data in files]
    return _PROCESSOR(images, return_tensors="pt")["pixel_values"].to(torch.bfloat16)


@cache
def reference(folder: Path, name: str, edition: int = 0) -> torch.Tensor:
    with ThreadPoolExecutor() as pool:
        singles = ([data] for data in workloads.build(folder, name, edition))
        return torch.cat(list(pool.map(_hugging_face, singles)))


def check(batch: vispipe.Batch, expected: torch.Tensor) -> None:
    require(
        torch.equal(batch.torch()["pixel_values"].cpu(), expected), "it differs from Hugging Face's"
    )


def as_tensors(files: list[bytes]) -> list[torch.Tensor]:
    return [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]


def _nvjpeg(files: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(decode_jpeg(files, mode=ImageReadMode.RGB, device="cuda"))


def _torchvision(images: list[torch.Tensor]) -> torch.Tensor:
    return torch.as_tensor(_VALUES(torch.stack([_GEOMETRY(x) for x in images]))).to(torch.bfloat16)


def torchvision_files(files: list[torch.Tensor]) -> torch.Tensor:
    return _torchvision(_nvjpeg(files))


def _decoders(files: list[bytes]) -> dict[str, Callable[[], Any]]:
    peers: dict[str, Callable[[], Any]] = {"torchvision": partial(_nvjpeg, as_tensors(files))}
    try:
        from nvidia import nvimgcodec
    except ImportError:
        return peers
    decoder = nvimgcodec.Decoder()
    require(all(image is not None for image in decoder.decode(files)), "nvImageCodec failed")
    return peers | {"nvImageCodec": partial(decoder.decode, files)}


def _stream(pipe: vispipe.Pipeline, files: list[bytes], batches: int) -> None:
    for _ in pipe.map(itertools.chain(*[files] * batches), len(files), "raise"):
        pass


def end_to_end(folder: Path) -> Iterator[Row]:
    pipe = vispipe.Pipeline("clip", "cuda")
    for name in (*SIZES, "web, 20% progressive"):
        files = workloads.build(folder, name)
        count, batch = len(files), pipe(files)
        check(batch, reference(folder, name))
        print(
            f"{name}: {sum(map(len, files)) / count / 1000:.0f} kB each, {batch.timings['routes']}"
        )
        rate = count / median(partial(pipe, files))
        for peer, decode in _decoders(files).items():
            yield Row(
                f"{name}, one call", RATE, rate, f"nvJPEG alone, {peer}", count / median(decode)
            )
        theirs = count / median(partial(torchvision_files, as_tensors(files)))
        yield Row(f"{name}, one call", RATE, rate, "torchvision end to end", theirs)
        yield Row(f"{name}, `map`", RATE, 16 * count / median(partial(_stream, pipe, files, 16)))
    unseen = [workloads.build(folder, "web", edition) for edition in range(1, 6)]
    seconds = statistics.median(once(partial(pipe, files)) for files in unseen)
    check(pipe(unseen[0]), reference(folder, "web", 1))
    yield Row("web, first pass over unseen sizes and tables", RATE, 256 / seconds)
    for name in SIZES[1:]:
        files = workloads.build(folder, name)
        seconds = median(partial(_forgetting, pipe, files))
        yield Row(f"{name}, first pass over its size", RATE, len(files) / seconds)


def _forgetting(pipe: vispipe.Pipeline, files: list[bytes]) -> None:
    """A call that finds nothing in the cache of sizes."""
    pipe._engine.backend.routing._known.clear()
    pipe(files)


def latency(folder: Path) -> Iterator[Row]:
    """The median over 16 files of each one's median."""
    pipe = vispipe.Pipeline("clip", "cuda")
    for name in SIZES:
        files = workloads.build(folder, name)[:16]
        check(pipe(files[:1]), reference(folder, name)[:1])
        times = [  # side by side for each file, since the host's speed drifts
            [
                1000 * median(call, 0.02)
                for call in (
                    partial(pipe, [data]),
                    partial(_forgetting, pipe, [data]),
                    partial(torchvision_files, [tensor]),
                )
            ]
            for data, tensor in zip(files, as_tensors(files), strict=True)
        ]
        known, new, theirs = np.median(times, axis=0).tolist()
        yield Row(f"{name}, one image", "ms", known, "torchvision end to end", theirs)
        yield Row(f"{name}, one image of a new size", "ms", new, "torchvision end to end", theirs)


def decoded(folder: Path) -> Iterator[Row]:
    pipe = vispipe.Pipeline("clip", "cuda")
    for name in ("500 pixels a side", *SIZES):
        files = workloads.build(folder, name)
        with ThreadPoolExecutor() as pool:
            pixels = list(pool.map(lambda data: np.array(Image.open(io.BytesIO(data))), files))
        images = [torch.from_numpy(array).cuda() for array in pixels]
        planar = [image.permute(2, 0, 1).contiguous() for image in images]
        check(pipe(images), reference(folder, name))
        ours, theirs = median(partial(pipe, images)), median(partial(_torchvision, planar))
        count = len(files)
        yield Row(
            f"{name}, decoded on the device", RATE, count / ours, "torchvision", count / theirs
        )
        kernels = kernel_seconds(partial(pipe, images))
        total = sum(kernels[kernel] for kernel in ("taps", "across", "down", "map"))
        yield Row(f"{name}, its kernels alone", "ms", 1000 * total)


def qwen2_vl(folder: Path) -> Iterator[Row]:
    pipe, processor = vispipe.Pipeline("qwen2-vl", "cuda"), Qwen2VLImageProcessor()
    files = workloads.build(folder, "fhd")

    def hugging_face(device: str) -> torch.Tensor:
        images = [Image.open(io.BytesIO(data)) for data in files]
        return processor(images, return_tensors="pt", device=device)["pixel_values"].to(
            torch.bfloat16
        )

    check(pipe(files), hugging_face("cpu"))
    ours, theirs = (
        len(files) / median(f) for f in (partial(pipe, files), partial(hugging_face, "cuda"))
    )
    yield Row("`qwen2-vl` on fhd", RATE, ours, 'Hugging Face, `device="cuda"`', theirs)


def kernels(folder: Path) -> Iterator[Row]:
    pipe = vispipe.Pipeline("clip", "cuda")
    for name in SIZES:
        for kernel, seconds in kernel_seconds(partial(pipe, workloads.build(folder, name))).items():
            yield Row(f"{name}, `{kernel}`", "ms", 1000 * seconds)


def cpu(folder: Path) -> Iterator[Row]:
    pipe, files = vispipe.Pipeline("clip", "cpu"), workloads.build(folder, "web")
    check(pipe(files), reference(folder, "web"))
    ours, theirs = median(partial(pipe, files)), median(partial(_hugging_face, files))
    yield Row("web, CPU back end", RATE, 256 / ours, "Hugging Face's default", 256 / theirs)
