"""Finds the encoded audio of an utterance. `Utterance.part` says where in a container it is:

bytes:START:SIZE              a stretch of the file, such as a tar member
command                       the output of a shell command
"""

import contextlib
import functools
import subprocess
import tempfile
from collections.abc import Iterator

from spmd_asr.input_pipeline import byte_ranges
from spmd_asr.input_pipeline.byte_ranges import Bytes
from spmd_asr.input_pipeline.utterance import Utterance
from spmd_asr.storage import Location

COMMAND = "command"
MAX_COMMAND_BYTES = 2**31


class BadPartError(Exception):
    """The message goes on from the name of the part."""


def bytes_part(start: int, size: int) -> str:
    return f"bytes:{start}:{size}"


@contextlib.contextmanager
def opened(root: Location, utterance: Utterance) -> Iterator[Bytes]:
    if utterance.data is not None:
        yield byte_ranges.in_memory(utterance.data)
        return
    if utterance.part == COMMAND:
        yield byte_ranges.in_memory(_output_of(utterance.audio, byte_ranges.address(root)))
        return
    path = byte_ranges.resolve(root, utterance.audio)
    kind, _, where = (utterance.part or "").partition(":")
    with byte_ranges.opened(path) as file:
        if not kind:
            yield file
        elif kind == "bytes":
            start, size = map(int, where.split(":"))
            if start + size > file.size:
                raise BadPartError("lies past the end of the file, which may be cut short")
            yield file.span(start, size)
        else:
            raise BadPartError("is a kind of part that this release does not know")


@functools.lru_cache(maxsize=2)  # the segments of a recording follow one another
def _output_of(command: str, root: str) -> bytes:
    folder = None if byte_ranges.is_remote(root) else root
    with (
        tempfile.TemporaryFile() as messages,
        subprocess.Popen(
            command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=messages
        ) as process,
    ):
        assert process.stdout
        output = bytearray()
        while piece := process.stdout.read(2**20):
            output += piece
            if len(output) > MAX_COMMAND_BYTES:
                process.kill()
                raise BadPartError(f"writes over {MAX_COMMAND_BYTES:,} bytes")
        if status := process.wait():
            messages.seek(max(0, messages.seek(0, 2) - 300))
            raise BadPartError(f"ended with status {status}: {messages.read().decode(errors='replace').strip()}")
    return bytes(output)
