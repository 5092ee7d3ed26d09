"""`vispipe golden`, as a user meets it."""

import base64
import io
import json
import os
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT, noise

from vispipe.backends.cpu import backend
from vispipe.decode.image import libjpeg
from vispipe.golden import report
from vispipe.golden.check import Cause

CONFIG = """stages = [
  { op = "resize", shortest = 16, filter = "bilinear" },
  { op = "center_crop", size = 16 },
  { op = "normalize", divisor = 255, mean = [0.485, 0.456, 0.406] },
  { op = "clip", max = 9 },
]
[output]
dtype = "f32"
extra = { sizes = "original_size" }
"""
INDEX = Path("set/vispipe-golden.json")
RECORD = ("golden", "record", "my.toml", "photos", "-o", "set", "--device", "cpu")


@pytest.fixture
def check(cli):
    """Records a small project. Checking it gives the exit code, the causes named, and all text."""
    rng = np.random.default_rng(0)
    Path("my.toml").write_text(CONFIG)
    Path("photos/more").mkdir(parents=True)
    for name in ("a.png", "b.jpg", "more/a.png"):
        Image.fromarray(noise(rng, 32, 64)).save(f"photos/{name}")
    assert cli(*RECORD)[0] == 0

    def run(*arguments, folder="set"):
        code, out, err = cli("golden", "check", folder, "--device", "cpu", *arguments)
        return code, {cause for cause in Cause if cause in out}, out + err

    return run


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def change_pixel(path, row, column, bit=128):
    pixels = np.array(Image.open(path))
    pixels[row, column, 1] ^= bit
    Image.fromarray(pixels).save(path)


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def test_one_pixel(check):
    assert check()[:2] == (0, set())
    change_pixel("photos/more/a.png", 9, 30)
    code, causes, text = check()
    assert (code, causes) == (1, {Cause.FILE})
    assert "FAILED more/a.png" in text and "1 of 3 inputs failed" in text
    assert "source differs within row 8 to 9, column 28 to 31" in text
    assert "all within channel 1, row 4 to 5, column 6 to 7" in text


@pytest.mark.parametrize("tolerance", [(), ("--atol", 1)])
def test_one_pixel_that_the_crop_hides(check, tolerance):
    change_pixel("photos/a.png", 0, 0, bit=1)
    code, causes, text = check(*tolerance)
    assert (code, causes, "does not reach the output" in text) == (1, {Cause.FILE}, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.456", "0.457", "stage 3 (normalize): key 'mean' was [0.485, 0.456, 0.406], and is now"),
        ("bilinear", "bicubic", "stage 1 (resize): key 'filter' was bilinear, and is now bicubic"),
        ("max = 9", "max = 8", "though these inputs still give the same output"),
        ("size = 16", "size = 12", "it was f32 [1, 3, 16, 16], and is now f32 [1, 3, 12, 12]"),
        ("f32", "f16", "[output]: key 'dtype' was f32, and is now f16"),
        ('"clip", max = 9', '"relu"', "stage 4 (clip) was removed\n  stage 4 (relu) was added"),
        ("original_size", "resized_size", "worst at entry 1: expected 64, got 16"),
        ("sizes =", "shapes =", "sizes: this output is gone\n  shapes: this output is new"),
        ('"center_crop", size = 16', '"crop", size = 99', "it now fails: its 32x16 pixels"),
        ("[output]", "[input]\nmax_pixels = 999\n[output]", "[input]: key 'max_pixels'"),
    ],
)
def test_a_changed_config(check, old, new, message):
    edit("my.toml", old, new)
    code, causes, text = check()
    assert (code, causes) == (1, {Cause.CONFIG})
    assert message in text


def test_what_changes_nothing_passes(check):
    edit("my.toml", 'filter = "bilinear" },', 'match = "pillow-13" },  # a comment')
    edit("my.toml", "divisor = 255", "divisor = 255.0")
    assert check()[:2] == (0, set())
    Image.open("photos/a.png").save("photos/a.png", compress_level=0)
    code, _, text = check()
    assert (code, "note: a.png: the input file changed" in text) == (0, True)
    assert not Path(report.FOLDER).exists()


