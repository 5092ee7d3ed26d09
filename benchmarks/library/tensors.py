"""Value stages on large tensors, beside the GPU's copy speed, torch.compile and cuBLAS."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import vispipe
from benchmarks.measure import Row, kernel_seconds, queued, require

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
ROWS, COLUMNS = 32768, 16384  # 1 GiB of bf16
CHAIN = [
    {"op": "cast", "to": "bf16"},
    {"op": "normalize", "divisor": 255, "mean": MEAN, "std": STD},
    {"op": "clip", "min": "low", "max": 2.5},
    {"op": "select", "mask": "keep", "else": 0.0},
    {"op": "gelu"},
]
CHAIN_TENSORS: dict[str, Any] = {"low": {"axes": ["column"]}, "keep": {"axes": ["row", "column"]}}
ACTIVATIONS: list[tuple[dict[str, Any], Callable[[torch.Tensor], torch.Tensor]]] = [
    ({"op": "relu"}, torch.relu),
    ({"op": "leaky_relu"}, functional.leaky_relu),
    ({"op": "hard_sigmoid", "alpha": 1 / 6}, functional.hardsigmoid),
    ({"op": "hard_swish"}, functional.hardswish),
    ({"op": "sigmoid"}, torch.sigmoid),
    ({"op": "tanh"}, torch.tanh),
    ({"op": "silu"}, functional.silu),
    ({"op": "softplus"}, functional.softplus),
    ({"op": "gelu"}, functional.gelu),
    ({"op": "gelu", "approximate": "tanh"}, partial(functional.gelu, approximate="tanh")),
    *(({"op": name}, getattr(torch, name)) for name in ("exp", "log", "sqrt", "sin", "cos")),
]


def _pipeline(
    stages: list[dict[str, Any]], dtype: str = "bf16", **tensors: Any
) -> vispipe.Pipeline:
    matrix = {"kind": "tensor", "axes": ["row", "column"]}
    return vispipe.Pipeline({"stages": stages, "input": matrix, "tensors": tensors}, "cuda", dtype)


def _first(batch: vispipe.Batch) -> torch.Tensor:
    return torch.as_tensor(batch.torch()["pixel_values"][0])


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _copy_rate() -> float:
    source = _random(ROWS, COLUMNS)
    return 2 * source.nbytes / queued(partial(torch.empty_like(source).copy_, source)) / 1e9


def chain(folder: Path) -> Iterator[Row]:
    torch.manual_seed(0)
    images = torch.randint(0, 256, (64, 1024, 1024, 3), device="cuda", dtype=torch.uint8)
    low, keep = torch.linspace(-2, -1, 1024).cuda(), torch.rand(1024, 1024).cuda() < 0.8
    mean, std = torch.tensor(MEAN).cuda(), torch.tensor(STD).cuda()

    def eager(x: torch.Tensor) -> torch.Tensor:
        x = (x.to(torch.bfloat16).float() / 255 - mean) / std
        x = torch.where(keep[:, :, None], torch.maximum(x, low[:, None]).clamp(max=2.5), 0)
        return functional.gelu(x).to(torch.bfloat16)

    declared = CHAIN_TENSORS
    stored = {
        name: declared[name] | {"values": tensor.cpu().numpy()}
        for name, tensor in {"low": low, "keep": keep}.items()
    }
    config = {"stages": CHAIN, "output": {"layout": "hwc"}}
    exact = vispipe.Pipeline(config | {"tensors": stored}, "cpu")(images[:1]).torch()[
        "pixel_values"
    ]
    require(torch.allclose(exact, eager(images[:1]).cpu(), 2**-7, 1e-6), "the chain is not torch's")
    seconds = {}
    for name, tensors, inputs in [
        ("chain", stored, {}),
        ("chain, mask passed with each call", stored | {"keep": declared["keep"]}, {"keep": keep}),
        ("chain, bounds passed too", declared, {"keep": keep, "low": low.cpu()}),
    ]:
        call = partial(vispipe.Pipeline(config | {"tensors": tensors}, "cuda"), images, inputs)
        require(torch.equal(call().torch()["pixel_values"][:1].cpu(), exact), name)
        seconds[name] = queued(call), kernel_seconds(call)["map"]
    yield Row(
        "chain", "GB/s", 3 * images.nbytes / seconds["chain"][0] / 1e9, "device copy", _copy_rate()
    )
    # Last, since its compile workers keep the CPU busy for a while.
    compiled = 1000 * queued(partial(torch.compile(eager), images))
    for name, (whole, alone) in seconds.items():
        yield Row(name, "ms", 1000 * whole, "torch.compile", compiled)
        yield Row(f"{name}, its kernel alone", "ms", 1000 * alone, "torch.compile", compiled)


def single_stages(folder: Path) -> Iterator[Row]:
    torch.manual_seed(0)
    copy, x, y = _copy_rate(), _random(ROWS, COLUMNS), _random(ROWS, COLUMNS)
    mask, low = y > 0, -_random(COLUMNS).abs()
    bounds = {"axes": ["column"], "values": low.float().cpu().numpy(), "dtype": "bf16"}
    passed = {"axes": ["row", "column"]}
    cases: list[
        tuple[str, vispipe.Pipeline, dict[str, torch.Tensor], Callable[[], torch.Tensor]]
    ] = [
        (
            "clip, scalars",
            _pipeline([{"op": "clip", "min": -1, "max": 1}]),
            {},
            lambda: x.clamp(-1, 1),
        ),
        (
            "clip, per column",
            _pipeline([{"op": "clip", "min": "low", "max": 1}], low=bounds),
            {},
            lambda: torch.maximum(x, low).clamp(max=1),
        ),
        (
            "select",
            _pipeline([{"op": "select", "mask": "m", "else": "y"}], m=passed, y=passed),
            {"m": mask, "y": y},
            lambda: torch.where(mask, x, y),
        ),
        ("cast to f32", _pipeline([{"op": "cast", "to": "f32"}], "f32"), {}, x.float),
        ("cast to f16", _pipeline([{"op": "cast", "to": "f16"}], "f16"), {}, x.half),
        ("add a scalar", _pipeline([{"op": "add", "other": 1.5}]), {}, lambda: x + 1.5),
        (
            "add a tensor",
            _pipeline([{"op": "add", "other": "y"}], y=passed),
            {"y": y},
            lambda: x + y,
        ),
    ]
    for name, pipe, inputs, expected in cases:
        result = _first(pipe([x], inputs))
        require(torch.equal(result, expected()), name)
        moved = sum(tensor.nbytes for tensor in (x, result, *inputs.values()))
        rate = moved / queued(partial(pipe, [x], inputs)) / 1e9
        yield Row(name, "GB/s", rate, "device copy", copy)
    pipe = _pipeline([{"op": "transpose", "axes": ["column", "row"]}])
    require(torch.equal(_first(pipe([x])), x.T), "transpose")
    ours, theirs = queued(partial(pipe, [x])), queued(x.T.contiguous)
    yield Row("transpose", "ms", 1000 * ours, "torch", 1000 * theirs)
    yield from _activations(x, copy)


def _activations(x: torch.Tensor, copy: float) -> Iterator[Row]:
    for stage, peer in ACTIVATIONS:
        pipe, name = _pipeline([stage]), ", ".join(map(str, stage.values()))
        require(torch.allclose(_first(pipe([x])), peer(x), 2**-7, 1e-6, equal_nan=True), name)
        ours = queued(partial(pipe, [x]))
        yield Row(name, "ms", 1000 * ours, "torch", 1000 * queued(partial(peer, x)))
        yield Row(name, "GB/s", 2 * x.nbytes / ours / 1e9, "device copy", copy)


def reductions(folder: Path) -> Iterator[Row]:
    torch.manual_seed(0)
    x = _random(ROWS, COLUMNS)
    peers: dict[str, Callable[..., torch.Tensor]] = {
        "sum": partial(x.sum, dtype=torch.float32),
        "mean": partial(x.mean, dtype=torch.float32),
        "min": x.amin,
        "max": x.amax,
        "norm": partial(torch.linalg.vector_norm, x, dtype=torch.float32),
    }
    for op, peer in peers.items():
        for over, dim in [(["column"], (1,)), (["row"], (0,)), (["row", "column"], (0, 1))]:
            pipe, name = (
                _pipeline([{"op": op, "over": over}], "f32"),
                f"{op} over {', '.join(over)}",
            )
            error = 1e-6 if op == "mean" else 1e-2
            require(torch.allclose(_first(pipe([x])), peer(dim=dim).float(), 1e-4, error), name)
            ours, theirs = queued(partial(pipe, [x])), queued(partial(peer, dim=dim))
            yield Row(name, "ms", 1000 * ours, "torch", 1000 * theirs)

    m, k, n = 65536, 768, 1024
    left, right = _random(m, k).float(), np.random.default_rng(0).normal(size=(k, n)).astype("f4")
    matrix, on_device = (
        {"axes": ["column", "feature"], "values": right},
        torch.from_numpy(right).cuda(),
    )
    pipe = _pipeline([{"op": "matmul", "other": "w", "axis": "column"}], "f32", w=matrix)
    require(torch.allclose(_first(pipe([left])), left @ on_device, 1e-4, 1e-3), "matmul")
    work, name = 2 * m * k * n / 1e12, f"matmul {m}x{k}x{n}"
    cublas = work / queued(partial(torch.matmul, left, on_device))
    yield Row(name, "TFLOP/s", work / queued(partial(pipe, [left])), "cuBLAS f32", cublas)
    alone = work / kernel_seconds(partial(pipe, [left]))["matmul"]
    yield Row(f"{name}, its kernel alone", "TFLOP/s", alone, "cuBLAS f32", cublas)
