"""What the tests of `accelerate` share. Import it after making sure of transformers."""

import io
import logging
from collections.abc import Mapping

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import vispipe
from support import encode, noise

# The kernels under g++ compile slowly, so most tests leave them out.
natively = pytest.mark.parametrize("build", ["cpu", "cuda"], indirect=True)
PT = {"return_tensors": "pt"}


def accelerate(build, processor, **options):
    return vispipe.accelerate(processor, "cpu" if build.name == "cpu" else "cuda", **options)


def tokenizer(*words, kind=transformers.PreTrainedTokenizerFast, **named):
    """It knows only special tokens, which is enough to count each image's."""
    model = tokenizers.models.WordLevel({"?": 0, "<pad>": 1}, unk_token="?")
    return kind(
        tokenizer_object=tokenizers.Tokenizer(model),
        pad_token="<pad>",
        **({"extra_special_tokens": named} if named else {"additional_special_tokens": [*words]}),
    )


def jpegs(*sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [encode(noise(rng, *size), "JPEG", quality=90) for size in sizes]


def opened(files):
    """Fresh, unloaded images, nested as their files are."""
    if isinstance(files, list | tuple):
        return type(files)(map(opened, files))
    return Image.open(io.BytesIO(files)) if isinstance(files, bytes) else files


def logged(caplog):
    records = [r for r in caplog.records if r.name == "vispipe" and r.levelno >= logging.WARNING]
    return [record.getMessage() for record in records]


def assert_same(ours, theirs, place="result"):
    """The same containers, keys, types and bits, on whatever device."""
    assert type(ours) is type(theirs), place
    if isinstance(theirs, Mapping):
        assert list(ours) == list(theirs), place
        for name in theirs:
            assert_same(ours[name], theirs[name], name)
    elif isinstance(theirs, list | tuple):
        for element, other in zip(ours, theirs, strict=True):
            assert_same(element, other, place)
    elif isinstance(theirs, torch.Tensor | np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), place
        pair = (x if torch.is_tensor(x) else torch.from_numpy(x.copy()) for x in (ours, theirs))
        a, b = (x.cpu().flatten().contiguous() for x in pair)
        assert torch.equal(a.view(torch.uint8), b.view(torch.uint8)), place
    else:
        assert ours == theirs, place


def assert_agree(fast, reference, files, *arguments, **options):
    ours = fast(opened(files), *arguments, **options)
    assert_same(ours, reference(opened(files), *arguments, **options))
    return ours
