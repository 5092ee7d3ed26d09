"""Each task against transformers, on small random models. CI also runs it on the oldest release."""

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode, noise

T = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from support import tiny_models as tiny  # noqa: E402
from support.tiny_models import FILES, SQUARE, TEXT, VISION, built, inputs_for, saved  # noqa: E402

import vispipe  # noqa: E402

IMAGES = tiny.upright(FILES)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def answers(source, files=FILES, boxes=None, **options):
    with vispipe.load(source, device="cpu", **options) as pipe:
        return pipe(files, boxes=boxes).numpy()


def features(model, inputs):
    result = model.get_image_features(**inputs)
    return getattr(result, "pooler_output", result)


def siglip():
    return built(T.SiglipModel, T.SiglipConfig(text_config=TEXT, vision_config=VISION))


def siglip2():
    vision = VISION | {"num_patches": 16}
    return built(T.Siglip2Model, T.Siglip2Config(text_config=TEXT, vision_config=vision))


def clip_tower():
    return built(T.CLIPVisionModelWithProjection, T.CLIPVisionConfig(**VISION, projection_dim=6))


def dinov3():
    return built(T.DINOv3ViTModel, T.DINOv3ViTConfig(**VISION))


def clip_processor():
    return T.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)


EMBEDDERS = {
    "clip": (tiny.clip, clip_processor, features),
    "siglip": (siglip, lambda: T.SiglipImageProcessor(**SQUARE), features),
    "siglip2": (siglip2, lambda: T.Siglip2ImageProcessor(max_num_patches=16), features),
    "clip's tower": (clip_tower, clip_processor, lambda m, x: m(**x).image_embeds),
    "dinov3": (dinov3, lambda: None, lambda m, x: m(**x).pooler_output),
    "vit": (lambda: tiny.vit(T.ViTModel), lambda: None, lambda m, x: m(**x).pooler_output),
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_equal_the_librarys(name, tmp_path):
    make, make_processor, oracle = EMBEDDERS[name]
    model = make()
    saved(tmp_path, model, make_processor())
    result = answers(tmp_path)
    assert list(result) == ["embedding"]
    assert_same_bits(result["embedding"], oracle(model, inputs_for(tmp_path, IMAGES)).numpy())


def test_a_classifier_embeds_with_what_its_head_reads(tmp_path):
    for model in tiny.vit(), tiny.resnet():
        embedding = answers(saved(tmp_path, model), task="embed")["embedding"]
        logits = model(**inputs_for(tmp_path, IMAGES)).logits
        assert embedding.ndim == 2
        torch.testing.assert_close(model.classifier(torch.from_numpy(embedding)), logits)


def test_a_pooler_that_was_not_saved_is_not_used(tmp_path):
    model = built(T.ViTModel, T.ViTConfig(**VISION), add_pooling_layer=False)
    saved(tmp_path, model)
    class_token = model(**inputs_for(tmp_path, IMAGES)).last_hidden_state[:, 0]
    assert_same_bits(answers(tmp_path)["embedding"], class_token.numpy())


@pytest.mark.parametrize(
    ("stored", "asked"), [("bfloat16", None), ("float32", "f16"), ("float16", "f64")]
)
def test_the_model_and_its_pixels_have_one_type(stored, asked, tmp_path):
    saved(tmp_path, tiny.clip().to(getattr(torch, stored)), clip_processor())
    dtype = {None: torch.bfloat16, "f16": torch.float16, "f64": torch.float64}[asked]
    model = T.CLIPModel.from_pretrained(tmp_path, dtype=dtype)
    expected = features(model, inputs_for(tmp_path, IMAGES).to(dtype)).float()
    assert_same_bits(answers(tmp_path, dtype=asked)["embedding"], expected.numpy())


@pytest.mark.parametrize(
    "settings",
    [
        {"num_labels": 9},
        {"num_labels": 3},
        {"num_labels": 1},
        {"num_labels": 7, "problem_type": "multi_label_classification"},
    ],
)
def test_classes_equal_those_of_the_librarys_pipeline(settings, tmp_path):
    saved(tmp_path, tiny.vit(**settings))
    processor = T.AutoImageProcessor.from_pretrained(tmp_path)
    task = T.pipeline(
        "image-classification", str(tmp_path), image_processor=processor, device="cpu"
    )
    expected = task(IMAGES, batch_size=len(IMAGES))
    result = answers(tmp_path)
    assert list(result) == ["labels", "scores"]
    assert result["labels"] == [[x["label"] for x in image] for image in expected]
    assert result["scores"].tolist() == [[x["score"] for x in image] for image in expected]


def test_a_regression_keeps_its_logits_and_ties_keep_their_order(tmp_path):
    model = tiny.vit(num_labels=6, problem_type="regression")
    model.classifier.weight.zero_()
    model.classifier.bias.copy_(torch.tensor([-3, -2, 7, -2, -2, -9]))
    result = answers(saved(tmp_path, model), top_k=3)
    assert result["labels"][0] == ["LABEL_2", "LABEL_1", "LABEL_3"]
    assert result["scores"][0].tolist() == [7, -2, -2]


@pytest.mark.parametrize("task", ["embed", "classify"])
def test_each_box_gets_an_entry(task, tmp_path):
    saved(tmp_path, tiny.vit(num_labels=9))
    boxes = [[(0, 0, 40, 30), (10, 20, 90, 70)], [], [(5, 5, 25, 60)]]
    crops = [image.crop(box) for image, own in zip(IMAGES, boxes, strict=True) for box in own]
    np.testing.assert_equal(
        answers(tmp_path, boxes=boxes, task=task), answers(tmp_path, crops, task=task)
    )


def detector(name):
    """Return a model and its processor. Its heads are made to depend strongly on the image."""
    stages = ["stage2", "stage3", "stage4"]
    trunk = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 128}}
    settings = {"num_labels": 11, "d_model": 32, "num_queries": 12}
    settings |= {"encoder_layers": 1, "decoder_layers": 2}
    settings |= {f"{part}_ffn_dim": 16 for part in ("encoder", "decoder")}
    processor_name = {"TableTransformer": "Detr", "DabDetr": "ConditionalDetr"}.get(name, name)
    if name == "Yolos":
        settings = VISION | {"image_size": [64, 64], "num_detection_tokens": 12, "num_labels": 11}
    elif name in ("RTDetr", "RTDetrV2", "DFine"):
        processor_name = "RTDetr"
        sizes = {"size": {"height": 64, "width": 64}}
        settings |= {"encoder_hidden_dim": 32, "encoder_in_channels": [8] * 3}
        settings |= {"decoder_in_channels": [32] * 3}
        settings["backbone_config"] = T.RTDetrResNetConfig(**trunk, out_features=stages)
    else:
        settings["backbone_config"] = T.ResNetConfig(**trunk, out_features=stages)
        settings["hidden_size" if name == "DabDetr" else "d_model"] = settings.pop("d_model")
        if T.__version__.startswith("4."):
            settings |= {"use_timm_backbone": False, "use_pretrained_backbone": False}
            settings["backbone"] = None
    config = getattr(T, f"{name}Config")(**settings)
    model = built(getattr(T, f"{name}ForObjectDetection"), config)
    for weights in model.parameters():
        weights += 0.1 * torch.randn_like(weights)
    return model, getattr(T, f"{processor_name}ImageProcessor")(**sizes)


