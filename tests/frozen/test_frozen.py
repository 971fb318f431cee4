"""Runs that earlier releases stored. Never remake one: add a folder for each new format.

Each has a manifest, a workdir that was stopped at step 2 of 4, and the losses and export that the release went on to.
The paths in it lead nowhere.
"""

import json
import shutil
from pathlib import Path

import pytest

from spmd_asr.training import checkpoints
from tests.samples import runs

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))


def test_the_current_format_is_among_them():
    assert FOLDERS[-1].name == f"format_{checkpoints.FORMAT_VERSION}"


@pytest.mark.parametrize("frozen", FOLDERS, ids=lambda folder: folder.name)
def test_it_exports_and_resumes_as_it_did(cli, frozen, tmp_path):
    workdir, expected = (
        shutil.copytree(frozen / "workdir", tmp_path / "run"),
        json.loads((frozen / "expected.json").read_text()),
    )
    cli("export", "--workdir", workdir, "--output", tmp_path / "model", "--step", "best")
    assert runs.tensor_digest(tmp_path / "model") == expected["tensors_at_step_2"]

    data = ["--train-data", frozen / "clips.jsonl", "--eval-data", frozen / "clips.jsonl"]
    assert "Resuming from step 2" in cli("train", "--gin_file", workdir / "config.gin", "--workdir", workdir, *data).err
    assert runs.column(workdir, "train/loss") == pytest.approx(expected["losses"], rel=1e-4)


def test_a_later_format_is_refused_and_left_alone(cli, tmp_path):
    workdir = shutil.copytree(FOLDERS[-1] / "workdir", tmp_path / "run")
    record = workdir / "checkpoints" / "2" / "record" / "metadata"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    before = runs.contents(workdir)
    assert "Upgrade" in cli("export", "--workdir", workdir, "--output", tmp_path / "model", status=2).err
    assert runs.contents(workdir) == before
