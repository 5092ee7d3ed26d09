"""1080p video: sixteen one-minute clips for Qwen3-VL, and every frame of a long one for YOLO."""

import itertools
import os
import statistics
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import torch
from transformers import Qwen3VLVideoProcessor
from transformers.video_utils import VideoMetadata

import vispipe
from benchmarks.inputs.clips import long_clip
from benchmarks.measure import Row, median, once, require

Tensors = Mapping[str, torch.Tensor]
_CLIPS, _RATE = 16, "clips/s"
_CORES = len(os.sched_getaffinity(0))
_MINUTES = float(os.environ.get("VISPIPE_VIDEO_MINUTES", "10"))  # of the long video
_CHECKED_FRAMES = 200  # more than a keyframe's worth, after which the video repeats
_PEER = f"Hugging Face with PyAV, {_CORES} threads"


def video(folder: Path) -> Iterator[Row]:
    """Yield the figures on the GPU: from files, and from the sampled frames on the device."""
    processor = Qwen3VLVideoProcessor(cap_pixels_per_frame=False)
    with _files() as paths:
        theirs, expected = _peer(processor, paths, "cpu")
        ours = _ours(processor, paths, "cuda", expected, repeats=3)
        yield Row("files", _RATE, ours, f"{_PEER}, resizing on the CPU", theirs)
        frames = _sampled(processor, paths[0]).cuda().contiguous()
        processor(frames, do_sample_frames=False)  # this warms its kernels up
        yield Row("files", _RATE, ours, f"{_PEER}, on CUDA", _peer(processor, paths, "cuda")[0])

    clips = [frames.clone() for _ in range(_CLIPS)]
    processor.do_sample_frames = False
    with _imported(processor, "cuda") as pipe:
        _check(pipe(clips), expected)
        ours = _CLIPS / median(lambda: pipe(clips))
    # One call would hold all the frames in f32, which is 48 GB.
    theirs = _CLIPS / median(lambda: [processor(clip, return_tensors="pt") for clip in clips])
    yield Row(f"{len(frames)} frames on the device", _RATE, ours, "Hugging Face on CUDA", theirs)


def video_on_cpu(folder: Path) -> Iterator[Row]:
    """Yield the figure from files without a GPU. Each side has all the cores that are allowed."""
    processor = Qwen3VLVideoProcessor(cap_pixels_per_frame=False)
    with _files() as paths:
        theirs, expected = _peer(processor, paths, "cpu")
        ours = _ours(processor, paths, "cpu", expected, repeats=1)
    yield Row(f"files, {_CORES} cores", _RATE, ours, _PEER, theirs)


def every_frame(folder: Path) -> Iterator[Row]:
    """Yield the figure for YOLO's tensor from every frame, on the GPU."""
    yield _every_frame("cuda")


def every_frame_on_cpu(folder: Path) -> Iterator[Row]:
    """Yield the same without a GPU. Each side has all the cores that are allowed."""
    yield _every_frame("cpu")


def _every_frame(device: str) -> Row:
    """Time each side once, from the file's name to its last tensor on the device."""
    with (
        tempfile.NamedTemporaryFile(suffix=".mp4") as file,
        vispipe.Pipeline("yolo", device, "f32") as pipe,
    ):
        file.write(long_clip(round(60 * _MINUTES)))
        file.flush()

        def ours() -> Iterator[torch.Tensor]:
            for batch in pipe.map(vispipe.frames(file.name)):
                yield from batch.torch()["pixel_values"]

        def theirs() -> Iterator[torch.Tensor]:
            return _letterboxed(file.name, device)

        pairs = zip(ours(), theirs(), strict=True)
        for actual, expected in itertools.islice(pairs, _CHECKED_FRAMES):
            # On a GPU, torch divides by multiplying, so the levels are compared.
            levels = [(255 * tensor).round() for tensor in (actual, expected)]
            require(torch.equal(*levels), "a frame differs from OpenCV's")
        del pairs  # this closes both sides' decoders
        counts = list[int]()
        seconds = [once(lambda s=s: counts.append(sum(1 for _ in s()))) for s in (ours, theirs)]
    require(counts[0] == counts[1], f"{counts[0]} frames came, and OpenCV gave {counts[1]}")
    measure = f"all {counts[0]:,} frames, {_CORES} cores"
    peer = "cv2.VideoCapture and letterboxing"
    return Row(measure, "frames/s", counts[0] / seconds[0], peer, counts[1] / seconds[1])


