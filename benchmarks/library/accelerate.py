"""`accelerate` beside the CLIP processor that it was made from, on opened JPEGs."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import CLIPImageProcessor

import vispipe
from benchmarks.inputs import workloads
from benchmarks.library.images import POOL, RATE, in_shares, new_sizes
from benchmarks.measure import Row, once, require
from vispipe.base.threads import cores

_ROUNDS, _MEASURES = 5, ("opened JPEGs", "with `Image.open`")


def accelerate(folder: Path) -> Iterator[Row]:
    """Yield the figures for the CPU, and for CUDA if there is a GPU. Both sides give f32."""
    files, processor = workloads.build(folder, "web"), CLIPImageProcessor()

    def opened() -> list[Image.Image]:
        return [Image.open(io.BytesIO(data)) for data in files]

    def seconds(function: Callable[[list[Image.Image]], Any]) -> tuple[float, float]:
        """Return the time of one call, and that time with the opening of its files."""
        images: list[Image.Image] = []
        opening = once(lambda: images.extend(opened()))
        call = once(lambda: function(images))
        return call, opening + call

    def decoding_in_threads(process: Callable[..., Any], images: list[Image.Image]) -> None:
        list(POOL.map(lambda image: image.load(), images))
        process(images)

    expected = processor(opened(), return_tensors="pt")["pixel_values"]
    for device in ("cuda", "cpu") if torch.cuda.is_available() else ("cpu",):
        fast = partial(vispipe.accelerate(processor, device), return_tensors="pt")
        actual = fast(images := opened())["pixel_values"]
        require(torch.equal(actual.cpu(), expected), "it differs from Hugging Face's")
        require(all(image.tile for image in images), "Pillow decoded the files")
        plain = partial(processor, return_tensors="pt", device=device)
        sides = [fast, plain, partial(decoding_in_threads, plain), partial(in_shares, plain)]
        # They take turns, since the host's speed drifts. The first round warms up.
        with new_sizes():
            rounds = [list(map(seconds, sides)) for _ in range(_ROUNDS + 1)]
        ours, alone, *threaded = len(files) / np.median(rounds[1:], axis=0)
        peers = {"as it is": alone, f"in {cores()} threads": np.max(threaded, axis=0)}
        for how, theirs in peers.items():
            for name, rate, other in zip(_MEASURES, ours, theirs, strict=True):
                yield Row(f"web, {name}, {device}", RATE, rate, f"the same processor, {how}", other)
