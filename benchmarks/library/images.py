"""The `clip` preset from files' bytes and from decoded images, beside nvJPEG and torchvision."""

import io
import itertools
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms import v2
from transformers import CLIPImageProcessor, Qwen2VLImageProcessor

import vispipe
from benchmarks.inputs import workloads
from benchmarks.library import pillow_peer
from benchmarks.measure import Row, kernel_seconds, median, once, python_calls, require
from vispipe.base.threads import cores

Item = TypeVar("Item")
Result = TypeVar("Result")
SIZES = ("web", "fhd", "12mp")
MIXES = ("wild", "web, 25% progressive", "progressive", "png")
RATE = "images/s"
PROCESSOR, POOL = CLIPImageProcessor(), ThreadPoolExecutor(cores())
_GEOMETRY = v2.Compose([v2.Resize(224, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])
VALUES = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(PROCESSOR.image_mean, PROCESSOR.image_std),
    ]
)


def new_sizes() -> Any:
    """Return a context in which a pipeline keeps no size, so that every batch meets new ones."""
    return mock.patch("vispipe.plan.planner._KEPT_SIZES", 0)


def hugging_face(files: list[bytes], is_turned: bool = False) -> torch.Tensor:
    images = [Image.open(io.BytesIO(data)) for data in files]
    images = list(map(ImageOps.exif_transpose, images)) if is_turned else images
    return PROCESSOR(images, return_tensors="pt")["pixel_values"].to(torch.bfloat16)


def in_shares(function: Callable[[list[Item]], Result], items: list[Item]) -> list[Result]:
    """Return the results for a share of the items on each core, as a peer's user could get them."""

    def share(first: int) -> Result:
        torch.set_num_threads(1)  # the other shares have the other cores
        return function(items[first :: cores()])

    threads = torch.get_num_threads()
    results = list(POOL.map(share, range(cores())))
    torch.set_num_threads(threads)
    return results


@cache
def reference(folder: Path, name: str, edition: int = 0) -> torch.Tensor:
    singles = ([data] for data in workloads.build(folder, name, edition))
    return torch.cat(list(POOL.map(partial(hugging_face, is_turned="turned" in name), singles)))


def check(batch: vispipe.Batch, expected: torch.Tensor) -> None:
    require(
        torch.equal(batch.torch()["pixel_values"].cpu(), expected), "it differs from Hugging Face's"
    )


def pillow_rgb(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data)).convert("RGB")


def as_tensors(files: list[bytes]) -> list[torch.Tensor]:
    return [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in files]


