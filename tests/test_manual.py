"""The manual's links lead somewhere, its examples run, and it shows the whole interface."""

import collections
import contextlib
import dataclasses
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer
from support import ROOT
from support.skips import PROJECT

import vispipe
from vispipe.cli.app import app
from vispipe.config import extras
from vispipe.config.model import Input, Output

DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The optional module that an example needs if it holds the pattern, beside those that it imports.
NEEDS = {r"vispipe infer": "pyarrow", r"vispipe\.frames": "av", r"vispipe\.asgi_app": "fastapi"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.parametrize("name", ["stages", "models"])
def test_the_generated_pages_are_current(name):
    page = runpy.run_path(str(DOCS / f"make_{name}.py"))["page"]()
    assert (DOCS / f"{name}.md").read_text() == page, f"run python docs/make_{name}.py"


def anchors(page):
    """The anchors that GitHub gives a page's headings. A repeated one gains a number."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    counts = collections.Counter(
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
    )
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


@each([*MANUAL, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"])
def test_links(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), f"{link}#{anchor}"


def test_the_index_has_every_page():
    listed = re.findall(r"\]\((.+?\.md)\)", (DOCS / "README.md").read_text())
    assert {*listed, "README.md"} == {page.name for page in DOCS.glob("*.md")}


def words_of(command):
    """Yield the names of a command's options and subcommands, and theirs in turn."""
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from parameter.opts
    for name, subcommand in getattr(command, "commands", {}).items():
        yield name
        yield from words_of(subcommand)


def test_every_public_name_option_and_key_is_shown():
    names = {*vispipe.__all__, *words_of(typer.main.get_command(app))}
    names |= {*vars(vispipe.Pipeline), *vars(vispipe.Batch), *extras.EXTRAS, *extras.CLIP_EXTRAS}
    names |= {field.name for table in (Input, Output) for field in dataclasses.fields(table)}
    shown = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in MANUAL)))
    assert {name for name in names - shown if not name.startswith("_")} == set()


def save_classifier(folder, tiny):
    tiny.saved(folder, tiny.resnet(num_labels=8))


def save_embedder(folder, tiny):
    tiny.saved(folder, tiny.vit(tiny.T.ViTModel))


def save_detector(folder, tiny):
    settings = tiny.VISION | {"image_size": [32, 32], "num_detection_tokens": 2, "num_labels": 2}
    model = tiny.built(tiny.T.YolosForObjectDetection, tiny.T.YolosConfig(**settings))
    model.class_labels_classifier.layers[-1].bias.data[0] = 10  # so that it is sure of each box
    size = {"shortest_edge": 32, "longest_edge": 64}
    tiny.saved(folder, model, tiny.T.YolosImageProcessor(size=size))


# A folder wins over a model on the Hub, so tiny models under these names stand in for the real.
CHECKPOINTS = {
    "microsoft/resnet-50": save_classifier,
    "facebook/dinov2-small": save_embedder,
    "facebook/detr-resnet-50": save_detector,
}


class Reader:
    """Follows one page's examples in order, in a folder that has the sample images."""

    def __init__(self, cli, monkeypatch, cleanup):
        self.cli = cli
        self.monkeypatch = monkeypatch
        self.cleanup = cleanup
        self.names = {}
        self.address = "127.0.0.1:0"  # of its own server, once that runs
        shutil.copytree(ROOT / "sample_images", "sample_images")

    def follow(self, language, code):
        assert language in ("python", "toml", "sh", "json", ""), "this example would not be run"
        self.provide_for(code)
        code = code.replace("127.0.0.1:8000", self.address)
        if language == "python":
            exec(code, self.names)
        elif language == "toml":
            vispipe.Pipeline(tomllib.loads(code), "cpu")
            if named := re.match(r"# (\w+\.toml)\n", code):
                Path(named[1]).write_text(code)
        elif language == "sh":
            for line in code.splitlines():
                self.type(*shlex.split(line, comments=True))

    def provide_for(self, code):
        modules = re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE)
        modules += [module for pattern, module in NEEDS.items() if re.search(pattern, code)]
        for module in modules:
            pytest.importorskip(module)
        for name, save in CHECKPOINTS.items():
            if name in code and not Path(name).exists():
                pytest.importorskip("transformers")
                from support import tiny_models

                save(name, tiny_models)

    def type(self, program, *arguments):
        """Run a command. Of those that install or measure, check what can be without running."""
        if program == "vispipe":
            if arguments == ("doctor",):  # it takes seconds, and tools/test_doctor.py runs it
                return
            if arguments[0] == "serve":
                self.serve_in_the_background()
            code, _, errors = self.cli(*arguments)
            assert code == 0, errors
        elif program == "curl":
            if not shutil.which("curl"):
                return
            subprocess.run(["curl", "--fail", "--noproxy", "*", *arguments], check=True)
        elif program == "pip":
            wanted = re.fullmatch(r"\.\[(.*)\]", arguments[-1])[1].split(",")
            assert set(wanted) <= set(PROJECT["optional-dependencies"])
        elif program == "make":
            assert f"\n{arguments[0]}:" in (ROOT / "Makefile").read_text()
        else:
            assert program == "source" or arguments[1].startswith("benchmarks")

    def serve_in_the_background(self):
        """Have `vispipe serve` take a free port, and return once its model is warm."""
        from support.http_servers import listening

        from vispipe.server.app import App, give_model
        from vispipe.server.process import command

        def serve(listener, limits, open_model, workers):
            served = self.cleanup.enter_context(contextlib.closing(App(limits)))
            self.address = f"127.0.0.1:{self.cleanup.enter_context(listening(served)).port}"
            give_model(served, open_model())

        self.monkeypatch.setattr(command, "listener_on", lambda *_: contextlib.nullcontext())
        self.monkeypatch.setattr(command, "serve", serve)
        for number in signal.SIGINT, signal.SIGTERM:  # the command replaces their handlers
            self.cleanup.callback(signal.signal, number, signal.getsignal(number))


@each([page for page in MANUAL if BLOCK.search(page.read_text())])
def test_examples(page, cli, monkeypatch):
    with contextlib.ExitStack() as cleanup:
        reader = Reader(cli, monkeypatch, cleanup)
        for language, code in BLOCK.findall(page.read_text()):
            reader.follow(language, code)
