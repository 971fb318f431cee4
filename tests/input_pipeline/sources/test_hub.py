import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import urllib.parse
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import soundfile

from spmd_asr import settings
from spmd_asr.errors import InputError
from spmd_asr.input_pipeline.audio import read_audio
from spmd_asr.input_pipeline.sources.corpus import open_corpus
from tests.samples import corpus, shards

COMMIT = "c0ffee" + "0" * 34
CARD = """---
configs:
- config_name: sv
  data_files: [{split: train, path: sv/train-*}, {split: validation, path: sv/validation-*}]
- config_name: cy
  data_files: [{split: train, path: cy/train-*}]
---
"""
# The Hub's address is read when its library is imported.
CLIENT = """
import hashlib, json, sys
from spmd_asr import settings
from spmd_asr.errors import InputError
from spmd_asr.input_pipeline.audio import read_audio
from spmd_asr.input_pipeline.sources.corpus import open_corpus

for request in sys.stdin:
    options = json.loads(request)
    streaming = options.pop("streaming", False)
    try:
        found = open_corpus(settings.Source(**options), ["train"], streaming=streaming)
        streamed = (found.utterance(row) for shard in found.shards() for row, _ in shard.rows())
        utterances = streamed if streaming else found.utterances()
        answer = [[each.text, hashlib.md5(read_audio(found.root, each, 16_000)).hexdigest()] for each in utterances]
    except InputError as error:
        answer = str(error)
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return module


@pytest.fixture(scope="module")
def rows(tones):
    return corpus.rows_of(tones / "train.jsonl")[:12]


@pytest.fixture(scope="module")
def repositories(rows, tmp_path_factory):
    owner = tmp_path_factory.mktemp("hub") / "owner"
    shards.write_shards(owner / "speech" / "sv", rows[:6], 2)
    shards.write_shards(owner / "speech" / "sv", rows[6:9], 1, split="validation")
    shards.write_shards(owner / "speech" / "cy", rows[9:], 1)
    (owner / "speech" / "README.md").write_text(CARD)
    shards.write_shards(owner / "tars", rows[:4], 2, "tar")
    for split, row in (("train", rows[0]), ("test", rows[1])):
        (folder := owner / "clips" / "data" / split).mkdir(parents=True)
        (folder / "a.wav").write_bytes(Path(row["audio"]).read_bytes())
        (folder / "metadata.csv").write_text(f"file_name,text\na.wav,{row['text']}\n")
    (owner / "scripted").mkdir()
    (owner / "scripted" / "scripted.py").write_text("open(__file__ + '.ran', 'w')")
    return owner


def opened(path, *default_splits, **options):
    return open_corpus(settings.Source(path=str(path), format="datasets", **options), default_splits)


def check_holds(found, rows):
    utterances = list(found.utterances())
    assert [each.text for each in utterances] == [row["text"] for row in rows]
    for utterance, row in zip(utterances, rows, strict=True):
        np.testing.assert_array_equal(read_audio(found.root, utterance, 16_000), samples_of(row))


def samples_of(row):
    return soundfile.read(row["audio"], dtype="float32")[0]


def test_config_and_split_choose_the_files(datasets, repositories, rows):
    speech = repositories / "speech"
    check_holds(opened(speech, "train", config="sv"), rows[:6])
    check_holds(opened(speech, "train", config="sv", split="validation"), rows[6:9])
    check_holds(opened(speech, "validation", "train", config="cy"), rows[9:])
    with pytest.raises(InputError, match=r"\['sv', 'cy'\]. Set Source.config"):
        opened(speech, "train")
    with pytest.raises(InputError, match=r"'fr' not found.*Set Source.config"):
        opened(speech, "train", config="fr")
    with pytest.raises(InputError, match=r"no split 'test'.*train, validation"):
        opened(speech, config="sv", split="test")


def test_a_stream_gives_the_rows_that_datasets_streams(datasets, repositories):
    theirs = datasets.load_dataset(str(repositories / "speech"), "sv", split="train", streaming=True)
    found = opened(repositories / "speech", "train", config="sv")
    ours = [found.utterance(row) for shard in found.shards() for row, _ in shard.rows()]
    assert len(ours) == 6
    assert [(each.id, each.data) for each in ours] == [(row["id"], row["audio"]["bytes"]) for row in theirs]


def test_tars_audio_folders_and_manifests_are_read(datasets, repositories, rows, tmp_path):
    check_holds(opened(repositories / "tars", "train"), rows[:4])
    check_holds(opened(repositories / "clips", "train", split="test"), rows[1:2])
    (tmp_path / "lines").mkdir()
    corpus.write_manifest(tmp_path / "lines" / "train.jsonl", rows[:2])
    check_holds(opened(tmp_path / "lines", "train"), rows[:2])


def test_what_datasets_writes_is_read_with_its_labels(datasets, rows, tmp_path):
    written = datasets.Dataset(shards.table_of([row | {"language": number % 2} for number, row in enumerate(rows)]))
    written = written.cast_column("audio", datasets.Audio(decode=False))
    written = written.cast_column("language", datasets.ClassLabel(names=["sv", "cy"]))
    datasets.DatasetDict(train=written, test=written.select([3])).save_to_disk(tmp_path / "saved")
    written.to_parquet(tmp_path / "exported" / "train.parquet", batch_size=5)
    for found in (opened(tmp_path / "saved", "train"), opened(tmp_path / "exported", "train")):
        check_holds(found, rows)
        assert [each.language for each in found.utterances()] == ["sv", "cy"] * 6
    check_holds(opened(tmp_path / "saved" / "test", "train"), rows[3:4])


def test_a_script_is_never_run(datasets, repositories):
    with pytest.raises(InputError, match="may not run code"):
        opened(repositories / "scripted")
    assert os.listdir(repositories / "scripted") == ["scripted.py"]


def test_a_name_needs_the_hub_and_the_extra(datasets, monkeypatch):
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        opened("owner/speech")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pip install 'spmd-asr\[datasets\]'"):
        opened("owner/speech")


class StandInHub(http.server.BaseHTTPRequestHandler):
    """As much of the Hub's API as listing and downloading use. The first range of each file arrives cut short."""

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        asked = re.fullmatch(r"/(?:api/)?datasets/owner/(\w+)(?:/([\w-]+)/([^/]+)/?(.*))?", url.path)
        if not asked or not (root := self.server.owner / asked[1]).is_dir():
            return self.reply(404, X_Error_Code="RepoNotFound")
        action, revision, path = asked[2], asked[3], root / urllib.parse.unquote(asked[4] or "")
        if revision not in (None, "main", "v1", COMMIT):
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if not path.exists() or (action == "tree" and path.is_file()):
            return self.reply(404, X_Error_Code="EntryNotFound")
        if action == "resolve":
            return self.send_file(path)
        if action == "tree":
            paths = path.rglob("*") if "recursive=true" in url.query.lower() else path.iterdir()
        elif action == "paths-info":
            form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            paths = filter(Path.exists, (root / name for name in form["paths"]))
        else:
            files = [{"rfilename": str(each.relative_to(root))} for each in root.rglob("*.*")]
            return self.reply(200, json.dumps({"id": f"owner/{root.name}", "sha": COMMIT, "siblings": files}).encode())
        listing = [
            {"path": str(each.relative_to(root)), "type": "file" if each.is_file() else "directory"}
            | {"size": each.stat().st_size, "oid": COMMIT}
            for each in sorted(paths)
        ]
        return self.reply(200, json.dumps(listing).encode())

    do_HEAD = do_POST = do_GET

    def send_file(self, path):
        data = path.read_bytes()
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.reply(200, data, ETag=f'"{hashlib.sha1(data).hexdigest()}"')
        data = data[int(asked[1]) : int(asked[2]) + 1]
        if path not in self.server.cut:
            self.server.cut.add(path)
            data = data[: len(data) // 2]
        return self.reply(206, data)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"X_Repo_Commit": COMMIT, "Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def ask_hub(repositories, tmp_path_factory):
    pytest.importorskip("datasets")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandInHub) as server:
        server.owner, server.cut = repositories, set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("home")),
            **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_IMPLICIT_TOKEN"), "1"),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, **pipes) as client:

            def ask(**options):
                print(json.dumps(options), file=client.stdin, flush=True)
                return json.loads(client.stdout.readline())

            yield ask
        server.shutdown()


