"""`Pipeline.from_pretrained` on live objects, each against the object itself."""

import numpy as np
import PIL
import pytest
from PIL import Image
from support import assert_same_bits, encode, noise, values

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

from torchvision import models  # noqa: E402
from torchvision import transforms as v1  # noqa: E402
from torchvision.transforms import v2  # noqa: E402

import vispipe  # noqa: E402
from vispipe import importers  # noqa: E402

RNG = np.random.default_rng(0)
IMAGES = [Image.fromarray(noise(RNG, *size)) for size in RNG.integers(9, 300, (8, 2))]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
MODE = v1.InterpolationMode
F32 = v2.ToDtype(torch.float32, scale=True)
TRANSFORMS = {
    "v1": v1.Compose([v1.Resize(37), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    "v1 border": v1.Compose(
        [v1.Resize([20], MODE.LANCZOS), v1.CenterCrop([41, 30]), v1.ToTensor()]
    ),
    "v1 levels": v1.Compose(
        [
            v1.Compose([v1.Resize((31, 50), MODE.NEAREST_EXACT), v1.PILToTensor()]),
            v1.CenterCrop(27),
            v1.ConvertImageDtype(torch.float32),
            v1.Normalize(torch.tensor([0.3]), 0.7),
        ]
    ),
    "v2 on PIL": v2.Compose([v2.RGB(), v2.Resize(37), v2.ToImage(), F32, v2.Normalize(MEAN, STD)]),
    "one mean for RGB": v2.Compose([v2.RGB(), v2.ToImage(), F32, v2.Normalize([0.5], [0.25])]),
    "bare numbers": v1.Compose([v1.ToTensor(), v1.Normalize(0.5, 0.25)]),
    "v2 on levels": v2.Compose(
        [
            v2.ToImage(),
            v2.ToDtype(torch.uint8, scale=True),
            v2.Resize(37, MODE.BICUBIC),
            v2.CenterCrop(40),
            F32,
            v2.ToPureTensor(),
        ]
    ),
    "v2 nearest": v2.Compose([v2.PILToTensor(), v2.Resize(37, 0), v2.ToDtype(torch.float32)]),
    "classification": models.ResNet50_Weights.IMAGENET1K_V2.transforms(),
    "bicubic weights": models.EfficientNet_B0_Weights.DEFAULT.transforms(),
    "segmentation": models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms(resize_size=40),
    "detection": models.detection.SSD300_VGG16_Weights.DEFAULT.transforms(),
    "timm": timm.data.create_transform(48, crop_pct=0.9, interpolation="bicubic"),
    "timm squash": timm.data.create_transform((3, 48, 32), crop_mode="squash"),
    "timm border": timm.data.create_transform(48, crop_mode="border"),
}


def assert_equals(source, transform, **keywords):
    with vispipe.Pipeline.from_pretrained(source, "cpu", "f32", **keywords) as pipe:
        for image in IMAGES:
            assert_same_bits(values(pipe(image))[0], transform(image).numpy(), image.size)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    assert_equals(TRANSFORMS[name], TRANSFORMS[name])


def test_a_transform_that_makes_no_tensor_is_given_one():
    transform = torch.nn.Sequential(v2.Resize(37), F32, v2.Normalize(MEAN, STD))
    assert_equals(transform, lambda image: transform(v1.PILToTensor()(image)))


MNIST = v1.Normalize((0.1307,), (0.3081,))
GREY_TRANSFORMS = {
    "mnist": [v1.Grayscale(), v1.Resize(28), v1.ToTensor(), MNIST],
    "last": [v1.Resize(28), v1.CenterCrop(40), v2.Grayscale(), v1.ToTensor()],
    "three": [v1.Grayscale(3), v1.Resize(28), v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "three, one mean": [v1.Grayscale(3), v1.ToTensor(), MNIST],
    "back to RGB": [v2.Grayscale(), v2.RGB(), v1.ToTensor(), MNIST],
    "from RGB": [v2.RGB(), v2.ToImage(), v2.Grayscale(), F32, v2.Normalize([0.5], [0.5])],
    "v2 on a tensor": [v2.ToImage(), v2.Grayscale(), v2.Resize(28), F32],
    "v1 on a tensor": [v1.PILToTensor(), v1.Grayscale(3), F32],
    "bare": [v1.ToTensor()],
    "bare numbers": [v1.Resize(28), v1.ToTensor(), v1.Normalize(0.1307, 0.3081)],
}
MIND_GREY = ("v2 on a tensor", "v1 on a tensor", "bare", "bare numbers")


@pytest.mark.parametrize("name", GREY_TRANSFORMS)
def test_a_grey_image_gives_the_transforms_result_or_is_refused(name):
    transform = v1.Compose(GREY_TRANSFORMS[name])
    assert_equals(transform, transform)
    grey = IMAGES[0].convert("L")
    of_rgb = transform(grey.convert("RGB")).numpy()
    with vispipe.Pipeline.from_pretrained(transform, "cpu", "f32") as pipe:
        assert_same_bits(values(pipe(encode(grey, "PNG")))[0], of_rgb)
        for given in (grey, np.asarray(grey), np.asarray(grey)[..., None]):
            if name in MIND_GREY:
                assert not np.array_equal(transform(grey), of_rgb)
                with pytest.raises(vispipe.InputError, match=r"it is grey.*Grayscale\(\)"):
                    pipe(given)
            else:
                assert_same_bits(values(pipe(given))[0], transform(grey).numpy())


def test_a_timm_model():
    model = timm.create_model("test_vit.r160_in1k")
    for keywords in ({}, {"crop_pct": 0.8}):
        settings = timm.data.resolve_model_data_config(model, keywords)
        assert_equals(model, timm.data.create_transform(**settings), **keywords)


def test_open_clip():
    open_clip = pytest.importorskip("open_clip")
    for options in ({}, {"resize_mode": "squash"}, {"resize_mode": "longest", "fill_color": 9}):
        transform = open_clip.image_transform(48, is_train=False, **options)
        assert_equals(transform, transform)
    expected = torch.stack(list(map(open_clip.image_transform(224, is_train=False), IMAGES)))
    assert_same_bits(values(vispipe.Pipeline("open-clip", "cpu", "f32")(IMAGES)), expected.numpy())


@pytest.mark.parametrize("name", ["CLIPImageProcessor", "CLIPImageProcessorPil"])
def test_a_processor_has_its_own_back_end_and_present_attributes(name):
    processor = getattr(transformers, name)(size=40)
    processor.crop_size = {"height": 33, "width": 45}
    for keywords in ({}, {"resample": 2}):
        assert_equals(
            processor,
            lambda x, k=keywords: processor(x, return_tensors="pt", **k)["pixel_values"][0],
            **keywords,
        )


def test_the_installed_pillow_is_matched(monkeypatch):
    for version, match in {"11.3.0": "pillow-11", "13.0.0": "pillow-13"}.items():
        monkeypatch.setattr(PIL, "__version__", version)
        assert importers.convert(v1.Resize(9))["stages"][0]["match"] == match


def test_lanczos_is_bicubic_where_transformers_makes_it_so(monkeypatch):
    processor = transformers.CLIPImageProcessor(resample=1)
    for version, name in {"0.26.0+cu130": "bicubic", "0.27.0": "lanczos"}.items():
        monkeypatch.setattr("torchvision.__version__", version)
        assert importers.convert(processor)["stages"][0]["filter"] == name


class Resize(v1.Resize):
    pass


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([v1.Resize(9), v1.RandomCrop(4)], r"^Compose: step 2 \(RandomCrop\): it is random"),
        ([v2.ColorJitter(0.1)], r"\(ColorJitter\): it is random"),
        (timm.data.create_transform(9, is_training=True).transforms, "it is random"),
        ([v1.ToTensor(), v1.Grayscale()], r"\(Grayscale\): it works in floating point"),
        ([v1.Pad(3)], r"\(Pad\): it is not a step that vispipe knows"),
        ([lambda image: image], "<lambda>.: it is not a step"),
        ([Resize(9)], r"\(test_live.Resize\): it is not a step"),
        ([v1.ToTensor(), v1.Resize(9)], "resizes in floating point"),
        ([v1.PILToTensor(), v1.Resize(9)], "resizes in floating point"),
        ([v2.ToImage(), v2.Resize(9, antialias=False)], "antialias = False"),
        ([v1.Resize(9, max_size=20)], "max_size = 20"),
        (timm.data.create_transform((3, 9, 20)).transforms, "longest = 0"),
        ([v2.ToImage(), v2.ToDtype(torch.float16)], "dtype = torch.float16"),
        ([v1.PILToTensor(), v1.Normalize(0, 1)], "not supported on levels"),
        ([v1.ToTensor(), v1.CenterCrop(3)], "not supported on floats"),
        ([v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,))], r"begin .* with Grayscale\(\)"),
        ([v2.ToImage(), F32, v2.Normalize([0.5], [0.5])], "for one channel"),
        (timm.data.create_transform((1, 9, 9), mean=[0.4], std=[0.2]).transforms, "one channel"),
    ],
)
def test_steps_are_refused_by_name(steps, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        vispipe.Pipeline.from_pretrained(v1.Compose(steps), "cpu")


def test_other_refusals():
    for source, keywords, message in [
        (7, {}, "int: expected a path, a name, an image processor"),
        (v1.ToTensor(), {"size": 3}, "unknown keyword 'size'"),
        (v1.ToTensor(), {"revision": "main"}, "not for an object"),
        (torch.nn.Linear(1, 1), {}, r"\(Linear\): it is not a step"),
    ]:
        with pytest.raises(vispipe.ConfigError, match=message):
            vispipe.Pipeline.from_pretrained(source, "cpu", **keywords)


def test_settings_for_one_channel_are_refused(tmp_path):
    grey = {"image_mean": [0.13], "image_std": [0.3], "size": 20}
    processor = transformers.ViTImageProcessor(**grey)
    assert processor(IMAGES[0].convert("L"))["pixel_values"][0].shape == (1, 20, 20)
    processor.save_pretrained(tmp_path)
    clips = transformers.VideoMAEVideoProcessor(**grey, do_convert_rgb=False)
    for source in processor, tmp_path, clips:
        with pytest.raises(vispipe.ConfigError, match="image_std for one channel"):
            vispipe.Pipeline.from_pretrained(source, "cpu")
    with pytest.raises(vispipe.ConfigError, match="in_chans = 1"):
        vispipe.Pipeline.from_pretrained(timm.create_model("test_vit", in_chans=1), "cpu")
    processor.do_convert_rgb = True
    assert_equals(processor, lambda image: processor(image)["pixel_values"][0])


def test_other_objects_of_transformers_are_told_what_to_pass():
    config = transformers.ResNetConfig(depths=[1], hidden_sizes=[8], name_or_path="me/mine")
    model = transformers.ResNetForImageClassification(config)
    processor = transformers.ViTImageProcessor()
    task = transformers.pipeline("image-classification", model, image_processor=processor)
    for source, advice in [
        (model, r"pass AutoProcessor.from_pretrained\('me/mine'\)"),
        (config, r"pass AutoProcessor.from_pretrained\('me/mine'\)"),
        (transformers.ByT5Tokenizer(), "a tokenizer prepares only text"),
        (transformers.ViTImageProcessor, "pass an instance of ViTImageProcessor"),
    ]:
        for entry in vispipe.Pipeline.from_pretrained, vispipe.accelerate:
            with pytest.raises(vispipe.ConfigError, match=advice):
                entry(source, "cpu")
    with pytest.raises(vispipe.ConfigError, match="pass its image_processor"):
        vispipe.Pipeline.from_pretrained(task, "cpu")
