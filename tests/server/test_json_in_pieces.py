"""JSON that is read and written in pieces, against the libraries doing it at once."""

import json
import random
import re

import pytest
from pydantic_core import from_json

from octavo.server.http import json_reader, json_writer
from octavo.server.http.json_reader import InvalidJsonError, count_values, parse_json
from octavo.server.http.json_writer import Pieces, to_json, write_json

SCALARS = ["0", "-12", "1.5e3", "true", "null", '""', '"é,"', r'"\\"', r'"\"],{"', r'"\\\",\u005b"']


def random_json(rng, depth=0):
    """Its objects repeat their keys."""
    if depth and rng.random() < 0.2 * depth:
        return rng.choice(SCALARS)
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(6))]
    comma = rng.choice([",", " ,\n"])
    if rng.random() < 0.5:
        return f"[{comma.join(items)}]"
    keys = ['""', '"a"', '"b"', '"{,"', '"c"']
    return "{" + comma.join(f"{rng.choice(keys)}: {item}" for item in items) + "}"


def damaged(rng, data):
    place = rng.randrange(len(data) + 1)
    return (
        data[:place]
        + rng.choice([b"", b",", b"]", b"}", b"[", b"{", b'"', b":", b"NaN", b"\\"])
        + data[place + rng.randrange(2) :]
    )


@pytest.mark.parametrize("count", [400, pytest.param(3000, marks=pytest.mark.full)])
def test_pieces_give_the_value_or_the_fault_of_the_whole(monkeypatch, count):
    rng, num_faults = random.Random(count), 0
    for _ in range(count):
        monkeypatch.setattr(json_reader, "PIECE_BYTES", rng.choice([1, 7, 40]))
        data = random_json(rng).encode()
        assert json.dumps(parse_json(data)) == json.dumps(json.loads(data))
        data = damaged(rng, data)
        try:
            expected = from_json(data, allow_inf_nan=False)
        except ValueError:
            num_faults += 1
            with pytest.raises(InvalidJsonError):
                parse_json(data)
        else:
            assert json.dumps(parse_json(data)) == json.dumps(expected)
    assert count / 2 < num_faults < count


@pytest.mark.parametrize("piece_bytes", [3, 1 << 16])
@pytest.mark.parametrize(
    ("text", "field"),
    [
        ('{"a":[1,2],\n "b\\"" : {"c":1,"d":[0,NaN]},"e":1}', 'b"'),
        ('{"a":"x,y:{", "top_p": -Infinity}', "top_p"),
        ('{"a":1,"b":2,NaN}', None),
        ("[1,2,NaN]", None),
    ],
)
def test_a_fault_is_given_its_field_and_offset(monkeypatch, piece_bytes, text, field):
    monkeypatch.setattr(json_reader, "PIECE_BYTES", piece_bytes)
    with pytest.raises(InvalidJsonError, match="no NaN or Infinity") as caught:
        parse_json(text.encode())
    assert caught.value.field == field
    assert str(caught.value).endswith(f"at byte {re.search('NaN|Inf', text).start()}")


def test_the_parser_sees_each_byte_once_and_never_many_at_a_time(monkeypatch):
    sizes = []
    monkeypatch.setattr(json_reader, "from_json", lambda text, **how: sizes.append(len(text)) or from_json(text, **how))
    data = b'{%s,"z":NaN}' % b",".join(b'"%d":[0]' % index for index in range(50_000))
    with pytest.raises(InvalidJsonError) as caught:
        parse_json(data)
    assert caught.value.field == "z"
    assert max(sizes) < 1.01 * json_reader.PIECE_BYTES and sum(sizes) < 1.01 * len(data)


def test_leaping_over_strings_gives_the_same_outline(monkeypatch):
    rng = random.Random(0)
    strings = ["".join(rng.choices('a,[\\"', k=rng.randrange(6))) for _ in range(400)]
    whole = json.dumps({"a": ["a" * 9999, *strings], "b": [1, {}]}).encode()
    for data in (whole, *(whole[:end] for end in range(11000, 11050))):
        outlines = []
        for leap in (1, len(data)):
            monkeypatch.setattr(json_reader, "BYTES_PER_LEAP", leap)
            assert (json_reader._outline_by_strings(data) is None) == (leap > 1)
            outlines.append(json_reader._outline(data).tobytes())
        assert outlines[0] == outlines[1]


def test_what_is_inside_strings_is_not_counted():
    counts = count_values(json.dumps({"a": ['[{,"\\', 1, 2.5], "b": {}}).encode())
    assert (counts.num_boxed, counts.num_commas) == (6, 3)


def lazily(rng, value):
    if isinstance(value, dict):
        value = {key: lazily(rng, item) for key, item in value.items()}
    elif isinstance(value, list):
        value = rng.choice([list, iter])([lazily(rng, item) for item in value])
    return (lambda: value) if rng.random() < 0.1 else value


def test_writing_in_pieces_gives_the_same_text(monkeypatch):
    monkeypatch.setattr(json_writer, "_SLICE_ITEMS", 3)
    monkeypatch.setattr(json_writer, "PIECE_CHARACTERS", 16)
    rng = random.Random(1)
    for _ in range(200):
        value = json.loads(random_json(rng))
        expected = json.dumps(value, separators=(",", ":"))
        assert to_json(lazily(rng, value)) == expected
        assert b"".join(iter(Pieces(write_json(lazily(rng, value)), 0).take, b"")).decode() == expected
