"""The tasks `segment` and `depth` equal the processors' own post-processing."""

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode, noise

import vispipe
from vispipe.models.spec import ModelSpec, open_model
from vispipe.models.tasks import maps

T = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
from support import tiny_models as tiny  # noqa: E402

_EXIF = Image.Exif()
_EXIF[274] = 6
FILES = [*tiny.FILES[:2], encode(noise(np.random.default_rng(1), 50, 81), "JPEG", exif=_EXIF)]
STAGES = {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1] * 4}
STAGES |= {"decoder_hidden_size": 8, "initializer_range": 0.3}


def segformer():
    model = tiny.built(
        T.SegformerForSemanticSegmentation, T.SegformerConfig(**STAGES, num_labels=7)
    )
    return model, T.SegformerImageProcessor(size={"height": 64, "width": 64})


def mobilevit():
    """Its processor crops."""
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "aspp_out_channels": 8}
    config = T.MobileViTConfig(**sizes, num_labels=7, initializer_range=0.3, output_stride=8)
    processor = T.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=64)
    return tiny.built(T.MobileViTForSemanticSegmentation, config), processor


def depth_anything():
    layers = tiny.VISION | {"num_hidden_layers": 4, "initializer_range": 0.3}
    backbone = T.Dinov2Config(**layers, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    sizes = {"reassemble_hidden_size": 16, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8}
    config = T.DepthAnythingConfig(
        backbone_config=backbone,
        **sizes,
        patch_size=16,
        depth_estimation_type="metric",
        initializer_range=0.1,
    )
    return tiny.built(T.DepthAnythingForDepthEstimation, config), T.DPTImageProcessor(**tiny.SQUARE)


def glpn():
    return tiny.built(T.GLPNForDepthEstimation, T.GLPNConfig(**STAGES)), T.GLPNImageProcessor()


def expected_for(model, processor, files):
    images = tiny.upright(files)
    with torch.no_grad():
        outputs = model(**processor(images, return_tensors="pt"))
    sizes = [image.size[::-1] for image in images]
    if "logits" in outputs:
        return [x.numpy() for x in processor.post_process_semantic_segmentation(outputs, sizes)]
    results = processor.post_process_depth_estimation(outputs, sizes)
    return [result["predicted_depth"].numpy() for result in results]


@pytest.mark.parametrize(
    ("make", "name", "files"),
    [
        (segformer, "segmentation", FILES),
        (mobilevit, "segmentation", FILES),
        (depth_anything, "depth", FILES),
        (glpn, "depth", FILES[:1]),
    ],
)
def test_maps_equal_the_processor_s(tmp_path, make, name, files):
    model, processor = make()
    with vispipe.load(tiny.saved(tmp_path, model, processor), device="cpu") as pipe:
        batch = pipe(files)
    assert list(batch) == [name]
    for actual, expected in zip(
        batch.numpy()[name], expected_for(model, processor, files), strict=True
    ):
        assert len(np.unique(expected)) > 1
        assert_same_bits(actual, expected)


def test_many_logits_are_resized_a_few_classes_at_a_time(monkeypatch):
    monkeypatch.setattr(maps, "_MAX_LOGITS", 2 * 70 * 90)
    model, processor = segformer()
    with vispipe.load(model, "segment", "cpu", processor=processor) as pipe:
        (actual,) = pipe(FILES[:1]).numpy()["segmentation"]
        (of_box,) = pipe(FILES[:1], boxes=[[0, 0, 30, 20]])["segmentation"]
    assert_same_bits(actual, expected_for(model, processor, FILES[:1])[0])
    assert of_box.shape == (20, 30)


def test_another_geometry_is_refused_since_its_maps_would_not_fit(tmp_path):
    folder = str(tiny.saved(tmp_path, *segformer()))
    with pytest.raises(vispipe.ConfigError, match="'segment' takes no --config"):
        open_model(ModelSpec(folder, config="yolo"), "cpu")
    with pytest.raises(vispipe.ConfigError, match="has no head"):
        vispipe.load(folder, "depth", "cpu")
