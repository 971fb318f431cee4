import shutil

import numpy as np
import pytest
import soundfile

from spmd_asr import settings
from spmd_asr.errors import InputError
from spmd_asr.families.whisper.rows import EMPTY, TOO_MANY_TOKENS
from spmd_asr.input_pipeline.index import TOO_LONG, UNREADABLE, load_index, save_index
from tests.samples.corpus import write_manifest
from tests.samples.small_whisper import TINY, family_of


def test_rows_that_cannot_be_trained_on_are_dropped_and_counted_never_cut(tmp_path):
    soundfile.write(tmp_path / "30s.wav", np.zeros(30 * 44_100), 44_100)
    soundfile.write(tmp_path / "over.wav", np.zeros(30 * 16_000 + 1), 16_000)
    (tmp_path / "corrupt.wav").write_text("not audio")
    pairs = [("30s", "kept"), ("over", "a"), ("30s", ""), ("30s", "ሰላም " * 60), ("corrupt", "a"), ("absent", "a")]
    manifest = write_manifest(tmp_path / "a.jsonl", [{"audio": f"{name}.wav", "text": text} for name, text in pairs])
    rows = family_of(TINY).rows

    index = load_index(manifest, rows, settings.Data(max_unreadable_share=0.5))
    assert index.kept.tolist() == [0]
    assert index.dropped == {TOO_LONG: 1, EMPTY: 1, TOO_MANY_TOKENS: 1, UNREADABLE: 2}
    with pytest.raises(InputError, match=r"2 of 6 clips .*corrupt\.wav"):
        load_index(manifest, rows, settings.Data())


def test_the_cached_index_serves_only_the_same_manifest_and_targets(small_model, tones, tmp_path):
    manifest = shutil.copytree(tones, tmp_path / "data") / "test.jsonl"
    rows, data, cache = family_of(small_model).rows, settings.Data(max_unreadable_share=1), tmp_path / "cache"
    built = load_index(manifest, rows, data, cache)
    save_index(built, rows, cache)
    soundfile.write(manifest.parent / "test0.wav", np.zeros(160), 16_000)

    assert load_index(manifest, rows, data, cache).table == built.table
    swedish = family_of(small_model, settings.Targets(language="sv")).rows
    assert load_index(manifest, swedish, data, cache).languages() == {"sv": 11}
    manifest.write_text(manifest.read_text().replace('"text": "', '"text": "la '))
    assert load_index(manifest, rows, data, cache).utterance(0).text.startswith("la ")


def test_a_recheck_finds_mended_files(small_model, tones, tmp_path):
    manifest = write_manifest(tmp_path / "a.jsonl", [{"audio": "late.wav", "text": "do"}])
    rows, data = family_of(small_model).rows, settings.Data(max_unreadable_share=1)
    save_index(load_index(manifest, rows, data), rows, tmp_path)
    shutil.copy(tones / "test0.wav", tmp_path / "late.wav")
    assert [len(load_index(manifest, rows, data, tmp_path, recheck=again).kept) for again in (False, True)] == [0, 1]


def test_the_fingerprint_survives_a_move(small_model, tones, tmp_path):
    rows, moved = family_of(small_model).rows, shutil.copytree(tones, tmp_path / "moved")
    paths = (tones / "test.jsonl", moved / "test.jsonl", tones / "train.jsonl")
    here, there, other = (load_index(path, rows, settings.Data()).fingerprint for path in paths)
    assert here == there != other
