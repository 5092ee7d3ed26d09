"""The model presets, and imported configs, against the real libraries on every output."""

import functools
import json

import numpy as np
import pytest
from PIL import Image
from support import SAMPLES, assert_same_bits, encode, noise, on_cpu, values
from support.references import PROCESSORS

import vispipe
from vispipe import importers

ORDINARY = [(480, 640), (333, 500), (700, 310), (224, 224), (2100, 3000)]
ODD = [(1, 1), (27, 26), (9, 1200), (1300, 14), (5, 3000)]
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 100,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
# Options that no preset has.
VARIANTS = [
    ("CLIP", {"size": {"shortest_edge": 33}, "crop_size": 40, "resample": 0, "do_rescale": False}),
    ("ViT", {"size": 30, "do_normalize": False, "rescale_factor": 0.5}),
    ("ViT", {"size": {"max_height": 90, "max_width": 70}, "do_pad": True}),
    ("ConvNext", {}),
    ("Detr", {"size": 60, "max_size": 99, "pad_size": {"height": 100, "width": 120}}),
    ("Detr", {"size": 60}),
    ("DPT", {"size": 50, "do_pad": True, "size_divisor": 14}),
    ("Sam2", {"size": {"height": 64, "width": 64}}),
    ("Sam3", {"size": {"height": 56, "width": 56}}),
    ("Qwen2VL", {"min_pixels": 4096, "max_pixels": 65536, "patch_size": 16}),
    ("Gemma3", PAN_AND_SCAN),
    ("Gemma4", {"max_soft_tokens": 70}),
    ("GotOcr2", {"size": {"height": 32, "width": 48}, "crop_to_patches": True, "min_patches": 2}),
    ("Idefics3", {"size": {"longest_edge": 150}, "max_image_size": {"longest_edge": 64}}),
    ("SmolVLM", {"size": {"longest_edge": 99}, "do_image_splitting": False}),
    ("Pixtral", {"size": {"longest_edge": 200}, "patch_size": 28}),
]


@functools.cache
def pixels_of(shape):
    return noise(np.random.default_rng(shape), *shape)


def pictures(shapes):
    return [Image.fromarray(pixels_of(shape)) for shape in shapes]


def reference(name, settings, backend="torchvision"):
    transformers = pytest.importorskip("transformers")
    torchvision = pytest.importorskip("torchvision")
    if name in ("SmolVLM", "Idefics3") and backend != "pil" and torchvision.__version__ < "0.27":
        pytest.skip("with this torchvision, transformers puts bicubic in the place of Lanczos")
    kind = getattr(transformers, f"{name}ImageProcessor{'Pil' * (backend == 'pil')}", None)
    processor = (kind or pytest.skip("this transformers lacks the class"))(**settings)
    return lambda images: {
        key: np.asarray(value) for key, value in processor(images, return_tensors="pt").items()
    }


def assert_equal_reference(pipe, process, images, nested=False):
    """An image that the reference refuses must fail alone. The rest go as one batch if they can."""
    alone = {}
    for index, image in enumerate(images):
        try:
            alone[index] = process([image])
        except (ValueError, RuntimeError):
            continue
    batches = list(pipe.map(images, on_error="skip"))
    assert [index for batch in batches for index in batch.indices] == list(alone)
    assert len(alone) >= len(images) - 3
    for batch in batches:
        chosen = [images[index] for index in batch.indices]
        if len(chosen) == 1 and not nested:
            expected = alone[batch.indices[0]]
        else:
            expected = process([[image] for image in chosen] if nested else chosen)
        assert set(batch) == set(expected)
        for key, array in batch.numpy().items():
            assert_same_bits(array, expected[key], key)
    for shapes, outputs in zip(
        pipe.shapes([images[i] for i in alone]), alone.values(), strict=True
    ):
        assert shapes["shapes"] == {key: array.shape for key, array in outputs.items()}


@pytest.mark.parametrize("preset", PROCESSORS)
def test_presets_equal_hugging_face(preset):
    process = reference(*PROCESSORS[preset])
    shapes = ORDINARY + ODD[: 2 if preset == "depth-anything" else 5]
    pipe = vispipe.Pipeline(preset, "cpu", "f32")
    assert_equal_reference(pipe, process, pictures(shapes), nested=preset == "smolvlm")


@pytest.mark.parametrize("backend", importers.BACKENDS)
@pytest.mark.parametrize(
    ("name", "settings"), [*PROCESSORS.values(), *VARIANTS], ids=lambda x: str(x)[:20]
)
def test_imported_settings_equal_hugging_face(tmp_path, name, settings, backend):
    if backend == "pil" and not Image.__version__.startswith("13."):
        pytest.skip("needs Pillow 13")
    process = reference(name, settings, backend)
    path = tmp_path / "preprocessor_config.json"
    path.write_text(json.dumps(settings | {"image_processor_type": f"{name}ImageProcessor"}))
    pipe = vispipe.Pipeline.from_pretrained(path, "cpu", "f32", backend=backend)
    images = pictures([(333, 500), (701, 310), (27, 26)])
    assert_equal_reference(pipe, process, images, nested=name in ("SmolVLM", "Idefics3"))


