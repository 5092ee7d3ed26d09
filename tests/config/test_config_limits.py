"""Absurd configs are refused briefly, and a lossy cast to the output type is warned of."""

import math
import os
import pickle
import threading

import numpy as np
import pytest

import vispipe

LOOP = []
LOOP.append(LOOP)
NAME = "n" * 110_000
NORMALIZE = {"op": "normalize", "divisor": 255, "mean": 0.5, "std": 0.5}
PATCHES = {"op": "patches", "size": 16}
AREA = {"op": "resize", "rule": "pixel-range", "min_pixels": 1, "max_pixels": 9, "multiple": 1}
COLUMNS = {"op": "add", "other": [1, 2], "axis": "column"}
needs_pipes = pytest.mark.skipif(os.name != "posix", reason="needs pipes and devices with names")


def refusal(config):
    with pytest.raises(vispipe.ConfigError) as caught:
        vispipe.Pipeline(config, "cpu")
    assert len(str(caught.value)) < 600
    return str(caught.value)


@pytest.mark.parametrize(
    ("message", "stage"),
    [
        ("nested more than 16", {"op": "add", "other": LOOP}),
        ("more than 67,108,864 values", {"op": "add", "other": [[[[0] * 999] * 999] * 999] * 999}),
        ("key 'size': a number is too large", {"op": "resize", "size": 10**5000}),
        ("keys must be strings, not 7", {"op": "relu", 7: 1}),
        ("longer than 4,096", {"op": "relu", "save": NAME}),
        ("unknown op 'nnn", {"op": NAME[:4000]}),
        ("key 'frames'", PATCHES | {"frames": 1 << 24}),
        ("key 'pad_to'", PATCHES | {"pad_to": 1 << 24}),
        ("key 'multiple'", {"op": "pad", "multiple": 1 << 64}),
        ("key 'canvases'", {"op": "tiles", "size": 1, "canvases": [1] * 1025}),
        ("key 'max_pixels'", AREA | {"max_pixels": 1 << 63}),
        ("got nan", AREA | {"max_aspect": math.nan}),
        ("got inf", {"op": "leaky_relu", "alpha": math.inf}),
        ("got 1e+39", {"op": "silu", "alpha": 1e39}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_stage(message, stage):
    assert message in refusal({"stages": [stage]})


def test_absurd_sections():
    assert "key 'max_pixels'" in refusal({"stages": [], "input": {"max_pixels": 1 << 63}})
    many = {f"t{n}": {"axes": []} for n in range(1025)}
    assert "more than 1,024 tensors" in refusal({"stages": [], "tensors": many})
    lines = {axis: {"axes": [axis], "values": np.zeros(1 << 17)} for axis in ("row", "column")}
    clip = {"op": "clip", "min": "row", "max": "column"}
    assert "combine to the shape" in refusal({"stages": [clip], "tensors": lines})


@pytest.mark.parametrize(
    ("message", "other"),
    [
        ("nested more than 16", "[" * 5000 + "]" * 5000),
        ("nested more than 16", "[" * 40 + "1" + "]" * 40),
        ("nested more than 16", "{ " + "a . 'b'." * 50_000 + "c = 1 }"),
        ("nested more than 16", "1 }]\n" + "a." * 4000 + "a = [{ b = 1"),
        ("too large", "9" * 5000),
        ("too large", "0x" + "f" * 5000),
    ],
    ids=range(6),
)
def test_absurd_text(tmp_path, message, other):
    (path := tmp_path / "a.toml").write_text(f'stages = [{{ op = "add", other = {other} }}]')
    assert message in refusal(path)


def test_absurd_paths():
    assert "unknown preset" in refusal(NAME)
    assert "n.toml: " in refusal(NAME + ".toml")
    assert "null" in refusal("a\0.toml")


@needs_pipes
def test_an_endless_file_and_an_empty_one():
    assert "more than 67,108,864 characters" in refusal("/dev/zero")
    assert "it is empty" in refusal("/dev/null")


@needs_pipes
def test_a_pipe_is_read_until_its_writer_ends():
    reader, writer = os.pipe()

    def write():
        with open(writer, "w") as file:
            file.write("#\n" * 100_000 + "stages = []\noutput.name = 'last'")  # fills the pipe

    threading.Thread(target=write, daemon=True).start()
    with open(reader), vispipe.Pipeline(f"/dev/fd/{reader}", "cpu") as pipe:
        assert list(pipe([np.zeros((1, 1, 3), np.uint8)]).numpy()) == ["last"]


def test_an_input_error_keeps_the_name_that_its_message_cuts():
    error = pickle.loads(pickle.dumps(vispipe.InputError("it is odd", NAME + ".png")))
    assert (error.source, error.cause) == (NAME + ".png", "it is odd")
    assert len(str(error)) < 600 and str(error).endswith("n.png: it is odd")


@pytest.mark.parametrize(
    ("stages", "dtype", "warns"),
    [
        ([NORMALIZE], "u8", True),
        ([NORMALIZE], np.int32, True),
        ([NORMALIZE], "bool", True),
        ([NORMALIZE, PATCHES], "u8", True),
        ([NORMALIZE, {"op": "pad"}], "u8", True),
        ([COLUMNS, NORMALIZE], "u8", True),
        ([NORMALIZE, {"op": "max"}], "u8", True),
        ([{"op": "sub", "other": 128}], "u8", True),
        ([{"op": "sub", "other": 128}], "i8", False),
        ([NORMALIZE], "f16", False),
        ([], "u8", False),
        ([{"op": "normalize", "divisor": 1}, PATCHES], "u8", False),
        ([{"op": "clip", "max": 200}, {"op": "pad"}], "u8", False),
        ([COLUMNS, {"op": "sum"}], "i32", False),
        ([NORMALIZE, {"op": "cast", "to": "i8"}], "i8", False),
    ],
)
def test_a_lossy_cast_is_warned_of(caplog, stages, dtype, warns):
    vispipe.Pipeline({"stages": stages}, "cpu", dtype).close()
    assert ["holds only whole numbers" in line for line in caplog.messages] == [True] * warns


def test_the_configs_own_type_is_not_warned_of(caplog):
    for dtype in (None, "u8"):
        vispipe.Pipeline(
            {"stages": [NORMALIZE], "output": {"dtype": "uint8"}}, "cpu", dtype
        ).close()
    assert caplog.messages == []