def turned_jpeg():
    exif = Image.Exif()
    exif[274] = 6
    return encode(noise(np.random.default_rng(1), 66, 100), "JPEG", exif=exif)


WITH_MASKS = ["Detr", "ConditionalDetr", "DabDetr", "DeformableDetr", "TableTransformer"]


@pytest.mark.parametrize("name", [*WITH_MASKS, "Yolos", "RTDetr", "RTDetrV2", "DFine"])
def test_boxes_equal_the_librarys_on_mixed_and_turned_images(name, tmp_path):
    model, processor = detector(name)
    saved(tmp_path, model, processor)
    files = [*FILES, turned_jpeg()]
    images = tiny.upright(files)

    def forward(group):
        inputs = inputs_for(tmp_path, group)
        return model(**inputs) if name in WITH_MASKS else model(inputs["pixel_values"])

    # A model that takes no mask must not be shown the padding of a batch.
    groups = [images] if name in WITH_MASKS else [[image] for image in images]
    passes = [(forward(group), [image.size[::-1] for image in group]) for group in groups]

    def detected(threshold):
        for outputs, sizes in passes:
            yield from processor.post_process_object_detection(outputs, threshold, sizes)

    every_score = torch.cat([image["scores"] for image in detected(0)]).sort().values
    middle = len(every_score) // 2
    for threshold in 0, float(every_score[middle : middle + 2].mean()):
        result = answers(tmp_path, files, threshold=threshold)
        assert list(result) == ["boxes", "labels", "scores"]
        for index, theirs in enumerate(detected(threshold)):
            assert result["labels"][index] == [f"LABEL_{n}" for n in theirs["labels"]]
            np.testing.assert_allclose(result["scores"][index], theirs["scores"], atol=1e-5)
            np.testing.assert_allclose(result["boxes"][index], theirs["boxes"], atol=1e-3)


def test_boxes_within_a_box_are_in_the_pixels_of_the_source(tmp_path):
    saved(tmp_path, *detector("Detr"))
    with vispipe.load(tmp_path, device="cpu", threshold=0) as pipe:
        (within,) = pipe(FILES[:1], boxes=[[(10, 20, 80, 60)]])["boxes"]
        (alone,) = pipe([IMAGES[0].crop((10, 20, 80, 60))])["boxes"]
    np.testing.assert_allclose(within, alone + np.tile([10, 20], 2), atol=1e-4)


@pytest.mark.parametrize("threshold", [-0.1, 50, float("nan"), "0.5"])
def test_a_threshold_is_a_score(threshold, tmp_path):
    T.YolosConfig(architectures=["YolosForObjectDetection"]).save_pretrained(tmp_path)
    with pytest.raises(vispipe.ConfigError, match="threshold must be from 0 to 1"):
        vispipe.load(tmp_path, threshold=threshold)


def test_a_detector_of_another_family_is_refused():
    model, processor = detector("Detr")
    model.config.model_type = "pp_doclayout_v2"
    with pytest.raises(vispipe.ConfigError, match="'pp_doclayout_v2' are not supported"):
        vispipe.load(model, processor=processor)


def test_a_batch_that_is_halved_keeps_each_images_boxes(tmp_path):
    model, processor = detector("Yolos")
    expected = answers(saved(tmp_path, model, processor), threshold=0)

    def run_out(module, arguments, keywords):
        if len(keywords["pixel_values"]) > 1:
            raise MemoryError

    model.register_forward_pre_hook(run_out, with_kwargs=True)
    actual = answers(model, processor=tmp_path, threshold=0)
    np.testing.assert_allclose(actual["boxes"], expected["boxes"], atol=1e-3)


@pytest.mark.parametrize("build", ["shim", "cuda"], indirect=True)
def test_the_gpu_gives_the_cpus_boxes(build, tmp_path):
    saved(tmp_path, *detector("Detr"))
    with vispipe.load(tmp_path, device="cuda", threshold=0) as pipe:
        actual = pipe(FILES)["boxes"]
    np.testing.assert_allclose(actual, answers(tmp_path, threshold=0)["boxes"], atol=0.5)