@pytest.mark.parametrize("preset", [*PROCESSORS, "imagenet", "yolo"])
def test_presets_on_a_gpu_equal_the_cpu(gpu, preset):
    images = pictures(ORDINARY + ODD)
    items = [*SAMPLES, *(encode(image, "JPEG") for image in images), *images[:2]]
    for dtype in ("bf16", "f32"):
        pipes = gpu(preset, dtype=dtype), vispipe.Pipeline(preset, "cpu", dtype)
        maps = [pipe.map(items, on_error="skip") for pipe in pipes]
        for ours, theirs in zip(*maps, strict=True):
            assert (ours.indices, ours.splits) == (theirs.indices, theirs.splits)
            for key, array in ours.numpy().items():
                assert_same_bits(array, theirs[key], key)


def test_imagenet_equals_torchvision_on_pil():
    transforms = pytest.importorskip("torchvision.transforms")
    if not Image.__version__.startswith("13."):
        pytest.skip("needs Pillow 13")
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    process = transforms.Compose(
        [*steps, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    )
    images = pictures(ORDINARY + ODD)
    result = values(vispipe.Pipeline("imagenet", "cpu", "f32")(images))
    assert_same_bits(result, np.stack([process(image) for image in images]))


def test_yolo_equals_opencv():
    cv2 = pytest.importorskip("cv2")
    images = pictures([*ORDINARY, *ODD, (1280, 1280), (1, 9000)])
    batch = vispipe.Pipeline("yolo", "cpu", "f32")(images, on_error="skip")
    assert list(batch.errors) == [len(images) - 1]
    for image, result in zip(images, values(batch), strict=False):
        width, height = (
            round(side * min(640 / image.height, 640 / image.width)) for side in image.size
        )
        borders = [
            round((640 - side) / 2 + nudge) for side in (height, width) for nudge in (-0.1, 0.1)
        ]
        fitted = cv2.resize(np.asarray(image), (width, height), interpolation=cv2.INTER_LINEAR)
        boxed = cv2.copyMakeBorder(fitted, *borders, cv2.BORDER_CONSTANT, value=(114, 114, 114))
        assert_same_bits(result, boxed.transpose(2, 0, 1).astype(np.float32) / 255)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timm_configs_equal_timm(tmp_path, mode):
    data = pytest.importorskip("timm.data")
    if not Image.__version__.startswith("13."):
        pytest.skip("needs Pillow 13")
    settings = {
        "input_size": [3, 96, 96],
        "crop_pct": 0.9,
        "crop_mode": mode,
        "interpolation": "bicubic",
    }
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings}))
    transform = data.create_transform(**data.resolve_data_config(pretrained_cfg=settings))
    images = pictures([(333, 500), (701, 310), (27, 26), (100, 107), (131, 100)])
    result = values(vispipe.Pipeline.from_pretrained(tmp_path, "cpu", "f32")(images))
    assert_same_bits(result, np.stack([transform(image) for image in images]))


def test_size_rules_equal_hugging_faces_on_many_sizes():
    models = pytest.importorskip("transformers.models")
    from importlib import import_module

    from vispipe.stages import areas, grids, sizes

    def module(name):
        return import_module(f"{models.__name__}.{name}.image_processing_{name}")

    rng = np.random.default_rng(1)
    for h, w in np.exp(rng.uniform(3.5, 8.7, (3000, 2))).astype(int).tolist():
        limits = {"min_pixels": 3136, "max_pixels": 1003520}
        assert areas.pixel_range(h, w, multiple=28, **limits) == module("qwen2_vl").smart_resize(
            h, w, 28, **limits
        )
        assert areas.patch_budget(h, w, max_pixels=65536, multiple=16) == module(
            "siglip2"
        ).get_image_size_for_max_num_patches(h, w, 16, 256)
        assert areas.pixel_budget(h, w, max_pixels=645120, multiple=48) == module(
            "gemma4"
        ).get_aspect_ratio_preserving_size(h, w, 16, 2520, 3)
        assert sizes.shortest(h, w, shortest=800, longest=1333) == module(
            "detr"
        ).get_size_with_aspect_ratio((h, w), 800, 1333)
        image = np.broadcast_to(0, (3, h, w))
        assert sizes.shrink(h, w, size=(1024, 1024), multiple=16) == module(
            "pixtral"
        ).get_resize_output_image_size(image, 1024, 16, "channels_first")
        assert sizes.longest_even(h, w, longest=2048) == module(
            "smolvlm"
        ).get_resize_output_image_size(image, 2048)
        dpt = module("dpt").get_resize_output_image_size(image, (518, 518), True, 14)
        assert sizes.least_change(h, w, size=(518, 518), multiple=14) == (dpt.height, dpt.width)
        columns, rows = module("got_ocr2").get_optimal_tiled_canvas((h, w), (448, 448), 1, 12)
        assert grids.nearest_aspect(h, w, size=448, max_tiles=12).size == (
            448 * rows,
            448 * columns,
        )


def test_a_preset_reads_files_as_it_reads_their_pixels():
    assert_same_bits(
        on_cpu("qwen2-vl", SAMPLES), on_cpu("qwen2-vl", [Image.open(p) for p in SAMPLES])
    )
