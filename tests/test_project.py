"""Rules about the project itself: its layers and its public names."""

import ast
import collections
import functools
import graphlib
import subprocess
import sys

from support import ROOT

import vispipe

# A folder imports only from those before it.
LAYERS = [
    *("base", "geometry", "expr", "stages", "config", "importers", "plan", "inputs", "decode"),
    *("backends", "runtime", "sources", "pipeline", "models", "jobs", "server", "integrations"),
    *("tools", "golden", "pytest_plugin", "__init__", "cli", "__main__"),
]
DEPTH = {name: depth for depth, name in enumerate(LAYERS)}
IMPORTERS_OF_CUPY = "backends/cuda/connection", "backends/cuda/driver"


@functools.cache
def imports():
    found = []
    for path in (ROOT / "vispipe").rglob("*.py"):
        importer = path.relative_to(ROOT / "vispipe").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                    found.append((importer, name.split(".")))
    return found


def test_imports_run_one_way():
    for importer, name in imports():
        if name[0] == "vispipe" and name[1] != importer[0]:
            assert DEPTH[name[1]] < DEPTH[importer[0]], (importer, name)
        assert name[0] != "cupy" or "/".join(importer) in IMPORTERS_OF_CUPY
        assert name[0] not in ("typer", "rich") or importer[0] == "cli"


def test_few_modules_lie_loose_and_none_imports_its_importer():
    assert len(list((ROOT / "vispipe").glob("*.py"))) <= 6
    graph = collections.defaultdict(set)
    for importer, name in imports():
        if name[0] == "vispipe" and importer[-1] != "__init__":
            graph[importer] |= {tuple(name[1:]), tuple(name[1:-1])} - {importer}
    graphlib.TopologicalSorter(graph).prepare()  # this raises on a cycle


def test_the_public_names():
    assert vispipe.__all__ == [
        "Batch",
        "ConfigError",
        "DeviceError",
        "Error",
        "InputError",
        "Pipeline",
        "Planes",
        "accelerate",
        "asgi_app",
        "frames",
        "load",
        "read",
        "read_output",
    ]


def test_the_cpu_needs_no_heavy_import():
    code = "import sys, vispipe; vispipe.Pipeline('clip', 'cpu')([]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {"av", "cupy", "torch", "typer", "rich"}.isdisjoint(loaded)
    unused = "importers", "sources", "backends.wgpu", "backends.cuda.backend"
    assert {f"vispipe.{name}" for name in unused}.isdisjoint(loaded)


def test_help_needs_no_heavy_import():
    for command in (["-c", "import vispipe"], ["-m", "vispipe", "run", "--help"]):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", *command], cwd=ROOT, capture_output=True, text=True
        )
        loaded = {line.split()[-1] for line in result.stderr.splitlines()}
        assert (result.returncode, "vispipe.base.errors" in loaded) == (0, True)
        assert {"numpy", "PIL", "ml_dtypes"}.isdisjoint(loaded)
