"""`vispipe doctor` on installations that are made broken here."""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

from vispipe.backends.cuda import compiler, connection
from vispipe.decode.image import codecs
from vispipe.tools.doctor import examine, findings, gpus, self_test, toolkit
from vispipe.tools.doctor.toolkit import Toolkit, requirements

WORKING = """
class cuda:
    class runtime:
        runtimeGetVersion = int
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs CuPy wheels, with `code` as their module, in an otherwise bare environment."""
    folder = tmp_path / "site"
    (folder / "pip").mkdir(parents=True)
    only_here = partial(importlib.metadata.distributions, path=[str(folder)])
    monkeypatch.setattr(importlib.metadata, "distributions", only_here)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)

    def examine_cupy(newest, *wheels, code=None):
        for name, version in wheels:
            info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (folder / "damaged.dist-info").mkdir()
        if code is not None:
            (folder / "cupy").mkdir()
        if code:
            (folder / "cupy" / "__init__.py").write_text(code)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [str(folder), sysconfig.get_path("stdlib")])
            return Toolkit(newest).cupy()

    return examine_cupy


def steps(fix):
    """The arguments that a shell would give pip."""
    commands = [shlex.split(command) for command in fix.split(" && ")]
    assert {tuple(command[:3]) for command in commands} == {(sys.executable, "-m", "pip")}
    return [command[3:] for command in commands]


CUPY12, CUPY13 = ("cupy-cuda12x", "14.1.0"), ("cupy-cuda13x", "14.1.0")
RAISES = "raise ImportError('libcudart.so: no such file\\n\\nSee the guide')"


@pytest.mark.parametrize(
    ("newest", "wheels", "code", "said", "cuda"),
    [
        (13, [], None, "not installed", 13),
        (14, [], None, "not installed", 13),
        (13, [CUPY12, CUPY13], WORKING, "overwrite each other", 13),
        (12, [CUPY12, CUPY13], WORKING, "overwrite each other", 12),
        (13, [CUPY12], "", "only an empty `cupy` module", 12),
        (12, [], "", "only an empty `cupy` module", 12),
        (13, [CUPY13], None, "has lost its files", 13),
        (12, [CUPY13], WORKING, "for the wrong CUDA", 12),
        (12, [("cupy-cuda11x", "13.0")], WORKING, "for the wrong CUDA", 12),
        (12, [("cupy-cuda12x", "13.6")], WORKING, "too old", 12),
        (12, [CUPY12], RAISES, "ImportError: libcudart.so: no such file", 12),
        (12, [CUPY12], "import os; os._exit(139)", "crashed with status 139", 12),
    ],
    ids=range(12),
)
def test_a_faulty_cupy_gets_the_command_that_mends_it(site, newest, wheels, code, said, cuda):
    finding = site(newest, *wheels, code=code)
    assert finding.status == "problem"
    assert said in finding.detail
    removal = [["uninstall", "--yes", *(name for name, _ in wheels)]] if wheels else []
    assert steps(finding.fix) == [*removal, ["install", *requirements(cuda)]]


def test_an_older_cuda_than_the_drivers_is_fine(site):
    assert site(13, CUPY12, code=WORKING) == ("CuPy", "ok", "cupy-cuda12x 14.1.0", None)


def test_two_wheels_are_only_noted_with_no_gpu(site):
    assert site(None, CUPY12, CUPY13).status == "note"


def test_the_packages_named_are_those_of_the_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert [requirements(12), requirements(13)] == [extras["cuda12"], extras["cuda13"]]


