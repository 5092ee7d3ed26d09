"""NVRTC needs no GPU, so every kernel is built for every generation of GPU."""

import os

import pytest
from support import tensor_config

import vispipe
from vispipe.backends.cuda import compiler, decoders, resample, resized, samples
from vispipe.backends.cuda.program import execute
from vispipe.base import resources
from vispipe.base.dtypes import TYPES
from vispipe.config import reader as config
from vispipe.plan.plan import Plan
from vispipe.stages import STAGES, StageKind

ARCHITECTURES = [compiler.OLDEST_ARCHITECTURE, 75, 80, 90, 100]
if "VISPIPE_ARCHITECTURES" in os.environ:  # each takes most of a minute
    ARCHITECTURES = list(map(int, os.environ["VISPIPE_ARCHITECTURES"].split()))


@pytest.fixture(autouse=True)
def nvrtc():
    required = os.environ.get("VISPIPE_REQUIRE_NVRTC")
    try:
        major, _ = compiler.nvrtc_version()
    except vispipe.DeviceError:
        if required:
            raise
        pytest.skip("needs NVRTC: install the extra cuda12 or cuda13")
    assert str(major) == (required or str(major))


def generated_sources(presets):
    plans = [Plan(config.load(name)) for name in presets]
    programs = [(plan.example, plan.example_bands if plan.keeps_samples else 3) for plan in plans]
    functions = [
        {"op": name} for name, stage in STAGES.items() if stage.kind is StageKind.POINTWISE
    ]
    casts = [{"op": "cast", "to": name} for name in TYPES]
    for stages, dtype in [
        (functions, "f16"),
        (casts + casts[::-1], "f64"),
        ([{"op": "max"}], "i64"),
    ]:
        table = {"stages": stages, "input": {"kind": "tensor", "axes": ["column"]}}
        programs.append((Plan(config.load(table)).program(TYPES[dtype]), None))
    for stage in ({"op": "tanh"}, {"op": "transpose", "axes": ["column", "row"]}):
        plan = Plan(config.load(tensor_config([stage], dtype="bf16")))
        programs.append((plan.program(TYPES["bf16"]), None))
    for program, bands in programs:
        shape = tuple(bands if axis == "channel" else None for axis in program.source.axes)
        shapes = program.shapes((program.source, shape))
        yield from (kernel.source for _, kernel in execute.kernels_of(program, shapes, 128 << 10))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles(architecture, monkeypatch):
    if architecture not in compiler.architectures():
        pytest.skip("needs NVRTC: release 12 compiles for this GPU")
    if os.environ.get("VISPIPE_QUICK_NVRTC"):
        # Every stage still runs, down to machine code, but hardly optimises. It needs NVRTC 12.9.
        monkeypatch.setattr(compiler, "OPTIONS", (*compiler.OPTIONS, "--Ofast-compile=max"))
    is_thorough = architecture == 90 and os.environ.get("VISPIPE_ALL_TESTS")
    sources = {
        *(kernel.source for decoder in decoders.DECODERS.values() for kernel in decoder.kernels),
        *(kernel.source for kernel in resample.KERNELS),
        execute.MATMUL.source,
        resized.INTERPOLATE.source,
        resized.INTERLEAVE.source,
        *(
            kernel.source
            for kernel in [resized.patches_kernel(TYPES[name], 3) for name in ("u8", "f32")]
        ),
        samples.PLAIN.source,
        samples.FUSED.source,
        # The presets differ only in their expressions, which are the same for every GPU.
        *generated_sources(resources.presets() if is_thorough else ["demo", "standardize"]),
    }
    for source in sources:
        assert compiler.compile_source(source, f"sm_{architecture}").startswith(b"\x7fELF")
    reached = "".join([*sources, *compiler.headers().values()])
    assert [name for name in compiler.headers() if f'#include "{name}"' not in reached] == []


def test_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VISPIPE_CACHE_DIR", str(tmp_path / "cache"))
    calls, compile_source = [], compiler.compile_source
    monkeypatch.setattr(
        compiler, "compile_source", lambda *a: calls.append(a) or compile_source(*a)
    )
    source = 'extern "C" __global__ void nothing() {}'
    code = compiler.compiled(source, "sm_80")
    assert (compiler.compiled(source, "sm_80"), len(calls)) == (code, 1)
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert (compiler.compiled(source, "sm_80"), len(calls)) == (code, 2)
    assert compiler.compiled(source, "sm_90") != code
    monkeypatch.setenv("VISPIPE_CACHE_DIR", str(path / "cannot be made"))
    assert compiler.compiled(source, "sm_80") == code


def test_a_compiler_error_is_a_device_error():
    with pytest.raises(vispipe.DeviceError, match="cannot compile for sm_90"):
        compiler.compile_source("not CUDA", "sm_90")


def test_a_gpu_that_nvrtc_does_not_know():
    known = compiler.architectures()
    assert compiler.target_for(known[-1]) == f"sm_{known[-1]}"
    target = compiler.target_for(990)
    assert target == f"compute_{max(known)}"
    source = 'extern "C" __global__ void f(float* x) { x[0] = x[1] * x[2] + x[3]; }'
    ptx = compiler.compile_source(source, target)
    # With no rounding named, the driver would be free to fuse the two.
    assert (b"mul.rn.f32" in ptx, b"add.rn.f32" in ptx, ptx[-1]) == (True, True, 0)


@pytest.mark.parametrize("architecture", [35, 50, 52, 60])
def test_a_gpu_without_dp4a_is_refused_though_nvrtc_knows_it(monkeypatch, architecture):
    monkeypatch.setattr(compiler, "architectures", lambda: [50, 52, 60, 61, 70, 90])
    assert compiler.target_for(61) == "sm_61"
    with pytest.raises(vispipe.DeviceError, match=rf"\(sm_{architecture}\) is too old"):
        compiler.target_for(architecture)


def test_a_gpu_that_only_nvrtc_12_knows(monkeypatch):
    monkeypatch.setattr(compiler, "architectures", lambda: [75, 90])
    with pytest.raises(vispipe.DeviceError, match=r"this GPU \(sm_70\); it needs the extra"):
        compiler.target_for(70)
