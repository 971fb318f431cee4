"""Tells the user of a model that writes nothing, which a WER of 100% does not."""

import logging
from collections.abc import Iterable, Iterator

import jax

from spmd_asr.decoding.recognizer import Ending, Phrase
from spmd_asr.decoding.transcriber import Event

log = logging.getLogger(__name__)


def warning_if_blank(events: Iterable[Event]) -> Iterator[Event]:
    recordings, wrote = 0, False
    for number, event in events:
        recordings, wrote = recordings + isinstance(event, Ending), wrote or isinstance(event, Phrase)
        yield number, event
    if recordings and not wrote and jax.process_index() == 0:
        log.warning(
            "The model wrote nothing for any of %d recording(s). A new CTC head emits only blanks for its first few "
            "hundred steps. If that lasts, try a lower --learning-rate, a longer warm-up or less masking.",
            recordings,
        )
