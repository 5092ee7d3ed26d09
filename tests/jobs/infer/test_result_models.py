"""`vispipe infer` with models of transformers: their answers, their identity and their accuracy."""

import json
import shutil

import numpy as np
import pytest
from support.inference import files_of, function, pq, rows_of, summary
from support.jobs import pictures, put, snapshot, table_of
from support.local_cluster import use_local_cluster

T = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")
pa = pytest.importorskip("pyarrow")
from support import tiny_models  # noqa: E402

NAMES = ["ant", "bee, honeybee", "cat", "dog", "eel", "fox", "gnu"]
FILES = pictures(8, side=(20, 40))
CPU = ["--device", "cpu", "--batch-size", "4"]


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A classifier's folder, and its classes for each file as transformers ranks them."""
    model = tiny_models.vit(id2label=dict(enumerate(NAMES)))
    folder = tiny_models.saved(tmp_path_factory.mktemp("vit"), model)
    with torch.no_grad():
        logits = model(**tiny_models.inputs_for(folder, tiny_models.upright(FILES.values()))).logits
    return folder, logits.softmax(1).sort(descending=True)


@pytest.fixture(autouse=True)
def inputs(cli):
    put("in", FILES)


@pytest.mark.parametrize("ray", [[], ["--ray", "local"]])
def test_a_classifier_gives_what_its_library_does(cli, vit, monkeypatch, ray):
    use_local_cluster(monkeypatch)
    folder, (scores, ranks) = vit
    assert summary(cli, folder, "in", "-o", "out", *CPU, *ray, code=0)["task"] == "classify"
    rows = rows_of("out")
    assert list(rows[0]) == ["source", "labels", "scores"]
    assert [row["labels"] for row in rows] == [[NAMES[n] for n in best[:5]] for best in ranks]
    np.testing.assert_allclose([row["scores"] for row in rows], scores[:, :5], rtol=1e-4)


def test_a_detector_that_finds_nothing_has_its_types_and_its_threshold(cli):
    sizes = {"image_size": [32, 32], "num_detection_tokens": 3}
    config = T.YolosConfig(**tiny_models.VISION | sizes)
    processor = T.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 64})
    tiny_models.saved("yolos", tiny_models.built(T.YolosForObjectDetection, config), processor)
    for threshold, count in (1, 0), (0, 3):
        summary(cli, "yolos", "in", "-o", f"out{count}", "--threshold", threshold, *CPU, code=0)
        assert [len(row["boxes"]) for row in rows_of(f"out{count}")] == [count] * 8
        schema = pq.read_schema(files_of(f"out{count}")[0])
        assert [schema.field(name).type.value_type for name in ("boxes", "labels", "scores")] == [
            *(pa.list_(pa.float32(), 4), pa.string(), pa.float32())
        ]
    code, _, err = cli("infer", "yolos", "in", "-o", "out0", "--resume", *CPU)
    assert (code, "it had --threshold 1.0, and this run has --threshold 0.5" in err) == (2, True)


def test_only_the_same_model_resumes(cli, vit):
    folder, _ = vit
    summary(cli, folder, "in/0000.png", "-o", "out", "--keep", "folder", *CPU)
    before = snapshot("out")
    for copy in "moved", "trained", "resized":
        shutil.copytree(folder, copy)
    model = tiny_models.vit(id2label=dict(enumerate(NAMES)))
    model.classifier.bias.data[3] += 1e-3
    model.save_pretrained("trained")
    T.ViTImageProcessor(**tiny_models.SQUARE, resample=3).save_pretrained("resized")
    job = ["in", "-o", "out", "--keep", "folder", "--resume", *CPU]
    for arguments, cause in [
        (["trained"], "had other weights"),
        (["resized"], "different preprocessing"),
        (["moved", "--task", "embed"], "it had --task classify, and this run has --task embed"),
        (["moved", "--dtype", "bf16"], "it had --dtype f32, and this run has --dtype bf16"),
        (["moved", "--label", "folder"], "it had no --label"),
    ]:
        code, _, err = cli("infer", *arguments, *job)
        assert (code, cause in err, snapshot("out") == before) == (2, True, True), err
    assert summary(cli, "moved", *job, "--dtype", "float32", code=0)["resumed"] == 1


def true_classes(vit):
    """Labels of which three are the best class, three more among the best five, and two not."""
    _, (_, ranks) = vit
    return [int(best[rank]) for best, rank in zip(ranks, [0, 0, 0, 1, 2, 4, 5, 6], strict=True)]


def test_the_accuracy_of_class_folders_covers_resumed_parts(cli, vit):
    folders = [NAMES[number].split(", ")[-1].title() for number in true_classes(vit)]
    files = {f"{folder}/{name}": FILES[name] for folder, name in zip(folders, FILES, strict=True)}
    put("set", files | {"yak/a.png": FILES["0000.png"], "eel/bad.png": b"text"})
    job = [vit[0], "set", "-o", "out", "--label", "folder", "--resume", "--json", *CPU]
    assert not json.loads(cli("infer", *job, "--on-error", "stop")[1])["complete"]
    _, out, err = cli("infer", *job)
    assert json.loads(out)["accuracy"] == {
        **{"top1": 3 / 8, "top5": 6 / 8, "top1_correct": 3, "top5_correct": 6, "matched": 8},
        **{"matched_by_number": 0, "unmatched": 1, "unmatched_labels": {"yak": 1}, "unlabelled": 0},
    }
    assert "top-1 37.50% and top-5 75.00%" in err
    assert "match no class of the model: 'yak' (1)" in err


def class_labels(labels, names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    images = [*FILES.values(), *FILES.values()][: len(labels)]
    return table_of(pa.table({"image": images, "label": labels}, metadata=metadata))


def test_a_data_set_may_number_its_classes_in_its_own_way(cli, vit):
    true = true_classes(vit)
    own = class_labels([7 - number for number in true] + [0, -1, None, 8], ["yak", *NAMES[::-1]])
    put(".", {"own.parquet": own, "bare.parquet": class_labels(true, None)})
    job = ["own.parquet", "bare.parquet", "-o", "out", "--label", "label", "--json", *CPU]
    _, out, err = cli("infer", vit[0], *job)
    accuracy = json.loads(out)["accuracy"]
    assert (accuracy["top1"], accuracy["top5"], accuracy["matched"]) == (3 / 8, 6 / 8, 16)
    assert accuracy["unmatched_labels"] == {"yak": 1, "class 8 of the data set": 1}
    assert (accuracy["unlabelled"], accuracy["matched_by_number"]) == (2, 8)
    assert "8 label(s) are bare numbers" in err


def test_labels_that_all_match_no_class_give_no_accuracy(cli, monkeypatch):
    job = [*function(monkeypatch), "in", "-o", "out", "--label", "folder", "--json"]
    code, _, err = cli("infer", *job)
    assert (code, "--label is for the task 'classify'" in err) == (2, True)
    _, out, err = cli("infer", *job, "--task", "classify")
    assert (json.loads(out)["accuracy"]["top1"], "There is no accuracy" in err) == (None, True)
