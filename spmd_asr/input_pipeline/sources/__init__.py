"""Corpora as they are, in any supported format, to utterances."""
