"""The package as users get it: outside the checkout, in an environment without PyTorch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.samples import runs

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd=None, without=()):
    hidden = ("PYTHONPATH", "GIT_", *without)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working tree, with uncommitted changes."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("spmd_asr", "gin"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "Test", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def install(environment, requirement):
    run(environment / "pip", "uninstall", "--yes", "spmd-asr")
    run(environment / "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)
    assert "torch" not in run(environment / "pip", "freeze").stdout


def test_the_wheel_runs_the_demo(source, environment, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    install(environment, *(tmp_path / "dist").glob("*.whl"))
    shorter = ["--steps", 1, "--gin_param", "Evaluation.max_new_tokens=2", "--gin_param", "Evaluation.at_start=False"]
    shorter += ["--gin_param", "Data.eval_limit=2", "--gin_param", "Evaluation.batch_size=2"]
    assert "WER after" in run(environment / "spmd-asr", "demo", *shorter, cwd=tmp_path, without=["XLA_"]).stdout
    (corpus,) = environment.parent.glob("lib/*/site-packages/spmd_asr/demo_corpus")
    assert runs.contents(corpus) == runs.contents(ROOT / "spmd_asr" / "demo_corpus")
    assert runs.weights(tmp_path / "runs" / "demo")


def test_a_git_url_trains_with_a_shipped_gin_file(source, environment, train_command, tmp_path):
    install(environment, f"git+{source.as_uri()}")
    command = train_command(tmp_path / "run", "--gin_file", "models/whisper_large_v3.gin")
    run(environment / "python", "-m", "spmd_asr", *command, cwd=tmp_path)
    assert "Model.remat = 'full'" in (tmp_path / "run" / "config.gin").read_text()
    assert runs.column(tmp_path / "run", "step") == [1, 2, 3, 4]
