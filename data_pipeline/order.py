"""The order of samples, computed from an index alone. Resumed runs rely on it never changing."""

import struct
from collections.abc import Sequence
from fractions import Fraction
from hashlib import sha512

WORD = 2**64 - 1


class Permutation:
    """A shuffle of `range(size)` that stores nothing: a Feistel network, repeated until it lands in range."""

    def __init__(self, size: int, key: str) -> None:
        self._size = size
        self._half_bits = ((size - 1).bit_length() + 1) // 2
        self._round_keys = struct.unpack_from("<6Q", sha512(key.encode()).digest())

    def __getitem__(self, index: int) -> int:
        bits = self._half_bits
        mask = (1 << bits) - 1
        while True:
            left, right = index >> bits, index & mask
            for key in self._round_keys:
                mixed = (right + key) * 0xBF58476D1CE4E5B9 & WORD
                mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB & WORD
                left, right = right, left ^ mixed >> (64 - bits)
            index = left << bits | right
            if index < self._size:
                return index


class Blend:
    """Deals samples to sources so that every stretch of them has the sources' shares.

    The sources are halved again and again, and each fork rounds its running total in exact arithmetic.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        self._middle = len(weights) // 2
        if self._middle:
            left, right = weights[: self._middle], weights[self._middle :]
            self._left, self._right = Blend(left), Blend(right)
            self._numerator, self._denominator = Fraction(sum(left), sum(weights)).as_integer_ratio()

    def locate(self, index: int) -> tuple[int, int]:
        """The source of a sample, and how many samples that source gave before it."""
        if not self._middle:
            return 0, index
        on_left = self._dealt_left(index)
        if self._dealt_left(index + 1) > on_left:
            return self._left.locate(on_left)
        source, earlier = self._right.locate(index - on_left)
        return self._middle + source, earlier

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` samples each source gives."""
        if not self._middle:
            return [samples]
        on_left = self._dealt_left(samples)
        return self._left.counts(on_left) + self._right.counts(samples - on_left)

    def _dealt_left(self, samples: int) -> int:
        return (2 * samples * self._numerator + self._denominator) // (2 * self._denominator)


def samples_per_epoch(tokens: int, seq_len: int) -> int:
    """Neighbouring samples share a token, so that each token is a target once."""
    return max((tokens - 1) // seq_len, 1)