def answer_for(rows):
    return [[row["text"], hashlib.md5(samples_of(row)).hexdigest()] for row in rows]


def test_only_the_chosen_split_is_downloaded(ask_hub, rows, tmp_path):
    assert ask_hub(path="owner/speech", config="sv", revision="v1", cache_dir=str(tmp_path)) == answer_for(rows[:6])
    assert sorted(path.name for path in tmp_path.rglob("*.parquet")) == [f"train-0000{n}-of-00002.parquet" for n in "01"]
    assert ask_hub(path="owner/clips", split="test", cache_dir=str(tmp_path)) == answer_for(rows[1:2])


def test_a_stream_from_the_hub_downloads_no_file_and_is_retried(ask_hub, rows, tmp_path):
    assert ask_hub(path="owner/speech", config="cy", streaming=True, cache_dir=str(tmp_path)) == answer_for(rows[9:])
    assert ask_hub(path="owner/tars", streaming=True, cache_dir=str(tmp_path)) == answer_for(rows[:4])
    assert not [*tmp_path.rglob("*.parquet"), *tmp_path.rglob("*.tar")]
    assert "cannot be streamed" in ask_hub(path="owner/clips", streaming=True)


def test_an_unknown_name_or_revision_is_explained(ask_hub):
    assert "doesn't exist on the Hub" in ask_hub(path="owner/absent")
    assert "Revision 'v9' doesn't exist" in ask_hub(path="owner/speech", config="sv", revision="v9")
