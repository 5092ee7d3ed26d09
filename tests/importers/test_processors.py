"""Every image processor of transformers beside its imported config, on seeded sizes and options.

VISPIPE_PROCESSOR_CASES sets the number of random settings for each class and back end.
"""

import copy
import random
from contextlib import suppress

import numpy as np
import pytest
from checkpoint_settings import CHECKPOINTS
from PIL import Image
from support import assert_same_bits
from support.processor_cases import config_of, may_refuse, random_pixels, small, varied

import vispipe
from vispipe.importers.huggingface.images import ONLY_PIL, ONLY_TORCHVISION, REFUSED
from vispipe.importers.huggingface.processors import LANCZOS, PROCESSORS

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
pytest.importorskip("torchvision")

from support.processor_classes import (  # noqa: E402
    CASES,
    HAS_LANCZOS,
    IS_OLDER,
    NESTED,
    class_of,
    classes,
    required,
    two_threads,  # noqa: F401
    usual_backend,
)

VARIANTS = [(name, "torchvision") for name in PROCESSORS if name not in ONLY_PIL]
VARIANTS += [(n, "pil") for n in PROCESSORS if n not in {*ONLY_TORCHVISION, "Nougat", "Owlv2"}]
# These let an image overrun their padding or their tokens, where vispipe refuses it in these words.
OVERRUNS = {
    ("Lfm2Vl", "torchvision"): "more than pad_to",
    ("Fuyu", "pil"): "larger than pad's",
    ("Gemma4", "pil"): "sides must be multiples",
}


def outputs_of(processor, name, images):
    """Return the reference's outputs as arrays, or None if it fails."""
    beside = {"boxes": [[[0, 0, *x.size]] for x in images]} if name == "VitPose" else {}
    try:
        images = [[x] for x in images] if name in NESTED else images
        result = processor(images, return_tensors="pt", **beside)
    except Exception:  # it has no error type of its own
        return None
    result = {"pixel_values": result} if torch.is_tensor(result) else dict(result)
    if name == "Eomt":
        assert result.pop("patch_offsets") == []
    if name == "OneFormer":
        assert result.pop("task_inputs") == ["the task is panoptic"]
    for key, value in result.items():
        if isinstance(value, list) and torch.is_tensor(value[0]):
            if len({x.shape for x in value}) > 1:
                return None
            result[key] = value = torch.stack(value)
        if torch.is_tensor(value) and value.dtype == torch.bfloat16:
            result[key] = value.float()
    return {key: np.asarray(value) for key, value in result.items()}


def assert_equal(pipe, images, expected):
    actual = pipe(images).numpy()
    assert set(actual) == set(expected)
    for key, array in expected.items():
        array = array.astype(np.float32) if array.dtype == np.uint8 else array  # as it was asked
        assert_same_bits(actual[key], array, f"{key} of {[image.size for image in images]}")


def random_images(*arguments):
    return list(map(Image.fromarray, random_pixels(*arguments)))


@pytest.mark.parametrize(("name", "backend"), VARIANTS)
def test_random_settings_and_sizes_give_equal_outputs(tmp_path, name, backend):
    kind, rng, compared = class_of(name, backend), random.Random(name + backend), 0
    for case in range(CASES):
        settings, processor = varied(name, rng) if case else small(name), None
        with suppress(Exception):  # it has no error type of its own
            processor = kind.from_dict(copy.deepcopy(settings))
        if processor is None or (settings.get("resample") == LANCZOS and not HAS_LANCZOS):
            continue
        images = random_images(rng, 4)
        try:
            pipe = vispipe.Pipeline(config_of(tmp_path, name, settings, backend), "cpu", "f32")
        except vispipe.ConfigError as error:
            if not (case and may_refuse(name, str(error))):  # then the class must fail too
                assert case and not any(outputs_of(processor, name, [x]) for x in images), error
            continue
        with pipe:
            for batch in (images, *([image] for image in images)):
                if expected := outputs_of(processor, name, batch):
                    try:
                        assert_equal(pipe, batch, expected)
                        compared += 1
                    except (AssertionError, vispipe.Error) as error:
                        error.add_note(f"settings: {settings}")
                        refusal = OVERRUNS.get((name, backend))
                        if not (refusal and refusal in getattr(error, "cause", "")):
                            raise
    assert compared


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_defaults_are_the_classes_and_give_equal_outputs(cli, tmp_path, name):
    processor = class_of(name, usual_backend(name))(**required(name))
    processor.save_pretrained("saved")
    assert cli("import", "saved", "-o", "saved.toml")[0] == 0
    pipes = [vispipe.Pipeline("saved.toml", "cpu", "f32")]
    pipes += [
        vispipe.Pipeline.from_pretrained(origin, "cpu", "f32") for origin in ("saved", processor)
    ]
    if not IS_OLDER:
        pipes.append(vispipe.Pipeline(config_of(tmp_path, name, required(name)), "cpu", "f32"))
    for image in random_images(random.Random(name), max(CASES // 3, 1), 330, 1300):
        expected = outputs_of(processor, name, [image])
        for pipe in pipes:
            assert_equal(pipe, [image], expected)


@pytest.mark.parametrize(("name", "settings"), CHECKPOINTS, ids=[name for name, _ in CHECKPOINTS])
def test_settings_like_those_of_checkpoints(tmp_path, name, settings):
    kind = class_of(name, usual_backend(name))
    pipe = vispipe.Pipeline(config_of(tmp_path, name, settings), "cpu", "f32")
    processor = kind.from_pretrained(tmp_path)
    for image in random_images(random.Random(name), max(CASES // 3, 1), 330, 1300):
        assert_equal(pipe, [image], outputs_of(processor, name, [image]))


def test_every_class_is_supported_or_refused_with_a_reason():
    names = {name for name, _ in classes()}
    assert names <= {*PROCESSORS, *REFUSED}
    if not IS_OLDER:
        assert names == {*PROCESSORS, *REFUSED}
        assert {name for name in PROCESSORS if (name, "pil") not in classes()} == ONLY_TORCHVISION
