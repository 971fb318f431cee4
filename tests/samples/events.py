"""What TensorBoard's own reader finds, and what W&B stores offline."""

import json
import struct

from tensorboard.util.tensor_util import make_ndarray


def scalars(reader, tag):
    return [(event.step, make_ndarray(event.tensor_proto).item()) for event in reader.Tensors(tag)]


def texts(reader, tag):
    return [(step, text.decode()) for step, text in scalars(reader, tag)]


def wandb_offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_DIR", raising=False)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


def wandb_records(file):
    """The file is a LevelDB log: after a header of 7 bytes, blocks of 32 KiB that hold parts of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_history(records):
    return [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
