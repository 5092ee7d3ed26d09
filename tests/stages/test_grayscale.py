import numpy as np
import pytest
from PIL import Image
from support import SAMPLES, assert_same_bits, noise, on_cpu, pixel_config, values
from support.layouts import any_layout

import vispipe

GREY = {"op": "grayscale"}


def reference(match, image):
    if match == "pillow":
        return np.asarray(Image.fromarray(image).convert("L"))
    if match == "opencv":
        cv2 = pytest.importorskip("cv2")
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    version = ".v2" if match == "torchvision" else ""
    functional = pytest.importorskip(f"torchvision.transforms{version}.functional")
    import torch

    if version and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("without AVX2, torch fuses no product with its sum")
    return functional.rgb_to_grayscale(torch.from_numpy(image).permute(2, 0, 1))[0].numpy()


@pytest.mark.parametrize("match", ["pillow", "opencv", "torchvision", "torchvision-v1"])
def test_every_colour(build, match):
    numbers = np.arange(1 << 24, dtype=np.uint32).reshape(4096, 4096)
    step = build.count(31, 1, 1)
    image = numbers[::step, ::step].copy()[..., None].view(np.uint8)[..., :3]
    actual = values(build(pixel_config(GREY | {"match": match}))(image))
    assert np.array_equal(actual[0, ..., 0], reference(match, image))


def test_among_other_geometry_over_any_strides(build):
    rng = np.random.default_rng(0)
    images = [any_layout(rng, *rng.integers(20, 50, 2)) for _ in range(12)]
    steps = [
        ({"op": "crop", "top": 1, "left": 2, "size": [17, 18]}, lambda x: x.crop((2, 1, 20, 18))),
        ({"op": "turn", "degrees": 90}, lambda x: x.rotate(90, expand=True)),
        ({"op": "resize", "size": [21, 10]}, lambda x: x.resize((10, 21), Image.BILINEAR)),
        ({"op": "center_crop", "size": [19, 14]}, lambda x: x.crop((-2, 1, 12, 20))),
    ]
    for place in range(len(steps) + 1):
        chain = [*steps[:place], (GREY, lambda x: x.convert("L")), *steps[place:]]
        expected = [Image.fromarray(np.ascontiguousarray(image)) for image in images]
        for _, step in chain:
            expected = list(map(step, expected))
        pipe = build(pixel_config(*(stage for stage, _ in chain)))
        for given in (images, list(map(build.resident, images))):
            assert_same_bits(values(pipe(given)), np.stack(expected)[..., None], place)


def test_an_earlier_border_becomes_grey(build):
    stage = {"op": "center_crop", "size": 3, "fill": [200, 10, 90]}
    actual = values(build(pixel_config(stage, GREY))(np.zeros((1, 3, 3), np.uint8)))
    border = Image.new("RGB", (1, 1), (200, 10, 90)).convert("L").getpixel((0, 0))
    assert actual[0, :, 0, 0].tolist() == [border, 0, border]


def test_after_tiles_and_in_clips(build):
    clip = noise(np.random.default_rng(4), 4 * 8, 8).reshape(4, 8, 8, 3)
    tiles = {"op": "tiles", "size": 4}
    expected = on_cpu(pixel_config(GREY, tiles), clip)
    assert_same_bits(values(build(pixel_config(tiles, GREY))(clip)), expected)
    patches = {"op": "patches", "size": 4, "frames": 2, "layout": "chw"}
    three = on_cpu(pixel_config(GREY | {"channels": 3}, patches, kind="video"), clip)
    one = values(build(pixel_config(GREY, patches, kind="video"))(clip))
    assert_same_bits(one, three[:, :32])


def test_boxes(build):
    image = noise(np.random.default_rng(1), 20, 30)
    boxes = [(3, 4, 13, 12), (-2, 15, 8, 23)]
    expected = [Image.fromarray(image).crop(box).convert("L") for box in boxes]
    actual = values(build(pixel_config(GREY))([image], boxes=[boxes]))
    assert_same_bits(actual[..., 0], np.stack(expected))


RESIZE = {"op": "resize", "size": [8, 12]}
FLOATS = [{"op": "to_float", "scale": 0.5}, RESIZE | {"match": "torch"}]
ENDINGS = {
    "normalize": [RESIZE, {"op": "normalize", "divisor": 255, "mean": [0.1], "std": [0.3]}],
    "reduction": [RESIZE, {"op": "mean", "over": "row"}],
    "pad": [{"op": "pad", "value": 7}],
    "patches": [RESIZE, {"op": "patches", "size": 4, "flatten": False, "layout": "chw"}],
    "tiles": [{"op": "tiles", "size": 6, "canvases": [[12, 18]]}],
    "floats": FLOATS,
    "bgr": [RESIZE, {"op": "channel_order", "order": "bgr"}],
}


@pytest.mark.parametrize("name", ENDINGS)
def test_one_channel_is_the_first_of_three(build, name):
    rng = np.random.default_rng(2)
    images = [noise(rng, 20, 30), noise(rng, 9, 14)]
    config = {"stages": [GREY, *ENDINGS[name]], "output": {"dtype": "f32"}}
    three = on_cpu(config | {"stages": [GREY | {"channels": 3}, *ENDINGS[name]]}, images)
    pipe = build(config)
    assert_same_bits(values(pipe(images)), three[:, :1])
    assert pipe.shapes(images)[0]["shapes"]["pixel_values"][1] == 1


@pytest.mark.parametrize("geometry", [[RESIZE], FLOATS])
def test_the_program_sees_one_channel(build, geometry):
    images = [noise(np.random.default_rng(3), 20, 30)] * 2

    def result(*stages):
        config = {"stages": [GREY, *geometry, *stages], "output": {"dtype": "f32"}}
        return values(build(config)(images))

    grey = result()
    assert_same_bits(result({"op": "sum", "over": "channel"}), grey[:, 0])
    doubled = np.hstack([grey, 2 * grey])
    assert_same_bits(result({"op": "matmul", "other": [[1, 2]]}), doubled)
    assert_same_bits(result({"op": "mul", "other": [1, 2]}), doubled)
    assert_same_bits(result({"op": "mul", "other": [1, 2, 0]}), np.hstack([doubled, 0 * grey]))
    assert result({"op": "patches", "size": 4}).shape == (12, 16)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"stages": [GREY | {"channels": 2}]}, "expected 1 or 3"),
        ({"stages": [GREY, GREY]}, "one channel already"),
        ({"stages": [GREY, {"op": "letterbox", "size": 9, "fill": [1, 2, 3]}]}, "one level"),
        ({"stages": [{"op": "to_float"}, GREY]}, "before to_float"),
        ({"stages": [GREY, {"op": "to_float", "mean": [1, 2, 3]}]}, "one mean"),
        ({"stages": [], "output": {"extra": {"a": {"stages": [GREY, RESIZE]}}}}, "only the main"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        vispipe.Pipeline(config, "cpu")


def test_the_commands_take_one_channel(cli, tmp_path):
    stages = '{op="gray"}, {op="resize", size=8}, {op="normalize", divisor=255}'
    (tmp_path / "grey.toml").write_text(f"stages = [{stages}]")
    assert cli("explain", "grey.toml")[0] == 0
    for command, *options in (["preview", "-o", "grey.png"], ["stats"]):
        code, _, errors = cli(command, "grey.toml", str(SAMPLES[0]), *options)
        assert code == 0, errors
