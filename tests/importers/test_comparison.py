"""A live import notices a class whose code is not the one that vispipe follows."""

import pytest
from PIL import Image

T = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from support.video_classes import small  # noqa: E402

import vispipe  # noqa: E402


def change_results(monkeypatch, kind, change):
    """Stand for a release in which a class does something more to its results."""
    preprocess = kind._preprocess

    def changed(*arguments, **options):
        result = preprocess(*arguments, **options)
        change(result, options)
        return result

    monkeypatch.setattr(kind, "_preprocess", changed)


def last_bit(result, options):
    result["pixel_values"] = torch.nextafter(result["pixel_values"], torch.tensor(9.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (last_bit, "its pixel_values differs"),
        (lambda result, _: result.update(sizes=torch.ones(2)), "gives an output sizes"),
        (lambda result, _: result.pop("pixel_mask"), "gives no output pixel_mask"),
        (lambda result, _: result.update(pixel_mask=torch.ones(2)), "pixel_mask has the shape"),
    ],
)
def test_other_results_are_refused_by_name(monkeypatch, change, message):
    change_results(monkeypatch, T.DetrImageProcessor, change)
    processor = T.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 50})
    with pytest.raises(vispipe.ConfigError, match=f"^DetrImageProcessor: .*{message}"):
        vispipe.Pipeline.from_pretrained(processor, "cpu")


def test_a_change_that_only_a_keyword_meets(monkeypatch):
    def change(result, options):
        if options["resample"] == 2:
            last_bit(result, options)

    change_results(monkeypatch, T.CLIPImageProcessor, change)
    vispipe.Pipeline.from_pretrained(T.CLIPImageProcessor(), "cpu")
    with pytest.raises(vispipe.ConfigError, match="differs"):
        vispipe.Pipeline.from_pretrained(T.CLIPImageProcessor(), "cpu", resample=2)


def test_an_extra_output_takes_the_processors_type(monkeypatch):
    def change(result, options):
        result["pixel_mask"] = result["pixel_mask"].float()

    change_results(monkeypatch, T.DetrImageProcessor, change)
    processor = T.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 50})
    batch = vispipe.Pipeline.from_pretrained(processor, "cpu")([Image.new("RGB", (40, 30))])
    assert batch["pixel_mask"].dtype == "float32"


def test_other_sampling_is_refused(monkeypatch):
    processor = small("LlavaOnevision", do_sample_frames=True, num_frames=4)
    monkeypatch.setattr(type(processor), "sample_frames", lambda *_, **__: torch.arange(4))
    with pytest.raises(vispipe.ConfigError, match="samples other frames of a clip that has 6"):
        vispipe.Pipeline.from_pretrained(processor, "cpu")


def test_another_size_for_long_clips_is_refused(monkeypatch):
    processor = small("Qwen3VL", is_even=True, num_frames=30, fps=None)
    module = T.models.qwen3_vl.video_processing_qwen3_vl
    rule = module.smart_resize
    monkeypatch.setattr(
        module, "smart_resize", lambda **k: (64, 64) if k["num_frames"] > 20 else rule(**k)
    )
    with pytest.raises(vispipe.ConfigError, match="a clip of 24 frames another size"):
        vispipe.Pipeline.from_pretrained(processor, "cpu")


def test_torchs_other_roundings_are_no_cause_for_a_refusal():
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        vispipe.Pipeline.from_pretrained(T.DepthProImageProcessor(size=200), "cpu")
        torch.set_default_dtype(torch.bfloat16)
        vispipe.Pipeline.from_pretrained(T.CLIPImageProcessor(), "cpu")
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
