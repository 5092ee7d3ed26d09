"""`accelerate` inside multimodal processors, and inside transformers' pipelines."""

import inspect
import pickle
import sys

import pytest
from PIL import Image
from support import SAMPLES, needs_hub

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from support.stand_ins import (  # noqa: E402
    PT,
    accelerate,
    assert_same,
    jpegs,
    logged,
    natively,
    opened,
    tokenizer,
)

import vispipe  # noqa: E402
from vispipe.integrations import vllm_plugin  # noqa: E402

A, B, C = jpegs((90, 131), (300, 77), (64, 64))
T = transformers


def qwen2_vl():
    words = tokenizer("<|image_pad|>", "<|video_pad|>")
    images = T.Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 50176})
    return T.Qwen2VLProcessor(images, words, T.Qwen2VLVideoProcessor())


def llava():
    return T.LlavaProcessor(T.CLIPImageProcessor(), tokenizer("<image>"), patch_size=14)


def gemma3():
    words = tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    return T.Gemma3Processor(T.Gemma3ImageProcessor(), words, image_seq_length=4)


def smolvlm():
    pytest.importorskip("num2words")
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", *places)
    images = T.SmolVLMImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    return T.SmolVLMProcessor(images, words, T.SmolVLMVideoProcessor(), image_seq_len=2)


def pixtral():
    images = T.PixtralImageProcessor(size={"longest_edge": 128})
    words = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    return T.PixtralProcessor(images, words, spatial_merge_size=2)


PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 32,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
OPTIONS = {
    qwen2_vl: {"do_rescale": False, "do_normalize": False},
    llava: {"crop_size": {"height": 56, "width": 84}},
    gemma3: PAN_AND_SCAN,
    smolvlm: {"do_image_splitting": False},
    pixtral: {"size": {"longest_edge": 64}},
}


@natively
@pytest.mark.parametrize("make", OPTIONS)
def test_multimodal_processors(build, make, tmp_path, caplog):
    reference = make()
    fast, mark = accelerate(build, reference), reference.image_token
    assert isinstance(fast, type(reference))
    assert inspect.signature(fast.__call__) == inspect.signature(reference.__call__)
    assert type(reference.image_processor) is type(make().image_processor)
    (tmp_path / "a.jpg").write_bytes(A)
    files, text = [[A, B], [str(tmp_path / "a.jpg")]], [f"{mark} and {mark}", f"only {mark}"]
    for options in (PT, PT | OPTIONS[make], {}):
        images = opened(files)
        ours = fast(images=images, text=text, padding=True, **options)
        assert_same(ours, reference(images=opened(files), text=text, padding=True, **options))
        assert images[0][0].tile  # it has not been loaded
    assert_same(fast(text=["no image"], **PT), reference(text=["no image"], **PT))

    halved = pickle.loads(pickle.dumps(accelerate(build, fast, dtype="bf16")))
    ours, theirs = (p(images=opened([C]), text=[mark], **PT) for p in (halved, reference))
    assert ours["pixel_values"].is_cuda == (build.name == "cuda")
    assert_same(ours, theirs.to(torch.bfloat16))
    assert not logged(caplog)

    saved = {}
    for name, processor in {"ours": fast, "theirs": reference}.items():
        processor.save_pretrained(tmp_path / name)
        saved[name] = {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
    assert saved["ours"] == saved["theirs"]


@natively
def test_a_real_checkpoints_chat_template(build, caplog):
    needs_hub(model := "HuggingFaceTB/SmolVLM-256M-Instruct")
    reference = T.AutoProcessor.from_pretrained(model, size={"longest_edge": 1024})
    content = [{"type": "image", "path": str(path)} for path in SAMPLES[:2]]
    chat = [{"role": "user", "content": [*content, {"type": "text", "text": "What differs?"}]}]
    ours, theirs = (
        processor.apply_chat_template(chat, tokenize=True, return_dict=True, **PT)
        for processor in (accelerate(build, reference), reference)
    )
    assert_same(ours, theirs)
    assert ours["pixel_values"].shape[1] > 2 and not logged(caplog)


def test_vllms_plugin_is_off_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    for switch in ("", "0"):
        monkeypatch.setenv("VISPIPE_VLLM", switch)
        vllm_plugin.register()
    monkeypatch.setenv("VISPIPE_VLLM", "1")
    with pytest.raises(
        ImportError, match="vllm"
    ):  # tests/scenarios/vllm_scenario.py goes on from here
        vllm_plugin.register()


@pytest.mark.parametrize("make", OPTIONS)
def test_a_pipeline_has_the_options_that_a_multimodal_processor_adds(make):
    processor = make()
    theirs = processor(images=opened([A]), text=[processor.image_token], **PT)
    for source in (processor, vispipe.accelerate(processor, "cpu")):
        with vispipe.Pipeline.from_pretrained(source, "cpu", "f32") as pipe:
            assert_same(pipe([A]).torch()["pixel_values"], theirs["pixel_values"])


@natively
def test_a_model_answers_the_same_through_image_text_to_text(build, caplog):
    processor = llava()
    processor.chat_template = "<image> what is it"
    processor.vision_feature_select_strategy, processor.num_additional_image_tokens = "default", 1
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes["num_hidden_layers"] = 2
    config = T.LlavaConfig(
        vision_config=T.CLIPVisionConfig(patch_size=14, **sizes),
        text_config=T.LlamaConfig(vocab_size=3, initializer_range=1.0, eos_token_id=None, **sizes),
        image_token_index=processor.image_token_id,
    )
    torch.manual_seed(0)
    model, seen = T.LlavaForConditionalGeneration(config).eval(), []
    model.lm_head.register_forward_hook(lambda module, given, logits: seen.append(logits))
    chat = [{"role": "user", "content": [{"type": "image", "image": str(SAMPLES[0])}]}]
    for candidate in (accelerate(build, processor), processor):
        task = T.pipeline("image-text-to-text", model, processor=candidate, device="cpu")
        task(text=chat, max_new_tokens=1)
    assert_same(*seen)
    assert not logged(caplog)


@natively
@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("image-classification", "microsoft/resnet-50"),
        ("image-classification", "timm/resnet18.a1_in1k"),
        ("image-feature-extraction", "facebook/dinov2-small"),
        ("object-detection", "facebook/detr-resnet-50"),
    ],
)
def test_pipelines_with_real_checkpoints(build, task, model, caplog):
    needs_hub(model)
    sizes = {"size": {"shortest_edge": 200, "longest_edge": 333}} if "detr" in model else {}
    reference = T.AutoImageProcessor.from_pretrained(model, **sizes)
    theirs = T.pipeline(task, model, image_processor=reference, device="cpu")
    ours = T.pipeline(
        task, theirs.model, image_processor=accelerate(build, reference), device="cpu"
    )
    images = [str(SAMPLES[0]), Image.open(SAMPLES[1])]
    actual = ours(images)
    assert actual[0] and actual == theirs(images)
    assert not logged(caplog)
