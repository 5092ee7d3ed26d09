"""An adapter's limits, its failures, and its self-test."""

import json
import sys

import numpy as np
import pytest
from support import SAMPLES, assert_same_bits, noise, on_cpu, pixel_config, tensor_config, values

import vispipe
from vispipe.backends.wgpu import driver, kernels, runner, self_test
from vispipe.base.errors import is_out_of_memory
from vispipe.tools.doctor import adapters as doctor

RESIZE = pixel_config({"op": "resize", "size": [90, 70], "filter": "bicubic"})
MATMUL = tensor_config(
    [{"op": "matmul", "other": "w", "axis": "column"}], w={"axes": ["column", "feature"]}
)
# This GPU's products lose their subnormals, as those of a real GPU's own floats do.
FLUSHING = (
    "let special = select(large, NAN, small == 0);",
    "let special = select(large, NAN, small == 0);"
    "if size < 0x800000 && large < INFINITY { return Bits((a.x ^ b.x) & SIGN, 0); }",
)


@pytest.fixture
def small(portable, monkeypatch):
    """Gives the adapter tiny limits and holds it to them. It returns each dispatch's size."""
    gpu, seen = driver.connect(0), []
    portable(RESIZE)  # the probe comes first, so that it is not counted
    dispatch, limits = gpu.dispatch, gpu.adapter._replace(binding_bytes=1 << 16, workgroups=7)

    def checked(shader, head, source, target, workgroups):
        assert max(source.size, target.size) <= limits.binding_bytes
        assert workgroups <= limits.workgroups
        seen.append(workgroups)
        dispatch(shader, head, source, target, workgroups)

    monkeypatch.setattr(gpu, "adapter", limits)
    monkeypatch.setattr(gpu, "dispatch", checked)
    return seen


@pytest.fixture
def fresh(portable, monkeypatch, tmp_path):
    """Gives a function that forgets the open devices, as a new process would."""
    monkeypatch.setenv("VISPIPE_CACHE_DIR", str(tmp_path))

    def forget():
        monkeypatch.setattr(driver, "_drivers", {})

    forget()
    return forget


@pytest.fixture
def one_case(monkeypatch):
    """Each device compiles the probe anew, which takes software long."""
    cases = [case for case in self_test._cases() if "subnormal" in case[0]]
    monkeypatch.setattr(self_test, "_cases", lambda: cases)


def split_cases():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((150, 300), np.float32)
    yield "images", RESIZE, [noise(rng, 300, 200), noise(rng, 40, 700)], {}
    yield "transpose", tensor_config([{"op": "transpose", "axes": ["column", "row"]}]), [x, -x], {}
    yield "sum", tensor_config([{"op": "sum", "over": ["column"]}]), [x.reshape(2, -1)[:, ::-1]], {}
    yield "matmul", MATMUL, [x[:70]], {"w": x.T[:, :90]}
    long = x.reshape(5, 9000)  # one launch adds fewer terms than these
    yield "long matmul", MATMUL, [long[:2]], {"w": long.T}


@pytest.mark.parametrize("case", list(split_cases()), ids=lambda case: case[0])
def test_work_that_passes_the_limits_is_split(portable, small, case):
    _, config, items, inputs = case
    assert_same_bits(values(portable(config)(items, inputs)), on_cpu(config, items, inputs=inputs))
    assert len(small) > 4


