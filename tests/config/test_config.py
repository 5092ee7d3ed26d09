import numpy as np
import pytest
from safetensors.numpy import save_file
from support import SAMPLES, assert_same_bits, on_cpu, tensor_config

import vispipe
from vispipe.base import resources
from vispipe.base.dtypes import TYPES

RESIZE = {"op": "resize", "size": 4}
TILES = {"op": "tiles", "size": 4, "overview": "first"}


def stages(*entries, **rest):
    return {"stages": list(entries), **rest}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("clpi", "unknown preset 'clpi'; did you mean 'clip'?"),
        ("missing.toml", "missing.toml: No such file"),
        (7, "a preset's name, a path or a mapping"),
        ({}, "key 'stages' is required"),
        (stages(version=2), "version 2 is not known"),
        (stages(ouput={}), "unknown key 'ouput'; did you mean 'output'?"),
        (stages(*[RESIZE] * 129), "the limit is 128"),
        (stages("relu"), "stage 1: expected a table with an op"),
        (stages(RESIZE, {"op": "gleu"}), "stage 2: unknown op 'gleu'; did you mean 'gelu'?"),
        (
            stages({"op": "resize", "sise": 3}),
            "stage 1 (resize): unknown key 'sise'; did you mean 'size'?",
        ),
        (
            stages(RESIZE | {"filter": "cubic"}),
            "key 'filter': unknown value 'cubic'; did you mean 'bicubic'?",
        ),
        (stages(RESIZE | {"filter": "box", "match": "torchvision"}), "torchvision has no box"),
        (stages(RESIZE | {"shortest": 3}), "the rule 'stretch' takes the keys 'size', 'multiple'"),
        (stages(RESIZE | {"size": [3, 0]}), "key 'size': expected int >= 1"),
        (stages(RESIZE | {"size": [3, 3, 3]}), "key 'size': expected array of length <= 2"),
        (stages(RESIZE | {"size": "224"}), "key 'size': expected int | array, got str"),
        (stages(RESIZE | {"size": 10**6}), "above [input] max_pixels"),
        (
            stages({"op": "relu"}, RESIZE),
            "stage 2 (resize): it works on 8-bit pixels; move it before stage 1",
        ),
        (
            stages(TILES | {"overview_size": {"size": 4, "match": "torch"}}),
            "stage 1 (tiles): key 'overview_size': its 'match' can be in floats only if",
        ),
        (
            stages(
                TILES | {"grid": {"rule": "least-scale", "max_tiles": 2, "size": 8, "overlap": 4}}
            ),
            "stage 1 (tiles): key 'grid': its 'overlap' must be below the 'size' of the tiles",
        ),
        (stages({"op": "normalize", "mean": 0.5}), "key 'divisor' is required"),
        (stages({"op": "normalize", "divisor": 255, "std": [1, 0, 1]}), "key 'std' holds a zero"),
        (
            stages({"op": "normalize", "divisor": 1, "mean": [1, 2]}),
            "key 'mean' of stage 1 (normalize) has shape [2]",
        ),
        (
            stages(RESIZE, {"op": "clip", "min": [0] * 5, "axis": "row"}),
            "the image has shape [4, 4, 3]",
        ),
        (stages({"op": "cast", "to": "float23"}), "key 'to': unknown type 'float23'"),
        (stages({"op": "add", "other": "y"}), "key 'other': unknown name 'y'"),
        (stages({"op": "add", "other": [1, "2", 3]}), "expected numbers"),
        (stages({"op": "add", "other": [[1], [2]]}), "a list has one axis"),
        (stages({"op": "add", "other": 10**400}), "too large"),
        (stages({"op": "relu", "from": "y"}), "key 'from': unknown saved value 'y'"),
        (stages({"op": "relu", "save": "x"}), "the name 'x' is taken"),
        (stages({"op": "select", "mask": {"gte": 1}}), "unknown comparison 'gte'"),
        (stages({"op": "sum", "over": ["rows"]}), "unknown axis 'rows'; did you mean 'row'?"),
        (stages({"op": "sum", "over": ["batch"]}), "must not depend on its batch"),
        (stages({"op": "transpose", "axes": ["row"]}), "name each of [row, column, channel] once"),
        (stages({"op": "matmul", "other": [[1, 2], [3, 4]]}), "has shape [2, 2]"),
        (stages({"op": "dot", "other": [1, 2]}), "has shape [2]"),
        (
            stages({"op": "add", "other": "t"}, tensors={"t": {"axes": ["colum"]}}),
            "did you mean 'column'?",
        ),
        (
            stages(tensors={"t": {"axes": ["row"], "values": [[1]]}}),
            "tensor 't': shape [1, 1] does not suit",
        ),
        (stages(tensors={"t": {"axes": ["row"], "values": [300], "dtype": "u8"}}), "do not fit u8"),
        (stages(tensors={"t": {"axes": ["row"], "file": "no.npy"}}), "no.npy: No such file"),
        (stages(input={"alpha": "white"}), "[input]: key 'alpha'"),
        (stages(input={"kind": "tensor"}), "key 'axes' is required"),
        (stages(RESIZE, input={"kind": "tensor", "axes": []}), "it works on images"),
        (stages(output={"layout": "nchw"}), "[output]: key 'layout': unknown value 'nchw'"),
        (stages(output={"extra": {"a": "pixels"}}), "the kind 'pixels' needs the key 'stages'"),
        (
            stages(output={"extra": {"a": {"kind": "count", "stages": [RESIZE]}}}),
            "[output]: extra 'a': kind = 'count' cannot be combined with the key 'stages'",
        ),
        (
            stages(output={"extra": {"a": {"of": "b", "stages": [RESIZE]}}}),
            "[output]: extra 'a': of = 'b' cannot be combined with the key 'stages'",
        ),
        (
            stages(output={"extra": {"a": {"kind": "count", "take": 0}}}),
            "key 'take' does not suit the kind 'count'",
        ),
    ],
)
def test_errors_say_where_and_why(config, message):
    with pytest.raises(vispipe.ConfigError) as caught:
        vispipe.Pipeline(config, "cpu")
    assert message in str(caught.value)


