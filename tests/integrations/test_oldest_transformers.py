"""Live imports and `accelerate` on whichever transformers is installed, down to the oldest.

CI runs this file with the newest release and again with 4.57, which has a slow class on Pillow
and a `Fast` one on torchvision for most models.
"""

import copy
import itertools
import random

import numpy as np
import pytest
from PIL import Image
from support import assert_same_bits, encode
from support.processor_cases import random_pixels, small

T = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from support.stand_ins import PT, assert_agree, assert_same, jpegs, logged, opened, tokenizer  # noqa: E402
from support.video_classes import SMALL, frames, metadata  # noqa: E402

import vispipe  # noqa: E402

IS_OLDEST = T.__version__.startswith("4.")
SUFFIXES = {"torchvision": "Fast", "pil": ""} if IS_OLDEST else {"torchvision": "", "pil": "Pil"}
both_backends = pytest.mark.parametrize("backend", SUFFIXES)
FILES = jpegs((90, 131), (200, 77), (34, 36))
IMAGES = list(map(Image.fromarray, random_pixels(random.Random(0), 8, 40, 150)))
POPULAR = "CLIP ConvNext Detr Gemma3 LlavaOnevision Pixtral Qwen2VL Sam Siglip2 ViT".split()  # noqa: SIM905


def image_processor(name, backend, **settings):
    kind = getattr(T, f"{name}ImageProcessor{SUFFIXES[backend]}")
    return kind(**copy.deepcopy(small(name)) | settings)


def video_processor(name, **settings):
    usual = SMALL.get(name, {"size": {"height": 30, "width": 44}})
    return getattr(T, f"{name}VideoProcessor")(**copy.deepcopy(usual) | settings)


def assert_equal(batch, theirs):
    ours = batch.numpy()
    assert set(ours) == set(theirs) - {"patch_offsets"}  # Eomt leaves that empty
    for name, array in ours.items():
        assert_same_bits(array, np.asarray(theirs[name]), name)


def assert_imports(source, processor, **keywords):
    with vispipe.Pipeline.from_pretrained(source, "cpu", "f32", **keywords) as pipe:
        for image in IMAGES:
            assert_equal(pipe([image]), processor([image], **PT))


@both_backends
@pytest.mark.parametrize("name", [*POPULAR, "Chameleon", "OwlViT"])
def test_a_live_class_is_imported_with_its_own_bits(name, backend):
    processor = image_processor(name, backend)
    assert_imports(processor, processor)


@both_backends
@pytest.mark.parametrize("name", POPULAR)
def test_accelerate_runs_vispipe(name, backend, caplog):
    reference = image_processor(name, backend)
    fast, images = vispipe.accelerate(reference, "cpu"), opened(FILES)
    assert_same(fast(images, **PT), reference(opened(FILES), **PT))
    assert all(image.tile for image in images)  # Pillow has not loaded them
    assert not logged(caplog)


@both_backends
@pytest.mark.parametrize("name", ["CLIP", "Pixtral"])
def test_accelerate_treats_alpha_as_the_class_does(name, backend, caplog):
    reference = image_processor(name, backend)
    file = encode(np.random.default_rng(0).integers(0, 256, (50, 70, 4), np.uint8), "PNG")
    assert_agree(vispipe.accelerate(reference, "cpu"), reference, [file], **PT)
    assert not logged(caplog)


@both_backends
def test_a_calls_size_wins_over_the_attributes(backend, caplog):
    reference = image_processor("Qwen2VL", backend, min_pixels=900, max_pixels=3000)
    size = {"shortest_edge": 64, "longest_edge": 9000}
    assert_agree(vispipe.accelerate(reference, "cpu"), reference, FILES, size=size, **PT)
    assert not logged(caplog)


@both_backends
def test_keywords_override_a_live_class(backend):
    expected = image_processor("Qwen2VL", backend, min_pixels=900, max_pixels=2000)
    assert_imports(image_processor("Qwen2VL", backend), expected, max_pixels=2000)


@both_backends
@pytest.mark.parametrize("name", ["Donut", "Eomt", "Mask2Former", "MaskFormer", "SmolVLM", "Yolos"])
def test_a_class_whose_code_has_changed_is_equal_or_refused_by_name(name, backend):
    processor = image_processor(name, backend)
    try:
        assert_imports(processor, processor)
    except vispipe.ConfigError as error:
        assert IS_OLDEST and str(error).startswith(f"{type(processor).__name__}: it is not supp")


@both_backends
def test_saved_settings(backend, tmp_path):
    processor = image_processor("CLIP", backend)
    processor.save_pretrained(tmp_path)
    assert_imports(tmp_path, processor, **({"backend": "pil"} if backend == "pil" else {}))


