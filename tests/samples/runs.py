"""What a run left behind."""

import hashlib

import safetensors.numpy

from tests.samples.corpus import read_lines


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def contents(folder):
    return {name: hashlib.sha256(data).hexdigest() for name, data in files(folder).items()}


def weights(workdir):
    return contents(workdir / "export")["model.safetensors"]


def tensor_digest(model):
    """Of the tensors alone, whatever the layout of their file."""
    tensors = sorted(safetensors.numpy.load_file(model / "model.safetensors").items())
    return hashlib.sha256(b"".join(name.encode() + tensor.tobytes() for name, tensor in tensors)).hexdigest()


def metrics(workdir):
    """Without the times, which differ between runs."""
    lines = read_lines(workdir / "metrics.jsonl")
    return [{key: value for key, value in line.items() if not key.startswith("time/")} for line in lines]


def column(workdir, key):
    return [line[key] for line in metrics(workdir) if key in line]


def saved(workdir):
    return sorted(int(path.name) for path in (workdir / "checkpoints").iterdir() if path.name.isdigit())


def flat(results, prefix=""):
    """Nested results as one dict of numbers, which pytest.approx can compare."""
    if isinstance(results, str):
        return {f"{prefix}={results}": 0}
    if not isinstance(results, dict | list):
        return {prefix: results}
    items = results.items() if isinstance(results, dict) else enumerate(results)
    return {name: number for key, value in items for name, number in flat(value, f"{prefix}/{key}").items()}
