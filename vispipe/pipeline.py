"""The public entry point."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from typing import Any, Literal, Self

from vispipe.backends import choice
from vispipe.backends.interface import Backend
from vispipe.backends.limits import Limits, seconds, whole_number
from vispipe.base import dtypes
from vispipe.base.errors import ConfigError, InputError, unknown
from vispipe.config import reader as configs
from vispipe.config.model import Config
from vispipe.decode.excerpts import Argument
from vispipe.decode.footage import Footage
from vispipe.decode.inputs import PATHS, Content, items_of, name_of
from vispipe.decode.probe import upright_size
from vispipe.decode.synthetic import synthetic_jpeg
from vispipe.geometry.arrangement import Sample
from vispipe.plan.plan import Plan
from vispipe.runtime import clips
from vispipe.runtime.ahead import Stream, chunks_of
from vispipe.runtime.batch import Batch
from vispipe.runtime.call import output_shape
from vispipe.runtime.decoded import Decoded
from vispipe.runtime.engine import Engine
from vispipe.runtime.gate import closed
from vispipe.runtime.requests import Requests
from vispipe.runtime.rows import extra_shapes, mask_program

OnError = Literal["raise", "skip"]
_WARM_FRAMES = 4


class Pipeline:
    """Runs the stages of a config on images, clips or tensors. Any number of threads may share one.

    `config` is a preset's name, a TOML file's path, or a mapping with such a file's content.
    `device` is "cpu", "cuda", "cuda:N", or "auto" for CUDA if it works and else the CPU;
    "wgpu" and "wgpu:N" are for other makes of GPU.
    `dtype` overrides the config's output type. The other arguments bound its memory, its
    threads and the merging of submitted requests; docs/services.md explains them.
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
        self._plan, self._wanted = Plan(loaded), str(device).lower()
        self._start(choice.choose(self._wanted, self._limits))
        self._closed = False

    def _start(self, backend: Backend) -> None:
        self._engine, self._process = Engine(self._plan, backend), os.getpid()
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

        names = list(asdict(Limits()))
        table = importers.convert(source, backend, keywords, names, revision, subfolder, kind)
        table = importers.with_input(table, {} if input is None else input)
        limits = {name: keywords[name] for name in names if name in keywords}
        return cls(configs.load(table, name=importers.name_of(source)), device, dtype, **limits)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **asdict(self._limits)), (self._plan.config, self._wanted)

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
    ) -> Batch:
        """Process one batch.

        `images` holds paths, bytes, files, PIL images or arrays. `inputs` gives the config's
        per-call tensors. With `on_error="skip"`, bad inputs go to `Batch.errors` and the rest
        succeed.

        The output is ready on `stream` (CuPy's or torch's; by default CuPy's current one).
        `out` is a buffer for the main output, or a mapping from outputs' names to buffers.

        With `boxes` (n x 4 for each image, as x0, y0, x1, y1) or `transforms` (n x 2 x 3 or
        n x 3 x 3, for a `warp` stage), each image gives n rows.
        """
        output, items = self._plan.config.output, items_of(images, self._plan.config.input)
        buffers = {} if out is None else out if isinstance(out, Mapping) else {output.name: out}
        for name in buffers:
            if name != output.name and name not in output.extra:
                raise InputError(str(unknown("output", name, [output.name, *output.extra])), "out")
        excerpts = self._excerpts(boxes, transforms)
        return self._open().call(items, inputs, _skips(on_error), stream, buffers, excerpts)

    def decode(self, images: Any, on_error: OnError = "raise", stream: Any = None) -> Decoded:
        """Return a list of upright u8 arrays of rows x columns x 3, on the pipeline's device.

        Of the config, only `[input]` applies. The arguments are those of a call, and the list has
        a Batch's `indices`, `errors`, `numpy`, `torch` and `jax`.
        """
        self._need_images("decode")
        items = items_of(images, self._plan.config.input)
        return self._open().decode(items, _skips(on_error), stream)

    def map(
        self,
        items: Iterable[Any],
        batch_size: int | None = None,
        on_error: OnError = "skip",
        *,
        inputs: Mapping[str, Any] | None = None,
        stream: Any = None,
        key: Callable[[Any], Any] | None = None,
        boxes: Any = None,
        transforms: Any = None,
    ) -> Iterator[Batch]:
        """Process any number of inputs, lazily and in order, loading the next batches meanwhile.

        Positions in `indices` and `errors`, and along a per-call tensor's batch axis, count from
        the start of `items`. A batch ends early where the output's shape changes. With `key`, the
        items are rows of any kind and `key(row)` is the input; `Batch.sources` has the rows.
        `boxes` and `transforms` are iterables in step with the items, or functions like `key`.
        Unless `batch_size` is given, a batch has 64 inputs, or 4 clips.
        """
        policy = self._plan.config.input
        size = policy.batch_size if batch_size is None else batch_size
        size, skip = whole_number("batch_size", size), _skips(on_error)
        if isinstance(items, PATHS) and os.path.isdir(items):
            from vispipe.sources import search  # it brings the readers of archives and tables

            items = search.find([os.fspath(items)], policy.kind)
        if not (key is None or callable(key)):
            raise ConfigError(f"key must be a function, not {type(key).__name__}")
        chunks = chunks_of(items_of(items, policy), size)
        excerpts = self._excerpts(boxes, transforms)
        series = excerpts.of_stream() if excerpts else None
        return Stream(self._open(), chunks, stream, inputs, key, series).batches(skip)

    def _map_chunks(self, chunks: Iterable[list[Any]]) -> Generator[Batch, None, None]:
        """Work as `map` does, on batches that the caller has cut. None may be empty."""
        return Stream(self._open(), iter(chunks)).batches(skip=True)

    def submit(
        self, image: Any, timeout: float | None = None, *, boxes: Any = None, transforms: Any = None
    ) -> Future[Batch]:
        """Queue one input, to share a batch with others. The result is a Batch of one.

        While the queue is full this waits, or raises `queue.Full` after `timeout` seconds.
        `boxes` and `transforms` are this image's own.
        """
        self._open()
        if timeout is not None:  # what is left of a deadline may be negative
            timeout = 0 if isinstance(timeout, int | float) and timeout < 0 else timeout
            timeout = seconds("timeout", timeout)
        excerpts = self._excerpts(boxes, transforms)
        return self._requests.submit(image, timeout, excerpts.of_one() if excerpts else None)

    def warmup(self, dtype: Any = "f32") -> None:
        """Compile the kernels now. `dtype` is the type of the inputs, if they are tensors."""
        plan, engine = self._plan, self._open()
        program = plan.example if plan.is_image else plan.program(dtypes.named(dtype))
        programs = [(program, program.shapes((program.source, plan.shape)))]
        for own in plan.branches.values():
            programs.append((own.example, own.example.shapes((own.example.source, own.shape))))
        for extra in plan.extras.values():
            if extra.name == "pixel_mask":
                programs.append((mask := mask_program(extra.dtype), mask.shapes()))
        with engine.gate, engine.backend.active():
            engine.backend.warmup(plan, programs)
        if plan.is_image and not plan.passed:
            # The first launch of each kernel and the first allocations are slow too.
            content: Content = synthetic_jpeg()
            if plan.is_video:
                content = Footage("images", [content] * _WARM_FRAMES, Sample.of_all(_WARM_FRAMES))
            engine.batch([None], [content], None, True, None, {})

    def stats(self) -> dict[str, Any]:
        """Return the counts so far, the queue and memory now, and recent latencies."""
        backend, depth = self._engine.backend, self._requests.batcher.depth
        with backend.active():
            return self._engine.counters.summary() | {"queue_depth": depth} | backend.memory()

    def shapes(self, images: Any) -> list[dict[str, Any]]:
        """Return what each image would give in a batch of its own, from its header alone.

        Each entry has the `shapes` of the outputs by name, and `tokens`: the patches after any
        merging, or the tiles, or else None. A clip's also has `clip`, as in `Batch.clips`. A bad
        input raises InputError.
        """
        plan, found = self._plan, list[dict[str, Any]]()
        if not plan.is_image:
            raise ConfigError('shapes works on images and clips, not on kind = "tensor"')
        program, output = plan.example, plan.config.output
        for position, item in enumerate(items_of(images, plan.config.input)):
            try:
                if plan.is_video:
                    _, batch = clips.examined(plan, item)
                else:
                    batch = plan.framing.alone(*upright_size(item, plan.config.input))
                shapes = program.shapes((program.source, (1, *plan.framing.form(batch.size)[1])))
            except InputError as error:
                raise error.named(name_of(item, position)) from None
            own = {output.name: output_shape(program, shapes, batch)}
            own |= extra_shapes(plan.extras, batch)
            tokens = int(batch.counts.sum()) // batch.merge**2 if plan.framing.piece else None
            found.append({"shapes": own, "tokens": tokens})
            if batch.clips:
                found[-1]["clip"] = batch.clips[0]
        return found

    def _need_images(self, name: str) -> None:
        if (kind := self._plan.config.input.kind) != "image":
            raise ConfigError(f'{name} works on images, not on kind = "{kind}"')

    def _excerpts(self, boxes: Any, transforms: Any) -> Argument | None:
        if transforms is None:
            if boxes is None:
                return None
            self._need_images("`boxes`")
            return Argument("boxes", boxes)
        if boxes is not None:
            raise ConfigError("give `boxes` or `transforms`, not both")
        if not self._plan.framing.geometry.warp:
            raise ConfigError("`transforms` needs a config whose first stage is `warp`")
        return Argument("transforms", transforms)

    def _open(self) -> Engine:
        if self._closed:
            raise closed()
        if self._process != os.getpid():
            # Threads do not survive a fork, so the child starts its own.
            self._start(choice.after_fork(self.device, self._limits))
        return self._engine

    def close(self) -> None:
        """Finish the work that has begun, then release threads and memory. Results stay valid."""
        self._closed, engine, batcher = True, self._engine, self._requests.batcher
        if self._process != os.getpid():
            return
        batcher.close()
        # A thread cannot wait for its own work, and a generator may be finalised on any thread.
        is_finaliser = isinstance(sys.exception(), GeneratorExit)
        if not (is_finaliser or engine.gate.is_inside() or batcher.is_serving()):
            batcher.join()
            engine.gate.wait()
            engine.backend.workers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _skips(on_error: str) -> bool:
    if on_error not in ("raise", "skip"):
        raise unknown("on_error", on_error, ("raise", "skip"))
    return on_error == "skip"
