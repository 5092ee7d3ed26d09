"""Real weights, by name, against their own libraries. test_search_example.py has DINOv2."""

import numpy as np
import pytest
from PIL import Image
from support import ROOT, assert_same_bits, encode, needs_hub

torch = pytest.importorskip("torch")

import vispipe  # noqa: E402
from vispipe.models.spec import ModelSpec, open_model  # noqa: E402

PHOTOS = [ROOT / "sample_images" / name for name in ("chelsea.jpg", "coffee.jpg")]


def opened():
    return [Image.open(path) for path in PHOTOS]


def test_resnet_50_gives_what_its_pipeline_gives():
    name = "microsoft/resnet-50"
    needs_hub(name)
    from transformers import pipeline

    expected = pipeline("image-classification", name, device="cpu")(opened(), batch_size=2)
    model = open_model(ModelSpec(name, revision="main"), "cpu")
    with model.pipeline as pipe:
        batch = pipe(PHOTOS)
    assert batch["labels"] == [[x["label"] for x in image] for image in expected]
    assert_same_bits(batch["scores"], np.float32([[x["score"] for x in y] for y in expected]))
    pytest.importorskip("timm")
    assert model.classes.numbers("n07920052") == model.classes.numbers("espresso") == {967}


def test_resnet_18_gives_what_timm_gives():
    name = "timm/resnet18.a1_in1k"
    needs_hub(name)
    import timm

    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        scores, numbers = model(torch.stack(list(map(transform, opened())))).softmax(1).topk(5)
    with vispipe.load(name, device="cpu") as pipe:
        batch = pipe(PHOTOS)
    names = np.array(timm.data.ImageNetInfo().label_descriptions())
    assert batch["labels"] == names[numbers].tolist()
    assert batch["labels"][1][0] == "espresso"
    np.testing.assert_allclose(batch["scores"], scores, atol=1e-6)


def test_detr_gives_what_its_processor_makes_of_the_same_batch():
    name = "facebook/detr-resnet-50"
    needs_hub(name)
    pytest.importorskip("timm")
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    size = {"shortest_edge": 200, "longest_edge": 333}  # its own takes ten times as long
    processor = AutoImageProcessor.from_pretrained(name, size=size)
    images = [opened()[0], opened()[1].crop((100, 0, 450, 400))]
    exif = Image.Exif()
    exif[274] = 6
    files = [PHOTOS[0], encode(images[1].rotate(90, expand=True), "WEBP", lossless=True, exif=exif)]
    with torch.no_grad():
        model = AutoModelForObjectDetection.from_pretrained(name)
        outputs = model(**processor(images, return_tensors="pt"))
    sizes = [(image.height, image.width) for image in images]
    with vispipe.load(name, device="cpu", processor=processor) as pipe:
        batch = pipe(files)
    assert "cat" in batch["labels"][0] and "cup" in batch["labels"][1]
    for index, theirs in enumerate(processor.post_process_object_detection(outputs, 0.5, sizes)):
        assert batch["labels"][index] == [model.config.id2label[int(n)] for n in theirs["labels"]]
        np.testing.assert_allclose(batch["scores"][index], theirs["scores"], atol=1e-6)
        np.testing.assert_allclose(batch["boxes"][index], theirs["boxes"], atol=1e-4)
