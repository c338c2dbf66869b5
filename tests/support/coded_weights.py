"""Random matrices in every form that a back end takes."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from octavo.backends.base import IntegerTensor, QuantisedTensor
from octavo.backends.host_weights import RunValues, for_each_row


def plain(dtype):
    return lambda rng, outputs, inputs: (rng.standard_normal((outputs, inputs)) * inputs**-0.5).astype(dtype)


def fp8(block):
    def draw(rng, outputs, inputs):
        codes = rng.integers(0, 127, (outputs, inputs), np.uint8) | rng.integers(0, 2, (outputs, inputs), np.uint8) << 7
        scales = rng.uniform(0.5, 2, (-(-outputs // block[0]), -(-inputs // block[1]))) * 0.01 * inputs**-0.5
        return QuantisedTensor("fp8", codes, scales.astype(np.float32), block)

    return draw


def fp4(rng, outputs, inputs):
    scales = np.ldexp(np.float32(1), rng.integers(-7, -4, (outputs, -(-inputs // 32))))
    return QuantisedTensor("fp4", rng.integers(0, 256, (outputs, inputs // 2), np.uint8), scales, (1, 32))


def nvfp4(rng, outputs, inputs):
    codes = rng.integers(0, 256, (outputs, inputs // 2), np.uint8)
    scales = rng.integers(0, 127, (outputs, -(-inputs // 16)), np.uint8).view(ml_dtypes.float8_e4m3fn)
    row_scales = np.full((outputs, 1), rng.uniform(1, 2) * 0.002 * inputs**-0.5, np.float32)
    return QuantisedTensor("nvfp4", codes, scales, (1, 16), row_scales)


def with_levels(rng, outputs, inputs):
    tensor = integer(4, 32, bases_each=8)(rng, outputs, inputs)
    scales = replace(tensor.scales, base=tensor.scales.base / 16)
    return replace(tensor, zero=0, scales=scales, levels=for_each_row(np.arange(-8, 8) ** 3 // 4, outputs))


def integer(bits, run, *, dtype=np.float16, offsets=False, bases_each=None, reordered=False, rotation=1):
    """With `bases_each`, values have steps, and that many runs share a base."""

    def draw(rng, outputs, inputs):
        runs = -(-inputs // (run or inputs))

        def values(size):
            if bases_each is None:
                return RunValues((rng.uniform(0.5, 2, (outputs, runs)) * size).astype(dtype))
            bases = (rng.uniform(0.5, 2, (outputs, runs)) * size / 32)[:, np.arange(runs) // bases_each]
            return RunValues(
                bases.astype(dtype), rng.integers(*((0, 16) if bits == 2 else (-63, 64)), bases.shape, np.int8)
            )

        return IntegerTensor(
            bits=bits,
            codes=rng.integers(0, 2**bits, (outputs, inputs), np.uint8),
            zero=0 if offsets else 2 ** (bits - 1),
            run=run or inputs,
            scales=values(2.0 ** (1 - bits) * inputs**-0.5),
            offsets=values(-(inputs**-0.5)) if offsets else None,
            input_order=rng.permutation(inputs).astype(np.int32) if reordered else None,
            rotation=rotation,
        )

    return draw


FORMS = {
    "float32": plain(np.float32),
    "float16": plain(np.float16),
    "bfloat16": plain(ml_dtypes.bfloat16),
    "fp8": fp8((128, 128)),
    "fp8 in small blocks": fp8((5, 24)),
    "fp8 by row": fp8((1, 2**20)),
    "fp4": fp4,
    "nvfp4": nvfp4,
    "int4 with levels": with_levels,
    "int3 with steps": integer(3, 16, bases_each=16),
    "int2 with steps and offsets": integer(2, 16, offsets=True, bases_each=16),
    "int8 by row": integer(8, None, dtype=np.float32),
    "int8 rotated": integer(8, 32, rotation=32),
    "int6 with steps": integer(6, 16, bases_each=16),
    "int5 with steps and offsets": integer(5, 32, offsets=True, bases_each=8),
    "int5 with unshared bases": integer(5, 32, bases_each=1),
    "int4 in runs of 48": integer(4, 48, dtype=ml_dtypes.bfloat16),
    "int4 reordered": integer(4, 128, offsets=True, reordered=True),
    "int4 reordered and rotated": integer(4, 32, reordered=True, rotation=16),
}

REPACKED_INT4 = {
    "Octavo's": integer(4, 64, dtype=ml_dtypes.bfloat16, rotation=64),
    "AWQ": integer(4, 128, offsets=True),
    "Q4_0": integer(4, 32),
    "Q4_K": integer(4, 32, offsets=True, bases_each=8),
    "in runs of 256": integer(4, 256),
    "by row": integer(4, None, dtype=np.float32),
}
"""Forms that a GPU repacks, if they have a multiple of 128 inputs."""
