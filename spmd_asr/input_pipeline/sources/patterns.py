"""Paths with `*`, `{000..009}` or `{a,b}` in them."""

import glob
import re

from spmd_asr import storage
from spmd_asr.errors import InputError
from spmd_asr.storage import Location

MAX_NAMES = 1_000_000
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


def is_pattern(path: str) -> bool:
    return "*" in path or bool(_BRACES.search(path))


def fixed_folder(pattern: str) -> Location:
    """The deepest folder that holds every match."""
    return storage.locate(_BRACES.sub("*", pattern).partition("*")[0] + "_").parent


def expand_braces(pattern: str) -> list[str]:
    names, position = [""], 0
    for braces in _BRACES.finditer(pattern):
        first, last, listed = braces.groups()
        count = listed.count(",") + 1 if listed else int(last) - int(first) + 1
        if not 0 < count * len(names) <= MAX_NAMES:
            raise InputError(f"{pattern} must stand for 1 to {MAX_NAMES:,} files. Correct {braces[0]}.")
        options = listed.split(",") if listed else [str(int(first) + step).zfill(len(first)) for step in range(count)]
        names = [name + pattern[position : braces.start()] + option for name in names for option in options]
        position = braces.end()
    return [name + pattern[position:] for name in names]


def matches(pattern: str) -> list[Location]:
    """Every name that braces stand for must match, so that a lost shard is noticed."""
    found: list[Location] = []
    listings: dict[Location, set[str]] = {}
    for name in expand_braces(pattern):
        path = storage.locate(name)
        if "*" not in name:
            if path.parent not in listings:
                listings[path.parent] = set(storage.names_in(path.parent))
            paths = [path] if path.name in listings[path.parent] else []
        elif storage.in_bucket(name):
            folder = fixed_folder(name)
            paths = sorted(folder.glob(str(path).removeprefix(str(folder)).lstrip("/")), key=str)
        else:
            wild = "*".join(map(glob.escape, name.split("*")))
            paths = list(map(storage.locate, sorted(glob.glob(wild, recursive=True))))
        if not paths:
            raise InputError(f"No file matches {name}. Correct the path.")
        found += paths
    return list(dict.fromkeys(found))
