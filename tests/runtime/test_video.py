"""Clips as inputs: their forms, their rows, their failures and their limits."""

import io

import numpy as np
import pytest
from PIL import Image
from support import PIXELS, assert_same_bits, encode, noise, on_cpu, scattered, values, video_maker

import vispipe
from vispipe.backends.cpu.backend import HostBackend

RESIZE = {"op": "resize", "size": [12, 16]}
BUDGET = {"op": "resize", "rule": "clip-range", "min_pixels": 64, "max_pixels": 4096, "multiple": 8}


def config(*stages, output=(), **policy):
    return {
        "stages": list(stages),
        "input": {"kind": "video", **policy},
        "output": PIXELS | dict(output),
    }


def stack(seed, count, height=20, width=28):
    rng = np.random.default_rng(seed)
    return np.stack([noise(rng, height, width) for _ in range(count)])


def resized(frames, size=(12, 16)):
    return np.stack([Image.fromarray(f).resize(size[::-1], Image.BILINEAR) for f in frames])


def temporal_patches(frames, size, depth):
    """Return patches in raster order, each as channels x frames x rows x columns."""
    frames = np.concatenate([frames, frames[[-1] * (-len(frames) % depth)]])
    return np.array(
        [
            frames[t : t + depth, y : y + size, x : x + size].transpose(3, 0, 1, 2).ravel()
            for t in range(0, len(frames), depth)
            for y in range(0, frames.shape[1], size)
            for x in range(0, frames.shape[2], size)
        ]
    )


def test_every_form_of_a_clip_gives_the_same_rows(build, tmp_path):
    data = video_maker.clip(12)
    frames, path = video_maker.decoded(data), tmp_path / "a.mp4"
    path.write_bytes(data)
    planar = np.ascontiguousarray(frames.transpose(0, 3, 1, 2))
    forms = [
        *(data, path, str(path), io.BytesIO(data), {"bytes": data}, np.frombuffer(data, np.uint8)),
        *(frames, planar, scattered(np.random.default_rng(0), frames), {"frames": frames}),
        *(build.resident(frames), build.resident(planar), list(map(build.resident, frames))),
        *(list(frames), tuple(map(Image.fromarray, frames)), [encode(f, "PNG") for f in frames]),
    ]
    batch = build(config(RESIZE, frames=4))(forms)
    assert_same_bits(values(batch), np.tile(resized(frames[::3]), (len(forms), 1, 1, 1)))
    assert batch.splits["pixel_values"] == [(4 * k, 4 * k + 4) for k in range(len(forms))]
    assert [clip.indices.tolist() for clip in batch.clips] == [[0, 3, 6, 9]] * len(forms)
    assert [clip.fps for clip in batch.clips] == [30] * 6 + [None] * 10


def test_a_lone_clip_needs_no_list_around_it(build):
    frames, pipe = stack(0, 5), build(config())
    for lone in frames, list(frames), {"frames": frames}, build.resident(frames), frames[None]:
        batch = pipe(lone)
        assert batch.indices == [0]
        assert_same_bits(values(batch), frames)


def test_a_list_of_planes_is_a_clip(build):
    arrays = np.random.default_rng(0).integers(0, 256, (6, 30, 28), np.uint8)
    expected = on_cpu(
        {"stages": [RESIZE], "output": PIXELS}, list(map(vispipe.Planes, arrays[::2]))
    )
    pipe, clip = (
        build(config(RESIZE, frames=3)),
        [vispipe.Planes(build.resident(a)) for a in arrays],
    )
    assert_same_bits(values(pipe(clip)), expected)
    assert_same_bits(values(pipe.submit({"frames": clip, "fps": 30}).result()), expected)
    assert pipe.shapes(clip)[0]["shapes"] == {"pixel_values": expected.shape}


def test_grey_and_transparent_frames_are_taken_as_images_are(build):
    rgba = np.random.default_rng(0).integers(0, 256, (3, 9, 10, 4), np.uint8)
    pipe, alpha = build(config(alpha=[9, 99, 199])), {"alpha": [9, 99, 199]}
    for frames in rgba, rgba[..., :1]:
        expected = on_cpu({"stages": [], "input": alpha, "output": PIXELS}, list(frames))
        for stack in frames, frames.transpose(0, 3, 1, 2):
            assert_same_bits(
                values(pipe([stack, build.resident(stack)])), np.tile(expected, (2, 1, 1, 1))
            )


