"""`vispipe import` and `vispipe verify`."""

import json
import runpy
import subprocess
import sys
import tomllib

import numpy as np
import pytest
from PIL import Image
from support import ROOT, SAMPLES, encode, jpeg_maker, needs_hub
from support.references import PROCESSORS

from vispipe.base import resources

CAT = ROOT / "sample_images" / "chelsea.jpg"
VIT = {"image_processor_type": "ViTImageProcessor"}
MODELS = [
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "facebook/dinov2-small",
    "facebook/detr-resnet-50",
    "timm/resnet18.a1_in1k",
]


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.mark.parametrize("model", MODELS)
def test_real_checkpoints(cli, model):
    needs_hub(model)
    assert cli("import", model, "-o", "model.toml")[0] == 0
    code, out, _ = cli("verify", "model.toml", *SAMPLES, "--against", model, "--dtype", "f32")
    assert (code, out) == (0, "5 of 5 images equal the reference in every output\n")


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs an example in this process, which spares importing transformers again."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr()

    return run


def test_a_real_model_gives_equal_logits(example):
    needs_hub("microsoft/resnet-50")
    assert example("same_logits.py", *SAMPLES[:2]).out.endswith("The logits are equal.\n")


def test_the_example_of_two_stages_equals_transformers_own(example, tmp_path):
    needs_hub("facebook/detr-resnet-50")
    from transformers import pipeline

    # DETR's longer side is limited, so it has a third of the work with a wide image.
    scene = Image.new("RGB", (1700, 300), "white")
    scene.paste(Image.open(CAT), (600, 0))
    scene.save(path := str(tmp_path / "scene.png"))
    out, err = example("detect_then_classify.py", __file__, path)
    assert "not an image" in err
    ((file, box, kind, name),) = (line.split("\t") for line in out.splitlines())
    (detection,) = pipeline("object-detection", "facebook/detr-resnet-50")(path, threshold=0.9)
    assert (file, kind) == (path, detection["label"])
    assert json.loads(box) == pytest.approx(list(detection["box"].values()), abs=1)  # it truncates
    crop = scene.crop(json.loads(box))
    assert name == pipeline("image-classification", "microsoft/resnet-50")(crop)[0]["label"]


@pytest.mark.parametrize("preset", sorted(set(PROCESSORS) - {"clip"}))
def test_presets_are_what_import_writes(cli, tmp_path, preset):
    name, settings = PROCESSORS[preset]
    write(
        tmp_path,
        processor_config={
            "image_processor": settings | {"image_processor_type": f"{name}ImageProcessorFast"}
        },
    )
    imported = tomllib.loads(cli("import", ".")[1])
    assert imported.pop("input")["orientation"] == "torchvision"  # a preset has the default policy
    assert imported == tomllib.loads(resources.presets()[preset].read_text())


def test_old_spellings_need_no_torch(tmp_path):
    write(tmp_path, preprocessor_config={"size": 32}, config={"model_type": "vit"})
    write(tmp_path, old={"feature_extractor_type": "ConvNextFeatureExtractor", "size": 28})
    code = (
        "import sys, vispipe\n"
        "for source in sys.argv[2:]:\n"
        "    pipe = vispipe.Pipeline.from_pretrained(source, 'cpu')\n"
        "    print(pipe(sys.argv[1])['pixel_values'].shape)\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, SAMPLES[0], tmp_path, tmp_path / "old.json"]
    assert (
        subprocess.check_output(command, cwd=ROOT, text=True) == "(1, 3, 32, 32)\n(1, 3, 28, 28)\n"
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"image_processor_type": "Pix2StructImageProcessor"},
            "Pix2StructImageProcessor is not supported: it normalises",
        ),
        (VIT | {"do_flip_channel_order": True}, "the option 'do_flip_channel_order' of ViT"),
        (VIT | {"resample": 4}, "torchvision has no box"),
        (VIT | {"size": {"longest_edge": 3}}, "the option size"),
        (VIT | {"size": "big"}, "option 'size'"),
        ({"image_processor_type": "LlavaNextImageProcessor", "do_pad": False}, "do_pad = false"),
        ({"size": 3}, "names no processor"),
        ({"input_size": [1, 9, 9]}, "only three channels"),
        ({"vocabulary": 3}, "no image settings"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(cli, tmp_path, settings, message):
    write(tmp_path, given=settings)
    code, _, err = cli("import", "given.json", "-o", "out.toml")
    assert (code, (tmp_path / "out.toml").exists()) == (2, False)
    assert err.startswith("error: given.json: ")
    assert message in err


def test_import_keeps_an_edited_file(cli, tmp_path):
    write(tmp_path, given=VIT)
    (tmp_path / "out.toml").write_text("# mine")
    assert cli("import", "given.json", "-o", "out.toml")[0] == 2
    assert cli("import", "given.json", "-o", "out.toml", "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("bicubic", "bilinear", "the resize"),
        ("torchvision", "pillow-13", "the resize"),
        ("size = 224 }", "size = 200 }", "the size rule, crop or layout: shape [1, 3, 200, 200]"),
        ("size = 224 }", 'size = 224, round = "even" }', "the crop's offset"),
        ("122.77094", "120", "the value stages"),
        ("122.77094", "122.77093", "the order of the arithmetic"),
    ],
)
def test_verify_names_the_likely_cause(cli, tmp_path, old, new, cause):
    pytest.importorskip("transformers")
    write(tmp_path, given={"image_processor_type": "CLIPImageProcessor"})
    (tmp_path / "wrong.toml").write_text(resources.presets()["clip"].read_text().replace(old, new))
    (tmp_path / "photo.png").write_bytes(encode(jpeg_maker.PHOTO[:448, :455], "PNG"))
    code, out, _ = cli(
        "verify", "wrong.toml", "photo.png", "--against", "given.json", "--dtype", "f32"
    )
    assert code == 1
    assert f"likely cause: {cause}" in out
    assert "shape" in cause or "% of values differ, by up to" in out


def test_verify_blames_decoding_for_16_bit_grey(cli, tmp_path):
    pytest.importorskip("transformers")
    write(tmp_path, given=VIT)
    (tmp_path / "deep.png").write_bytes(encode(np.full((9, 9), 30_000, np.uint16), "PNG"))
    (tmp_path / "empty.png").touch()
    code, out, _ = cli("verify", "vit", ".", "--against", "given.json")
    assert (code, "likely cause: decoding" in out, "empty.png: not compared" in out) == (
        1,
        True,
        True,
    )
