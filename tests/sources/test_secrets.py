"""No password or signature of a URL is shown or stored. Here each of them has the word HUSH."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.jobs import (
    PIXELS,
    keep_lines,
    labels,
    lines,
    pictures,
    put,
    snapshot,
    sources,
    table_of,
    tar_of,
)
from support.servers import web_server

import vispipe
from vispipe.base.redaction import redacted, redacted_text
from vispipe.sources.remote import retries

FILES = pictures(3)
PICTURE = FILES["0000.png"]
NAMES = {
    "https://bob:HUSH@host/a.png": "https://host/a.png",
    "HTTPS://HUSH@host:8/a@2x.png": "HTTPS://host:8/a@2x.png",
    "sftp://bob:a@HUSH@host/a.png": "sftp://bob@host/a.png",
    "ftp://bob@mail.org:HUSH@host/a": "ftp://bob@mail.org@host/a",
    "ftp://bob:HUSH HUSH@host/a": "ftp://bob@host/a",
    "ftp://bob:HUSH/HUSH#HUSH@host/a.png": "ftp://bob@host/a.png",
    "zip://a.png::https://bob:HUSH@host/a.zip?sig=HUSH": "zip://a.png::https://host/a.zip",
    "https://h/a?X-Amz-Credential=HUSH%2F1&X-Amz-Date=2&versionId=3&X-Amz-Signature=HUSH": (
        "https://h/a?versionId=3"
    ),
    "https://h/a?AWSAccessKeyId=HUSH&Expires=1&Signature=HUSH/+=": "https://h/a",
    "https://h/a?X-Goog-Expires=9&x-goog-signature=HUSH": "https://h/a",
    "https://h/a?sv=1&se=2&sp=r&sig=HUSH&snapshot=3": "https://h/a?snapshot=3",
    "https://h/a?Policy=HUSH&Signature=HUSH&Key-Pair-Id=HUSH": "https://h/a",
    "https://h/a?id=1&access_token=HUSH&apiKey=HUSH&key=HUSHHUSH": "https://h/a?id=1",
    "https://h/a?md5=HUSH&expires=1#access_token=HUSH": "https://h/a",
    "https://h/a?t=eyJHUSH.eyJHUSH.HUSH": "https://h/a",
    "https://h/a?u=https%3A%2F%2Fg%2Fb%3Ftoken%3DHUSH": "https://h/a?u=https%3A%2F%2Fg%2Fb",
}
PUBLIC = [
    *("https://h/a?id=1&st=2&&x", "https://h/a?key=photos/a.jpg", "https://h/a?tokenId=7&design=b"),
    *("https://h/a?md5=0f&key=123456", "http://h:80/a@2x.png", "http://[::1]:80/a@2x.png"),
    *("abfs://container@account.dfs.core.windows.net/a", "s3://b/a:b/c@d", "a:b@c?token=1"),
]


@pytest.mark.parametrize(("url", "name"), [*NAMES.items(), *zip(PUBLIC, PUBLIC, strict=True)])
def test_names(url, name):
    assert redacted(url) == redacted(name) == name
    assert redacted_text(f"cannot read '{url}': gone") == f"cannot read '{name}': gone"


def test_other_text_is_left_as_it_is():
    texts = ["see http://a.org or write to bob@a.org", "http://a.org: bob@a.org", "http://a,bob@b"]
    texts += ['{"site":"http://a.org:80","mail":"bob@a.org"}', "what? http://a.org #1"]
    assert list(map(redacted_text, texts)) == texts
    assert redacted_text('{"u":"http://a/b?sig=HUSH","n":1}') == '{"u":"http://a/b","n":1}'


def test_the_errors_of_a_pipeline():
    long = f"https://bob:{'HUSH' * 200}@host/my photo.png?sig={'HUSH' * 400}"
    with vispipe.Pipeline("clip", "cpu") as pipe:
        errors = list(pipe([*NAMES, long], on_error="skip").errors.values())
    with pytest.raises(vispipe.ConfigError) as caught:
        vispipe.Pipeline("https://bob:HUSH@host/c.toml")
    assert len(errors) == len(NAMES) + 1
    assert "HUSH" not in str([(error, vars(error)) for error in [*errors, caught.value]])


@pytest.fixture
def web(cli, monkeypatch):
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0)
    put(".", {"c.toml": PIXELS})
    with web_server() as server:
        yield server


@pytest.fixture
def run(cli):
    def run(*arguments):
        code, out, err = cli("run", "c.toml", *arguments, "-o", "out", "--json", "--device", "cpu")
        assert "HUSH" not in f"{out} {err} {snapshot('out')}"
        return code, json.loads(out or "{}")

    return run


def signed(web, word):
    """Two images and an archive, which the server gives only with this signature."""
    bodies = {"/i?id=1&": PICTURE, "/i?id=2&": PICTURE, "/a.tar?": tar_of(FILES)}
    targets = {f"{path}Expires={len(word)}&Signature={word}": body for path, body in bodies.items()}
    web.files = targets
    return [web.url.replace("//", "//bob:HUSH@") + target for target in targets]


def test_successes_failures_and_redirects(web, run, cli):
    inputs = signed(web, "HUSH")
    web.files |= {"/hop": "/no?x=HUSH", "/loop": "/loop?x=HUSH", "/loop?x=HUSH": "/loop?x=HUSH"}
    web.files |= {"/odd": "nonesuch://h/a?x=HUSH"}
    web.mishaps["/no?x=HUSH"] = [403] * 2
    inputs += [
        web.url + path for path in ("/hop", "/loop", "/odd", "/no?sig=HUSH", "/b.zip?sig=HUSH")
    ]
    inputs.append(web.url.replace("//", "//127.0.0.1:HUSH/HUSH@"))
    code, summary = run(*inputs)
    assert (code, summary["succeeded"], summary["failed"]) == (1, 5, 6)
    assert sources("out")[:3] == [
        web.url + path for path in ("/i?id=1", "/i?id=2", "/a.tar/0000.png")
    ]
    code, *said = cli("stats", "c.toml", *inputs, "--json", "--device", "cpu")
    assert (code, "HUSH" in str(said)) == (1, False)


def test_cells_and_kept_values(web, run):
    url = signed(web, "HUSH")[0]
    web.files["/t.parquet?sig=HUSH"] = table_of({"url": [url], "meta": [{"note": [f"see {url}."]}]})
    assert run(f"{web.url}/t.parquet?sig=HUSH", "--keep", "url,meta,other")[0] == 0
    name = f"{web.url}/i?id=1"
    assert labels("out") == [{"url": name, "meta": {"note": [f"see {name}."]}, "other": None}]


def test_an_expired_signature_stops_the_job_and_a_new_one_resumes_it(web, run):
    inputs = signed(web, "HUSH")
    web.mishaps[list(web.files)[2]] = [403] * 9
    assert (run(*inputs)[0], len(lines("out"))) == (2, 2)
    code, summary = run(*signed(web, "HUSHED"), "--resume")
    assert (code, summary["resumed"], summary["succeeded"], summary["complete"]) == (0, 2, 5, True)
    assert run(*reversed(signed(web, "HUSHED")[:2]), "--resume")[0] == 2


@pytest.mark.parametrize(("old", "new"), [("HUSH/HUSH", "HUSH/HUSH"), ("HUSH", "HUSHED")])
def test_a_manifest_of_an_earlier_release_resumes_and_loses_its_secrets(web, run, old, new):
    inputs = signed(web, old)
    run(*inputs, "--batch-size", 1)
    expected, job = sources("out"), json.loads(Path("out/job.json").read_text())
    del job["search_version"]
    names = [*inputs[:2], *(f"{inputs[2]}/{name}" for name in FILES)]
    text = "".join(
        json.dumps({"source": name, "shard": line["shard"], "rows": line["rows"]}) + "\n"
        for name, line in zip(names, lines("out"), strict=True)
    )
    put(shutil.move("out", "old"), {"job.json": json.dumps(job), "manifest.jsonl": text})
    assert [source for source, _ in vispipe.read_output("old")] == names
    for count in (1, 3, 5):
        keep_lines(shutil.copytree("old", "out"), count)
        code, summary = run(*signed(web, new), "--resume")
        assert (code, summary["resumed"], sources("out")) == (0, count, expected)
        shutil.rmtree("out")
