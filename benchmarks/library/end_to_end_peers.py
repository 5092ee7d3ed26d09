"""From files to the `clip` tensor, beside DALI on a GPU and hf-processors-rs on the CPU."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import vispipe
from benchmarks.commands.job import write_files
from benchmarks.inputs import workloads
from benchmarks.inputs.traffic_files import Setup, build
from benchmarks.library import images
from benchmarks.library.images import PROCESSOR, RATE, check, new_sizes, pillow_rgb
from benchmarks.library.traffic import DEVICE, PASSES, drain, reference
from benchmarks.measure import Row, median, once, require
from vispipe.base.threads import cores

_BATCH = 256
_HARDWARE_SHARES = 0.65, 0.9  # of the JPEGs, for the GPU's own decoders; the first is the default
_COMPARED = 64  # files, whose pixels are compared with the reference's
_LEVELS = 255 * torch.tensor(PROCESSOR.image_std).view(3, 1, 1)  # in a normalised value of 1


def _dali_pipeline(paths: list[str], batch_size: int, hardware_share: float) -> Any:
    from nvidia.dali import Pipeline, fn, math, types

    has_gpu = DEVICE == "cuda"
    pipeline = Pipeline(batch_size, cores() - 1, 0 if has_gpu else None, prefetch_queue_depth=3)
    with pipeline:
        files, _ = fn.readers.file(files=paths)
        decoder = "mixed" if has_gpu else "cpu"
        pixels = fn.decoders.image(files, device=decoder, hw_decoder_load=hardware_share)
        # The size and the crop are rounded as the reference's are, or the image would be shifted.
        sides = fn.cast(fn.peek_image_shape(files)[:2], dtype=types.FLOAT)
        size = math.floor(224 * sides / fn.reductions.min(sides))
        pixels = fn.resize(pixels, size=size, interp_type=types.INTERP_CUBIC)
        mean, std = ([255 * x for x in xs] for xs in (PROCESSOR.image_mean, PROCESSOR.image_std))
        values = partial(fn.crop_mirror_normalize, mean=mean, std=std, dtype=types.FLOAT16)
        pipeline.set_outputs(values(pixels, crop=(224, 224), rounding="truncate"))
    return pipeline


def _distances(pipeline: Any, files: list[bytes]) -> torch.Tensor:
    """Return by how many 8-bit levels DALI's first images [n, 3, 224, 224] miss the reference's."""
    (output,) = pipeline.run()
    actual = torch.from_numpy(output.as_cpu().as_array())[:_COMPARED].float()
    opened = list(map(pillow_rgb, files[: len(actual)]))
    expected = PROCESSOR(opened, return_tensors="pt")["pixel_values"]
    return ((actual - expected) * _LEVELS).round().abs()


def _dali_rate(pipeline: Any, batches: int, batch_size: int) -> float:
    """It reads ahead for ever. So it is timed in full flow, and pays for no start or end."""

    def take(passes: int) -> None:
        for _ in range(passes * batches):
            pipeline.run()

    take(1)
    return PASSES * batches * batch_size / once(partial(take, PASSES))


def dali(setup: Setup) -> Iterator[Row]:
    """Both sides read the same files from the page cache. DALI gives f16, as it has no bf16."""
    size = setup.scaled(_BATCH)
    web = workloads.build(setup.folder, "web")
    named = {"web": (web * 4, images.reference(setup.folder, "web"))}
    named |= {x: (build(setup, x), reference(setup, x)) for x in ("tail, baseline", "tail")}
    for name, (files, expected) in named.items():
        with tempfile.TemporaryDirectory() as folder, vispipe.Pipeline("clip", DEVICE) as pipe:
            paths = write_files(files, Path(folder, "files"))
            check(pipe(paths[:size]), expected[:size])
            with new_sizes():
                ours = PASSES * len(files) / median(partial(drain, pipe, paths, size))
            rates = {}
            for share in _HARDWARE_SHARES:
                pipeline = _dali_pipeline(paths, size, share)
                distances = _distances(pipeline, files)
                rates[share] = _dali_rate(pipeline, len(files) // size, size)
                del pipeline  # or it would go on reading ahead
        best = max(rates, key=rates.__getitem__)
        yield Row(f"{name}, `map`", RATE, ours, f"DALI, hw_decoder_load = {best}", rates[best])
        differing = 100 * distances.count_nonzero().item() / distances.numel()
        yield Row(f"{name}, DALI's values that differ", "%", differing)
        yield Row(f"{name}, DALI's mean distance", "levels", distances.mean().item())
        yield Row(f"{name}, DALI's largest distance", "levels", distances.max().item())


def hf_processors_rs(setup: Setup) -> Iterator[Row]:
    """That peer is exact too. Both sides take a batch's bytes in one call, and give f32."""
    from hf_processors_rs import ImageProcessor

    processor = ImageProcessor.from_dict(PROCESSOR.to_dict())
    peer = partial(processor, return_tensors="pt", num_threads=cores())
    with vispipe.Pipeline("clip", "cpu", "f32") as pipe:
        for name in ("photographs, 25% progressive", "tail, baseline"):  # it reads no WebP
            files = build(setup, name)[:_BATCH]
            is_equal = torch.equal(pipe(files).torch()["pixel_values"], peer(files))
            require(is_equal, f"{name} differs from hf-processors-rs's")
            with new_sizes():
                ours = len(files) / median(partial(pipe, files))
            theirs = len(files) / median(partial(peer, files))
            yield Row(f"{name}, CPU back end", RATE, ours, "hf-processors-rs", theirs)


GROUPS = {group.__name__: group for group in (dali, hf_processors_rs)}
