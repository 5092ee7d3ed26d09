"""`accelerate` on a whole pipeline of transformers, and on a SentenceTransformer."""

import numpy as np
import pytest
from support import assert_same_bits

T = pytest.importorskip("transformers")

from support import tiny_models as tiny  # noqa: E402
from support.stand_ins import jpegs, logged, opened, tokenizer  # noqa: E402

import vispipe  # noqa: E402

FILES = jpegs((90, 131), (200, 77))


def clip_processor():
    images = T.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    return T.CLIPProcessor(images, tokenizer())


@pytest.mark.parametrize("name", ["image-classification", "zero-shot-image-classification"])
def test_a_pipeline_gives_the_same_results(name, caplog):
    processor = clip_processor()
    images = processor.image_processor
    if name == "image-classification":
        reference = T.pipeline(name, tiny.vit(), image_processor=images, device="cpu")
        options = {"batch_size": 2}
    else:
        processor.tokenizer.model_input_names = ["input_ids", "attention_mask"]
        parts = {"image_processor": images, "tokenizer": processor.tokenizer}
        reference = T.pipeline(name, tiny.clip(), **parts, device="cpu")
        options = {"candidate_labels": ["a", "b"]}
    fast = vispipe.accelerate(reference)
    assert type(fast) is type(reference) and fast.model is reference.model
    assert reference.image_processor is images and hasattr(fast.image_processor, "__wrapped__")
    assert fast(opened(FILES), **options) == reference(opened(FILES), **options)
    assert not logged(caplog)


def test_a_sentence_transformer_gives_the_same_vectors(tmp_path, caplog):
    library = pytest.importorskip("sentence_transformers")
    tiny.saved(tmp_path, tiny.clip(), clip_processor())
    reference = library.SentenceTransformer(str(tmp_path), device="cpu")
    fast = vispipe.accelerate(reference)
    assert type(fast) is type(reference) and fast[0].model is reference[0].model
    assert not hasattr(reference[0].processor, "__wrapped__")
    images = opened(FILES)
    assert_same_bits(fast.encode(images), reference.encode(opened(FILES)))
    assert all(image.tile for image in images)  # Pillow has not loaded them
    assert np.array_equal(fast.encode(["a"]), reference.encode(["a"]))
    assert not logged(caplog)


def test_a_pipeline_for_text_is_refused():
    model = T.BertModel(T.BertConfig(**tiny.TEXT))
    task = T.pipeline("feature-extraction", model, tokenizer=tokenizer(), device="cpu")
    with pytest.raises(vispipe.ConfigError, match="has no processor of images or video"):
        vispipe.accelerate(task)
