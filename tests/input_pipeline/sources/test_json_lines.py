import gzip
import json

import pytest

from spmd_asr.errors import InputError
from spmd_asr.input_pipeline.utterance import Segment, Utterance

CLEAN = '{"audio": "a.wav", "text": "Ɛyɛ"}\n{"audio": "b.wav", "text": "null", "offset": 1.5, "duration": 2}\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        gzip.compress(CLEAN.encode("utf-8-sig"), mtime=0),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.rstrip(),
        CLEAN + "\n  \n\x1a",
        CLEAN.replace('"audio"', '"Audio "'),
        CLEAN.replace('"audio"', '"audio_filepath"'),
        CLEAN.replace('"audio"', '"wav"').replace('"text"', '"txt"'),
        CLEAN.replace("1.5", '"1.5"'),
        CLEAN.replace('"offset": 1.5, "duration": 2', '"start": 1.5, "end": 3.5'),
        CLEAN.replace('"Ɛyɛ"', '"Ɛyɛ", "speaker": null, "mine": {"text": [1]}, "mine": 2'),
        "[" + CLEAN.replace("\n", ",\n", 1) + "]",
    ],
    ids=lambda _: "",
)
def test_a_manifest_reads_the_same_however_it_was_saved(write, read, content):
    assert read(write({"data.jsonl": content})) == [
        Utterance("a.wav", "a.wav", "Ɛyɛ", 1, "data.jsonl"),
        Utterance("b.wav@1.5", "b.wav", "null", 2, "data.jsonl", offset=1.5, duration=2),
    ]


@pytest.mark.parametrize(("typed", "text"), [("3.10", "3.10"), ('"007"', "007"), ('"a\u2028b"', "a\u2028b")])
def test_transcripts_stay_as_typed(write, read, typed, text):
    assert [row.text for row in read(write({"data.jsonl": f'{{"audio": "a.wav", "text": {typed}}}'}))] == [text]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"audio": "a.wav", "words": "a"}', "'text' is missing .the row has audio, words"),
        ('{"audio": "a.wav", "sentence": "a", "transcript": "b"}', "'text' may be sentence or transcript"),
        ('{"audio": "a.wav", "text": null}', "'text' is null"),
        ('{"audio": "a.wav", "segments": []}', "'segments' is null or empty"),
        ('{"audio": {"path": "a.wav"}, "text": "a"}', "'audio' must be a string"),
        ('{"audio": " ", "text": "a"}', "'audio' is empty"),
        ('{"audio": "a.wav", "text": "a", "text": "b"}', "two values"),
        ('{"audio": "a.wav", "text": "a", "Text": "b"}', "two values"),
        ('{"audio": "a.wav", "text": "a", "duration": -1}', "'duration' is"),
        ('{"audio": "a.wav", "text": "a", "duration": true}', "'duration' is"),
        ('{"audio": "a.wav", "text": "a", "offset": NaN}', "'offset' is"),
        ('{"audio": "a.wav", "text": "a", "channel": "A"}', "number of an audio channel"),
        ('{"audio": "a.wav", "segments": [{"start": 2, "end": 1, "text": "a"}]}', "ends earlier"),
        ('{"audio": "a.wav", "segments": [{"start": 2, "text": "a"}]}', "a start, an end and a text"),
        ('{"audio": "a.wav", "text": "a"', "not JSON"),
        ('{"audio": "a.wav", "text": "a"}{"audio": "b.wav", "text": "b"}', "not JSON"),
        ('["a.wav", "a"]', "not a JSON object"),
        ('{"audio": "a.wav", "text": "é"}'.encode("latin-1"), "UTF-8"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(json.dumps({"audio": "a.wav", "text": "a" * 2_000_000}), "characters long", id="long"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(write, read, line, cause):
    with pytest.raises(InputError, match=f"data.jsonl, line 3: .*{cause}"):
        read(write({"data.jsonl": CLEAN.encode() + (line if isinstance(line, bytes) else line.encode())}))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
        ("[" + CLEAN.replace("\n", ",\n"), "line 2: it is not JSON"),
    ],
    ids=["gzip", "list"],
)
def test_a_file_that_was_cut_short_is_refused(write, read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(write({"data.jsonl": content}))


def test_segments_are_sorted_and_stand_in_for_the_text(write, read):
    row = {"audio": "a.wav", "segments": [{"start": 2, "end": 3, "text": " two"}, [0, 1.5, "one"]]}
    (utterance,) = read(write({"data.jsonl": json.dumps(row)}))
    assert (utterance.text, utterance.segments) == ("one two", (Segment(0, 1.5, "one"), Segment(2, 3, "two")))


@pytest.mark.parametrize("audio", ["echo a |", "a.wav"])
def test_a_manifest_cannot_ask_for_a_command(write, read, audio):
    row = {"audio": audio, "text": "a", "part": "command", "data": "a"}
    (utterance,) = read(write({"data.jsonl": json.dumps(row)}), run_commands=True)
    assert (utterance.audio, utterance.part, utterance.data) == (audio, None, None)