def _nvjpeg(files: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(decode_jpeg(files, mode=ImageReadMode.RGB, device="cuda"))


def _torchvision(images: list[torch.Tensor]) -> torch.Tensor:
    return torch.as_tensor(VALUES(torch.stack([_GEOMETRY(x) for x in images]))).to(torch.bfloat16)


def torchvision_files(files: list[torch.Tensor]) -> torch.Tensor:
    return _torchvision(_nvjpeg(files))


def _are_jpegs(files: list[bytes]) -> bool:
    return all(data.startswith(b"\xff\xd8") for data in files)


def nvimagecodec(files: list[bytes]) -> Callable[[], Any] | None:
    """Return a function that decodes the files in batches of 256, if the library is installed."""
    try:
        from nvidia import nvimgcodec
    except ImportError:
        return None
    decoder = nvimgcodec.Decoder(max_num_cpu_threads=cores())
    batches = [files[first : first + 256] for first in range(0, len(files), 256)]
    for batch in batches:
        require(all(image is not None for image in decoder.decode(batch)), "nvImageCodec failed")

    def decode() -> None:
        for batch in batches:
            decoder.decode(batch)

    return decode


def _decoders(files: list[bytes]) -> dict[str, Callable[[], Any]]:
    peers: dict[str, Callable[[], Any]] = {}
    if _are_jpegs(files):
        peers["torchvision"] = partial(_nvjpeg, as_tensors(files))
    if decode := nvimagecodec(files):
        peers["nvImageCodec"] = decode
    return peers


def fastest_decoder(files: list[bytes]) -> tuple[str, float | None]:
    """Return the name and the images a second of the fastest peer that only decodes."""
    rates = {peer: len(files) / median(decode) for peer, decode in _decoders(files).items()}
    print({peer: round(rate) for peer, rate in rates.items()})
    peer = max(rates, key=rates.__getitem__, default="none is installed")
    return f"decoding alone, {peer}", rates.get(peer)


def _stream(pipe: vispipe.Pipeline, files: list[bytes], batches: int) -> None:
    for _ in pipe.map(itertools.chain(*[files] * batches), len(files), "raise"):
        pass


def end_to_end(folder: Path) -> Iterator[Row]:
    pipe = vispipe.Pipeline("clip", "cuda")
    for name in (*MIXES, *SIZES, "12mp, turned"):
        files = workloads.build(folder, name)
        count, batch = len(files), pipe(files)
        check(batch, reference(folder, name))
        print(
            f"{name}: {sum(map(len, files)) / count / 1000:.0f} kB each, {batch.timings['routes']}"
        )
        peer = fastest_decoder(files)
        with new_sizes():
            mapped = 16 * count / median(partial(_stream, pipe, files, 16))
            rate = count / median(partial(pipe, files))
        yield Row(f"{name}, `map`", RATE, mapped, *peer)
        yield Row(f"{name}, one call", RATE, rate, *peer)
        if name in MIXES:
            continue
        theirs = count / median(partial(torchvision_files, as_tensors(files)))
        yield Row(f"{name}, one call", RATE, rate, "torchvision end to end", theirs)
        yield Row(
            f"{name}, one call, known sizes", RATE, count / median(partial(pipe, files)), *peer
        )
        if name == "web":
            unseen = [workloads.build(folder, "web", edition) for edition in range(1, 6)]
            median(partial(pipe, files), 0)  # the GPU and the threads have dozed meanwhile
            seconds = statistics.median(once(partial(pipe, files)) for files in unseen)
            check(pipe(unseen[0]), reference(folder, "web", 1))
            yield Row("web, one call, files never read before", RATE, count / seconds, *peer)


def latency(folder: Path) -> Iterator[Row]:
    """Yield the median over 16 files of each one's median."""
    pipe = vispipe.Pipeline("clip", "cuda")
    for name in SIZES:
        files, times = workloads.build(folder, name)[:16], []
        check(pipe(files[:1]), reference(folder, name)[:1])
        # They are timed side by side for each file, since the host's speed drifts.
        for data, tensor in zip(files, as_tensors(files), strict=True):
            with new_sizes():
                new = median(partial(pipe, [data]), 0.02)
            calls = partial(pipe, [data]), partial(torchvision_files, [tensor])
            times.append([new, *(median(call, 0.02) for call in calls)])
        new, known, theirs = (1000 * np.median(times, axis=0)).tolist()
        yield Row(f"{name}, one image", "ms", new, "torchvision end to end", theirs)
        yield Row(
            f"{name}, one image of a known size", "ms", known, "torchvision end to end", theirs
        )
    yield Row("one image of a known size", "Python calls", python_calls(partial(pipe, files[:1])))


def loaded(folder: Path) -> Iterator[Row]:
    pipe = vispipe.Pipeline("clip", "cuda")
    images = list(map(pillow_rgb, workloads.build(folder, "web")))
    check(pipe(images), reference(folder, "web"))
    with new_sizes():
        ours = median(partial(pipe, images))
    process = partial(PROCESSOR, return_tensors="pt", device="cuda")
    theirs = min(median(partial(process, images)), median(partial(in_shares, process, images)))
    yield Row("web, loaded PIL images", RATE, 256 / ours, "Hugging Face on CUDA", 256 / theirs)


def decoded(folder: Path) -> Iterator[Row]:
    pipe = vispipe.Pipeline("clip", "cuda")
    for name in ("500 pixels a side", *SIZES):
        files = workloads.build(folder, name)
        pixels = list(POOL.map(lambda data: np.array(Image.open(io.BytesIO(data))), files))
        images = [torch.from_numpy(array).cuda() for array in pixels]
        planar = [image.permute(2, 0, 1).contiguous() for image in images]
        check(pipe(images), reference(folder, name))
        ours, theirs = median(partial(pipe, images)), median(partial(_torchvision, planar))
        count = len(files)
        yield Row(
            f"{name}, decoded on the device", RATE, count / ours, "torchvision", count / theirs
        )
        yield Row(f"{name}, its kernels alone", "ms", _kernels_alone(partial(pipe, images)))
    # The same memory as the last size's, read as a photograph that was stored on its side.
    turned = [image.transpose(0, 1) for image in images]
    upright = pipe([image.contiguous() for image in turned]).torch()["pixel_values"].cpu()
    check(pipe(turned), upright)
    yield Row("12mp, turned, its kernels alone", "ms", _kernels_alone(partial(pipe, turned)))


def _kernels_alone(call: Callable[[], Any]) -> float:
    times = kernel_seconds(call).items()
    return 1000 * sum(seconds for name, seconds in times if not name.startswith("Mem"))


def qwen2_vl(folder: Path) -> Iterator[Row]:
    pipe, processor = vispipe.Pipeline("qwen2-vl", "cuda"), Qwen2VLImageProcessor()

    def processed(files: list[bytes], device: str) -> torch.Tensor:
        images = list(POOL.map(pillow_rgb, files))
        outputs = processor(images, return_tensors="pt", device=device)
        return outputs["pixel_values"].to(torch.bfloat16)

    # The peer resizes images of one size together, so one size favours it.
    for name in ("1920x1080", "screens"):
        files = workloads.build(folder, name)
        check(pipe(files), processed(files, "cpu"))
        with new_sizes():
            ours = len(files) / median(partial(pipe, files))
        theirs = len(files) / median(partial(processed, files, "cuda"))
        peer = f"Hugging Face on CUDA, decoding in {cores()} threads"
        yield Row(f"`qwen2-vl` on {name}", RATE, ours, peer, theirs)


def kernels(folder: Path) -> Iterator[Row]:
    pipe = vispipe.Pipeline("clip", "cuda")
    for name in (*SIZES, "12mp, turned", "progressive", "png", "wild"):
        for kernel, seconds in kernel_seconds(partial(pipe, workloads.build(folder, name))).items():
            yield Row(f"{name}, `{kernel}`", "ms", 1000 * seconds)


def cpu(folder: Path) -> Iterator[Row]:
    pipe, files = vispipe.Pipeline("clip", "cpu"), workloads.build(folder, "web")
    check(pipe(files), reference(folder, "web"))
    with new_sizes():
        ours = 256 / median(partial(pipe, files))
    theirs = 256 / median(partial(hugging_face, files))
    yield Row("web, CPU back end", RATE, ours, "Hugging Face's default", theirs)
    theirs = 256 / median(partial(in_shares, hugging_face, files))
    yield Row("web, CPU back end", RATE, ours, f"Hugging Face in {cores()} threads", theirs)
    with pillow_peer.processes([partial(pillow_rgb, data) for data in files]) as (count, run):
        yield Row(
            "web, CPU back end", RATE, ours, f"Pillow in {count} processes", 256 / median(run)
        )