def test_commands_suit_the_interpreter(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env's/python")
    monkeypatch.setattr(findings.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(findings.shutil, "which", lambda name: "/bin/uv")
    line = shlex.split(findings.pip("install", "a[b]>=1"))
    assert line == ["uv", "pip", "install", "--python", "/my env's/python", "a[b]>=1"]
    monkeypatch.setattr(findings.shutil, "which", lambda name: None)
    assert shlex.split(findings.pip("install", "a"))[:4] == [
        sys.executable,
        "-m",
        "ensurepip",
        "&&",
    ]


@pytest.mark.parametrize(
    ("failure", "version", "said"),
    [("no library", None, "no library"), (None, (13, 0), "13.0 is for the wrong CUDA")],
)
def test_a_faulty_nvrtc(site, monkeypatch, failure, version, said):
    monkeypatch.setattr(toolkit, "failure_of", lambda code: failure)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version)
    finding = Toolkit(12).nvrtc(has_cupy=False)
    assert (finding.status, said in finding.detail) == ("problem", True)
    assert steps(finding.fix) == [["install", *requirements(12)[1:]]]


def fake_driver(status, arch):
    """The functions of libcuda that list the GPUs."""

    def answer(value):
        def function(target, *arguments):
            getattr(target, "_obj", target).value = value(*arguments)
            return 0

        return function

    return SimpleNamespace(
        cuInit=lambda flags: status,
        cuGetErrorName=lambda status, name: answer(lambda: b"CUDA_ERROR_MISMATCH")(name),
        cuDeviceGetCount=answer(lambda: 1),
        cuDeviceGet=answer(lambda index: 7),
        cuDeviceGetName=answer(lambda size, device: b"Card %d" % device),
        cuDeviceGetAttribute=answer(lambda which, device: divmod(arch, 10)[which - 75]),
        cuDeviceTotalMem_v2=answer(lambda device: 80 << 30),
    )


@pytest.fixture
def doctor(cli, site, monkeypatch, tmp_path):
    """Runs it on a machine with this driver, and gives the exit code and the checks by name."""
    monkeypatch.setenv("VISPIPE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(examine, "_adapters", list)  # the tests of wgpu cover these
    for module in (examine, toolkit):  # other tests start the processes
        monkeypatch.setattr(module, "failure_of", lambda code, **environment: None)

    def run(cuda, status=0, arch=90):
        monkeypatch.setattr(connection, "installed_cuda", lambda: cuda)
        monkeypatch.setattr(gpus, "library", lambda: fake_driver(status, arch))
        code, printed, _ = cli("doctor", "--json")
        report = json.loads(printed)
        assert report["healthy"] == (code == 0)
        return code, {check["name"]: check for check in report["checks"]}

    return run


def test_a_machine_with_no_gpu_is_healthy(doctor, cli, tmp_path):
    for cuda, status in [(None, 0), (11, 100), (13, 100)]:
        code, checks = doctor(cuda, status)
        assert (code, checks["card"]["detail"]) == (0, "none, so the CPU is used")
        assert checks["self-test"]["status"] == "ok"
    assert "No problems found" in cli("doctor")[1]
    assert not (tmp_path / "cache").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other wheels may not export the functions")
def test_borrowed_functions_are_found(doctor):
    checks = doctor(None)[1]
    for name in ("libdeflate", "libwebp", "libavif", "libtiff"):
        assert checks[name]["status"] == "ok"
        assert checks[name]["detail"].startswith("found in")


@pytest.mark.skipif(sys.platform != "linux", reason="other wheels may not export the functions")
def test_the_functions_of_an_optional_wheel_are_found(doctor):
    pytest.importorskip("imagecodecs")
    assert doctor(None)[1]["libzstd"]["detail"].startswith("found in imagecodecs")


def test_an_optional_wheel_may_be_absent(doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    check = doctor(None)[1]["libzstd"]
    assert (check["status"], "only the extra [tiff]" in check["detail"]) == ("ok", True)


def test_whatever_is_borrowed_is_in_the_list():
    made = sum(path.read_text().count(" Borrowed(") for path in (ROOT / "vispipe").rglob("*.py"))
    assert made - 1 == len(codecs.BORROWED)  # one is the class's own definition


@pytest.mark.parametrize(
    "change", [{"module": "no_such_module"}, {"functions": ("WebPDecodeRGBInto", "NoSuchName")}]
)
def test_a_missing_borrowed_function_is_a_note_that_says_what_is_slower(
    doctor, monkeypatch, change
):
    monkeypatch.setattr(examine, "BORROWED", [codecs.LIBWEBP._replace(**change)])
    code, checks = doctor(None)
    assert (code, checks["libwebp"]["status"]) == (0, "note")
    expected = "not found in pillow, so WebP that is lossless or has alpha is slower"
    assert checks["libwebp"]["detail"].startswith(expected)


def test_faults_of_the_driver(doctor):
    code, checks = doctor(11)
    assert (code, checks["driver"]["status"]) == (1, "problem")
    assert checks["card"]["detail"] == "Card 7 (sm_90, 80 GiB)"
    code, checks = doctor(13, status=803)
    assert (code, "CUDA_ERROR_MISMATCH (803)" in checks["card"]["detail"]) == (1, True)


@pytest.mark.parametrize(("arch", "cuda"), [(70, 12), (75, 13)])
def test_cuda_13_is_not_prescribed_for_a_gpu_that_it_has_dropped(doctor, monkeypatch, arch, cuda):
    monkeypatch.setattr(Toolkit, "_cupy_fault", lambda self, names: "not installed")
    code, checks = doctor(13, arch=arch)
    assert (code, steps(checks["CuPy"]["fix"])) == (1, [["install", *requirements(cuda)]])


def test_a_check_that_raises_is_a_problem_and_the_rest_go_on(doctor, monkeypatch):
    monkeypatch.setattr(examine, "_codecs", lambda: 1 / 0)
    code, checks = doctor(None)
    assert (code, checks["codecs"]["detail"]) == (1, "ZeroDivisionError: division by zero")
    assert checks["self-test"]["status"] == "ok"


def test_an_unwritable_cache(doctor, monkeypatch, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    code, checks = doctor(None)
    assert (code, checks["cache"]["status"]) == (0, "note")
    word, setting = shlex.split(checks["cache"]["fix"])
    assert (word, setting) == ("export", f"VISPIPE_CACHE_DIR={tmp_path}/my home/.cache/vispipe")
    assert doctor(11)[1]["cache"]["status"] == "problem"
    monkeypatch.setenv(*setting.split("="))
    assert doctor(None)[1]["cache"]["status"] == "ok"


def test_every_dependency_is_checked():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    names = {line.partition(">")[0].replace("_", "-") for line in project["dependencies"]}
    assert set(examine._PACKAGES) == names - {"rich", "typer"}  # no command starts without these


@pytest.mark.parametrize("name", ["numpy", "simplejpeg"])
def test_a_broken_package_is_reported_with_no_traceback(tmp_path, name):
    (tmp_path / f"{name}.py").write_text("raise ImportError('a library is missing')")
    result = subprocess.run(
        [sys.executable, "-m", "vispipe", "doctor"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (1, "")
    assert f"{name} cannot be loaded: ImportError: a library is missing" in result.stdout
    assert f"--force-reinstall --no-deps {name}" in result.stdout


def test_the_self_test_passes_on_the_kernels(kernels):
    assert self_test.on_gpu("cuda:0").status == "ok"


@pytest.mark.parametrize("kernels", ["shim"], indirect=True)
@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("jpeg_colour", ["JPEG decoding"]),
        ("down", ["JPEG decoding", "resize"]),  # it also copies decoded images
        ("reduce", ["values"]),
    ],
)
def test_the_self_test_finds_a_gpu_that_miscalculates(kernels, monkeypatch, name, parts):
    """This GPU gets the lowest bit wrong in the bytes that one kernel writes."""
    gpu = connection.connect(0)
    launch = gpu._run

    def faulty(kernel, *arguments):
        before = [(b, b.copy()) for b in list(gpu.live.values()) if kernel.name == name]
        launch(kernel, *arguments)
        for buffer, old in before:
            buffer ^= (buffer != old).view(np.uint8)

    monkeypatch.setattr(gpu, "_run", faulty)
    finding = self_test.on_gpu("cuda:0")
    assert finding.status == "problem"
    assert re.findall(r"[:;] ([\w ]+): [\d,]+ of", finding.detail) == parts


def test_a_real_gpu_is_healthy(gpu, cli):
    code, printed, _ = cli("doctor")
    assert code == 0, printed
    assert "on cuda:0 equal the CPU's" in printed
    assert "CuPy cannot compile" not in printed
    assert gpus.find()[0].arch == int(connection.connect(0).cuda.Device(0).compute_capability)
