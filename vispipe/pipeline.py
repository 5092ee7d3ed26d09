"""The public entry point."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial, reduce
from typing import Any, Literal, Self

import numpy as np

from vispipe.backends import choice
from vispipe.backends.interface import Backend
from vispipe.backends.limits import Limits, seconds, whole_number
from vispipe.base import dtypes
from vispipe.base.errors import ConfigError, InputError, unknown
from vispipe.config import reader as configs
from vispipe.config.model import Config
from vispipe.decode import host
from vispipe.decode.image.synthetic import synthetic_jpeg
from vispipe.geometry.batch_layout import Sample
from vispipe.inputs.arrays import is_array
from vispipe.inputs.items import PATHS, Content, holds_its_items, items_of
from vispipe.inputs.masks import mask_of, masks_of_stream
from vispipe.inputs.rois import RoiArgument
from vispipe.inputs.video import VideoInput
from vispipe.plan.masks import MASKS
from vispipe.plan.plan import Plan
from vispipe.runtime import collate
from vispipe.runtime.batch import Batch, Decoded
from vispipe.runtime.call import mask_program
from vispipe.runtime.engine import Engine
from vispipe.runtime.intake import Intake, default_rois, take_all
from vispipe.runtime.prefetch import Prefetcher, chunks_of
from vispipe.runtime.serving.requests import Requests
from vispipe.runtime.shapes import shapes_of
from vispipe.runtime.shutdown import closed
from vispipe.runtime.then.step import Function
from vispipe.runtime.work import Work

OnError = Literal["raise", "skip"]
_WARM_FRAMES = 4
_WARM_SIZE = 64, 64


class Pipeline:
    """Runs the stages of a config on images, clips or tensors. Any number of threads may share one.

    `config` is a preset's name, a TOML file's path, or a mapping with such a file's content.
    `device` is "cpu", "cuda", "cuda:N", or "auto" for CUDA if it works and else the CPU;
    "wgpu" and "wgpu:N" are for other makes of GPU.
    `dtype` overrides the config's output type. The other arguments bound its memory, its
    threads and the merging of submitted requests; docs/python.md explains them.
    """

    def __init__(
        self,
        config: configs.ConfigSource | Config,
        device: str = "auto",
        dtype: Any = None,
        *,
        max_scratch_bytes: int = Limits.max_scratch_bytes,
        max_device_bytes: int | None = Limits.max_device_bytes,
        max_pinned_bytes: int = Limits.max_pinned_bytes,
        max_batch_size: int | None = Limits.max_batch_size,
        max_wait: float = Limits.max_wait,
        max_queue: int = Limits.max_queue,
        threads: int | None = Limits.threads,
    ) -> None:
        loaded = config if isinstance(config, Config) else configs.load(config)
        loaded = loaded.with_dtype(dtype)
        self._limits = Limits(
            max_scratch_bytes=max_scratch_bytes,
            max_device_bytes=max_device_bytes,
            max_pinned_bytes=max_pinned_bytes,
            max_batch_size=max_batch_size,
            max_wait=max_wait,
            max_queue=max_queue,
            threads=threads,
        )
        self._plan = Plan(loaded)
        self._functions: tuple[Function, ...] = ()
        self._wanted_device = str(device).lower()
        self._start(choice.choose(self._wanted_device, self._limits))
        self._closed = False

    def _start(self, backend: Backend) -> None:
        self._engine = Engine(self._plan, backend, self._limits, self._functions)
        self._process = os.getpid()
        self._requests = Requests(self._engine, self._limits)

    @classmethod
    def from_pretrained(
        cls,
        source: Any,
        device: str = "auto",
        dtype: Any = None,
        *,
        backend: Literal["torchvision", "pil"] = "torchvision",
        kind: Literal["image", "video"] = "image",
        revision: str | None = None,
        subfolder: str | None = None,
        input: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> Self:
        """Return the pipeline that equals a model's own preprocessing, as `vispipe import` does.

        `source` is a processor's or timm's JSON file, a model folder, or a Hugging Face model name,
        or else a live object: a processor, a timm model, or a torchvision, timm or open_clip
        transform. With `kind="video"` it is the model's video processor that is equalled. A keyword
        is one of the constructor's limits, or overrides a setting as in transformers.

        Orientation and alpha are treated as the source treats them. `input` has keys of a config's
        `[input]`, which replace the imported ones.
        """
        from vispipe import importers  # a process that has its config need not wait for these
        from vispipe.importers import comparison

        limit_names = list(asdict(Limits()))
        table = importers.convert(source, backend, keywords, limit_names, revision, subfolder, kind)
        overrides = {key: value for key, value in keywords.items() if key not in limit_names}
        on_cpu = partial(Pipeline, device="cpu", dtype="f32")
        table = comparison.checked(source, table, overrides, on_cpu)
        table = importers.with_input(table, {} if input is None else input)
        limits = {name: keywords[name] for name in limit_names if name in keywords}
        return cls(configs.load(table, name=importers.name_of(source)), device, dtype, **limits)

    def then(self, function: Callable[[Batch], Any]) -> Self:
        """Return a new pipeline whose outputs are a function's, such as a model's.

        The function takes a Batch of the good inputs. It gives an array or a list with an entry for
        each input or box, which is named "output", or else a mapping from names to those.
        """
        if not callable(function):
            raise ConfigError(f"`then` takes a function, not {type(function).__name__}")
        self._open()
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._functions = (*self._functions, function)
        other._start(choice.choose(self.device, self._limits))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), self._plan.config, self._wanted_device, **asdict(self._limits))
        return _unpickled, (make, self._functions)

    @property
    def device(self) -> str:
        """Where it runs: "cpu", "cuda:N" or "wgpu:N"."""
        return self._engine.backend.name

    def __call__(
        self,
        images: Any,
        inputs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
        stream: Any = None,
        *,
        out: Any = None,
        boxes: Any = None,
        transforms: Any = None,
        masks: Any = None,
    ) -> Batch:
        """Process one batch.

        `images` holds paths, bytes, files, PIL images or arrays. `inputs` gives the config's
        per-call tensors. With `on_error="skip"`, bad inputs go to `Batch.errors` and the rest
        succeed.

        The output is ready on `stream` (CuPy's or torch's; by default CuPy's current one).
        `out` is a buffer for the main output, or a mapping from outputs' names to buffers.

        With `boxes` (n x 4 for each image, as x0, y0, x1, y1) or `transforms` (n x 2 x 3 or
        n x 3 x 3, for a `warp` stage), each image gives n rows. `masks` has each image's labels,
        which go through its geometry and give the output "masks".
        """
        engine = self._open()
        skips = _skips(on_error)
        buffers = None if out is None else self._buffers(out, masks is not None)
        if masks is not None:
            self._check_masks()
        items = items_of(images, self._plan.config.input)
        work = take_all(self._plan, items, self._rois(boxes, transforms), masks)
        work.tensors = inputs
        work.out = buffers
        work.stream = stream
        work.skips_inputs = work.skips_rois = skips
        batch: Batch = engine.call(work)
        return batch

    def _buffers(self, out: Any, has_masks: bool) -> Mapping[str, Any]:
        output = self._plan.config.output
        buffers = out if isinstance(out, Mapping) else {output.name: out}
        names = [output.name, *output.extra, *([MASKS] if has_masks else [])]
        for name in buffers:
            if name not in names:
                raise InputError(str(unknown("output", name, names)), "out")
        return buffers

    def decode(self, images: Any, on_error: OnError = "raise", stream: Any = None) -> Decoded:
        """Return a list of upright u8 arrays of rows x columns x 3, on the pipeline's device.

        Of the config, only `[input]` applies. Kept samples have their own type and bands. The
        arrays have its `order` and `layout`, and a config with others refuses them. The arguments
        are those of a call, and the list has a Batch's `indices`, `errors`, `numpy`, `torch` and
        `jax`.
        """
        plan = self._plan
        kind = plan.config.input.kind
        if kind != "image":
            raise ConfigError(f'decode works on images, not on kind = "{kind}"')
        engine = self._open()
        skips = _skips(on_error)
        items = items_of(images, plan.config.input)
        if is_array(items):  # each image of a stack is copied by itself
            items = list(items)
        work = take_all(plan.bare, items, None)
        work.stream = stream
        work.skips_inputs = skips
        decoded: Decoded = engine.call(work, plan.bare, collate.decoded)
        return decoded

    def map(
        self,
        items: Iterable[Any],
        batch_size: int | None = None,
        on_error: OnError = "raise",
        *,
        inputs: Mapping[str, Any] | None = None,
        stream: Any = None,
        key: Callable[[Any], Any] | None = None,
        boxes: Any = None,
        transforms: Any = None,
        masks: Any = None,
    ) -> Iterator[Batch]:
        """Process any number of inputs, lazily and in order, loading the next batches meanwhile.

        Positions in `indices` and `errors`, and along a per-call tensor's batch axis, count from
        the start of `items`. A batch ends early where the output's shape changes. With `key`, the
        items are rows of any kind and `key(row)` is the input; `Batch.sources` has the rows.
        `boxes`, `transforms` and `masks` are iterables in step with them, or functions like `key`.
        Unless `batch_size` is given, a batch has 64 inputs, or 4 clips. A bad input raises once all
        those before it have been yielded, unless `on_error="skip"`.
        """
        policy = self._plan.config.input
        size = policy.batch_size if batch_size is None else batch_size
        size = whole_number("batch_size", size)
        skips = _skips(on_error)
        if isinstance(items, PATHS) and os.path.isdir(items):
            from vispipe.sources import search  # it brings the readers of archives and tables

            items = search.find([os.fspath(items)], policy.file_kind)
        if not (key is None or callable(key)):
            raise ConfigError(f"key must be a function, not {type(key).__name__}")
        items = items_of(items, policy)
        rois = self._rois(boxes, transforms)
        roi_series = rois.of_stream() if rois else None
        mask_series = None
        if masks is not None:
            self._check_masks()
            mask_series = masks_of_stream(masks)
        is_held = holds_its_items(items)
        intake = Intake(self._plan, not is_held, key, roi_series, mask_series)
        chunks = chunks_of(items, size)
        engine = self._open()
        return Prefetcher(engine, chunks, intake, skips, inputs, stream).batches()

    def submit(
        self,
        image: Any,
        timeout: float | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        boxes: Any = None,
        transforms: Any = None,
        masks: Any = None,
    ) -> Future[Batch]:
        """Queue one input, to share a batch with others. The result is a Batch of one.

        While the queue is full this waits, or raises `queue.Full` after `timeout` seconds.
        `inputs`, `boxes`, `transforms` and `masks` are this image's own.
        """
        self._open()
        if timeout is not None:
            if isinstance(timeout, int | float) and timeout < 0:  # as what is left of a deadline is
                timeout = 0
            timeout = seconds("timeout", timeout)
        rois = self._rois(boxes, transforms)
        mask = None
        if masks is not None:
            self._check_masks()
            is_listed = isinstance(masks, list | tuple) and len(masks) == 1
            mask = mask_of(masks[0] if is_listed else masks)
        return self._requests.submit(image, timeout, rois.of_one() if rois else None, mask, inputs)

    def warmup(self, dtype: Any = "f32") -> None:
        """Compile the kernels now. `dtype` is the type of the inputs, if tensors or kept samples.

        A function that was given to `then` is not called.
        """
        plan = self._plan
        engine = self._open()
        given = dtypes.named(dtype)
        programs = []
        for part in (plan, *plan.branches.values()):
            program = part.program(part.source_type(given))
            programs.append((program, program.shapes((program.source, part.shape))))
        for extra in plan.extras.values():
            if extra.name == "pixel_mask":
                program = mask_program(extra.dtype)
                programs.append((program, program.shapes()))
        with engine.guard, engine.backend.active():
            engine.backend.warmup(plan, programs)
        if plan.is_image and not plan.passed:
            # The first launch of each kernel and the first allocations are slow too.
            content: Content = synthetic_jpeg()
            if plan.keeps_samples:
                content = host.as_input(np.zeros((*_WARM_SIZE, plan.example_bands), given))
            if plan.is_video:
                content = VideoInput(
                    "images", [content] * _WARM_FRAMES, Sample.of_all(_WARM_FRAMES)
                )
            engine.run(Work([None], [content], default_rois(plan, 1), skips_inputs=True))

    def stats(self) -> dict[str, Any]:
        """Return the counts so far, the queue and memory now, and recent latencies."""
        backend = self._engine.backend
        depth = self._requests.batcher.queues.depth
        with backend.active():
            return self._engine.counters.summary() | {"queue_depth": depth} | backend.memory()

    def shapes(
        self, images: Any, *, boxes: Any = None, transforms: Any = None
    ) -> list[dict[str, Any]]:
        """Return what each image would give in a batch of its own, from its header alone.

        Each entry has the `shapes` of the outputs by name, and `tokens`: the patches after any
        merging, or the tiles, or else None. A clip's also has `clip`, as in `Batch.clips`. `boxes`
        and `transforms` are those of a call. A bad input raises InputError.
        """
        plan = self._plan
        if not plan.is_image:
            raise ConfigError('shapes works on images and clips, not on kind = "tensor"')
        items = items_of(images, plan.config.input)
        return list(shapes_of(plan, items, self._rois(boxes, transforms)))

    def _rois(self, boxes: Any, transforms: Any) -> RoiArgument | None:
        if transforms is None:
            if boxes is None:
                return None
            if not self._plan.is_image:
                raise ConfigError('`boxes` works on images and clips, not on kind = "tensor"')
            return RoiArgument("boxes", boxes)
        if boxes is not None:
            raise ConfigError("give `boxes` or `transforms`, not both")
        if not self._plan.collation.geometry.warp:
            raise ConfigError("`transforms` needs a config whose first stage is `warp`")
        return RoiArgument("transforms", transforms)

    def _check_masks(self) -> Plan:
        """Return the plan for masks, or raise ConfigError if the config takes none."""
        return self._plan.masks

    def _open(self) -> Engine:
        if self._closed:
            raise closed()
        if self._process != os.getpid():
            # Threads do not survive a fork, so the child starts its own.
            self._start(choice.after_fork(self.device, self._limits))
        return self._engine

    def close(self) -> None:
        """Finish the work that has begun, then release threads and memory. Results stay valid."""
        self._closed = True
        if self._process != os.getpid():
            return
        engine = self._engine
        batcher = self._requests.batcher
        engine.prefetching.cancel()
        batcher.close()
        # A thread cannot wait for its own work, and a generator may be finalised on any thread.
        is_finaliser = isinstance(sys.exception(), GeneratorExit)
        if not (is_finaliser or engine.guard.is_inside() or batcher.is_serving()):
            batcher.join()
            engine.guard.wait()
            engine.backend.workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


# Jobs, integrations and tools reach into a pipeline through these two functions alone.


def plan_of(pipe: Pipeline) -> Plan:
    """Return a pipeline's compiled config."""
    return pipe._plan


def map_chunks(pipe: Pipeline, chunks: Iterable[list[object]]) -> Generator[Batch, None, None]:
    """Work as `map` does when it skips, on batches that the caller has cut. None may be empty."""
    intake = Intake(pipe._plan, are_borrowed=False)
    return Prefetcher(pipe._open(), iter(chunks), intake, skips=True).batches()


def _unpickled(make: Callable[[], Pipeline], functions: Iterable[Function]) -> Pipeline:
    return reduce(Pipeline.then, functions, make())


def _skips(on_error: str) -> bool:
    if on_error not in ("raise", "skip"):
        raise unknown("on_error", on_error, ("raise", "skip"))
    return on_error == "skip"
