"""`accelerate` on every supported class: the reference's results, and without its help.

With VISPIPE_PROCESSOR_CASES above 3, it also takes the classes' defaults, and random calls.
"""

import copy
import random
from contextlib import suppress

import pytest
from support import encode
from support.processor_cases import may_refuse, random_pixels, small, varied

import vispipe
from vispipe.importers.huggingface.processors import PROCESSORS

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")

from support.processor_classes import (  # noqa: E402
    CASES,
    CHANGED,
    IS_OLDER,
    NESTED,
    class_of,
    classes,
    required,
    two_threads,  # noqa: F401
    usual_backend,
)
from support.stand_ins import (  # noqa: E402
    PT,
    accelerate,
    assert_agree,
    assert_same,
    jpegs,
    logged,
    natively,
    opened,
)

A, B, C, D = jpegs((90, 131), (200, 77), (34, 36), (41, 150))
# With the small settings, these take long to blur the test images, or leave nothing of them.
LARGER = {"Owlv2": {"size": 400}, "Yolos": {"size": {"shortest_edge": 64, "longest_edge": 160}}}
# With these, the smallest test image gives no tiles, and so shows what is then left out.
LARGER |= {name: {"tile_size": 110} for name in ("DeepseekOcr2", "UnlimitedOcr")}
LARGER["Step3p7"] = {"size": 110}


# ViTPose wants boxes, and has tests of its own.
NAMES = [name for name in PROCESSORS if name != "VitPose"]
POPULAR = {"CLIP", "Detr", "Gemma3", "Qwen2VL", "Siglip2", "ViT"}
# Beside the refused settings, only these may send a random call to the reference.
FALLBACKS = (
    *("resize, crop or pad to one size", "of different sizes together"),
    *("unequal numbers of tiles", "without AVX-512"),
)
# These group or pad the images of some calls in ways of their own.
OWN_BATCHES = ("CHMv2", "Fuyu", "LlavaOnevision")


def may_fall_back(name, message):
    is_own_batch = name in OWN_BATCHES and "differs from what vispipe makes" in message
    return is_own_batch or may_refuse(name, message) or any(cause in message for cause in FALLBACKS)


def reference_of(name, settings=None):
    settings = small(name) | LARGER.get(name, {}) if settings is None else settings
    return class_of(name, usual_backend(name)).from_dict(copy.deepcopy(settings))


@natively
@pytest.mark.parametrize("settings", ["small", "defaults"][: 1 + (CASES > 3)])
@pytest.mark.parametrize("name", NAMES)
def test_every_class_takes_vispipes_path(build, name, settings, caplog):
    reference = reference_of(name, required(name) if settings == "defaults" else None)
    fast, compared = accelerate(build, reference), 0
    for files in ([A, B, C, D], [B, B, B], [C, C, C]):
        files, expected = [[file] for file in files] if name in NESTED else files, None
        with suppress(ValueError, RuntimeError):  # it cannot stack images of different sizes
            expected = reference(opened(files), **PT)
        if expected is not None:
            images = opened(files)
            assert_same(fast(images, **PT), expected)
            assert all(
                (entry[0] if name in NESTED else entry).tile for entry in images
            )  # not loaded
            compared += 1
    assert compared >= 2 and not logged(caplog)


@pytest.mark.parametrize(
    ("name", "is_served"),
    [
        *(("Mllama", True), ("Idefics2", True), ("Lfm2Vl", True), ("MiniCPMV4_6", True)),
        *(("LlavaOnevision", False), ("Fuyu", False)),
    ],
)
def test_samples_of_several_images(name, is_served, caplog):
    reference = reference_of(name)
    files = [[A, B], [D, C]] if name == "Fuyu" else [[A, B, C], [D]]
    assert_agree(vispipe.accelerate(reference, "cpu"), reference, files, **PT)
    assert len(logged(caplog)) == (not is_served)


def test_outputs_that_the_test_images_do_not_show_are_not_guessed(caplog):
    reference = reference_of("DeepseekOcr2", {"size": 48, "tile_size": 1600, "max_patches": 2})
    fast = vispipe.accelerate(reference, "cpu")
    assert "pixel_values_local" not in assert_agree(fast, reference, [A], **PT)
    assert not logged(caplog)
    assert "pixel_values_local" in assert_agree(fast, reference, jpegs((40, 1700)), **PT)
    assert len(logged(caplog)) == 1


def test_sizes_that_the_reference_cannot_stack_still_raise():
    with pytest.raises(ValueError, match="equal size"):
        vispipe.accelerate(reference_of("CHMv2"), "cpu")(opened([A, B]), **PT)


def test_other_variants_of_torchs_floats_go_to_the_reference(monkeypatch, caplog):
    molmo, owl = reference_of("Molmo2"), reference_of("Owlv2")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert_agree(vispipe.accelerate(owl, "cpu"), owl, [A], **PT)
    fast = vispipe.accelerate(molmo, "cpu")
    torch.set_num_threads(1)
    assert_agree(fast, molmo, [A], **PT)
    blur, threads = logged(caplog)
    assert "without AVX-512" in blur and "with one thread" in threads


@pytest.mark.parametrize("name", NAMES if CASES > 3 else sorted(CHANGED | POPULAR))
def test_random_calls_never_differ(name, caplog):
    """This holds in any release, though an older one may send more calls to the reference."""
    rng, compared = random.Random(name), 0
    kind = classes().get((name, usual_backend(name))) or pytest.skip("needs a newer transformers")
    for case in range(max(CASES // 10, 3 if name in POPULAR else 1)):
        settings, reference = varied(name, rng) if case else small(name), None
        with suppress(Exception):  # it has no error type of its own
            reference = kind.from_dict(copy.deepcopy(settings | LARGER.get(name, {})))
        if reference is None:
            continue
        caplog.clear()
        fast = vispipe.accelerate(reference, "cpu")
        files = [encode(pixels, "PNG") for pixels in random_pixels(rng, 8, 12)]
        for _ in range(8):
            call = [
                rng.choices(files, k=rng.choice([1, 1, 2, 4])) for _ in range(rng.randint(1, 4))
            ]
            call, options, expected = rng.choice([call, call[0]]), rng.choice([PT, PT, {}]), None
            with suppress(Exception):
                expected = reference(opened(call), **options)
            if expected is not None:
                assert_same(fast(opened(call), **options), expected, f"{settings}")
                compared += 1
                for message in () if IS_OLDER else logged(caplog):
                    assert may_fall_back(name, message), (message, settings)
    assert compared
