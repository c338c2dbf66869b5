"""Reads the machine code that Triton makes for NVIDIA's cards."""

import re

from octavo.backends.gpu.runtime.specialisation import dump_cubin

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+ )?(\S+?)(?: (.*?))? ?;")


def product_loops(built):
    """The opcodes of each innermost loop that has matrix instructions."""
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in _INSTRUCTION.findall(dump_cubin(built, "-sass"))]
    jumps = [(int(rest.split()[-1], 16), at) for at, opcode, rest in code if opcode.startswith("BRA")]
    loops = {(start, end): [one for at, one, _ in code if start <= at <= end] for start, end in jumps if start < end}
    loops = {span: opcodes for span, opcodes in loops.items() if any("MMA" in opcode for opcode in opcodes)}
    return [
        opcodes
        for (start, end), opcodes in loops.items()
        if not any(start <= first and last <= end and (first, last) != (start, end) for first, last in loops)
    ]