def test_patches_span_frames(build):
    rng = np.random.default_rng(1)
    for depth in 1, 2, 3:
        patches = {"op": "patches", "size": 4, "frames": depth, "layout": "chw"}
        extra = {"grid": "grid_thw", "tokens": "tokens", "taken": "frame_indices"}
        pipe = build(config(patches, output={"extra": extra}))
        clips = [stack(k, rng.integers(1, 8), *4 * rng.integers(2, 5, 2)) for k in range(4)]
        expected, batch = [temporal_patches(clip, 4, depth) for clip in clips], pipe(clips)
        outputs = batch.numpy()
        assert_same_bits(outputs["pixel_values"], np.concatenate(expected))
        grids = [[-(-len(c) // depth), c.shape[1] // 4, c.shape[2] // 4] for c in clips]
        assert outputs["grid"].tolist() == grids
        assert outputs["tokens"].tolist() == list(map(len, expected))
        for k, clip in enumerate(clips):
            assert len(range(*batch.splits["pixel_values"][k])) == len(expected[k])
            assert outputs["taken"][slice(*batch.splits["taken"][k])].tolist() == [
                *range(len(clip))
            ]


def test_a_size_may_depend_on_the_number_of_frames(build):
    pipe = build(config(BUDGET, {"op": "patches", "size": 8, "layout": "chw"}))
    clips, sides = [stack(count, count, 64, 64) for count in (1, 4, 16, 4)], [64, 32, 16, 32]
    batch = pipe(clips)
    expected = [
        temporal_patches(resized(c, (n, n)), 8, 1) for c, n in zip(clips, sides, strict=True)
    ]
    assert_same_bits(values(batch), np.concatenate(expected))
    assert batch.scales.tolist() == [[side / 64] * 2 for side in sides]


@pytest.mark.parametrize(
    "stages",
    [
        [{"op": "tiles", "size": 8, "max_tiles": 4, "overview": "last"}],
        [{"op": "tiles", "size": 8, "max_tiles": 4}, {"op": "patches", "size": 4}],
        [{"op": "resize", "shortest": 9}, {"op": "pad", "multiple": 4}],
        [{"op": "to_float"}, RESIZE | {"match": "torch"}],
    ],
)
def test_frames_are_rows_like_any_others(build, stages):
    clips = [stack(0, 2), stack(1, 3, 30, 14)]
    expected = on_cpu({"stages": stages, "output": PIXELS}, [*clips[0], *clips[1]])
    batch = build(config(*stages))(clips)
    assert_same_bits(values(batch), expected)
    assert batch.splits["pixel_values"][1][1] == len(expected)


def test_nested_clips_have_one_length_or_are_padded(build):
    clips = [stack(0, 3), stack(1, 2), stack(2, 3)]
    pipe = build(config(RESIZE, output={"nested": True}))
    batch = pipe(clips, on_error="skip")
    assert_same_bits(values(batch), np.stack([resized(clips[0]), resized(clips[2])]))
    assert "2 of its frames are taken, but 3" in str(batch.errors[1])
    assert batch.splits["pixel_values"] == [(0, 1), (1, 2)]
    assert [values(batch).shape[:2] for batch in pipe.map(clips)] == [(1, 3), (1, 2), (1, 3)]

    pipe = build(config(RESIZE, output={"nested": True, "pad_frames": True}))
    expected = np.stack([resized(clip[[0, 1, -1]]) for clip in clips])
    expected[1, 2] = 0
    assert_same_bits(values(pipe(clips)), expected)
    futures = [pipe.submit(clip) for clip in clips]
    assert [values(future.result()).shape[1] for future in futures] == [3, 2, 3]


def test_a_clip_fails_alone(build, tmp_path):
    good, data = stack(0, 4), video_maker.clip(12)
    causes = [
        (data[: len(data) // 2], "damaged"),
        (video_maker.sound_only(), "no video stream"),
        (tmp_path / "gone.mp4", "gone.mp4: No such file"),
        ([good[0], good[1], b"junk", good[3]], "frame 2: "),
        (
            [good[0], good[1], good[2, :9], good[3]],
            "frame 2 has 28x9 pixels, but frame 0 has 28x20",
        ),
        (good[:1], "it has 1 frame(s), of which 2 cannot be taken"),
        (build.resident(np.broadcast_to(good[:, :1, :1], (4, 2000, 2000, 3))), "max_pixels"),
        (good[:0], "it has no frames"),
        (good.astype(np.float32), "must be u8, not f32"),
        (np.zeros((4, 9, 9, 9), np.uint8), "this one is [4, 9, 9, 9]"),
        ({"frames": good, "fps": 0}, "key 'fps'"),
        ({"frames": good, "rate": 3}, "unknown key 'rate'"),
        (Image.fromarray(good[0]), "an array of frames or a list of images, not Image"),
        (7, "not int"),
    ]
    items = [item for bad, _ in causes for item in (bad, good)]
    pipe = build(config(RESIZE, frames=2, max_pixels=10**6))
    batch = pipe(items, on_error="skip")
    assert_same_bits(values(batch), np.tile(resized(good[::2]), (len(causes), 1, 1, 1)))
    for k, (bad, cause) in enumerate(causes):
        assert cause in str(batch.errors[2 * k])
        assert cause in str(pipe.submit(bad).exception())
    assert values(pipe([7], on_error="skip")).shape == (0, 12, 16, 3)


def test_a_call_map_submit_and_shapes_agree(build):
    patches = {"op": "patches", "size": 4, "frames": 2, "merge": 2, "order": "merged"}
    extra = {"grid": "grid_thw", "taken": "frame_indices", "rate": "fps", "count": "frames"}
    pipe = build(config(BUDGET, patches, output={"extra": extra}, sampling="ends", fps=6))
    clips = [video_maker.clip(30), video_maker.clip(12, rate=10), video_maker.clip(30, rotation=90)]
    clips.append({"frames": build.resident(stack(0, 9)), "fps": 12})
    pipe.warmup()
    whole, futures = pipe(clips), [pipe.submit(clip) for clip in clips]
    assert whole.numpy()["count"].tolist() == [6, 7, 6, 4]
    assert whole.numpy()["rate"].tolist() == [30, 10, 30, 12]
    for k, (mapped, known) in enumerate(zip(pipe.map(clips, 1), pipe.shapes(clips), strict=True)):
        expected = {n: a[slice(*whole.splits[n][k])] for n, a in whole.numpy().items()}
        for result in mapped, futures[k].result():
            for name, array in result.numpy().items():
                assert_same_bits(array, expected[name])
            assert result.clips[0].indices.tolist() == expected["taken"].tolist()
        assert known["shapes"] == {name: array.shape for name, array in expected.items()}
        assert known["tokens"] == len(expected["pixel_values"]) // 4
        assert known["clip"].indices.tolist() == expected["taken"].tolist()


def test_the_times_of_the_frames_that_are_taken():
    ticks = (3, 4, 5, 13, 14, 22)
    clips = [video_maker.clip(6, times=ticks, rate=10, container=c) for c in ("mp4", "mpegts")]
    clips += [{"frames": stack(0, 6), "fps": 4}, stack(0, 6)]
    pipe = vispipe.Pipeline(config(RESIZE, frames=3), "cpu")
    for samples in pipe(clips).clips, [known["clip"] for known in pipe.shapes(clips)]:
        times = [sample.times if sample.times is None else list(sample.times) for sample in samples]
        assert times == [[0, 0.2, 1.1], [0, 0.2, 1.1], [0, 0.5, 1], None]


def test_a_rate_needs_the_clips_own():
    frames = stack(0, 12)
    with pytest.raises(vispipe.InputError, match="its rate is not known"):
        on_cpu(config(fps=2), [frames])
    assert_same_bits(on_cpu(config(fps=2, assumed_fps=8), [frames]), frames[::4])
    assert_same_bits(
        on_cpu(config(fps=2, assumed_fps=8), {"frames": frames, "fps": 4}), frames[::2]
    )


def test_limits_and_shapes_need_no_decoding(monkeypatch):
    asked = []
    monkeypatch.setattr(HostBackend, "frames", lambda _, requests: asked.extend(requests) or [])
    data = video_maker.clip(30)
    many = np.broadcast_to(np.uint8(0), (16385, 2, 2, 3))
    for settings, clip, cause in [
        (config(max_clip_pixels=30 * 48 * 64 - 1), data, "92,160 pixels, above .* max_clip_pixels"),
        (config({"op": "resize", "size": 8192}), data, "its rows would have 2,013,265,920 pixels"),
        (config(), many, "16,385 of its frames would be taken; the limit is 16,384"),
    ]:
        with vispipe.Pipeline(settings, "cpu") as pipe:
            for entrance in pipe, pipe.shapes:
                with pytest.raises(vispipe.InputError, match=cause):
                    entrance([clip])
    with vispipe.Pipeline(config({"op": "patches", "size": 16, "frames": 2}), "cpu") as pipe:
        assert pipe.shapes([data])[0]["tokens"] == 15 * 3 * 4
    assert not asked


def test_of_a_list_only_the_frames_that_are_taken_are_read():
    frames = stack(0, 2)
    assert_same_bits(on_cpu(config(frames=2), [[frames[0], "gone.png", frames[1], None]]), frames)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (config(frames=2, fps=2), "not both"),
        (config(sampling="trimmed", fps=2), "takes the keys 'fps', 'max_frames'"),
        (config(frame_multiple=2), "the sampling rule 'starts' takes"),
        (config(fps=float("nan")), "key 'fps'"),
        (config(kind="image", fps=2), "key 'fps' needs kind = \"video\""),
        (config(kind="image", output={"extra": {"a": "fps"}}), "'fps' needs \\[input\\] kind"),
        (config(output={"pad_frames": True}), "needs clips that are `nested`"),
        (config(output={"layout": "strip"}), 'cannot be combined with layout = "strip"'),
        (config(BUDGET, {"op": "tiles", "size": 8}), "cannot be combined with tiles"),
    ],
)
def test_what_a_config_cannot_ask(settings, message):
    with pytest.raises(vispipe.ConfigError, match=message):
        vispipe.Pipeline(settings, "cpu")


BOXES = [[[2, 3, 20, 15], [-4, 0, 12, 24]], [], [[5, 5, 27, 19]]]


def cropped(frames, box):
    return np.stack([np.asarray(Image.fromarray(frame).crop(box)) for frame in frames])


def test_a_clips_boxes_apply_to_each_of_its_frames(build):
    pytest.importorskip("av")
    file = video_maker.clip(3, (20, 28))
    clips = [stack(0, 2), stack(1, 4), np.stack(video_maker.decoded(file))]
    pipe = build(config(RESIZE))
    batch = pipe([build.resident(clips[0]), list(clips[1]), file], boxes=BOXES)
    crops = [cropped([f], box)[0] for c, boxes in zip(clips, BOXES) for f in c for box in boxes]  # noqa: B905
    assert_same_bits(values(batch), resized(crops))
    assert batch.splits["pixel_values"] == [(0, 4), (4, 4), (4, 7)]
    assert ([len(sample.indices) for sample in batch.clips], batch.box_indices) == (
        [2, 4, 3],
        [[0, 1], [], [0]],
    )
    corners = [[2, 3], [-4, 0], [5, 5]]
    assert batch.to_source(np.zeros((3, 2))).round(6).tolist() == corners
    assert batch.to_source(np.zeros((7, 2))).round(6).tolist() == corners[:2] * 2 + corners[2:] * 3
    assert [entry["shapes"]["pixel_values"][0] for entry in pipe.shapes(clips, boxes=BOXES)] == [
        4,
        0,
        3,
    ]
    assert_same_bits(values(pipe.submit(file, boxes=BOXES[2]).result()), values(batch)[4:])


@pytest.mark.parametrize(
    "settings",
    [
        config(RESIZE, output={"nested": True}, frames=2),
        config(RESIZE, output={"nested": True, "pad_frames": True, "extra": {"n": "frames"}}),
        config(RESIZE, output={"extra": {"at": "frame_indices", "size": "original_size"}}),
        config(
            BUDGET, {"op": "patches", "size": 4, "frames": 2}, output={"extra": {"g": "grid_thw"}}
        ),
    ],
    ids=["nested", "padded", "extras", "patches"],
)
def test_where_outputs_describe_clips_each_box_gives_a_clip(build, settings):
    settings = settings | {"output": settings["output"] | {"layout": None}}
    clips, pipe = [stack(0, 3), stack(1, 4), stack(2, 5)], build(settings)
    given = [[BOXES[0][0], [3, 3, 3, 3], BOXES[0][1]], *BOXES[1:]]
    batch = pipe(clips, on_error="skip", boxes=given)
    expected = pipe([cropped(clip, box) for clip, boxes in zip(clips, BOXES) for box in boxes])  # noqa: B905
    assert list(batch.box_errors[0]) == [1]
    for name, array in batch.numpy().items():
        assert_same_bits(array, expected.numpy()[name], name)
        (start, _), (_, middle), (_, stop) = expected.splits[name]
        assert batch.splits[name] == [(start, middle), (middle, middle), (middle, stop)]


def test_a_clips_matrices_apply_to_each_of_its_frames(build):
    warp, clip = {"op": "warp", "size": [9, 11]}, stack(0, 3)
    matrices = [[[0.5, 0.1, 1], [-0.1, 0.5, 0]], [[1, 0, -4], [0, 1, -2]]]
    batch = build(config(warp))([clip], transforms=[matrices])
    images = {"stages": [warp], "output": PIXELS}
    assert_same_bits(values(batch), on_cpu(images, list(clip), transforms=[matrices] * 3))
    assert_same_bits(values(batch)[1::2], clip[:, 2:11, 4:15])


def test_the_crops_of_a_clip_are_counted_before_any_is_made():
    frames = np.broadcast_to(np.uint8(0), (2000, 4, 4, 3))
    with pytest.raises(vispipe.InputError, match="2,000,000 crops; the limit is 1,048,576"):
        vispipe.Pipeline(config(), "cpu")([frames], boxes=[[[0, 0, 2, 2]] * 1000])