def test_a_file_as_windows_saves_it(tmp_path):
    text, path = (resources.CONFIGS / "clip.toml").read_text(), tmp_path / "clip copy.TOML"
    path.write_text(text.replace("resize", "Resize"), encoding="utf-8-sig", newline="\r\n")
    assert_same_bits(on_cpu(path, SAMPLES[:1]), on_cpu("clip", SAMPLES[:1]))
    for content, message in [
        (text.encode("utf-16"), "save it as UTF-8"),
        (b"stages = [", "not valid TOML"),
        ("\r\nstages =\xa0[]".encode(), r"line 2, column 9\): '\\xa0\[\]'"),
    ]:
        path.write_bytes(content)
        with pytest.raises(vispipe.ConfigError, match=f"clip copy.TOML: .*{message}"):
            vispipe.Pipeline(path, "cpu")


@pytest.mark.parametrize(
    ("op", "dtype"), [("Cast", "BF16"), ("CAST", "bfloat16"), ("cast", "BFloat16")]
)
def test_names_ignore_case_and_have_synonyms(op, dtype):
    image, bound = np.full((1, 1, 3), 255, np.uint8), {"op": "Clamp", "max": 300}
    chain = [{"op": "Multiply", "other": 1.01}, {"op": op, "to": dtype}, bound]
    result = on_cpu(stages(*chain, output={"dtype": "Float32"}), [image])
    assert_same_bits(result, np.full((1, 3, 1, 1), 258, np.float32))


def test_tensor_files_are_found_beside_the_config(tmp_path):
    low = np.array([1.5, 3], TYPES["bf16"])
    np.save(tmp_path / "untyped.npy", low)
    np.save(tmp_path / "swapped.npy", low.astype(">f8"))
    save_file({"low": low, "other": low}, tmp_path / "two.safetensors")
    save_file({"low": low.astype(TYPES["f8e4m3"])}, tmp_path / "fp8.safetensors")
    path = tmp_path / "config.toml"

    def run(keys):
        path.write_text(
            'input = { kind = "tensor", axes = ["column"] }\n'
            f'tensors.low = {{ axes = ["column"], {keys} }}\n'
            '[[stages]]\nop = "clip"\nmin = "low"\n'
        )
        return on_cpu(path, [np.zeros(2)]).astype(float).tolist()

    for keys in [
        'file = "untyped.npy", dtype = "bf16"',
        'file = "swapped.npy"',
        'file = "two.safetensors", key = "low"',
        'file = "fp8.safetensors"',
        'values = [1.501, 3], dtype = "bf16"',
    ]:
        assert run(keys) == [[1.5, 3]]
    for keys, message in [
        ('file = "untyped.npy"', "np.save loses bf16"),
        ('file = "two.safetensors"', r"has 2 \(low, other\)"),
        ('file = "config.toml"', "must end in .npy or .safetensors"),
    ]:
        with pytest.raises(vispipe.ConfigError, match=message):
            run(keys)


def test_a_transposition_decides_the_order_unless_a_layout_is_named():
    image, turn = (
        np.zeros((4, 5, 3), np.uint8),
        {"op": "transpose", "axes": ["column", "row", "channel"]},
    )
    assert on_cpu(stages(turn), [image]).shape == (1, 5, 4, 3)
    assert on_cpu(stages(turn, output={"layout": "chw"}), [image]).shape == (1, 3, 5, 4)


def test_no_text_of_a_config_reaches_cuda_source(kernels, launches):
    name = 'unlikely"); */ #include <x>\n'
    tensor = {name: {"axes": ["unlikely_axis"], "values": [1, 2, 3, 4, 5]}}
    config = tensor_config(
        [{"op": "add", "other": name, "save": "unlikely"}], ["unlikely_axis"], **tensor
    )
    assert kernels(config)([np.ones(5)]).numpy()["pixel_values"].tolist() == [[2, 3, 4, 5, 6]]
    assert ["unlikely" in kernel.source for kernel in launches] == [False]


def test_the_longest_chain():
    chain = [{"op": "add", "other": 1}, {"op": "clip", "max": 1000}] * 64
    assert on_cpu(tensor_config(chain, ["column"]), [np.float32([0, 990])]).tolist() == [[64, 1000]]