def test_another_decoder(check, monkeypatch):
    decode = libjpeg.simplejpeg.decode_jpeg

    def other(*arguments, buffer, **options):
        decode(*arguments, buffer=buffer, **options)
        buffer |= 1

    monkeypatch.setattr(libjpeg.simplejpeg, "decode_jpeg", other)
    code, causes, text = check()
    assert (code, causes, "1 of 3 inputs failed" in text) == (1, {Cause.DECODER}, True)
    assert check("--atol", 0.004)[0] == 0
    assert check("--atol", 0.003)[0] == 1


def test_changed_stages(check, monkeypatch):
    write = backend._native.write_resized
    monkeypatch.setattr(backend._native, "write_resized", lambda x, *rest: write(x | 1, *rest))
    assert check()[:2] == (1, {Cause.STAGES})


def test_tolerances(check):
    edit("my.toml", "0.456", "0.457")
    assert [check("--atol", bound)[0] for bound in (0.0011, 0.0009)] == [0, 1]
    assert [check("--ulps", bound)[0] for bound in (2**31, 2)] == [0, 1]
    assert [check(*wrong)[0] for wrong in [("--atol", "nan"), ("--ulps", -1)]] == [2, 2]
    edit("my.toml", "original_size", "resized_size")
    assert check("--atol", 100)[0] == 1
    Path("my.toml").write_text(CONFIG.replace("max = 9", "max = 8"))
    assert check("--ulps", 0)[0] == 0


def test_missing_extra_and_undecodable_inputs(check):
    os.rename("photos/a.png", "photos/c.png")
    Path("photos/b.jpg").write_text("no picture")
    code, causes, text = check()
    assert (code, causes) == (1, {Cause.MISSING, Cause.EXTRA, Cause.FILE})
    assert all(words in text for words in ("a.png: missing", "c.png: extra", "fails: not an image"))
    shutil.rmtree("photos")
    assert check()[:2] == (1, {Cause.MISSING})


def test_an_output_with_no_axes(check, cli):
    edit("my.toml", '"original_size"', '"most_pictures"')
    assert cli(*RECORD, "--update")[0] == 0
    edit("my.toml", '"center_crop", size = 16', '"quarters" }, { op = "pad"')
    code, causes, text = check()
    assert (code, causes) == (1, {Cause.CONFIG}), text
    assert "expected 1, got 5" in text


def test_empty_sets(check, cli):
    Path("nothing").mkdir()
    assert cli("golden", "record", "my.toml", "nothing", "-o", "new")[0] == 2
    assert cli("golden", "record", "my.toml", "", "-o", "new")[0] == 1
    assert [check(folder=name)[0] for name in ("new", "nothing")] == [2, 1]
    INDEX.write_text(json.dumps(json.loads(INDEX.read_text()) | {"images": {}}))
    code, _, text = check("nothing")
    assert (code, "The set is empty" in text) == (1, True)


def test_a_moved_project_with_other_line_ends(check, tmp_path, monkeypatch):
    assert str(tmp_path) not in INDEX.read_text()
    reformatted = json.dumps(json.loads(INDEX.read_text()), indent=4, sort_keys=True)
    INDEX.write_text(reformatted, "utf-8-sig", newline="\r\n")
    Path("my.toml").write_text(CONFIG, newline="\r\n")
    Path("clone/deep").mkdir(parents=True)
    for name in ("set", "photos", "my.toml"):
        os.rename(name, f"clone/{name}")
    monkeypatch.chdir("clone/deep")
    assert check(folder="../set")[0] == 0
    os.rename("../set", "alone")
    code, _, text = check(folder="alone")
    assert (code, "--config" in text) == (2, True)
    assert check("../photos", "--config", "../my.toml", folder="alone")[0] == 0


