"""BPE dropout (Provilkov et al., 2020), on a tokenizer's own merges. That of `tokenizers` cannot be seeded."""

import itertools
import random
from collections.abc import Iterable, Mapping, Sequence


class DroppingEncoder:
    def __init__(self, vocab: Mapping[str, int], merges: Iterable[str | Sequence[str]]) -> None:
        self._vocab = vocab
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in merges)
        self._ranks = {tuple(pair): rank for rank, pair in enumerate(pairs)}

    def encode(self, words: Iterable[str], rate: float, draw: random.Random) -> list[int]:
        """`words` are as the pre-tokenizer gives them."""
        return [self._vocab[piece] for word in words for piece in self._merge(list(word), rate, draw)]

    def _merge(self, pieces: list[str], rate: float, draw: random.Random) -> list[str]:
        """Each round hides each possible merge with chance `rate`, and makes the best one left."""
        while True:
            possible = ((self._ranks.get(pair), place) for place, pair in enumerate(itertools.pairwise(pieces)))
            left = [(rank, place) for rank, place in possible if rank is not None and draw.random() >= rate]
            if not left:
                return pieces
            place = min(left)[1]
            pieces[place : place + 2] = ["".join(pieces[place : place + 2])]
