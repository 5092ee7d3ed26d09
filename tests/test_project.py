"""Rules about the project itself: its layers, its public names and its manual."""

import ast
import collections
import graphlib
import re
import runpy
import subprocess
import sys
import tomllib

import pytest
from support import ROOT

import vispipe

# A folder imports only from those before it.
LAYERS = [
    *("base", "geometry", "expr", "stages", "config", "importers", "plan", "inputs", "decode"),
    *("backends", "runtime", "sources", "pipeline", "models", "jobs", "server", "integrations"),
    *("tools", "golden", "pytest_plugin", "__init__", "cli", "__main__"),
]
DEPTH = {name: depth for depth, name in enumerate(LAYERS)}
MANUAL = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def imports():
    for path in (ROOT / "vispipe").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    name = f"{getattr(node, 'module', '')}.{alias.name}".strip(".")
                    yield path.relative_to(ROOT / "vispipe").with_suffix("").parts, name.split(".")


def test_imports_run_one_way():
    for importer, name in imports():
        if name[0] == "vispipe" and name[1] != importer[0]:
            assert DEPTH[name[1]] < DEPTH[importer[0]], (importer, name)
        assert name[0] != "cupy" or importer == ("backends", "cuda", "driver")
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


@pytest.mark.parametrize("name", ["stages", "models"])
def test_the_generated_pages_are_current(name):
    page = runpy.run_path(str(ROOT / "docs" / f"make_{name}.py"))["page"]()
    assert (ROOT / "docs" / f"{name}.md").read_text() == page, f"run python docs/make_{name}.py"


def anchors(page):
    """The anchors that GitHub gives a page's headings. A repeated one gains a number."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    counts = collections.Counter(
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
    )
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_manuals_examples_and_links(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text, names = page.read_text(), {}
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), f"{link}#{anchor}"
    for module in re.findall(r"^from (transformers|torchvision)", text, re.MULTILINE):
        pytest.importorskip(module)
    for language, code in re.findall(
        r"^```(python|toml)\n(.*?)^```", text, re.MULTILINE | re.DOTALL
    ):
        if language == "toml":
            vispipe.Pipeline(tomllib.loads(code), "cpu")
        else:
            exec(code, names)
