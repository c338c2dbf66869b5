"""GPTQ and AWQ, which both store a weight transposed and in 32-bit words.

             qweight                 qzeros                  scales              g_idx
    GPTQ     [inputs / n, outputs]   [groups, outputs / n]   [groups, outputs]   [inputs]
    AWQ      [inputs, outputs / n]   [groups, outputs / n]   [groups, outputs]

A word of AWQ's has its even outputs first. GPTQ's first version stores each zero point less one.
"""

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import HostTensor
from octavo.checkpoint.dialects.integers import WORD_BITS, WORDS, IntegerWeight, find_bits, num_words, unpack, words_of
from octavo.checkpoint.dialects.parts import Dialect, Parts


class QWeight(IntegerWeight):
    def __init__(self, parts: Parts, dialect: Dialect) -> None:
        if dialect.qweight is None:
            raise parts.fault(
                "qweight",
                "may be AWQ or GPTQ, and config.json names neither",
                'pass its quantization_config in --hf-overrides, with "quant_method" set',
            )
        self._version = dialect.qweight
        outputs, inputs = parts.outputs, parts.inputs
        if self._version == "awq":
            bits = find_bits(parts, "qweight", -1, outputs)
            parts.require_shape("qweight", inputs, num_words(outputs, bits))
        else:
            bits = find_bits(parts, "qweight", -2, inputs)
            parts.require_shape("qweight", num_words(inputs, bits), outputs)
        block = parts.block("scales", dialect, transposed=True)
        groups = parts.grid(block)[1]
        parts.require_shape("scales", groups, outputs)
        parts.require_type("qzeros", WORDS)
        parts.require_shape("qzeros", groups, num_words(outputs, bits))
        is_symmetric = _is_centred(parts["qzeros"].map(), bits, is_gptq=self._version != "awq")
        super().__init__(parts, bits, block, "scales", "g_idx", is_symmetric=is_symmetric)

    def codes(self, member: int | None, rows: range, columns: range) -> NDArray[np.uint8]:
        stored = self._map_codes("qweight", member, rows, columns)
        if self._version == "awq":
            words, wanted = words_of(rows, self.bits)
            return self._by_output(stored[columns.start : columns.stop, words])[wanted]
        words, wanted = words_of(columns, self.bits)
        return unpack(stored[words, rows.start : rows.stop].T, self.bits, wanted.stop)[:, wanted]

    def scales(self, member: int | None) -> HostTensor:
        return self.parts.scales("scales", member).T

    def zero_points(self, member: int | None) -> NDArray[np.uint8]:
        points = self._by_output(self.parts.map("qzeros", member))
        return (points + 1) & (2**self.bits - 1) if self._version == "gptq" else points

    def _by_output(self, words: HostTensor) -> NDArray[np.uint8]:
        """[n, words of outputs] to [outputs, n]."""
        per_word, columns = WORD_BITS // self.bits, np.ascontiguousarray(words.T)
        places = [*range(0, per_word, 2), *range(1, per_word, 2)] if self._version == "awq" else range(per_word)
        values = np.empty((len(columns) * per_word, columns.shape[1]), np.uint8)
        for field, place in enumerate(places):
            values[place::per_word] = columns >> field * self.bits & 2**self.bits - 1
        return values[: self.parts.outputs]


def _is_centred(words: HostTensor, bits: int, *, is_gptq: bool) -> bool:
    """Whether every zero point is the middle code, in either of GPTQ's spellings, since configs mistake the two."""
    fields = words.reshape(-1).view(np.uint8)
    middle, less_one = (0x88, 0x77) if bits == 4 else (0x80, 0x7F)
    return bool((fields == middle).all() or (is_gptq and (fields == less_one).all()))
