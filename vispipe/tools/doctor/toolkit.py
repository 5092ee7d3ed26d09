"""CuPy and NVRTC: whether they suit the driver and work, and how to get ones that do."""

import importlib.metadata
import importlib.util
import re
import tempfile

from vispipe.tools.doctor.findings import Finding, failure_of, pip

_OLDEST_CUPY = 14
_NVRTC = "from vispipe.backends.cuda.compiler import nvrtc_version; nvrtc_version()"
_ERROR = "vispipe.base.errors.DeviceError: "


def requirements(cuda: int) -> list[str]:
    """Return the requirements of our extra for this major version of CUDA. CuPy comes first."""
    return [
        f"cupy-cuda{cuda}x>={_OLDEST_CUPY}",
        f"cuda-bindings=={cuda}.*",
        f"cuda-toolkit[nvrtc,cudart]=={cuda}.*",
    ]


def installed() -> dict[str, str]:
    """Return the version of each distribution."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        metadata = distribution.metadata
        if metadata and "Name" in metadata and "Version" in metadata:  # else it is damaged
            versions.setdefault(metadata["Name"].lower().replace("_", "-"), metadata["Version"])
    return versions


class Toolkit:
    """Checks CuPy and NVRTC against the `newest` CUDA that the GPUs run, or None with no GPU."""

    def __init__(self, newest: int | None) -> None:
        self._newest = newest
        self._versions = installed()
        self._wheels = sorted(
            name for name in self._versions if re.match("cupy(-cuda|-rocm|$)", name)
        )
        # What is installed is kept if it suits, since torch may share the NVIDIA packages.
        suitable = [cuda for cuda in (13, 12) if cuda <= (newest or 13)]
        bindings = _major(self._versions.get("cuda-bindings", ""))
        of_cupy = [cuda for cuda in suitable if self._wheels == [f"cupy-cuda{cuda}x"]]
        if of_cupy:
            self._cuda = of_cupy[0]
        elif bindings in suitable:
            self._cuda = bindings
        else:
            self._cuda = suitable[0]

    def cupy(self) -> Finding:
        names = " and ".join(f"{name} {self._versions[name]}" for name in self._wheels)
        if not self._newest and len(self._wheels) < 2:
            return Finding("CuPy", "ok", f"{names or 'not installed'}; not needed without a GPU")
        if not (fault := self._cupy_fault(names)):
            return Finding("CuPy", "ok", names or "installed")
        # The wheels share their files, so removing only one would break the other.
        steps = [pip("uninstall", *self._wheels)] if self._wheels else []
        steps.append(pip("install", *requirements(self._cuda)))
        return Finding("CuPy", "problem" if self._newest else "note", fault, " && ".join(steps))

    def _cupy_fault(self, names: str) -> str | None:
        if len(self._wheels) > 1:
            return f"{names} are installed together, and overwrite each other's files"
        for name in self._wheels:
            if name not in ("cupy", f"cupy-cuda{self._cuda}x"):
                return f"{names} is for the wrong CUDA; this machine needs CUDA {self._cuda}"
            if _major(self._versions[name]) < _OLDEST_CUPY:
                return f"{names} is too old; vispipe needs version {_OLDEST_CUPY}"
        spec = importlib.util.find_spec("cupy")
        if spec is None:
            return f"{names} has lost its files" if names else "not installed"
        if spec.origin is None:
            return "only an empty `cupy` module is left, as after removing one of two CuPy wheels"
        failure = _cupy_failure("cupy.cuda.runtime.runtimeGetVersion()")
        return f"{names or 'it'} cannot be loaded: {failure}" if failure else None

    def nvrtc(self, has_cupy: bool) -> Finding:
        from vispipe.backends.cuda import compiler

        if not self._newest:
            return Finding("NVRTC", "ok", "not needed without a GPU")
        wanted = requirements(self._cuda)[1:]
        if failure := failure_of(_NVRTC):
            # pip would take damaged packages for good ones.
            is_damaged = "cuda-bindings" in self._versions and any(
                name.startswith("nvidia-cuda-nvrtc") for name in self._versions
            )
            options = ["--force-reinstall"] if is_damaged else []
            fix = pip("install", *options, *wanted)
            return Finding("NVRTC", "problem", failure.removeprefix(_ERROR), fix)
        major, minor = compiler.nvrtc_version()
        if not 12 <= major <= self._newest:
            detail = f"{major}.{minor} is for the wrong CUDA; this machine needs CUDA {self._cuda}"
            return Finding("NVRTC", "problem", detail, pip("install", *wanted))
        if has_cupy and (failure := _cupy_failure("assert (2 * cupy.arange(4)).sum() == 12")):
            detail = f"CuPy cannot compile its own kernels, which `vispipe stats` needs: {failure}"
            return Finding("NVRTC", "note", detail, pip("install", *wanted))
        return Finding("NVRTC", "ok", f"{major}.{minor}")


def _cupy_failure(code: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:  # it cannot be imported without a cache
        return failure_of(f"import cupy; {code}", CUPY_CACHE_DIR=folder)


def _major(version: str) -> int:
    match = re.match(r"\d+", version)
    return int(match[0]) if match else 0
