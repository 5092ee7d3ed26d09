"""`accelerate` on video processors, alone and inside multimodal processors."""

import copy
import pickle

import numpy as np
import pytest
from PIL import Image
from support import video_maker

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from support.processor_classes import IS_OLDER  # noqa: E402
from support.stand_ins import PT, accelerate, assert_same, logged, natively, tokenizer  # noqa: E402
from support.video_classes import frames, metadata, small  # noqa: E402

import vispipe  # noqa: E402
from vispipe.importers.huggingface.videos import VIDEO_PROCESSORS  # noqa: E402

T = transformers
A, B = frames(0, 12), frames(1, 12, 70, 50)


def assert_agree(fast, reference, *arguments, **options):
    """Each gets its own metadata, since a processor writes to that."""
    ours, theirs = (p(*arguments, **copy.deepcopy(options)) for p in (fast, reference))
    assert_same(ours, theirs)


@pytest.fixture
def files(tmp_path):
    """Two paths, with the frames and the metadata that torchcodec would give for each."""
    clips = video_maker.clip(30, rate=10), video_maker.clip(20, (72, 40), rate=10, rotation=90)
    for k, data in enumerate(clips):
        (tmp_path / f"{k}.mp4").write_bytes(data)
    decoded = list(map(video_maker.decoded, clips))
    return [str(tmp_path / f"{k}.mp4") for k in (0, 1)], decoded, [metadata(c, 10) for c in decoded]


@pytest.mark.parametrize("name", VIDEO_PROCESSORS)
def test_every_class_samples_by_its_own_rule(name, caplog):
    reference = small(name)
    options = {"video_metadata": [metadata(A, 4), metadata(B, 4)], "return_metadata": True}
    if not getattr(reference, "fps", None):
        options |= {"do_sample_frames": True, "num_frames": 4}
        options |= {"fps": 1} if name == "SmolVLM" else {}
    assert_agree(vispipe.accelerate(reference, "cpu"), reference, [A, B], **options, **PT)
    assert not logged(caplog)


@natively
def test_forms_of_clips_and_of_results(build, caplog):
    reference = small("LlavaOnevision")
    fast = pickle.loads(pickle.dumps(accelerate(build, reference)))
    assert isinstance(fast, type(reference)) and fast.to_dict() == reference.to_dict()
    planar = torch.from_numpy(A).permute(0, 3, 1, 2)
    for clips in A, planar, [list(map(Image.fromarray, A))], np.stack([A, A]), [[A], [B]], A[0]:
        assert_agree(fast, reference, clips, **PT)
    assert_agree(fast, reference, [A, B[:5]])
    assert_agree(fast, reference, videos=[A, B], return_tensors="np", do_normalize=False)
    assert not logged(caplog)


def qwen2_5_vl():
    words = tokenizer("<|image_pad|>", "<|video_pad|>")
    videos = small("Qwen2VL", do_sample_frames=True, fps=2)
    return T.Qwen2_5_VLProcessor(T.Qwen2VLImageProcessor(), words, videos)


def qwen3_vl():
    words = tokenizer("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>")
    return T.Qwen3VLProcessor(T.Qwen2VLImageProcessor(), words, small("Qwen3VL", is_even=True))


def llava_onevision():
    videos = small("LlavaOnevision", do_sample_frames=True, num_frames=5)
    images, words = T.LlavaOnevisionImageProcessor(), tokenizer("<image>", "<video>")
    return T.LlavaOnevisionProcessor(images, words, videos, num_image_tokens=16)


def internvl():
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    words = tokenizer(context_image_token="<context>", **marks)
    videos = small("InternVL", do_sample_frames=True, num_frames=4)
    return T.InternVLProcessor(T.GotOcr2ImageProcessor(), words, videos, image_seq_length=2)


def smolvlm():
    pytest.importorskip("num2words")
    words = tokenizer("<image>", "<fake_token_around_image>", "<global-img>", "<video>")
    images = T.SmolVLMImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    videos = small("SmolVLM", do_sample_frames=True, num_frames=8, fps=1)
    return T.SmolVLMProcessor(images, words, videos, image_seq_len=2)


