"""`accelerate` beside the CLIP processor that it was made from, on opened JPEGs."""

import io
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import CLIPImageProcessor

import vispipe
from benchmarks import workloads
from benchmarks.images import RATE, new_sizes
from benchmarks.measure import Row, once, require

_ROUNDS = 7


def accelerate(folder: Path) -> Iterator[Row]:
    """Yield the figures for the CPU, and for CUDA if there is a GPU. Both sides give f32."""
    files, processor = workloads.build(folder, "web"), CLIPImageProcessor()

    def opened() -> list[Image.Image]:
        return [Image.open(io.BytesIO(data)) for data in files]

    def seconds(function: Any, **options: Any) -> tuple[float, float]:
        """Return the time of one call, and that time with the opening of its files."""
        images: list[Image.Image] = []
        opening = once(lambda: images.extend(opened()))
        call = once(lambda: function(images, return_tensors="pt", **options))
        return call, opening + call

    expected = processor(opened(), return_tensors="pt")["pixel_values"]
    for device in ("cuda", "cpu") if torch.cuda.is_available() else ("cpu",):
        fast = vispipe.accelerate(processor, device)
        found = fast(images := opened(), return_tensors="pt")["pixel_values"]
        require(torch.equal(found.cpu(), expected), "it differs from Hugging Face's")
        require(all(image.tile for image in images), "Pillow decoded the files")
        # They take turns, since the host's speed drifts. The first round warms up.
        with new_sizes():
            rounds = [seconds(fast) + seconds(processor, device=device) for _ in range(_ROUNDS + 1)]
        rates = [len(files) / statistics.median(times) for times in zip(*rounds[1:], strict=True)]
        peer = f'the same processor, `device="{device}"`'
        yield Row(f"web, opened JPEGs, {device}", RATE, rates[0], peer, rates[2])
        yield Row(f"web, with `Image.open`, {device}", RATE, rates[1], peer, rates[3])
