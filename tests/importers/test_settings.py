"""Which settings a source means: files, names, keywords, the Hub, and files that make no sense."""

import copy
import hashlib
import json
import os
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from support import SAMPLES, assert_same_bits, noise

import vispipe
from vispipe import importers
from vispipe.importers import files, timm
from vispipe.importers.huggingface import images, names

IMAGE = Image.fromarray(noise(np.random.default_rng(0), 90, 130))
TIMM = {"architecture": "test_resnet", "pretrained_cfg": {"input_size": [3, 40, 40]}}
OWN_CODE = "processing_own.Own"


def save(folder, **contents):
    folder.mkdir(exist_ok=True)
    for stem, content in contents.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


def processor(name, **options):
    return {"image_processor_type": f"{name}ImageProcessor", **options}


def outputs(source, **keywords):
    with vispipe.Pipeline.from_pretrained(source, "cpu", "f32", **keywords) as pipe:
        return pipe([IMAGE]).numpy()


def side(source, **keywords):
    return outputs(source, **keywords)["pixel_values"].shape[-1]


def assert_equals_transformers(source, **keywords):
    pytest.importorskip("torchvision")
    auto = pytest.importorskip("transformers").AutoImageProcessor
    expected = auto.from_pretrained(source, **copy.deepcopy(keywords))([IMAGE], return_tensors="pt")
    actual = outputs(source, **keywords)
    assert set(actual) == set(expected)
    for name, array in actual.items():
        assert_same_bits(array, np.asarray(expected[name]), name)


@pytest.mark.parametrize(
    "settings",
    [
        processor("CLIP", do_normalize=None),
        processor("CLIP", auto_map={"AutoProcessor": OWN_CODE}),
        processor("CLIP", auto_map={"AutoFeatureExtractor": OWN_CODE}),
        processor("CLIP", default_to_square=True),
        processor("ViT", size=64, default_to_square=None),
        processor("ConvNext", size=384, crop_pct=None),
        processor("Detr", size=64, default_to_square=True),
        processor("Detr", size=64, do_pad=None),
        processor("Gemma4", resample=0, max_soft_tokens=70),
        processor("ViT", feature_extractor_type="CLIPFeatureExtractor"),
        {"image_processor_type": None, "feature_extractor_type": "CLIPFeatureExtractor"},
    ],
    ids=str,
)
def test_settings_are_read_as_transformers_reads_them(tmp_path, settings):
    assert_equals_transformers(save(tmp_path, preprocessor_config=settings))


SMALL, LARGE = processor("ViT", size=64), processor("ViT", size=96)
UNNAMED = {"do_resize": True}


@pytest.mark.parametrize(
    "contents",
    [
        {"processor_config": SMALL, "preprocessor_config": LARGE},
        {"processor_config": {"image_processor": SMALL}, "preprocessor_config": LARGE},
        {"processor_config": {"image_processor": None}, "preprocessor_config": LARGE},
        {
            "processor_config": {"image_processor": {}},
            "preprocessor_config": LARGE,
            "config": {"model_type": "clip"},
        },
        {"preprocessor_config": LARGE | {"image_processor": None}, "config": processor("CLIP")},
        {"preprocessor_config": LARGE, "config": {"auto_map": {"AutoImageProcessor": OWN_CODE}}},
        {"preprocessor_config": UNNAMED, "config": processor("CLIP", model_type="vit")},
        {"preprocessor_config": {"do_normalize": False}, "config": {"model_type": "swin"}},
        {"preprocessor_config": {"image_processor_type": None}, "config": {"model_type": "vit"}},
        {"preprocessor_config": LARGE, "config": TIMM | {"num_classes": 2}},
    ],
    ids=lambda contents: "+".join(contents),
)
def test_files_take_precedence_as_in_transformers(tmp_path, contents):
    if "pretrained_cfg" in contents.get("config", {}):
        pytest.importorskip("timm")
        if not Image.__version__.startswith("13."):
            pytest.skip("needs Pillow 13")
    assert_equals_transformers(save(tmp_path, **contents))


