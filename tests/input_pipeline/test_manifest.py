import json

import pytest
from spmd_asr.input_pipeline.manifest import Utterance, audio_path, read_manifest

from spmd_asr.errors import InputError

CLEAN = '{"audio": "a.wav", "text": "Ɛyɛ"}\n{"audio": "b.wav", "text": "null", "offset": 1.5, "duration": 2}\n'


def read(tmp_path, content):
    path = tmp_path / "data.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_manifest(path))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN + "\n  \n\x1a",
        CLEAN.replace('"audio"', '"Audio "'),
        CLEAN.replace("1.5", '"1.5"'),
        CLEAN.replace('"Ɛyɛ"', '"Ɛyɛ", "speaker": null, "mine": {"text": [1]}'),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == [
        Utterance("a.wav", "a.wav", "Ɛyɛ", 1),
        Utterance("b.wav@1.5", "b.wav", "null", 2, offset=1.5, duration=2),
    ]


@pytest.mark.parametrize(("typed", "text"), [("3.10", "3.10"), ('"007"', "007"), ('"a\u2028b"', "a\u2028b")])
def test_transcripts_stay_as_typed(tmp_path, typed, text):
    assert [row.text for row in read(tmp_path, f'{{"audio": "a.wav", "text": {typed}}}')] == [text]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"audio": "a.wav", "sentence": "a"}', "'text' is missing .the line has audio, sentence"),
        ('{"audio": "a.wav", "text": null}', "'text' is null"),
        ('{"audio": {"path": "a.wav"}, "text": "a"}', "'audio' must be a string"),
        ('{"audio": "a.wav", "text": "a", "text": "b"}', "two values"),
        ('{"audio": "a.wav", "text": "a", "duration": -1}', "'duration' is"),
        ('{"audio": "a.wav", "text": "a", "offset": NaN}', "'offset' is"),
        ('{"audio": "a.wav", "text": "a"', "not JSON"),
        ('["a.wav", "a"]', "not a JSON object"),
        ('{"audio": "a.wav", "text": "é"}'.encode("latin-1"), "UTF-8"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(json.dumps({"audio": "a.wav", "text": "a" * 2_000_000}), "characters long", id="long"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"data.jsonl, line 3: .*{cause}"):
        read(tmp_path, CLEAN.encode() + (line if isinstance(line, bytes) else line.encode()))


def test_windows_separators_find_the_file(tmp_path):
    assert audio_path(tmp_path / "data.jsonl", "clips\\a.wav") == tmp_path / "clips" / "a.wav"