@natively
@pytest.mark.parametrize("make", [qwen2_5_vl, qwen3_vl, llava_onevision, internvl, smolvlm])
def test_files_inside_multimodal_processors(build, make, files, caplog):
    reference, (paths, decoded, told) = make(), files
    # A video processor has nothing to compare until it is called, and these images are never given.
    fast = accelerate(build, reference, dtype="bf16")
    caplog.clear()
    options = {"text": [f"see {reference.video_token}"] * 2, "padding": True, **PT}
    ours = fast(videos=[[path] for path in paths], **options)
    theirs = reference(videos=[[clip] for clip in decoded], video_metadata=told, **options)
    name = next(name for name in theirs if name.startswith("pixel_values"))
    assert ours[name].is_cuda == (build.name == "cuda")
    if make is qwen3_vl and IS_OLDER:  # it has other sizes for odd numbers of frames
        with pytest.raises(vispipe.ConfigError, match="not supported as it is"):
            vispipe.Pipeline.from_pretrained(fast, "cpu", kind="video")
    else:
        with vispipe.Pipeline.from_pretrained(fast, "cpu", "f32", kind="video") as pipe:
            imported = next(iter(pipe(paths).torch().values()))
            assert torch.equal(imported.ravel(), theirs[name].ravel())
    theirs[name] = theirs[name].to(torch.bfloat16)
    assert_same(ours, theirs)
    assert not logged(caplog)


def test_files_give_the_metadata_that_prompts_need(files):
    reference, (paths, decoded, told) = small("Qwen3VL", is_even=True), files
    ours = vispipe.accelerate(reference, "cpu")(paths, return_metadata=True, **PT)
    theirs = reference(decoded, video_metadata=told, return_metadata=True, **PT)
    assert_same(list(ours["video_metadata"]), theirs["video_metadata"])


def test_interlaced_and_hdr_files_have_the_plain_conversion(tmp_path, caplog):
    data = video_maker.clip(4, tuning="interlaced=1:transfer=smpte2084")
    (path := tmp_path / "a.mp4").write_bytes(data)
    with video_maker.av.open(path) as container:
        # A frame that is made from the planes has no tags.
        planes = [frame.to_ndarray() for frame in container.decode(video=0)]
    plain = [video_maker.av.VideoFrame.from_ndarray(yuv, "yuv420p") for yuv in planes]
    decoded = np.stack([frame.to_ndarray(format="rgb24") for frame in plain])
    reference = small("LlavaOnevision")
    assert_same(vispipe.accelerate(reference, "cpu")([str(path)], **PT), reference([decoded], **PT))
    assert not logged(caplog)


def test_what_cannot_be_matched_goes_to_the_reference_with_one_warning(
    caplog, tmp_path, monkeypatch
):
    (path := tmp_path / "deep.mp4").write_bytes(video_maker.clip(4, pixels="yuv420p10le"))
    mirrored, trimmed, growing = (tmp_path / name for name in ("a.mp4", "b.ts", "c.mkv"))
    mirrored.write_bytes(video_maker.with_matrix(video_maker.clip(4), -1, 0, 0, 1))
    trimmed.write_bytes(video_maker.remuxed(video_maker.clip(), "mpegts", lambda all: all[4:]))
    parts = [video_maker.clip(4, (side, 64), container="mpegts") for side in (48, 64)]
    growing.write_bytes(video_maker.joined(*parts))
    llava = small("LlavaOnevision")
    # This stands for torchcodec, which is not installed.
    monkeypatch.setattr(type(llava), "fetch_videos", lambda *_, **__: ([A], [metadata(A, 30)]))
    for reference, clips, cause in [
        (llava, [A.astype(np.float32)], "not uint8"),
        (llava, [A[..., :1]], "not RGB"),
        (llava, [str(path)], "decoders agree only"),
        (llava, [str(mirrored)], "a display matrix that mirrors"),
        (llava, [str(trimmed)], "number the frames"),
        (llava, [str(growing)], "change size"),
        (T.VideoLlama3VideoProcessor(), [A[:2]], "its compression mask depends on the pixels"),
    ]:
        caplog.clear()
        fast = vispipe.accelerate(reference, "cpu")
        for _ in range(2):
            assert_agree(fast, reference, clips, **PT)
        (warning,) = logged(caplog)
        assert cause in warning


def test_a_release_with_another_size_rule_is_noticed(caplog, monkeypatch):
    module = T.models.qwen3_vl.video_processing_qwen3_vl
    reference, rule = small("Qwen3VL", is_even=True, do_sample_frames=False), module.smart_resize
    monkeypatch.setattr(
        module, "smart_resize", lambda **k: (32, 32) if k["num_frames"] == 12 else rule(**k)
    )
    fast = vispipe.accelerate(reference, "cpu")
    assert_agree(fast, reference, [A[:10]], **PT)
    assert not logged(caplog)
    assert_agree(fast, reference, [A], **PT)
    assert "has another size" in logged(caplog)[0]
    assert_agree(fast, reference, [A[:5]], **PT)
    assert IS_OLDER or len(logged(caplog)) == 1


def test_the_references_errors_are_raised_as_they_are():
    fast = vispipe.accelerate(small("InternVL"), "cpu")
    with pytest.raises(ValueError, match="exceeds"):
        fast([A], do_sample_frames=True, num_frames=13)