def test_a_file_means_itself_or_its_folder(tmp_path):
    save(
        tmp_path, processor_config={"image_processor": SMALL}, preprocessor_config=LARGE, config={}
    )
    stems = ("processor_config", "config", "preprocessor_config")
    assert [side(tmp_path / f"{stem}.json") for stem in stems] == [64, 64, 96]


def test_model_types_have_the_class_that_transformers_gives_them():
    auto = pytest.importorskip("transformers.models.auto.image_processing_auto")
    agreed = 0
    for model_type, classes in auto.IMAGE_PROCESSOR_MAPPING_NAMES.items():
        try:
            name = names.processor_name(files.LoadedSettings("", {}, {"model_type": model_type}))
        except vispipe.ConfigError:
            continue
        assert f"{name}ImageProcessor" in classes.values(), model_type
        agreed += 1
    assert agreed > 50


@pytest.mark.parametrize(
    "old", ["Qwen2_5_VLImageProcessor", "Qwen2_5_VLImageProcessorFast", "Qwen3VLImageProcessor"]
)
def test_old_names_of_qwens_processor(tmp_path, old):
    new = processor("Qwen2VL", max_pixels=6272)
    save(tmp_path, new=new, old=new | {"image_processor_type": old})
    assert importers.convert(tmp_path / "old.json") == importers.convert(tmp_path / "new.json")


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        (SMALL | {"auto_map": {"AutoImageProcessor": OWN_CODE}}, {}),
        ({"feature_extractor_type": "ViT", "auto_map": {"AutoFeatureExtractor": OWN_CODE}}, {}),
        (UNNAMED, {"model_type": "vit", "auto_map": {"AutoImageProcessor": OWN_CODE}}),
    ],
)
def test_custom_code_is_refused(tmp_path, settings, model):
    with pytest.raises(vispipe.ConfigError, match="auto_map names custom code"):
        outputs(save(tmp_path, preprocessor_config=settings, config=model))


# Keywords


@pytest.mark.parametrize("saved", [{}, {"max_pixels": 9000}])
@pytest.mark.parametrize(
    "keywords",
    [
        {"max_pixels": 6272},
        {"min_pixels": 50176},
        {"size": {"shortest_edge": 3136, "longest_edge": 6272}},
        {"resample": Image.Resampling.BILINEAR, "image_mean": (0.1, 0.2, 0.3)},
    ],
    ids=str,
)
def test_keywords_override_the_settings(tmp_path, saved, keywords):
    save(tmp_path, preprocessor_config=processor("Qwen2VL", **saved))
    assert_equals_transformers(tmp_path, **keywords)


def test_limits_go_beside_overrides(tmp_path):
    save(tmp_path, preprocessor_config=SMALL)
    assert side(tmp_path, size=20, max_queue=5) == 20
    with pytest.raises(vispipe.ConfigError, match="max_queue"):
        side(tmp_path, size=20, max_queue=-5)


def test_keywords_override_timms_settings(tmp_path):
    data = pytest.importorskip("timm.data")
    if not Image.__version__.startswith("13."):
        pytest.skip("needs Pillow 13")
    keywords = {"input_size": (3, 24, 24), "crop_pct": 1.0, "mean": None}
    saved = {"input_size": [3, 40, 40], "mean": [0.1, 0.2, 0.3]}
    transform = data.create_transform(**data.resolve_data_config(keywords, saved))
    actual = outputs(save(tmp_path, config={"pretrained_cfg": saved}), **keywords)
    assert_same_bits(actual["pixel_values"][0], transform(IMAGE).numpy())


@pytest.mark.parametrize(
    ("contents", "keyword", "hint"),
    [
        ({"preprocessor_config": SMALL}, "do_normalise", "did you mean 'do_normalize'"),
        ({"preprocessor_config": SMALL}, "max_queu", "did you mean 'max_queue'"),
        ({"preprocessor_config": SMALL}, "max_pixels", ""),
        ({"preprocessor_config": SMALL}, "image_processor_type", ""),
        ({"config": TIMM}, "crop_pc", "did you mean 'crop_pct'"),
        ({"config": TIMM}, "do_resize", ""),
    ],
)
@pytest.mark.parametrize("value", [None, False, 1])
def test_an_unknown_keyword_is_refused(tmp_path, contents, keyword, hint, value):
    with pytest.raises(vispipe.ConfigError, match=f"unknown keyword '{keyword}'; {hint}"):
        outputs(save(tmp_path, **contents), **{keyword: value})


