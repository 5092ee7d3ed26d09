"""Imported video processors against transformers, which is given fully decoded frames."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import assert_same_bits, needs_hub, video_maker

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from support.processor_classes import IS_OLDER  # noqa: E402
from support.video_classes import frames, metadata, small, video_class  # noqa: E402

import vispipe  # noqa: E402
from vispipe import importers  # noqa: E402
from vispipe.config import reader  # noqa: E402
from vispipe.importers.huggingface import names, video_families  # noqa: E402
from vispipe.importers.huggingface.videos import REFUSED, VIDEO_PROCESSORS  # noqa: E402
from vispipe.inputs.video import sample_of  # noqa: E402
from vispipe.plan.plan import Plan  # noqa: E402

SAMPLES = {"do_sample_frames": True}
FIVE = {
    "Qwen2VL": SAMPLES | {"fps": 7},
    "Qwen3VL": {"fps": 6},
    "LlavaOnevision": SAMPLES | {"num_frames": 5},
    "InternVL": SAMPLES | {"num_frames": 4},
    "SmolVLM": SAMPLES | {"num_frames": 6, "fps": 4},
}


def config_of(source, **keywords):
    return importers.convert(source, keywords=keywords, kind="video")


def assert_equal(batch, theirs):
    ours = batch.numpy()
    assert set(ours) == set(theirs) - {"video_metadata"}
    for name, array in ours.items():
        assert_same_bits(array, np.asarray(theirs[name]), name)


@pytest.mark.parametrize("name", FIVE)
def test_files_give_the_references_outputs_and_frames(build, name):
    reference = small(name, is_even=True, **FIVE[name])
    files = [video_maker.clip(30), video_maker.clip(40, (72, 40), rate=24, rotation=90)]
    if name == "LlavaOnevision" and IS_OLDER:
        files.pop()  # it then stepped in floats
    decoded = list(map(video_maker.decoded, files))
    told = list(map(metadata, decoded, (30, 24)))
    theirs = reference(decoded, video_metadata=told, return_tensors="pt")
    pipe = build(config_of(reference), dtype="f32")
    assert_equal(batch := pipe(files), theirs)
    for sample, other, known in zip(batch.clips, told, pipe.shapes(files), strict=True):
        assert sample.indices.tolist() == list(other.frames_indices) == list(known["clip"].indices)
        assert (sample.fps, sample.total_frames) == (other.fps, other.total_num_frames)


@pytest.mark.parametrize("name", VIDEO_PROCESSORS)
def test_every_class_from_its_saved_settings(name, tmp_path):
    reference = small(name, do_sample_frames=False)
    reference.save_pretrained(tmp_path)
    is_free = name == "SmolVLM" or not config_of(reference)["output"].get("nested")
    clips = [frames(0, 3), frames(1, 6 if is_free else 3, 131, 50)]
    theirs = reference(clips, return_tensors="pt")
    with vispipe.Pipeline.from_pretrained(tmp_path, "cpu", "f32", kind="video") as pipe:
        assert_equal(pipe(clips), theirs)
    assert config_of(tmp_path) == config_of(reference)


@pytest.mark.parametrize("name", VIDEO_PROCESSORS)
def test_every_class_has_its_own_defaults(name, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"video_processor_type": f"{name}VideoProcessor"}))
    reference, off = video_class(name)(), {}
    if VIDEO_PROCESSORS[name].sampling is video_families.own_sampling:
        with pytest.raises(vispipe.ConfigError, match="samples by a rule of its own"):
            config_of(tmp_path / "a.json")
        off = {"do_sample_frames": False}
    saved, live = (config_of(source, **off) for source in (tmp_path / "a.json", reference))
    for stage in *saved["stages"], *live["stages"]:
        stage |= {key: np.resize(stage[key], 3).tolist() for key in {"mean", "std"} & set(stage)}
    assert saved == live


def test_every_installed_class_is_supported_or_refused_and_found_by_its_model_type():
    if IS_OLDER:
        pytest.skip("needs a newer transformers")
    from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING_NAMES

    files = list(Path(transformers.__file__).parent.glob("models/*/video_processing_*.py"))
    assert len(files) - 1 == len(VIDEO_PROCESSORS) + len(REFUSED)  # one is the automatic class
    for model_type, classes in VIDEO_PROCESSOR_MAPPING_NAMES.items():
        name = classes["torchvision"].removesuffix("VideoProcessor")
        actual = importers.files.LoadedSettings("", {}, {"model_type": model_type})
        if name in REFUSED:
            with pytest.raises(vispipe.ConfigError, match="is not supported"):
                names.video_processor_name(actual)
        else:
            assert names.video_processor_name(actual) == name


@pytest.mark.parametrize("name", FIVE)
def test_sampling_rules_take_the_references_frames(name):
    if IS_OLDER and name == "LlavaOnevision":
        pytest.skip("needs a newer transformers")
    rng, reference, compared = np.random.default_rng(list(name.encode())), small(name, True), 0
    for _ in range(12):
        count, fps = int(2 ** rng.uniform(0, 10)), float(rng.choice([0.5, 1, 2, 2.5, 7]))
        options = {"num_frames": count, "fps": fps}
        if name != "SmolVLM":
            options[rng.choice(list(options))] = None
        vars(reference).update(options)
        policy = reader.load(config_of(reference, **SAMPLES)).input
        for _ in range(150):
            total, rate = int(2 ** rng.uniform(0, 17)), rng.choice([24, 25, 30000 / 1001, 14.58])
            told = transformers.video_utils.VideoMetadata(total, rate, duration=total / rate)
            try:
                theirs = np.asarray(reference.sample_frames(told, **options))
            except (ValueError, ZeroDivisionError):
                with pytest.raises(vispipe.InputError, match="cannot be taken"):
                    sample_of(policy, total, rate, total / rate)
                continue
            if len(theirs) <= 16384:
                # Steps in floats may add an index past the end, on which the reference then fails.
                ours = sample_of(policy, total, rate, total / rate).indices
                assert ours.tolist() == theirs[theirs < total].tolist(), (total, rate, options)
                compared += 1
    assert compared > 500


@pytest.mark.parametrize("name", ["Qwen2VL", "Qwen3VL"])
@pytest.mark.parametrize("is_capped", [False, True])
def test_sizes_follow_the_number_of_frames(name, is_capped):
    rng = np.random.default_rng(is_capped)
    size = {"shortest_edge": 4096, "longest_edge": 25165824 if name == "Qwen3VL" else 602112}
    reference = video_class(name)(size=size, cap_pixels_per_frame=is_capped)
    plan = Plan(reader.load(config_of(reference)))
    for _ in range(40):
        count, (height, width) = int(2 ** rng.uniform(1, 9.6)), map(int, 2 ** rng.uniform(4, 11, 2))
        blank = torch.empty((count, 3, height, width), dtype=torch.uint8, device="meta")
        theirs = reference([blank], do_sample_frames=False)["video_grid_thw"]
        ours, _ = plan.extras["video_grid_thw"].values(plan.batches.alone(height, width, count))
        assert ours.tolist() == theirs.tolist(), (count, height, width)


@pytest.mark.skipif(IS_OLDER, reason="needs a newer transformers")
def test_frames_without_a_rate_are_sampled_as_qwen3_vl_does():
    reference, clip = small("Qwen3VL", is_even=True), frames(0, 75, 40, 40)
    with vispipe.Pipeline.from_pretrained(reference, "cpu", "f32") as pipe:
        assert_equal(pipe([clip]), reference([clip], return_tensors="pt"))
    with vispipe.Pipeline.from_pretrained(reference, "cpu", "f32", num_frames=8) as pipe:
        assert_equal(pipe([clip]), reference([clip], num_frames=8, fps=None, return_tensors="pt"))


def test_a_real_checkpoint():
    video_class("SmolVLM")
    needs_hub(model := "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    reference = transformers.AutoVideoProcessor.from_pretrained(model, **SAMPLES)
    clip = video_maker.decoded(data := video_maker.clip(30, rate=15))
    theirs = reference([clip], video_metadata=[metadata(clip, 15)], return_tensors="pt")
    with vispipe.Pipeline.from_pretrained(model, "cpu", "f32", kind="video", **SAMPLES) as pipe:
        assert_equal(pipe([data]), theirs)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no video settings were found"),
        ({"preprocessor_config.json": {"image_processor_type": "CLIPImageProcessor"}}, "names no"),
        (
            {"video_preprocessor_config.json": {"video_processor_type": "Molmo2VideoProcessor"}},
            "map",
        ),
        (
            {
                "processor_config.json": {
                    "video_processor": {"video_processor_type": "Qwen3VL", "a": 1}
                }
            },
            "the option 'a' of Qwen3VLVideoProcessor",
        ),
    ],
)
def test_refusals(files, message, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(vispipe.ConfigError, match=message):
        config_of(tmp_path)


def test_an_imported_config_does_no_tone_mapping(tmp_path):
    (processor := small("InternVL")).save_pretrained(tmp_path)
    assert [config_of(source)["input"]["hdr"] for source in (processor, tmp_path)] == ["keep"] * 2


def test_saved_settings_gain_the_size_that_the_multimodal_processor_passes(tmp_path):
    settings = {"max_pixels": 12845056, "min_pixels": 3136}
    named = {"video_processor_type": "Qwen2VLVideoProcessor"}
    holder = transformers.Qwen2_5OmniProcessor
    text = json.dumps(settings | named | {"processor_class": holder.__name__})
    (tmp_path / "preprocessor_config.json").write_text(text)
    options = getattr(holder, "videos_kwargs", None) or pytest.skip("needs a newer transformers")
    clips = [frames(0, 2)]
    theirs = video_class("Qwen2VL")(**settings)(clips, **options, return_tensors="pt")
    with vispipe.Pipeline.from_pretrained(tmp_path, "cpu", "f32", kind="video") as pipe:
        assert_equal(pipe(clips), theirs)


def test_import_and_verify(cli, tmp_path):
    small("Qwen3VL", is_even=True).save_pretrained("model")
    (tmp_path / "a.mp4").write_bytes(video_maker.clip(30))
    (tmp_path / "b.mkv").write_bytes(video_maker.clip(30, container="matroska", rate=10))
    assert cli("import", "model", "--kind", "video", "-o", "a.toml")[0] == 0
    text = (tmp_path / "a.toml").read_text()
    assert tomllib.loads(text)["input"]["sampling"] == "ends"
    arguments = "verify", "a.toml", ".", "--against", "model", "--device", "cpu"
    assert cli(*arguments)[:2] == (0, "2 of 2 clips equal the reference in every output\n")
    for old, new, cause in [
        ("min_frames = 4", "min_frames = 6", "the sampling: frames [0, 6, 12, 17, 23, 29] against"),
        ('"bicubic"', '"bilinear"', "the resize"),
    ]:
        (tmp_path / "a.toml").write_text(text.replace(old, new))
        code, printed, _ = cli(*arguments)
        assert code == 1 and cause in printed
