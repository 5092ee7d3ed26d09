"""The public entry point."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

from PIL import Image

from vispipe import config as configs
from vispipe import dtypes, importers
from vispipe.assemble import Assembly
from vispipe.backend import Backend, Run, attempt
from vispipe.batch import Batch
from vispipe.call import Call
from vispipe.cuda import driver
from vispipe.cuda.backend import CudaBackend
from vispipe.decode import arrays, sources
from vispipe.decode.headers import upright_size
from vispipe.errors import ConfigError, DeviceError, Error, InputError, unknown
from vispipe.host.backend import HostBackend
from vispipe.plan import Plan
from vispipe.rows import extra_shape
from vispipe.timings import Timings

_log = logging.getLogger("vispipe")
DEFAULT_SCRATCH_BYTES = 2 << 30
OnError = Literal["raise", "skip"]
# Batches that `map` loads at once: while one is on the GPU, the CPU prepares the other.
_AHEAD = 2


class _Loading(NamedTuple):
    run: Run
    items: list[Any]
    timings: Timings
    loaded: Future[list[Any]]


class Pipeline:
    """Runs the stages of a config on batches of images or tensors.

    `config` is a preset's name, a TOML file's path, or a mapping with such a file's content.
    `device` is "cpu", "cuda", "cuda:N", or "auto" for the GPU if it works and else the CPU.
    `dtype` overrides the config's output type. `max_scratch_bytes` bounds the GPU memory that
    decoding and resizing use for one batch; a batch that needs more is done in parts.
    """

    def __init__(
        self,
        config: configs.ConfigSource | configs.Config,
        device: str = "auto",
        dtype: Any = None,
        *,
        max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    ) -> None:
        loaded = config if isinstance(config, configs.Config) else configs.load(config)
        if dtype is not None:
            word = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
            output = replace(loaded.output, dtype=dtypes.NAMES[dtypes.parse(word)])
            loaded = replace(loaded, output=output)
        if max_scratch_bytes <= 0:
            raise ConfigError(f"max_scratch_bytes must be positive, not {max_scratch_bytes}")
        self._plan = Plan(loaded)
        self._backend = _choose(self._plan, str(device).lower(), max_scratch_bytes)
        self._closed = False

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        device: str = "auto",
        dtype: Any = None,
        *,
        backend: Literal["torchvision", "pil"] = "torchvision",
        max_scratch_bytes: int = DEFAULT_SCRATCH_BYTES,
    ) -> Self:
        """The pipeline that equals a model's own preprocessing, as `vispipe import` writes it.

        `source` is a processor's or timm's JSON file, a model folder, or a Hugging Face model name.
        """
        config = configs.load(importers.convert(source, backend), name=os.fspath(source))
        return cls(config, device, dtype, max_scratch_bytes=max_scratch_bytes)

    @property
    def device(self) -> str:
        """Where it runs: "cpu" or "cuda:N"."""
        return self._backend.name

    def __call__(
        self,
        images: Any,
        inputs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
        stream: Any = None,
    ) -> Batch:
        """Process one batch.

        `images` holds paths, bytes, PIL images or arrays. `inputs` gives the config's per-call
        tensors. With `on_error="skip"`, bad inputs go to `Batch.errors` and the rest succeed.
        The output is ready on `stream` (CuPy's or torch's; by default CuPy's current one).
        """
        skip, timings = _skips(on_error), Timings()
        if (batch := self._stack(images, inputs, stream, timings)) is not None:
            return batch
        items = list(self._items(images))
        run = self._begin(items, timings, stream, ahead=False)
        try:
            call = Call(self._plan, run, inputs, len(items), complete=True)
            return Assembly(call, items, run.load(), timings, skip).single()
        finally:
            run.close()

    def _stack(
        self, array: Any, inputs: Mapping[str, Any] | None, stream: Any, timings: Timings
    ) -> Batch | None:
        """An array of inputs that need no geometry is done whole, at no cost for each row."""
        plan = self._plan
        if (
            plan.framing.geometry
            or plan.framing.kind
            or plan.config.output.extra
            or not arrays.is_array(array)
        ):
            return None
        count, *shape = getattr(array, "shape", None) or (0,)
        if (
            count == 0
            or len(shape) != len(plan.config.input.item_axes)
            or len(shape) == len(plan.axes)
        ):
            return None
        run = self._begin([], timings, stream, ahead=False)
        try:
            call, tensor = Call(plan, run, inputs, count, complete=True), attempt(run.adopt, array)
            if isinstance(tensor, InputError) or not plan.takes_as_is(
                tensor.dtype, tensor.shape[1:]
            ):
                return None
            form, name = (tensor.dtype, tensor.shape[1:]), plan.config.output.name
            if call.mismatch(form):
                return None
            result, splits = call.execute(tensor, form, range(count), timings), range(count + 1)
            rows = {name: list(itertools.pairwise(splits))}
            return Batch({name: result}, rows, list(range(count)), {}, timings)
        finally:
            run.close()

    def map(
        self,
        items: Iterable[Any],
        batch_size: int = 64,
        on_error: OnError = "skip",
        *,
        inputs: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> Iterator[Batch]:
        """Process any number of inputs, lazily and in order, loading the next batches meanwhile.

        Positions in `indices` and `errors`, and along a per-call tensor's batch axis, count from
        the start of `items`. A batch ends early where the output's shape changes.
        """
        if batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {batch_size}")
        return self._map(iter(self._items(items)), batch_size, _skips(on_error), inputs, stream)

    def _map(
        self,
        items: Iterator[Any],
        size: int,
        skip: bool,
        inputs: Mapping[str, Any] | None,
        stream: Any,
    ) -> Iterator[Batch]:
        queue: deque[_Loading] = deque()
        first = 0
        with ThreadPoolExecutor(_AHEAD, thread_name_prefix="vispipe-map") as loaders:
            try:
                while True:
                    while len(queue) <= _AHEAD and (chunk := list(itertools.islice(items, size))):
                        timings = Timings()
                        run = self._begin(chunk, timings, stream, ahead=True)
                        queue.append(_Loading(run, chunk, timings, loaders.submit(run.load)))
                    if not queue:
                        return
                    run, chunk, timings, future = queue[0]
                    loaded = future.result()
                    call = Call(self._plan, run, inputs, first + len(chunk), complete=False)
                    yield from Assembly(call, chunk, loaded, timings, skip, first).split()
                    queue.popleft().run.close()
                    first += len(chunk)
            finally:
                wait([entry.loaded for entry in queue if not entry.loaded.cancel()])
                for entry in queue:
                    entry.run.close()

    def shapes(self, images: Any) -> list[dict[str, Any]]:
        """What each image would give in a batch of its own, from its header alone.

        Each entry has the `shapes` of the outputs by name, and `tokens`: the patches after any
        merging, or the tiles, or else None. A bad image raises InputError.
        """
        plan, found = self._plan, []
        if not plan.is_image:
            raise ConfigError('shapes works on images, not on kind = "tensor"')
        program, output = plan.example, plan.config.output
        for position, item in enumerate(self._items(images)):
            try:
                facts = plan.framing.facts([plan.cut(*upright_size(item, plan.config.input))])
                shapes = program.shapes((program.source, (1, *facts.size, 3)))
            except InputError as error:
                raise InputError(error.cause, sources.name_of(item, position)) from None
            own = {output.name: Call.output_shape(program, shapes, facts)}
            own |= {name: extra_shape(kind, facts) for name, kind in output.extra.items()}
            counted = plan.framing.kind in ("patches", "tiles")
            tokens = int(facts.counts[0]) // facts.merge**2 if counted else None
            found.append({"shapes": own, "tokens": tokens})
        return found

    def _items(self, given: Any) -> Iterable[Any]:
        """A lone input is a batch of one; an array with one axis more than an input is a stack."""
        if isinstance(given, (*sources.PATHS, *sources.BUFFERS, Image.Image)):
            return [given]
        rank = len(self._plan.config.input.item_axes)
        if arrays.is_array(given) and len(getattr(given, "shape", ())) <= rank:
            return [given]
        if not isinstance(given, Iterable):
            raise InputError(f"expected a sequence of inputs, not {type(given).__name__}")
        return given

    def _begin(self, items: list[Any], timings: Timings, stream: Any, ahead: bool) -> Run:
        if self._closed:
            raise Error("the pipeline is closed")
        return self._backend.begin(items, timings, stream, ahead)

    def close(self) -> None:
        """Release the threads and the GPU's scratch memory. Earlier results stay valid."""
        self._closed = True
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


def _skips(on_error: str) -> bool:
    if on_error not in ("raise", "skip"):
        raise unknown("on_error", on_error, ("raise", "skip"))
    return on_error == "skip"


def _choose(plan: Plan, device: str, max_scratch_bytes: int) -> Backend:
    kind, _, number = device.partition(":")
    if device == "cpu":
        return HostBackend(plan)
    if device not in ("auto", "cuda") and not (kind == "cuda" and number.isdecimal()):
        raise unknown("device", device, ("auto", "cpu", "cuda", "cuda:N"))
    try:
        backend = CudaBackend(
            plan, driver.connect(int(number) if number else None), max_scratch_bytes
        )
    except DeviceError as error:
        if device != "auto":
            raise
        level = logging.WARNING if driver.installed_cuda() else logging.INFO
        _log.log(level, "running on the CPU: %s", error)
        return HostBackend(plan)
    _log.info("running on %s", backend.name)
    return backend