def test_a_timm_model_built_for_another_size_is_refused(tmp_path):
    assert side(save(tmp_path, config=TIMM | {"model_args": {"img_size": 40}})) == 40
    with pytest.raises(vispipe.ConfigError, match="model_args"):
        side(save(tmp_path, config=TIMM | {"model_args": {"img_size": 64}}))


# Verify


def test_verify_notices_a_misreading_of_the_settings(cli, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("timm")
    find = files.find
    wrong = {"size": 20, "input_size": [3, 20, 20]}

    def misread(*source):
        actual = find(*source)
        key = "input_size" if actual.is_timm else "size"
        return actual._replace(settings=actual.settings | {key: wrong[key]})

    for name, contents in {"a": {"preprocessor_config": SMALL}, "b": {"config": TIMM}}.items():
        save(tmp_path / name, **contents)
        for reading, code in ((find, 0), (misread, 1)):
            monkeypatch.setattr(files, "find", reading)
            assert cli("import", name, "-o", "model.toml", "--overwrite")[0] == 0
            assert cli("verify", "model.toml", SAMPLES[0], "--against", name)[0] == code


@pytest.mark.parametrize("stem", ["preprocessor_config", "config"])
def test_verify_takes_a_file_that_needs_its_neighbour(cli, tmp_path, stem):
    pytest.importorskip("transformers")
    save(tmp_path, preprocessor_config=UNNAMED, config={"model_type": "vit"})
    assert cli("verify", "vit", SAMPLES[0], "--against", f"{stem}.json")[0] == 0


def test_verify_reports_what_the_reference_cannot_load(cli, tmp_path):
    pytest.importorskip("transformers")
    save(tmp_path, preprocessor_config={"image_processor_type": 5})
    code, _, err = cli("verify", "vit", SAMPLES[0], "--against", ".")
    assert (code, "transformers cannot load it" in err) == (2, True)


# The Hub


class HubHandler(BaseHTTPRequestHandler):
    """Serves one model's `files`, and refuses the names in `down` as a failing proxy would."""

    COMMIT = "a" * 40

    def do_HEAD(self):
        name, headers, body = self.path.partition("?")[0].rpartition("/")[2], {}, b""
        if self.path.startswith("/api/"):
            tree = [{"type": "file", "path": p, "size": 1, "oid": p} for p in self.server.files]
            content = tree if "/tree/" in self.path else {"id": "own/model", "sha": self.COMMIT}
        else:
            content = self.server.files.get(name)
        if name in self.server.down:
            status = 403  # the client retries a 503 for many seconds, and then raises the same
        elif content is None:
            status = 404
            if not self.server.is_mirror:
                headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.COMMIT}
        else:
            status, body = 200, json.dumps(content).encode()
            headers = {"X-Repo-Commit": self.COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *details):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback, which the real client uses with an empty cache."""
    client = pytest.importorskip("huggingface_hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(client.constants, "ENDPOINT", url)
        monkeypatch.setattr(client.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(client.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(client.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.client, server.down, server.is_mirror = client, (), False
        server.files = {"preprocessor_config.json": LARGE}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


EVERY_FILE = ("processor_config.json", "preprocessor_config.json", "config.json")


def test_an_outage_is_not_a_missing_file(hub):
    hub.files["processor_config.json"] = {"image_processor": SMALL}
    hub.client.hf_hub_download("own/model", "preprocessor_config.json")
    for hub.down in (EVERY_FILE, EVERY_FILE[:1]):
        with pytest.raises(vispipe.ConfigError, match=r"did not answer.* processor_config\.json"):
            side("own/model")
    hub.down = ()
    assert side("own/model") == 64


def test_a_mirrors_plain_404_is_a_missing_file(hub):
    hub.is_mirror = True
    assert side("own/model") == 96


@pytest.mark.parametrize("filler", ["vispipe", "snapshot"])
def test_a_complete_cache_outlasts_an_outage(hub, monkeypatch, caplog, filler):
    if filler == "vispipe":
        side("own/model")
    elif hasattr(hub.client, "get_cached_repo_tree"):
        hub.client.snapshot_download("own/model")
    else:
        pytest.skip("this client keeps no list of a model's files")
    hub.down = EVERY_FILE
    assert side("own/model") == 96
    monkeypatch.setattr(hub.client.constants, "HF_HUB_OFFLINE", True)
    assert side("own/model") == 96
    assert "is not cached" not in caplog.text


def test_offline_mode_takes_the_cache_as_it_is_and_says_so(hub, monkeypatch, caplog):
    hub.files = {"config.json": TIMM}
    hub.client.hf_hub_download("own/model", "config.json")  # all that timm fetches
    monkeypatch.setattr(hub.client.constants, "HF_HUB_OFFLINE", True)
    assert side("own/model") == 40
    assert "preprocessor_config.json is not cached" in caplog.text


# Files that make no sense


def huge(path):
    path.touch()
    os.truncate(path, files.MAX_SETTINGS_BYTES + 1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_text("[" * 100_000), "nested too deeply"),
        (lambda path: path.write_text('{"size": ' + "9" * 5000 + "}"), "as JSON"),
        (lambda path: path.write_bytes(b"\xff\xfe\xfd"), "as JSON"),
        (lambda path: path.write_text("[]"), "does not hold a JSON object"),
        (lambda path: path.write_text('{"image_processor": 5}'), "key 'image_processor'"),
        (lambda path: path.symlink_to("gone"), "No such file"),
        (lambda path: os.mkfifo(path), "not a regular file"),
        (huge, "the limit is"),
    ],
)
def test_a_bad_file_is_named_and_not_passed_over(tmp_path, make, cause):
    path = save(tmp_path, preprocessor_config=LARGE) / "processor_config.json"
    make(path)
    for source in (tmp_path, path):
        with pytest.raises(vispipe.ConfigError, match=cause):
            outputs(source)


@pytest.mark.parametrize("source", ["/" + "x" * 5000, "nul\0.json"], ids=["long", "nul"])
def test_an_impossible_path_is_a_missing_file(source):
    with pytest.raises(vispipe.ConfigError, match="no such file"):
        outputs(source)


def test_absurd_values_raise_only_config_errors(tmp_path):
    rng, accepted = random.Random(0), 0
    numbers = [0, -1, 1, 2**24, 2**31, 2**40, 10**400, 1e-300, 1e-9, 1e9, 1e300, np.inf, np.nan]
    atoms = [*numbers, None, True, "", "\ud800", "x" * 9999, json.loads("[" * 200 + "]" * 200)]
    edges = ["height", "width", "shortest_edge", "longest_edge", "AutoImageProcessor", "x" * 9999]
    for _ in range(int(os.environ.get("VISPIPE_SETTINGS_CASES", 10)) * 100):
        name = rng.choice([*images.PROCESSORS, "timm", "timm", "timm"])
        if name == "timm":
            table, keys = {"input_size": [3, 40, 40], "crop_mode": "border"}, timm.OPTIONS
        else:
            table = processor(name, do_pad=True)
            keys = [*images.options(name), "auto_map", "image_processor_type", "max_size"]
        for key in rng.sample(keys, 2):
            atom = rng.choice(atoms)
            table[key] = rng.choice(
                [
                    *(atom, atom, [atom] * rng.randrange(4), [3, atom, atom], [[atom, atom]]),
                    dict.fromkeys(rng.sample(edges, rng.randrange(3)), atom),
                ]
            )
        try:
            path = save(tmp_path, given=table) / "given.json"
            backend = rng.choice(importers.BACKENDS)
            vispipe.Pipeline.from_pretrained(path, "cpu", backend=backend).close()
            accepted += 1
        except vispipe.ConfigError as error:
            assert str(error).startswith(str(path))
    assert accepted