def test_links_do_not_lead_the_paths_out_of_the_project(check, cli, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "link").symlink_to(Path.cwd())
    before = snapshot("set")
    arguments = (outside / "link" / name for name in ("my.toml", "photos"))
    assert cli("golden", "record", *arguments, "-o", "set", "--update")[0] == 0
    assert snapshot("set") == before
    shutil.move("photos", outside)
    Path("photos").symlink_to(outside / "photos")
    assert (cli(*RECORD, "--update")[0], snapshot("set")) == (0, before)


def test_awkward_names(check, cli):
    names = ["A.png", "CON.png", "e\u0301 :*?.png", os.fsdecode(b"\xff.png"), "x" * 250 + ".png"]
    for name in names:
        shutil.copy("photos/a.png", f"photos/{name}")
    files = [f"photos/{name}" for name in [*names, "a.png", "a.png", "more/a.png"]]
    assert cli("golden", "record", "my.toml", *files, "-o", "files")[0] == 0
    stored = [path.name for path in Path("files/expected").glob("*.bin")]
    assert len(stored) == 7 and all(re.fullmatch(r"[a-z0-9_-]{18,70}\.bin", n) for n in stored)
    assert "7 of 7 inputs passed" in check(folder="files")[2]
    assert cli(*RECORD, "--update")[0] == 0
    os.rename(f"photos/{names[2]}", "photos/\xe9 :*?.png")
    assert check()[0] == 0


def test_updating(check, cli):
    before = snapshot("set")
    code, _, err = cli(*RECORD)
    assert (code, "--update" in err) == (2, True)
    assert (cli(*RECORD[:5], "again")[0], snapshot("again")) == (0, before)

    change_pixel("photos/a.png", 9, 30)
    Path("photos/z.png").write_text("no picture")
    for folder in ("set", "new"):
        code, _, err = cli(*RECORD[:5], folder, "--update")
        assert (code, "z.png: not an image" in err) == (1, True)
    assert (snapshot("set"), Path("new").exists()) == (before, False)

    os.remove("photos/z.png")
    others = {Path("notes.txt"), Path("expected/mine-0123456789abcdef.bin")}
    for path in others:
        ("set" / path).write_text("mine")
    assert (cli(*RECORD, "--update")[0], check()[0]) == (0, 0)
    (gone,), (added,) = (
        set(before) - set(snapshot("set")),
        set(snapshot("set")) - {*before, *others},
    )
    assert gone.name[:6] == added.name[:6] == "a-png-"
    assert others < set(snapshot("set"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda values: values.unlink(),
        lambda values: values.write_bytes(values.read_bytes()[:-9]),
        lambda values: shutil.copy(next(values.parent.glob("b-*")), values),
        lambda _: edit(INDEX, '"images": {', '"images": {\n<<<<<<< HEAD'),
        lambda _: edit(INDEX, '"values": "b-', '"values": "../b-'),
        lambda _: edit(INDEX, "f32 [1, 3,", "f32 [99999999999999999999, 3,"),
        lambda _: INDEX.write_text("[]"),
        lambda _: INDEX.write_text("[" * 100_000),
        lambda _: (INDEX.unlink(), os.mkfifo(INDEX)),
        lambda values: (values.unlink(), os.mkfifo(values)),
    ],
)
def test_a_damaged_set_is_named_and_can_be_recorded_again(check, cli, damage):
    before = snapshot("set")
    damage(next(Path("set/expected").glob("a-*")))
    code, _, text = check()
    assert (code, "the golden set is damaged: set/" in text) == (2, True)
    assert (cli(*RECORD, "--update")[0], snapshot("set")) == (0, before)


def test_a_newer_format_is_left_alone(check, cli):
    edit(INDEX, '"format_version": 1', '"format_version": 2, "novelty": 1')
    for code, _, text in (check(), cli(*RECORD, "--update")):
        assert (code, "upgrade vispipe" in text) == (2, True)


