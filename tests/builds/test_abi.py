"""Holds `abi.py` to `octavo.h`. The C compiler judges every size, offset and type, and nothing may lack a mirror."""

import ctypes
import os
import re
import shlex
import subprocess
from typing import get_args

import pytest

from octavo.backends import base
from octavo.backends.cpu import abi, build

HEADER = (build.SOURCES / "octavo.h").read_text()
MIRRORS = {name: kind for name, kind in vars(abi).items() if kind in ctypes.Structure.__subclasses__()}
SCALARS = {getattr(ctypes, f"c_{name}"): f"{name}_t" for name in ("int8", "int32", "int64", "uint64")}
SCALARS[ctypes.c_float] = "float"
CACHE_NAMES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
CONSTANTS = {
    **{name: getattr(abi, name) for name in ("PANEL", "GROUP", "MAX_HEAD_DIM", "MAX_TAPS", "MAILBOX_BYTES")},
    **{name: getattr(base, name) for name in ("MAX_EXPERTS", "MAX_HC_MULT", "NO_SLOT", "ROPE_AXES")},
    **{member.name: member.value for member in abi.Format},
    **{f"CACHE_{CACHE_NAMES.get(one.name, one.name).upper()}": at for at, one in enumerate(abi.CACHE_FORMATS)},
    **{f"SCORE_{one.replace('sqrt', 'sqrt_').upper()}": at for at, one in enumerate(get_args(base.Scoring))},
    **{one.upper(): at for at, one in enumerate(("identity", *get_args(base.ActivationFunction)))},
}


def c_type(kind):
    if issubclass(kind, ctypes.Array):
        return f"{c_type(kind._type_)}[{kind._length_}]"
    return SCALARS.get(kind, kind.__name__)


def conditions(name, mirror):
    yield f"sizeof({name}) == {ctypes.sizeof(mirror)}"
    for field, kind in mirror._fields_:
        value = f"(({name} *)0)->{field}"
        yield f"offsetof({name}, {field}) == {getattr(mirror, field).offset}"
        yield f"sizeof({value}) == {ctypes.sizeof(kind)}"
        if kind is ctypes.c_void_p:
            yield f"__builtin_classify_type({value}) == __builtin_classify_type((void *)0)"
        else:
            yield f"__builtin_types_compatible_p(__typeof__({value}), {c_type(kind)})"


def copy_by_position(name, mirror):
    """A field that the mirror lacks gets no initialiser. That shows it even where it only fills padding."""
    values = [
        "{" + ", ".join(f"x.{field}[{i}]" for i in range(kind._length_)) + "}"
        if issubclass(kind, ctypes.Array)
        else f"x.{field}"
        for field, kind in mirror._fields_
    ]
    return f"{name} copy_{name}({name} x) {{ {name} copy = {{{', '.join(values)}}}; return copy; }}"


def complaints(header):
    code = re.sub(r"//.*", "", header)
    num_structs = len(re.findall(r"\b(?:struct|union)\b[^;{]*{", code))
    enumerators = {
        item.split()[0] for items in re.findall(r"enum[^{]*{(.*?)}", code, re.S) for item in items.split(",")
    }
    checks = [condition for name, mirror in MIRRORS.items() for condition in conditions(name, mirror)]
    checks += [f"{name} == {value}" for name, value in CONSTANTS.items()]
    checks += [f"/* structs in C, and mirrors */ {num_structs} == {len(MIRRORS)}"]
    checks += [f"/* {name} has no mirror */ 0" for name in enumerators - CONSTANTS.keys()]
    program = ["#include <stddef.h>", header, *(f'_Static_assert({check}, "{check}");' for check in checks)]
    program += [copy_by_position(name, mirror) for name, mirror in MIRRORS.items()]
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, "-std=gnu11", "-fsyntax-only", "-Werror=missing-field-initializers", "-x", "c", "-"]
    result = subprocess.run(command, input="\n".join(program), capture_output=True, text=True, check=False)
    return result.stderr if result.returncode else ""


def test_every_struct_field_and_constant_is_mirrored():
    assert complaints(HEADER) == ""


def test_neither_side_keeps_a_part_of_the_interface_elsewhere():
    """So an op's arguments are in the two files that are compared."""
    for source in build.SOURCES.glob("*.[ch]"):
        is_interface = re.search(r"EXPORT|visibility|} \w*Arguments;", source.read_text())
        assert bool(is_interface) == (source.name == "octavo.h"), source.name
    for source in build.SOURCES.parent.glob("*.py"):
        has_mirror = re.search(r"\b_fields_ =", source.read_text())
        assert bool(has_mirror) == (source.name == "abi.py"), source.name


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("int32_t width, stride;", "int32_t stride, width;", "offsetof(Rows, width)"),
        ("int64_t page_bytes;", "int32_t page_bytes;", "page_bytes) == 8"),
        ("float factor;", "int32_t factor;", "factor), float)"),
        ("const float *factors;", "int64_t factors;", "classify_type"),
        ("} EmbedArguments;", "int32_t in_padding; } EmbedArguments;", "in_padding"),
        ("} Call;", "} Call; typedef struct { int32_t size; } Unmirrored;", "structs in C"),
        ("FP8, E8M0,", "E8M0, FP8,", f"FP8 == {abi.Format.FP8.value}"),
        ("SMALL_LUT4\n", "SMALL_LUT4, INT1\n", "INT1 has no mirror"),
    ],
)
def test_a_change_on_the_c_side_is_caught(old, new, complaint):
    assert complaint in complaints(HEADER.replace(old, new))
