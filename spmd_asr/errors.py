"""The ways a command ends on purpose, each with its exit status."""

import difflib
import re
from collections.abc import Iterable, Iterator

CRASHED = 1


class StopError(Exception):
    """Ends a command with one message and no traceback."""

    exit_status: int

    def report(self) -> str:
        return f"spmd-asr: error: {without_keys(str(self))}"


class InputError(StopError):
    """Bad settings or data. The message names the cause and the cure."""

    exit_status = 2


class DivergedError(StopError):
    """Too many steps in a row had a loss or gradient that was not finite."""

    exit_status = 3


class PreemptedError(StopError):
    """The run was asked to stop, and saved first."""

    exit_status = 75

    def report(self) -> str:
        return f"spmd-asr: {self}"


class DiskFullError(StopError):
    exit_status = CRASHED


def without_keys(text: str) -> str:
    """For whatever is shown or stored: a signed URL has its key in its query, and others a password before the host."""
    return re.sub(r"(https?://)(?:[^\s/@'\"]*@)?([^\s?'\"]*)(?:\?[^\s#'\",]*)?", r"\1\2", text)


def without_addresses(text: str) -> str:
    """For a `repr` that is compared between processes."""
    return re.sub(" at 0x[0-9a-f]+", "", text)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and the errors that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def check_format(path: object, version: int, newest_known: int) -> None:
    if version > newest_known:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest_known}. Upgrade spmd-asr."
        )


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known name; empty if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.7)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