def _letterboxed(path: str, device: str) -> Iterator[torch.Tensor]:
    """Yield f32 [3, 640, 640] for each frame of a 1080p video. It is uploaded in 8 bits."""
    capture = cv2.VideoCapture(path)
    while (frame := capture.read()[1]) is not None:
        small = cv2.resize(frame, (640, 360), interpolation=cv2.INTER_LINEAR)
        padded = cv2.copyMakeBorder(small, 140, 140, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
        planes = np.ascontiguousarray(padded[..., ::-1].transpose(2, 0, 1))
        yield torch.from_numpy(planes).to(device).float().div_(255)
    capture.release()


@contextmanager
def _files() -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        paths, data = [Path(folder, f"{number}.mp4") for number in range(_CLIPS)], long_clip()
        for path in paths:
            path.write_bytes(data)
        yield list(map(str, paths))


def _imported(processor: Any, device: str) -> vispipe.Pipeline:
    """An older release's live processor is refused over odd numbers of frames. Ours are even."""
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return vispipe.Pipeline.from_pretrained(folder, device, "f32", kind="video")


def _ours(
    processor: Any, paths: list[str], device: str, expected: list[Tensors], repeats: int
) -> float:
    """Return the clips a second of one call. Each call's output is checked afterwards."""
    times, batches = [], list[vispipe.Batch]()
    with _imported(processor, device) as pipe:
        pipe.warmup()
        for _ in range(repeats):
            times.append(once(lambda: batches.append(pipe(paths))))
            _check(batches.pop(), expected)
    return len(paths) / statistics.median(times)


def _check(batch: vispipe.Batch, expected: list[Tensors]) -> None:
    for name, actual in batch.torch().items():
        whole = torch.cat([result[name] for result in expected])
        require(torch.equal(actual.cpu(), whole), f"{name} differs from Hugging Face's")


def _peer(processor: Any, paths: list[str], device: str) -> tuple[float, list[Tensors]]:
    """Return the clips a second and the results, with a clip on each core. It is timed once."""

    def one(path: str) -> Any:
        torch.set_num_threads(1)  # the other clips have the other cores
        frames = _sampled(processor, path).to(device)
        with turn:
            return processor(frames, do_sample_frames=False, return_tensors="pt")

    # A GPU takes the clips in turn anyway, and all of them in f32 might not fit.
    turn = threading.Lock() if device == "cuda" else nullcontext()
    results, threads = list[Tensors](), torch.get_num_threads()
    with ThreadPoolExecutor(_CORES) as pool:
        seconds = once(lambda: results.extend(pool.map(one, paths)))
    torch.set_num_threads(threads)
    return len(paths) / seconds, results


def _sampled(processor: Any, path: str) -> Any:
    """Return the frames that the processor takes, as transformers' loaders get them.

    Every keyframe's run holds some, so all frames are decoded. Only those taken become RGB.
    """
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_count = 1
        metadata = VideoMetadata(stream.frames, float(stream.average_rate))
        places = {index: k for k, index in enumerate(processor.sample_frames(metadata).tolist())}
        frames = np.empty((len(places), stream.height, stream.width, 3), np.uint8)
        for index, frame in enumerate(container.decode(stream)):
            if index in places:
                frames[places[index]] = frame.to_ndarray(format="rgb24", threads=1)
    return torch.from_numpy(frames).permute(0, 3, 1, 2)
