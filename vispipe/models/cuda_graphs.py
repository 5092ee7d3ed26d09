"""Replays a model's kernels as CUDA graphs, for the batches on which its Python is the slow part.

A small model takes milliseconds of Python to launch its kernels, however few images it is given,
and a server's event loop needs the GIL meanwhile. A graph launches them all in one call.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from vispipe.models.libraries import cause_of
from vispipe.runtime.then.outputs import joined

# Takes a batch's tensors by name, and gives one tensor [images, ...].
Forward = Callable[[dict[str, Any]], Any]
_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)  # a batch is padded to the next of these
_FULL_SIZE = 64  # this fills a GPU, so a larger batch loses nothing by running in such parts
# Of the result's norm. A library may choose other kernels while it is being captured.
_TOLERANCE = 0.01
_TIMED_CALLS = 4
_log = logging.getLogger("vispipe")


class _Graph(NamedTuple):
    """The kernels for one size of batch, and the memory that they read and write."""

    graph: Any
    pixels: Any
    output: Any

    def run(self, pixels: Any) -> Any:
        count = len(pixels)
        self.pixels[:count] = pixels
        self.graph.replay()
        return self.output[:count].clone()  # all the graphs share their memory


class Replayed:
    """Works as `forward` does. Its calls must all be on one stream, and never two at once.

    The graphs are made in the first call, for the shape of its images.
    """

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._graphs: list[_Graph] | None = None

    def __call__(self, tensors: dict[str, Any]) -> Any:
        (name, pixels), *others = tensors.items()
        if others or not (pixels.is_cuda and pixels.is_floating_point()):
            return self._forward(tensors)
        if self._graphs is None:
            output = self._forward(tensors)
            self._graphs = _graphs_of(lambda given: self._forward({name: given}), pixels[:1])
            return output
        if not self._graphs or pixels.shape[1:] != self._graphs[0].pixels.shape[1:]:
            return self._forward(tensors)
        for graph in self._graphs:
            if len(pixels) <= len(graph.pixels):
                return graph.run(pixels)
        largest = len(self._graphs[-1].pixels)
        if largest < _FULL_SIZE:
            return self._forward(tensors)
        return joined([self({name: part}) for part in pixels.split(largest)])


def _graphs_of(forward: Callable[[Any], Any], example: Any) -> list[_Graph]:
    """Return a graph for each size that one runs sooner than Python runs an example [1, ...]."""
    import torch

    graphs = []
    stream = torch.cuda.Stream(example.device)
    stream.wait_stream(torch.cuda.current_stream(example.device))
    try:
        with torch.cuda.stream(stream):
            forward(example)  # the libraries set up their memory for this stream
            # A model that reads its own results could take another way for other images.
            with _refusing_waits():
                forward(example)
            python_seconds = _seconds_on_gpu(forward, example)  # the GPU waits for Python
            pool = torch.cuda.graph_pool_handle()
            for size in _SIZES:
                graph = _captured(forward, example.expand(size, *example.shape[1:]), pool)
                if _seconds_on_gpu(graph.run, graph.pixels) > python_seconds:
                    break
                graphs.append(graph)
    except Exception as error:  # the model's code may raise anything
        _log.info("the model runs without CUDA graphs, and so more slowly: %s", cause_of(error))
        graphs = []
    if graphs:
        _log.info("the model runs as CUDA graphs of up to %d images", len(graphs[-1].pixels))
    stream.synchronize()
    return graphs


def _captured(forward: Callable[[Any], Any], example: Any, pool: Any) -> _Graph:
    """Return the graph for a batch [images, ...], once it has passed a trial on noise."""
    import torch

    pixels = example.clone(memory_format=torch.contiguous_format)
    noise = torch.empty_like(pixels).uniform_(generator=torch.Generator(pixels.device))
    expected = forward(noise).float()
    kernels = torch.cuda.CUDAGraph()
    kernels.capture_begin(pool, capture_error_mode="thread_local")
    try:
        graph = _Graph(kernels, pixels, forward(pixels))
    finally:
        kernels.capture_end()
    if len(expected) != len(pixels):
        raise ValueError("it gives no entry for each row of its pixels")
    if not (graph.run(noise) - expected).norm() <= _TOLERANCE * expected.norm():
        raise ValueError("a graph of it gives another result")
    return graph


def _seconds_on_gpu(function: Callable[[Any], Any], pixels: Any) -> float:
    """Return the least time of some calls, by the GPU's clock, since others may be using it too."""
    import torch

    times = []
    for _ in range(_TIMED_CALLS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function(pixels)
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1000)
    return float(min(times))


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """Have torch raise where it would wait for the GPU, which would spoil a capture."""
    import torch

    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # it warns that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
