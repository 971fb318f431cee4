"""Tells text that a decoder wrote in a loop."""

import zlib


def repeats_itself(text: str, max_compression_ratio: float) -> bool:
    """For the text of one window: longer text shrinks more, whatever it says."""
    data = text.encode()
    return len(data) > max_compression_ratio * len(zlib.compress(data))
