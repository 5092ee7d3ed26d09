"""32 boxes of each decoded fhd image to the `clip` tensor, beside torchvision and Pillow."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.ops import roi_align
from torchvision.transforms import v2

import vispipe
from benchmarks.inputs import workloads
from benchmarks.library import pillow_peer
from benchmarks.library.images import PROCESSOR, VALUES, check, new_sizes
from benchmarks.measure import Row, kernel_seconds, median

RATE, EACH = "boxes/s", 32


def _workload(folder: Path, count: int) -> tuple[list[Image.Image], Any]:
    """Return images, and boxes within them with sides of 32 to 512 pixels, in ratios up to 2."""
    files, rng = workloads.build(folder, "1920x1080")[:count], np.random.default_rng(0)
    sides = 2 ** (rng.uniform(5, 8, (count, EACH, 1)) + rng.random((count, EACH, 2)))
    corners = rng.uniform(0, np.array([1920, 1080]) - sides)
    images = [Image.open(io.BytesIO(data)).convert("RGB") for data in files]
    return images, np.concatenate([corners, corners + sides], 2).astype(np.float32)


def _reference(images: list[Image.Image], boxes: Any) -> torch.Tensor:
    def rows(image: Image.Image, its_boxes: list[list[float]]) -> torch.Tensor:
        result = PROCESSOR([image.crop(box) for box in its_boxes], return_tensors="pt")
        return result["pixel_values"].to(torch.bfloat16)

    with ThreadPoolExecutor() as pool:
        return torch.cat(list(pool.map(rows, images, boxes.tolist())))


def _resized_crops(images: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    """Only the centre square of each box is resized, which is the least that `clip` needs."""
    rows = []
    for image, its_boxes in zip(images, boxes.round().int().tolist(), strict=True):
        for left, top, right, bottom in its_boxes:
            side = min(right - left, bottom - top)
            square = (top + bottom - side) // 2, (left + right - side) // 2, side, side
            bicubic = v2.InterpolationMode.BICUBIC
            rows.append(v2.functional.resized_crop(image, *square, [224, 224], bicubic))
    return VALUES(torch.stack(rows)).to(torch.bfloat16)


def _aligned(images: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
    rows = roi_align(images.float().div_(255), list(boxes), 224, aligned=True)
    return VALUES(rows).to(torch.bfloat16)


def boxes(folder: Path) -> Iterator[Row]:
    pipe, (pictures, corners) = vispipe.Pipeline("clip", "cuda"), _workload(folder, 64)
    images, given = pipe.decode(pictures), torch.from_numpy(corners).cuda()
    planar = torch.stack(images.torch()).permute(0, 3, 1, 2).contiguous()
    check(pipe(images, boxes=given), _reference(pictures, corners))
    count, name = 64 * EACH, "64 fhd on the device, 32 boxes each"
    with new_sizes():
        ours = count / median(partial(pipe, images, boxes=given))
    for peer, function in ("a loop of `resized_crop`", _resized_crops), ("`roi_align`", _aligned):
        yield Row(name, RATE, ours, peer, count / median(partial(function, planar, given)))
    kernels = kernel_seconds(partial(pipe, images, boxes=given))
    yield Row(f"{name}, its kernels and copies alone", "ms", 1000 * sum(kernels.values()))


def boxes_on_cpu(folder: Path) -> Iterator[Row]:
    pipe, (pictures, corners) = vispipe.Pipeline("clip", "cpu"), _workload(folder, 16)
    images, count = pipe.decode(pictures), 16 * EACH
    check(pipe(images, boxes=corners), _reference(pictures, corners))
    with new_sizes():
        ours = count / median(partial(pipe, images, boxes=corners))
    pairs = zip(pictures, corners.tolist(), strict=True)
    crops = [partial(picture.crop, box) for picture, its_boxes in pairs for box in its_boxes]
    with pillow_peer.processes(crops) as (processes, run):
        peer = f"Pillow in {processes} processes"
        yield Row("16 fhd, 32 boxes each, CPU back end", RATE, ours, peer, count / median(run))
