"""Folders with no manifest: LibriSpeech's layout, and audio beside its transcript or subtitles."""

import hashlib
import logging
import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

from spmd_asr import storage
from spmd_asr.errors import InputError
from spmd_asr.input_pipeline.audio import SUFFIXES
from spmd_asr.input_pipeline.sources import subtitles, text_files
from spmd_asr.input_pipeline.sources.reader import RawRow, Shard
from spmd_asr.storage import Location

log = logging.getLogger(__name__)

TRANSCRIPTS = (".srt", ".vtt", ".txt", ".lab")  # the first that a recording has is read
CHAPTER = ".trans.txt"


def is_audio(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in SUFFIXES


def visible_names(folder: Location) -> list[str]:
    try:
        return [name for name in storage.names_in(folder) if not name.startswith(".") and name != "__MACOSX"]
    except PermissionError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from error


def walk(folder: Location, above: tuple[str, ...] = ()) -> Iterator[tuple[Location, list[str]]]:
    """Each folder and the names in it, in the same order everywhere. Links are followed, but not in circles."""
    real = str(folder) if storage.in_bucket(folder) else os.path.realpath(folder)
    if real in above:
        return
    names = visible_names(folder)
    yield folder, names
    for name in names:
        if not is_audio(name) and not name.lower().endswith(TRANSCRIPTS) and (folder / name).is_dir():
            yield from walk(folder / name, (*above, real))


def transcripts_of(names: Sequence[str]) -> dict[str, list[str]]:
    """For each recording among `names`, its best transcripts: a.srt, else a.wav.srt or a.en.srt, and so on."""
    recordings = list(filter(is_audio, names))
    stems = {posixpath.splitext(name)[0] for name in recordings}.union(recordings)
    found: dict[tuple[str, str, bool], list[str]] = {}
    for name in names:
        stem, suffix = posixpath.splitext(name)
        if suffix.lower() in TRANSCRIPTS and not name.endswith(CHAPTER):
            tagged = stem not in stems
            found.setdefault((posixpath.splitext(stem)[0] if tagged else stem, suffix.lower(), tagged), []).append(name)

    def best(name: str) -> list[str]:
        own = (name, posixpath.splitext(name)[0])
        keys = ((stem, suffix, tagged) for suffix in TRANSCRIPTS for tagged in (False, True) for stem in own)
        return next((found[key] for key in keys if key in found), [])

    return {name: best(name) for name in recordings}


class _FolderReader:
    def __init__(self, root: Location) -> None:
        self.root = root

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for folder, names in self._listing():
            texts = [name for name in names if name.lower().endswith(TRANSCRIPTS)]
            digest.update(os.fsencode("\0".join(filter(is_audio, names))))
            digest.update(text_files.digest((folder / name for name in texts), self.root).encode())
        return digest.hexdigest()

    def shards(self) -> Sequence[Shard]:
        return ()

    def _listing(self) -> Iterator[tuple[Location, list[str]]]:
        return walk(self.root)


class LibriSpeechReader(_FolderReader):
    def rows(self) -> Iterator[RawRow]:
        for folder, names in self._listing():
            recordings = {posixpath.splitext(name)[0]: name for name in names if is_audio(name)}
            for path in (folder / name for name in names if name.endswith(CHAPTER)):
                file = text_files.relative(path, self.root)
                for number, key, text in text_files.keyed_lines(path):
                    audio, speaker = recordings.get(key, f"{key}.flac"), key.partition("-")[0]
                    yield RawRow({"id": key, "audio": audio, "text": text, "speaker": speaker}, file, number)


class SidecarReader(_FolderReader):
    def __init__(self, root: Location, only: Sequence[Location] = (), *, optional_text: bool = False) -> None:
        """`only`: the recordings or transcripts to read, in place of all under `root`."""
        super().__init__(root)
        by_folder: dict[Location, set[str]] = {}
        for path in only:
            by_folder.setdefault(path.parent, set()).add(path.name)
        self._optional_text = optional_text
        self._chosen = [(folder, _with_partners(folder, names, optional_text)) for folder, names in by_folder.items()]

    def rows(self) -> Iterator[RawRow]:
        skipped, example = 0, None
        for folder, names in self._listing():
            for recording, transcripts in transcripts_of(names).items():
                if len(transcripts) > 1:
                    raise InputError(
                        f"{folder / recording} has several transcripts: {', '.join(transcripts)}. Choose with a "
                        f"pattern, as in {folder}/*.{'.'.join(transcripts[0].split('.')[-2:])}."
                    )
                if transcripts:
                    path = folder / transcripts[0]
                    yield RawRow({"audio": recording, **_transcript(path)}, text_files.relative(path, self.root), 1)
                elif self._optional_text:
                    yield RawRow({"audio": recording}, text_files.relative(folder / recording, self.root), 1)
                else:
                    skipped, example = skipped + 1, example or folder / recording
        if skipped:
            log.warning("Left out %d recordings with no transcript beside them, such as %s.", skipped, example)

    def _listing(self) -> Iterator[tuple[Location, list[str]]]:
        return iter(self._chosen) if self._chosen else walk(self.root)


def _with_partners(folder: Location, chosen: set[str], optional_text: bool) -> list[str]:
    """Chosen recordings get their transcripts, and chosen transcripts their recordings."""
    recordings = all(map(is_audio, chosen))
    pairs = transcripts_of([name for name in visible_names(folder) if name in chosen or is_audio(name) != recordings])
    names = {name for recording, transcripts in pairs.items() if transcripts for name in (recording, *transcripts)}
    if not names and not (recordings and optional_text):
        partner = f"transcript ({', '.join(TRANSCRIPTS)})" if recordings else "audio"
        raise InputError(f"{folder / min(chosen)} has no {partner} of the same name beside it. Add it.")
    return sorted(names | chosen)


def _transcript(path: Location) -> dict[str, Any]:
    if path.suffix.lower() in (".srt", ".vtt"):
        segments = subtitles.read_subtitles(path)
        text = " ".join(segment.text for segment in sorted(segments, key=lambda segment: segment.start))
        return {"text": text, "segments": [segment._asdict() for segment in segments]}
    return {"text": " ".join(filter(None, (line.strip() for _, line in text_files.lines(path))))}
