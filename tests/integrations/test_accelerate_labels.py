"""`segmentation_maps` in `accelerate`, and `masks` in imported configs. It runs on 4.57 too."""

import copy
import inspect
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, noise

T = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from support.stand_ins import PT, assert_same, jpegs, logged, opened  # noqa: E402

import vispipe  # noqa: E402
from vispipe import importers  # noqa: E402
from vispipe.importers.huggingface.labels import LABELS  # noqa: E402

IS_OLDEST = T.__version__.startswith("4.")
SUFFIXES = {"torchvision": "Fast", "pil": ""} if IS_OLDEST else {"torchvision": "", "pil": "Pil"}
ROUNDS = int(os.environ.get("VISPIPE_PROCESSOR_CASES", 3))
BOX, CROP = {"height": 70, "width": 90}, {"height": 51, "width": 77}
SETTINGS = {
    "Beit": {"size": BOX, "do_center_crop": True, "crop_size": {"height": 75, "width": 61}},
    "CHMv2": {"do_resize": True, "size": BOX, "keep_aspect_ratio": False, "size_divisor": 23},
    # In 4.57, the slow class pads no labels, and the Fast one pads images otherwise.
    "DPT": {"size": {"height": 70, "width": 70}, "do_pad": not IS_OLDEST, "size_divisor": 23},
    "MobileNetV2": {"size": {"shortest_edge": 66}, "crop_size": CROP},
    "MobileViT": {"size": {"shortest_edge": 66}, "crop_size": CROP},
    "Sam": {
        "size": {"longest_edge": 64},
        "pad_size": {"height": 64, "width": 64},
        "mask_size": {"longest_edge": 48},
        "mask_pad_size": {"height": 48, "width": 50},
    },
    "Sam2": {"size": BOX, "mask_size": CROP},
    "Sam3": {"size": BOX},
    "Sapiens2": {"size": BOX, "do_pad": True},
    "Segformer": {"size": BOX},
}
NAMES = set(dir(T))  # which takes a third of a second
CLASSES = [
    (name, backend)
    for name in SETTINGS
    for backend, suffix in SUFFIXES.items()
    if f"{name}ImageProcessor{suffix}" in NAMES
]
SIZES = (90, 131), (200, 77), (34, 36)
FILES = jpegs(*SIZES)


def processor(name, backend, **settings):
    kind = getattr(T, f"{name}ImageProcessor{SUFFIXES[backend]}")
    return kind(**copy.deepcopy(SETTINGS[name]) | settings)


def maps(sizes=SIZES, seed=0):
    """A sixth of the labels are 0 and a sixth 255, which reducing treats apart."""
    rng = np.random.default_rng(seed)
    return [noise(rng, *size)[..., 0].copy() for size in sizes]


def with_palette(labels):
    image = Image.fromarray(labels)
    image.putpalette(bytes(range(256))[::-1] * 3)
    return image


def outcome(process, images, given, **options):
    """Each call has its own maps, since Pillow's back end reduces them in place."""
    try:
        return process(opened(images), copy.deepcopy(given), **options)
    except Exception as error:
        return type(error).__name__


def assert_agree(fast, reference, images, given, **options):
    ours = outcome(fast, images, given, **options)
    assert_same(ours, outcome(reference, images, given, **options))
    return ours


@pytest.mark.skipif(IS_OLDEST, reason="the table follows the newest release")
def test_the_table_has_every_class_that_makes_labels():
    sources = Path(inspect.getfile(T)).parent.glob("models/*/image_processing_*.py")
    texts = {path.parent.name.replace("_", ""): path.read_text() for path in sources}
    found = {name for name, text in texts.items() if "segmentation_maps" in text}
    with_binary_masks = {"eomt", "mask2former", "maskformer", "oneformer"}
    assert found - with_binary_masks == {name.lower() for name in LABELS}
    assert set(SETTINGS) == set(LABELS)


@pytest.mark.parametrize(("name", "backend"), CLASSES)
def test_each_class_gives_the_references_labels(name, backend, caplog):
    # The Fast classes of 4.57 return only the last map once they have reduced them.
    reduces = LABELS[name].can_reduce and not (IS_OLDEST and backend == "torchvision")
    reference = processor(name, backend, **{"do_reduce_labels": True} if reduces else {})
    fast, rng = vispipe.accelerate(reference, "cpu"), np.random.default_rng(1)
    for seed in range(ROUNDS):
        sizes = [tuple(rng.integers(20, 300, 2).tolist()) for _ in range(3)]
        result = assert_agree(fast, reference, jpegs(*sizes), maps(sizes, seed), **PT)
        assert result["labels"].dtype == torch.int64
    assert not logged(caplog)


KINDS = {
    "P": with_palette,
    "L": Image.fromarray,
    "I;16": lambda labels: Image.fromarray(labels.astype(np.uint16)),
    "I": lambda labels: Image.fromarray(labels.astype(np.int32)),
    "bool": lambda labels: labels > 99,
    "f32": lambda labels: labels.astype(np.float32),
    "u8 tensor": torch.from_numpy,
    "i64 tensor": lambda labels: torch.from_numpy(labels).long(),
}


