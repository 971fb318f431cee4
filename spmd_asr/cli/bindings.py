"""The door that gin stops at: files and bindings become `Settings`, and `Settings` become `config.gin`."""

import dataclasses
import functools
import inspect
import os
import re
import tokenize
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
import optax

from spmd_asr import storage
from spmd_asr.errors import InputError, did_you_mean
from spmd_asr.settings import Settings

FORMAT_VERSION = 1
GROUPS: dict[str, type] = typing.get_type_hints(Settings)

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the gin files inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "gin" if (_PACKAGE / "gin").is_dir() else _PACKAGE.parent / "gin"
_VERSION_LINE = re.compile(r"# spmd_asr config, format version (\d+)")
_PATHS = ("Run.workdir", "Run.compilation_cache", "Model.cache_dir", "Data.train", "Data.eval")
_OF_ONE_LAUNCH = ("Cluster.coordinator", "Cluster.num_processes", "Cluster.process_id")
_PATHS_OR_HUB_NAMES = ("Model.name", "Model.config", "Model.tokenizer", "Model.feature_extractor")


def load_settings(files: Sequence[str], bindings: Sequence[str], values: Mapping[str, Any]) -> Settings:
    """Later ones win: `files` in order, then `bindings` in order, then `values`, which flags give."""
    _register()
    gin.clear_config()
    for file in files:
        _parse(f"include {file!r}", f"--gin_file {file}")
    for binding in bindings:
        _parse(binding, f"--gin_param {binding!r}")
    for name, value in values.items():
        gin.bind_parameter(name, value)
    return Settings(**{field: _fill(group) for field, group in GROUPS.items()})


def render_config(settings: Settings) -> str:
    """Every setting, and the imports and bindings of any hooks. Call it after `load_settings`."""
    for binding, value in _by_binding(settings).items():
        if not callable(value):  # a hook stays bound to its reference
            gin.bind_parameter(f"spmd_asr.{binding}", None if binding in _OF_ONE_LAUNCH else value)
    return f"# spmd_asr config, format version {FORMAT_VERSION}\n\n{gin.config_str(max_line_length=120)}"


def common_to_all_hosts(settings: Settings) -> dict[str, str]:
    """The settings that hosts must agree on. Paths may differ, since what lies there is compared when it is read."""
    common = {}
    for binding, value in _by_binding(settings).items():
        if binding in _PATHS + _PATHS_OR_HUB_NAMES:
            common[binding] = "given" if value else "not given"
        elif binding not in _OF_ONE_LAUNCH:
            common[binding] = re.sub(" at 0x[0-9a-f]+", "", repr(value))
    return common


def _by_binding(settings: Settings) -> dict[str, Any]:
    groups = (getattr(settings, field) for field in GROUPS)
    return {f"{type(group).__name__}.{name}": value for group in groups for name, value in vars(group).items()}


@functools.cache
def _register() -> None:
    for group in GROUPS.values():
        gin.external_configurable(group, module="spmd_asr")
    for name, function in vars(optax).items():
        if inspect.isfunction(function) and function.__module__.startswith(("optax._src.alias", "optax.schedules")):
            gin.external_configurable(function, name, module="optax")
    gin.config.register_file_reader(_open_gin_file, lambda name: _find(name) is not None)
    # gin's own reader would come first, and knows neither byte-order marks nor format versions.
    gin.config._FILE_READERS.reverse()


def _find(name: str) -> Path | None:
    places = (Path(name).expanduser(), SHIPPED / name.removeprefix("gin/"))
    return next((place for place in places if place.is_file()), None)


def _open_gin_file(name: str) -> typing.IO[str]:
    path = _find(name) or Path(name)
    version = _VERSION_LINE.match(path.read_text("utf-8-sig"))
    if version and int(version[1]) > FORMAT_VERSION:
        raise ValueError(f"it has format version {version[1]}, which needs a newer spmd-asr")
    return path.open(encoding="utf-8-sig")


def _parse(text: str, origin: str) -> None:
    try:
        gin.parse_config(text)
    except (ValueError, SyntaxError, OSError, ImportError, TypeError, tokenize.TokenError) as error:
        raise InputError(f"In {origin}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    """Gin's message, cut to its cause and place, with a cure."""
    message = str(error)
    cause = message.splitlines()[0].rstrip(".")
    if place := re.search(r'In file "(.+?)", line (\d+)', message):
        cause += f" ({place[1]}, line {place[2]})"
    groups = {group.__name__: [field.name for field in dataclasses.fields(group)] for group in GROUPS.values()}
    known = [f"{group}.{name}" for group, names in groups.items() for name in names]
    if unknown := re.search(r"'(\w+)' doesn't have a parameter named '(\w+)'", message):
        elsewhere = [binding for binding in known if binding.endswith(f".{unknown[2]}")]
        hint = did_you_mean(f"{unknown[1]}.{unknown[2]}", elsewhere or known) if unknown[1] in groups else ""
        return f"{cause}.{hint} docs/settings.md lists every binding."
    if unknown := re.search(r"No configurable matching (?:reference )?'@?([\w./]+)", message):
        hint = did_you_mean(unknown[1], [*groups, *(f"optax.{name}" for name in vars(optax))])
        return f"{cause}.{hint} The groups are {', '.join(groups)}; your own code needs an `import` line."
    if missing := re.search(r"Unable to open file: (.+?)\. Searched", message):
        shipped = ", ".join(sorted(str(path.relative_to(SHIPPED)) for path in SHIPPED.rglob("*.gin")))
        return f"there is no gin file {missing[1]}. Give a path, or a shipped file: {shipped}."
    if isinstance(error, ImportError):
        return f"{cause}. Install it, or put its folder on PYTHONPATH."
    if isinstance(error, SyntaxError | tokenize.TokenError):
        return f"{cause}. Write Name.field=value, with a Python value. Strings need quotes: \"Model.dtype='auto'\"."
    return f"{cause}."


def _fill(group: type) -> Any:
    try:
        bound = gin.get_bindings(f"spmd_asr.{group.__name__}")
    except (ValueError, TypeError) as error:
        raise InputError(
            f"A binding of {group.__name__} cannot be evaluated: {str(error).splitlines()[0]} "
            "Define each %macro, and write references without parentheses."
        ) from error
    return group(**{name: _resolve(f"{group.__name__}.{name}", value) for name, value in bound.items()})


def _resolve(binding: str, value: Any) -> Any:
    """Makes paths absolute, so that `config.gin` works from any folder, and frees hooks from gin's global state."""
    if callable(value):
        return functools.partial(inspect.unwrap(value), **gin.get_bindings(value))
    if not isinstance(value, str) or not value.strip() or binding not in _PATHS + _PATHS_OR_HUB_NAMES:
        return value
    if storage.in_bucket(value):
        return str(storage.locate(value))
    if "://" in value:
        raise InputError(f"{binding} is {value!r}, but only local and gs:// paths are supported. Mount or copy it.")
    path = os.path.expanduser(value)
    return os.path.abspath(path) if binding in _PATHS or os.path.exists(path) else value