@both_backends
def test_verify_loads_the_back_ends_class(backend, cli):
    image_processor("CLIP", backend).save_pretrained("model")
    IMAGES[0].save("a.png")
    assert cli("import", "model", "--backend", backend, "-o", "a.toml")[0] == 0
    options = "--against", "model", "--backend", backend, "--device", "cpu", "--dtype", "f32"
    assert cli("verify", "a.toml", "a.png", *options)[0] == 0


def qwen2_vl(backend):
    kind = T.Qwen2TokenizerFast if IS_OLDEST else T.PreTrainedTokenizerFast
    words = tokenizer("<|image_pad|>", "<|video_pad|>", kind=kind)
    videos = video_processor("Qwen2VL")
    return T.Qwen2VLProcessor(image_processor("Qwen2VL", backend), words, videos)


def llava(backend):
    return T.LlavaProcessor(image_processor("CLIP", backend), tokenizer("<image>"), patch_size=8)


def gemma3(backend):
    words = tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    return T.Gemma3Processor(image_processor("Gemma3", backend), words, image_seq_length=4)


def pixtral(backend):
    words = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    images = image_processor("Pixtral", backend)
    return T.PixtralProcessor(images, words, patch_size=8, spatial_merge_size=2)


def smolvlm(backend):
    pytest.importorskip("num2words")
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", *places)
    images = image_processor("SmolVLM", backend, return_row_col_info=False)
    return T.SmolVLMProcessor(images, words, video_processor("SmolVLM"), image_seq_len=2)


def internvl(backend):
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    words = tokenizer(context_image_token="<context>", **marks)
    images = image_processor("GotOcr2", backend, crop_to_patches=False)
    return T.InternVLProcessor(images, words, video_processor("InternVL"), image_seq_length=2)


@pytest.mark.parametrize(
    ("make", "backend"),
    [*itertools.product([qwen2_vl, llava, gemma3, pixtral, internvl], SUFFIXES), (smolvlm, "pil")],
)
def test_multimodal_processors(make, backend, caplog, tmp_path):
    reference = make(backend)
    options = {"text": [getattr(reference, "boi_token", reference.image_token)], **PT}
    theirs = reference(images=opened(FILES[:1]), **options)
    assert_same(vispipe.accelerate(reference, "cpu")(images=opened(FILES[:1]), **options), theirs)
    assert not logged(caplog)
    # Its saved settings lack the options that it adds to each call.
    reference.save_pretrained(tmp_path)
    for source in reference, tmp_path:
        with vispipe.Pipeline.from_pretrained(source, "cpu", "f32", backend=backend) as pipe:
            assert_same(pipe(FILES[:1]).torch()["pixel_values"], theirs["pixel_values"])


@pytest.mark.parametrize(
    ("name", "sampling"),
    [
        ("InternVL", {"num_frames": 4}),
        ("LlavaOnevision", {"fps": 3}),
        ("Qwen2VL", {"fps": 2}),
        ("Qwen3VL", {"num_frames": 4, "fps": None}),
        ("SmolVLM", {"num_frames": 4, "fps": 1}),
    ],
)
def test_video_processors(name, sampling, caplog):
    reference, clip = video_processor(name, do_sample_frames=True, **sampling), frames(0, 14)
    ours, theirs = (
        processor([clip], video_metadata=[metadata(clip, 4)], **PT)
        for processor in (vispipe.accelerate(reference, "cpu"), reference)
    )
    assert_same(ours, theirs)
    assert not logged(caplog)
    with vispipe.Pipeline.from_pretrained(reference, "cpu", "f32") as pipe:
        assert_equal(pipe([{"frames": clip, "fps": 4}]), theirs)


@pytest.mark.parametrize("make", [qwen2_vl, internvl])
def test_clips_inside_multimodal_processors(make, caplog):
    reference, clip = make("torchvision"), frames(0, 4)
    options = {"videos": [clip], "text": [reference.video_token], **PT}
    assert_same(vispipe.accelerate(reference, "cpu")(**options), reference(**options))
    assert not logged(caplog)
    with vispipe.Pipeline.from_pretrained(reference, "cpu", "f32", kind="video") as pipe:
        assert_equal(pipe([clip]), reference.video_processor([clip], **PT))


def test_an_older_release_is_refused(monkeypatch):
    processor = image_processor("CLIP", "pil")
    monkeypatch.setattr("transformers.__version__", "4.56.2")
    for entry in vispipe.accelerate, vispipe.Pipeline.from_pretrained:
        with pytest.raises(vispipe.ConfigError, match=r"transformers 4\.57 or later, not 4\.56\.2"):
            entry(processor, "cpu")