@pytest.mark.parametrize("backend", SUFFIXES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_map_is_taken(kind, backend, caplog):
    reference = processor("Segformer", backend)
    fast, given = vispipe.accelerate(reference, "cpu"), list(map(KINDS[kind], maps()))
    result = assert_agree(fast, reference, FILES, given, **PT)
    assert isinstance(result, str) or not logged(caplog)  # 4.57 cannot make a tensor of I;16
    assert_agree(fast, reference, FILES, given, do_reduce_labels=True, **PT)


@pytest.mark.parametrize("backend", SUFFIXES)
def test_maps_come_alone_stacked_or_by_keyword_and_images_stay_unloaded(backend, caplog):
    reference = processor("Segformer", backend)
    fast, (one, two) = vispipe.accelerate(reference, "cpu"), maps(SIZES[:1] * 2)
    assert_agree(fast, reference, FILES[0], one, **PT)
    assert_agree(fast, reference, FILES[:1] * 2, np.stack([one, two]), **PT)
    if not (IS_OLDEST and backend == "torchvision"):  # it cannot return lists
        assert_agree(fast, reference, FILES[:1] * 2, (one, two))
    images = opened(FILES)
    ours = fast(images=images, segmentation_maps=maps(), **PT)
    assert_same(ours, reference(images=opened(FILES), segmentation_maps=maps(), **PT))
    assert all(image.tile for image in images) and not logged(caplog)


def test_images_may_be_arrays_or_tensors(caplog):
    reference = processor("Segformer", "torchvision")
    fast, pixels = vispipe.accelerate(reference, "cpu"), list(map(np.array, opened(FILES)))
    for images in (pixels, [torch.from_numpy(image).permute(2, 0, 1) for image in pixels]):
        assert_agree(fast, reference, images, maps(), **PT)
    assert not logged(caplog)


def test_wide_and_negative_labels_are_kept(caplog):
    reference = processor("MobileViT", "torchvision")
    given = [labels.astype(np.int64) * 30_000 - 100 for labels in maps()]
    given[1] = maps()[1].astype(np.int64)
    fast = vispipe.accelerate(reference, "cpu")
    result = assert_agree(fast, reference, FILES, given, **PT)
    assert (result["labels"].min(), result["labels"].max()) == (-100, 255 * 30_000 - 100)
    if not IS_OLDEST:  # its Fast classes lose maps as they reduce them
        from_zero = [labels + 100 for labels in given]
        assert_agree(fast, reference, FILES, from_zero, do_reduce_labels=True, **PT)
    assert not logged(caplog)


@pytest.mark.parametrize(
    ("name", "backend", "change", "cause"),
    [
        ("Beit", "torchvision", lambda x: x.astype(np.int32), "blends labels in floating point"),
        ("Segformer", "torchvision", lambda x: x * np.int64(1 << 20), "a label is not from"),
        ("Segformer", "pil", lambda x: x / 255, "not a whole number"),
        ("Segformer", "torchvision", lambda x: x[1:], "in number or size"),
        ("Segformer", "torchvision", lambda x: x[None], "has 3 axes"),
        ("Segformer", "torchvision", lambda x: Image.fromarray(x).convert("RGB"), "not a grey"),
    ],
)
def test_other_maps_go_to_the_reference(name, backend, change, cause, caplog):
    reference = processor(name, backend)
    given = list(map(change, maps()))
    assert_agree(vispipe.accelerate(reference, "cpu"), reference, FILES, given, **PT)
    assert cause in logged(caplog)[0]


def test_a_class_that_treats_maps_otherwise_is_noticed(monkeypatch, caplog):
    reference = processor("Segformer", "pil", do_reduce_labels=True)
    monkeypatch.setattr(type(reference), "reduce_label", lambda self, labels: labels)
    assert_agree(vispipe.accelerate(reference, "cpu"), reference, FILES, maps(), **PT)
    assert "on test maps, its labels differs" in logged(caplog)[0]


@pytest.mark.parametrize("backend", SUFFIXES)
@pytest.mark.parametrize("name", ["Segformer", "MobileNetV2", "MobileViT", "Sam", "DPT"])
def test_an_imported_config_gives_the_references_labels(name, backend):
    sam = SETTINGS["Sam"]
    alike = {"Sam": {"mask_size": sam["size"], "mask_pad_size": sam["pad_size"]}}
    reference = processor(name, backend, **(alike | {"DPT": {"resample": 0}}).get(name, {}))
    theirs = reference(opened(FILES), maps(), **PT)["labels"]
    with vispipe.Pipeline.from_pretrained(reference, "cpu") as pipe:
        assert_same_bits(pipe(FILES, masks=maps()).numpy()["masks"], theirs.numpy())


def test_an_import_has_keys_for_masks_only_where_they_give_the_references_labels():
    for reference in (T.CLIPImageProcessor(), T.DPTImageProcessor(), T.SamImageProcessor()):
        assert not {"mask_fill", "mask_filter"} & set(
            importers.convert(reference).get("output", {})
        )
