"""An accelerated image processor: its results, its options, and what it leaves to the reference."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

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

import vispipe  # noqa: E402
from vispipe.integrations.matching import ImageMatch  # noqa: E402

CLIP = transformers.CLIPImageProcessor
A, B, C, D = FILES = jpegs((90, 131), (200, 77), (64, 64), (33, 150))
SMALL = {
    "CLIP": {},
    "Detr": {"size": {"shortest_edge": 40, "longest_edge": 70}},
    "Qwen2VL": {"size": {"shortest_edge": 3136, "longest_edge": 12544}},
    "SmolVLM": {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    "Pixtral": {"size": {"longest_edge": 96}},
    "Siglip2": {"max_num_patches": 16},
}


def small(name):
    return getattr(transformers, f"{name}ImageProcessor")(**copy.deepcopy(SMALL[name]))


def test_opened_jpegs_are_decoded_by_vispipe(build, caplog):
    fast, images = accelerate(build, CLIP()), opened(FILES)
    result = fast(images, **PT)
    assert_same(result, CLIP()(opened(FILES), **PT))
    assert result["pixel_values"].is_cuda == (build.name == "cuda")
    assert all(image.tile for image in images)  # Pillow has not loaded them
    assert np.array_equal(images[0], opened(A))  # but it still can
    assert not logged(caplog)


@natively
@pytest.mark.parametrize("name", SMALL)
def test_every_nesting_and_type_of_result(build, name, caplog):
    reference = small(name)
    fast = accelerate(build, reference)
    for files in (A, [B], (A, B), FILES, [[A], [B]], [[A, B, C, D], [B]], [[A], [], [C, D]]):
        assert_agree(fast, reference, files, **PT)
    assert_agree(fast, reference, [[A, B], [C]])
    if name != "Pixtral":  # the reference fails
        assert_agree(fast, reference, [A, B, C], return_tensors="np")
    assert_same(fast.preprocess(images=opened(A), **PT), reference(opened(A), **PT))
    assert not logged(caplog)


@natively
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CLIP", {"size": 50, "crop_size": [41, 60], "resample": 2}),
        ("CLIP", {"image_mean": 0.25, "image_std": (0.5, 0.25, 1.0), "do_rescale": None}),
        ("CLIP", {"do_rescale": False, "do_normalize": False, "device": "cpu"}),
        ("Detr", {"pad_size": {"height": 80, "width": 72}}),
        ("Qwen2VL", {"do_rescale": False, "do_normalize": False}),
        ("Qwen2VL", {"min_pixels": 784, "max_pixels": 3136}),
        ("Qwen2VL", {"max_pixels": 3136, "size": {"shortest_edge": 784, "longest_edge": 9408}}),
        ("SmolVLM", {"return_row_col_info": True}),
        ("SmolVLM", {"return_row_col_info": True, "do_image_splitting": False}),
        ("Pixtral", {"patch_size": 32}),
    ],
)
def test_a_calls_options_mean_what_they_mean_to_the_reference(build, name, options, caplog):
    reference = small(name)
    fast = accelerate(build, reference)
    for keywords in (options, {}, options):
        assert_agree(fast, reference, [[A, B], [D]], **keywords, **PT)
    assert not logged(caplog)


def test_the_pil_back_end(caplog):
    reference = transformers.CLIPImageProcessorPil()
    fast = vispipe.accelerate(reference, "cpu")
    assert_agree(fast, reference, FILES)
    assert not logged(caplog)
    assert_agree(fast, reference, jpegs((3, 40), (1100, 9)), **PT)
    assert len(logged(caplog)) == 1


@natively
def test_dtype_is_what_to_would_give(build, caplog):
    reference = small("Qwen2VL")
    fast = accelerate(build, reference, dtype=torch.bfloat16)
    floats = [np.random.default_rng(0).random((40, 50, 3), np.float32)]
    for images, options in [
        (FILES, {}),
        (FILES, {"do_rescale": False, "do_normalize": False}),
        (floats, {}),
    ]:
        assert not logged(caplog)
        result = fast(opened(images), **options, **PT)
        assert_same(result, reference(opened(images), **options, **PT).to(torch.bfloat16))
        assert {tensor.is_cuda for tensor in result.values()} == {build.name == "cuda"}
    assert len(logged(caplog)) == 1
    assert result.to("cpu", torch.float16)["pixel_values"].dtype == torch.float16


@natively
def test_it_is_still_the_processor(build, tmp_path, caplog):
    reference = small("Detr")
    before = copy.deepcopy(vars(reference))
    fast = accelerate(build, reference, dtype="f16")
    assert isinstance(fast, type(reference)) and fast.to_dict() == reference.to_dict()
    assert not hasattr(fast, "post_process_depth_estimation")
    fast.save_pretrained(tmp_path)
    assert type(transformers.AutoImageProcessor.from_pretrained(tmp_path)) is type(reference)
    expected = reference(opened(FILES), **PT).to(torch.float16)
    copies = pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast), fast.from_pretrained(tmp_path)
    for other in (*copies, accelerate(build, fast, dtype="f16")):
        assert_same(other(opened(FILES), **PT), expected)

    fast.size["longest_edge"], fast.do_normalize = 50, False
    assert vars(reference) == before and type(reference) is transformers.DetrImageProcessor
    assert_same(copies[1](opened(FILES), **PT), expected)
    reference.size["longest_edge"], reference.do_normalize = 50, False
    assert_same(fast(opened(FILES), **PT), reference(opened(FILES), **PT).to(torch.float16))
    assert not logged(caplog)


def test_copies_do_not_compare_again_and_keep_their_own_settings(monkeypatch):
    fast = vispipe.accelerate(CLIP(), "cpu")
    pickled = pickle.dumps(fast)
    for first in fast, pickle.loads(pickled):
        assert_agree(first, CLIP(), FILES, **PT)
    assert pickle.dumps(fast) == pickled  # `datasets` keys its cache by this
    changed = copy.deepcopy(fast)
    changed.crop_size["height"] = 50
    assert_agree(changed, CLIP(crop_size={"height": 50, "width": 224}), FILES, **PT)
    monkeypatch.setattr(ImageMatch, "_compare", lambda *_: pytest.fail("it compares again"))
    for other in fast, copy.copy(fast), copy.deepcopy(fast), pickle.loads(pickled):
        assert_agree(other, CLIP(), FILES, **PT)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_later_default_type_of_torch_is_followed(dtype, caplog):
    fast = vispipe.accelerate(CLIP(), "cpu")
    assert_agree(fast, CLIP(), FILES, **PT)
    with default_dtype(dtype):
        assert_agree(fast, CLIP(), FILES, **PT)
    assert "default type" in logged(caplog)[0]
    images = opened(FILES)
    assert_same(fast(images, **PT), CLIP()(opened(FILES), **PT))
    assert images[0].tile  # vispipe is at work again


def test_autocast_is_followed():
    reference = transformers.Owlv2ImageProcessor(size=60)  # its blur is a convolution
    fast = vispipe.accelerate(reference, "cpu")
    usual = assert_agree(fast, reference, [A], **PT)["pixel_values"]
    with torch.autocast("cpu"):
        assert not torch.equal(assert_agree(fast, reference, [A], **PT)["pixel_values"], usual)


def test_a_default_device_without_values():
    with torch.device("meta"):  # as when a model is built without its weights
        fast = vispipe.accelerate(small("Qwen2VL"), "cpu")
        ours, theirs = (process(opened(FILES), **PT) for process in (fast, small("Qwen2VL")))
    assert_same(ours["pixel_values"], theirs["pixel_values"])
    assert ours["image_grid_thw"].device == theirs["image_grid_thw"].device


def test_what_cannot_be_matched_is_logged_once(caplog):
    reference = transformers.MaskFormerImageProcessor(size={"height": 32, "width": 32})
    fast, mask = vispipe.accelerate(reference, "cpu"), np.eye(64, dtype=np.uint8)
    for count, (arguments, options) in enumerate(
        [(([mask],), {"instance_id_to_semantic_id": {0: 1, 1: 1}}), (([mask], {0: 1, 1: 1}), {})], 1
    ):
        for _ in range(2):
            assert "mask_labels" in assert_agree(fast, reference, [C], *arguments, **options, **PT)
        assert len(logged(caplog)) == count
    assert logged(caplog)[0].endswith(
        "runs without vispipe: it is given instance_id_to_semantic_id"
    )


def test_a_ragged_result_is_the_references(caplog):
    reference = CLIP(do_center_crop=False, size=20)
    fast = vispipe.accelerate(reference, "cpu")
    assert_agree(fast, reference, [A, A])
    assert not logged(caplog)
    for files in ([A, B], [B, D]):
        assert_agree(fast, reference, files)
    assert len(logged(caplog)) == 1


def test_the_reference_on_a_gpu_has_other_bits_and_keeps_them(gpu, caplog):
    fast, pixels = accelerate(gpu, CLIP()), torch.from_numpy(np.array(opened(A))).cuda()
    assert_agree(fast, CLIP(), FILES, device="cuda", **PT)
    assert_agree(fast, CLIP(), [pixels], **PT)
    assert len(logged(caplog)) == 2


@pytest.mark.parametrize(
    ("images", "options"),
    [(A, {"sise": 3}), (A, {"size": {"side": 3}}), (A, {"do_resize": 1}), (7, {}), ("no.jpg", {})],
    ids=["unknown", "size", "type", "number", "path"],
)
def test_a_wrong_call_raises_the_references_error(images, options, caplog):
    errors = []
    for processor in (CLIP(), vispipe.accelerate(CLIP(), "cpu")):
        with pytest.raises(Exception) as error:
            processor(opened(images), **options)
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1] and not logged(caplog)


def test_a_class_that_has_changed_is_noticed_when_it_is_made(monkeypatch, caplog):
    vispipe.accelerate(CLIP(), "cpu")
    normalize = CLIP.normalize
    monkeypatch.setattr(
        CLIP, "normalize", lambda *a, **k: torch.nextafter(normalize(*a, **k), torch.tensor(9.0))
    )
    fast = vispipe.accelerate(CLIP(), "cpu", "bf16")
    assert len(logged(caplog)) == 1 and "pixel_values differs" in logged(caplog)[0]
    assert_same(fast(opened(A), **PT), CLIP()(opened(A), **PT).to(torch.bfloat16))
    assert len(logged(caplog)) == 1


@pytest.mark.parametrize("change", ["ignores an option", "reverses samples", "adds an output"])
def test_a_change_that_only_some_calls_meet(monkeypatch, change, caplog):
    preprocess = CLIP._preprocess_image_like_inputs

    def changed(self, images, *arguments, **options):
        is_nested = isinstance(images[0], list)
        if change == "ignores an option":
            options["resample"] = self.resample
        if change == "reverses samples" and is_nested:
            images = [sample[::-1] for sample in images]
        result = preprocess(self, images, *arguments, **options)
        if change == "adds an output" and is_nested:
            result["samples"] = len(images)
        return result

    monkeypatch.setattr(CLIP, "_preprocess_image_like_inputs", changed)
    fast = vispipe.accelerate(CLIP(), "cpu")
    assert not logged(caplog)
    assert_agree(fast, CLIP(), [[A, B], [C]], resample=2, **PT)
    assert len(logged(caplog)) == 1


def test_examples_that_fit_two_groupings_are_not_trusted(monkeypatch, caplog):
    monkeypatch.setattr("vispipe.integrations.matching._SIZES", ((61, 98), (437, 290), (70, 150)))
    reference = small("SmolVLM")  # it makes seven tiles of each
    assert_agree(vispipe.accelerate(reference, "cpu"), reference, [[A, B], [D]], **PT)
    assert len(logged(caplog)) == 1


@natively
def test_random_calls(build, caplog):
    rng = np.random.default_rng(0)
    files = jpegs(*rng.integers(12, 200, (12, 2)))
    for name in SMALL:
        reference = small(name)
        fast = accelerate(build, reference)
        for _ in range(12):
            lengths = rng.integers(1, 5, rng.integers(1, 4))
            samples = [[files[k] for k in rng.integers(12, size=length)] for length in lengths]
            assert_agree(fast, reference, samples, return_tensors=rng.choice(["pt", None]))
    assert not logged(caplog)


class Rare(CLIP):
    """It differs only on a size that no comparison would try."""

    def resize(self, image, **options):
        return super().resize(255 - image if image.shape[-1] == 131 else image, **options)


class Harmless(CLIP):
    resample = 2

    def __init__(self):
        super().__init__(crop_size=100)

    def describe(self):
        return "mine"


def test_subclasses_and_patches(caplog):
    fast = pickle.loads(pickle.dumps(vispipe.accelerate(Harmless(), "cpu")))
    assert_agree(fast, Harmless(), FILES, **PT)
    assert fast.describe() == "mine" and not logged(caplog)
    assert_agree(vispipe.accelerate(Rare(), "cpu"), Rare(), FILES, **PT)
    assert len(logged(caplog)) == 1 and "replaces CLIPImageProcessor.resize" in logged(caplog)[0]
    reference = Harmless()
    fast.center_crop = reference.center_crop = lambda image, size: image[..., :9, :9]
    assert_agree(fast, reference, FILES, **PT)
    assert len(logged(caplog)) == 2


def test_threads_share_one_with_more_options_than_it_keeps(monkeypatch):
    monkeypatch.setattr("vispipe.integrations.servers._MAX_MATCHES", 2)
    fast = vispipe.accelerate(CLIP(), "cpu")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: assert_agree(fast, CLIP(), FILES, crop_size=9 + k % 4), range(12)))
    assert len(fast._server._matches) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_workers_of_a_data_loader():
    fast = vispipe.accelerate(CLIP())
    loader = torch.utils.data.DataLoader(
        FILES, 4, num_workers=1, collate_fn=lambda files: fast(opened(files), **PT), timeout=60
    )
    assert_same(next(iter(loader)), CLIP()(opened(FILES), **PT))


def test_wrong_arguments():
    for arguments, message in [
        (("clip",), "expected a processor of images or video from transformers, not str"),
        ((transformers.Qwen2VLVideoProcessor(), "gpu"), "unknown device 'gpu'"),
        ((CLIP(), "gpu"), "unknown device 'gpu'"),
        ((CLIP(), "cpu", "u8"), "dtype must be a float"),
    ]:
        with pytest.raises(vispipe.ConfigError, match=message):
            vispipe.accelerate(*arguments)