def test_a_dispatch_is_kept_short(portable, small, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_WORK", 1)
    x = np.arange(40 * 40, dtype=np.float32).reshape(40, 40) % 7
    assert_same_bits(values(portable(MATMUL)([x], {"w": x}))[0], x @ x)
    assert set(small) == {1}


def test_passing_the_cap_on_memory_costs_only_that_call(portable):
    # Two steps read the images, so they all stay on the adapter meanwhile.
    resize, largest = {"op": "resize", "size": 150, "save": "image"}, {"op": "max", "save": "top"}
    config = pixel_config(resize, largest, {"op": "mul", "from": "image", "other": "top"})
    pipe, images = portable(config, max_device_bytes=1 << 20), [np.ones((9, 9, 3), np.uint8)]
    with pytest.raises(vispipe.DeviceError, match=r"out of memory.*max_device_bytes") as caught:
        pipe(images * 20)
    assert is_out_of_memory(caught.value)  # so a job tries again
    del caught  # its traceback holds the call's buffers
    assert values(pipe(images)).min() == 1


def test_an_adapter_that_runs_out_of_memory(portable, monkeypatch):
    def refuse(**options):
        raise driver.library().GPUOutOfMemoryError("Caused by:\n  Not enough memory left.")

    pipe = portable(RESIZE)
    with monkeypatch.context() as patch:
        patch.setattr(driver.connect(0).device, "create_buffer", refuse)
        with pytest.raises(vispipe.DeviceError, match="wgpu:0: out of memory"):
            pipe(SAMPLES[:2], on_error="skip")
    assert_same_bits(values(pipe(SAMPLES[:2])), on_cpu(RESIZE, SAMPLES[:2]))


def test_a_lost_device_is_an_error_and_a_new_pipeline_works(portable, fresh, one_case):
    config, images = pixel_config(), [noise(np.random.default_rng(0), 5, 7)]
    pipe = portable(config)
    driver.connect(0).device.destroy()
    with pytest.raises(vispipe.DeviceError, match="the device was lost"):
        pipe(images)
    assert_same_bits(values(portable(config)(images))[0], images[0])


def test_a_self_test_result_is_remembered_for_its_driver(
    portable, fresh, one_case, monkeypatch, tmp_path
):
    probed, fault = [], self_test._fault
    monkeypatch.setattr(self_test, "_fault", lambda gpu: probed.append(gpu) or fault(gpu))
    for _ in range(2):
        portable(RESIZE)
        fresh()
    assert len(probed) == 1
    (path,) = tmp_path.glob("*.verdict")
    path.write_text("{")
    portable(RESIZE)
    assert (len(probed), json.loads(path.read_text())["fault"]) == (2, "")
    fresh()
    gpu = driver.connect(0)
    gpu.adapter = gpu.adapter._replace(driver="a newer one")
    portable(RESIZE)
    assert len(probed) == 3


def test_a_gpu_that_miscalculates_is_refused(portable, fresh, one_case, monkeypatch):
    monkeypatch.setitem(kernels.files(), "single", kernels.files()["single"].replace(*FLUSHING))
    monkeypatch.setattr(doctor, "failure_of", lambda code: None)
    for _ in range(2):
        with pytest.raises(vispipe.DeviceError, match="refused: a subnormal product differs"):
            portable(RESIZE)
        fresh()
    finding = next(doctor.examine())
    assert (finding.status, "refused: a subnormal" in finding.detail) == ("problem", True)


def test_the_doctor_lists_the_adapters(portable, cli):
    _, printed, _ = cli("doctor", "--json")
    details = [c["detail"] for c in json.loads(printed)["checks"] if c["status"] == "ok"]
    adapter = driver.adapters()[0]
    (line,) = [detail for detail in details if detail.startswith(str(adapter))]
    assert line.endswith(f"{adapter.workgroups:,} workgroups a dispatch; it passes the probe")
    assert "values on wgpu:0 equal the CPU's" in details


def test_what_is_missing_is_named(portable, monkeypatch):
    with pytest.raises(vispipe.DeviceError, match="there is no wgpu:99"):
        vispipe.Pipeline(RESIZE, "wgpu:99")
    with pytest.raises(vispipe.ConfigError, match="wgpu:N"):
        vispipe.Pipeline(RESIZE, "wgpu:first")
    monkeypatch.setattr(driver, "adapters", list)
    monkeypatch.setattr(doctor, "failure_of", lambda code: None)
    with pytest.raises(vispipe.DeviceError, match="finds no adapter"):
        portable(RESIZE)
    assert [finding.status for finding in doctor.examine()] == ["note"]
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(vispipe.DeviceError, match=r"install the extra \[wgpu\]"):
        driver.library()


def test_auto_never_takes_an_adapter(portable):
    with vispipe.Pipeline(RESIZE) as pipe:
        assert not pipe.device.startswith("wgpu")
