"""ViTPose's processor, which takes boxes beside its images."""

import numpy as np
import pytest
from support import SAMPLES, assert_same_bits, values

import vispipe

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")
pytest.importorskip("scipy")

from support.stand_ins import PT, accelerate, assert_agree, jpegs, logged, natively, opened  # noqa: E402

FILES = jpegs((90, 131), (200, 77), (34, 36))
CLASSES = ["VitPoseImageProcessor", "VitPoseImageProcessorPil"]


def people(dtype):
    rng = np.random.default_rng(0)
    return [rng.uniform((-20, -20, 1, 1), 70, (count, 4)).astype(dtype) for count in (5, 0, 2)]


@natively
@pytest.mark.parametrize("name", CLASSES)
def test_accelerate_serves_boxes_in_each_type(build, name, caplog):
    reference = getattr(transformers, name)(size={"height": 64, "width": 48})
    fast = accelerate(build, reference)
    for dtype in ("f8", "f4", "i8"):
        assert_agree(fast, reference, FILES, people(dtype), **PT)
    assert_agree(fast, reference, FILES, boxes=[array.tolist() for array in people("f4")])
    assert_agree(fast, reference, FILES[0], boxes=np.float32([[[3, 4, 50, 60, 0.9]]]), **PT)
    assert not logged(caplog)


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        (None, "not given boxes for each image"),
        ([[[1, 2, 30, 40]]] * 2, "not given boxes for each image"),
        ([[[np.float32(1.1), 2.2, 30.3, 40.4]]], "neither all in f32"),
        ([torch.tensor([[1.1, 2.2, 30.3, 40.4]])], "not lists or NumPy arrays"),
    ],
)
def test_other_boxes_go_to_the_reference(boxes, cause, caplog):
    reference = transformers.VitPoseImageProcessor(size={"height": 16, "width": 12})
    assert_agree(vispipe.accelerate(reference, "cpu"), reference, FILES[:1], boxes, **PT)
    (message,) = logged(caplog)
    assert cause in message


def test_a_pipeline_takes_corners(build):
    reference, boxes = transformers.VitPoseImageProcessor(), people("f4")
    boxes = [array.astype("f8") for array in boxes]
    corners = [np.hstack([array[:, :2], array[:, :2] + array[:, 2:]]) for array in boxes]
    config = vispipe.importers.convert(reference)
    result = build(config, dtype="f32")(FILES, boxes=corners)
    assert_same_bits(values(result), reference(opened(FILES), boxes, **PT)["pixel_values"].numpy())


def test_verify_compares_the_box_of_the_whole_image(cli):
    transformers.VitPoseImageProcessor().save_pretrained("saved")
    assert cli("import", "saved", "-o", "pose.toml")[0] == 0
    assert cli("verify", "pose.toml", SAMPLES[0], "--against", "saved", "--dtype", "f32")[0] == 0