def test_format_1_still_opens(cli):
    """Never record this set again: it stands for those that users have committed."""
    shutil.copytree(ROOT / "tests" / "goldens" / "format-1", "old")
    assert cli("golden", "check", "old")[:2] == (0, "old: 2 of 2 inputs passed (exact)\n")
    edit("old/config.toml", "other = 2", "other = 3")
    code, out, _ = cli("golden", "check", "old")
    assert code == 1
    assert "key 'other' was 2, and is now 3" in out and "by up to 1 and" in out


def test_digests_only(check, cli):
    assert cli(*RECORD, "--update", "--digests-only")[0] == 0
    assert (check()[0], list(Path("set").rglob("*.bin"))) == (0, [])
    assert check("--ulps", 1)[0] == 2
    change_pixel("photos/a.png", 9, 30)
    assert check()[:2] == (1, {Cause.FILE})


def test_tensors_and_a_stored_operand(cli):
    np.save("scale.npy", np.float32([1, 2]))
    np.save("in.npy", np.float32([[0, np.nan], [-np.inf, 3]]))
    Path("t.toml").write_text(
        'stages = [{ op = "mul", other = "k" }]\ninput = { kind = "tensor", axes = ["y", "z"] }\n'
        'tensors.k = { axes = ["z"], file = "scale.npy" }'
    )
    assert cli("golden", "record", "t.toml", "in.npy", "-o", "set", "--dtype", "f64")[0] == 0
    assert cli("golden", "check", "set")[0] == 0
    np.save("scale.npy", np.float32([1, 4]))
    code, out, _ = cli("golden", "check", "set")
    assert code == 1
    assert "tensor 'k': key 'values'" in out and "worst at y 1, z 1: expected 6, got 12" in out


def test_neighbours_do_not_pad_an_image(check, cli):
    Path("my.toml").write_text('stages = [{ op = "pad" }]')
    Image.new("RGB", (70, 70)).save("photos/large.png")
    assert cli(*RECORD, "--update")[0] == 0
    assert (
        "bf16 [1, 3, 32, 64]"
        in json.loads(INDEX.read_text())["images"]["a.png"]["outputs"]["pixel_values"]
    )


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.names, self.sources = [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        if self.tags[-1:] == ["h2"]:
            self.names.append(data)

    def picture(self, number):
        data = base64.b64decode(self.sources[number].partition(",")[2])
        return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(int)


def test_the_report(check, cli):
    name = "<script>$x&amp;\"'.png"
    os.rename("photos/more/a.png", f"photos/{name}")
    assert cli(*RECORD, "--update")[0] == 0
    before = snapshot(".")
    change_pixel("photos/a.png", 16, 32, bit=32)
    change_pixel(f"photos/{name}", 16, 32, bit=32)
    change_pixel("photos/a.png", 6, 40)
    path = Path(re.search("Report: (.*)", check()[2])[1])
    assert set(snapshot(".")) - set(before) == {path, path.parent / ".gitignore"}

    page = Page(path)
    assert (page.names, "script" in page.tags) == (["a.png", name], False)
    assert [source[:11] for source in page.sources] == ["data:image/"] * 6
    expected, actual, heat = map(page.picture, range(3))
    is_hot = (heat == (255, 255, 170)).all(axis=2)
    assert {tuple(place) for place in np.argwhere(is_hot) // 24} == {(3, 12)}
    np.testing.assert_array_equal(np.ptp(heat, axis=2)[::24, ::24][:2], 0)
    assert (expected != actual)[is_hot].any(axis=1).all()

    assert (cli(*RECORD, "--update")[0], check()[0], path.exists()) == (0, 0, False)


def test_the_report_is_bounded(check, monkeypatch):
    monkeypatch.setattr(report, "MAX_PICTURED", 1)
    monkeypatch.setattr(report, "MAX_LISTED", 2)
    edit("my.toml", "0.456", "0.457")
    assert check("--report", "out/page.html")[0] == 1
    page = Page("out/page.html")
    assert (len(page.sources), len(page.names)) == (3, 3)  # one heading is the config's
    code, _, text = check("--report", "my.toml/page.html")
    assert (code, "Cannot write the report" in text) == (1, True)
