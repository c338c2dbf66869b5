"""No op that a model can call skips its rows' adapters, or reads a sum that the other ranks have yet to join.

The ops are found by inspection, so a new one is held to this as soon as it is written.
"""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from octavo.backends import base, latent
from octavo.core.parallelism import Parallelism, Rank
from octavo.models.ops import ExpertsShard, InputsShard, Ops, OutputsShard, Rows

OPS = {name: op for name, op in vars(Ops).items() if inspect.isfunction(op) and not name.startswith("_")}
TOWER_OPS = ("from_host", "slice_rows", "pad_rows", "put_rows")
"""A tower's rows belong to no adapter."""
WEIGHTS = {"matrix": [InputsShard("m"), OutputsShard("m", 0, 8)], "down": [ExpertsShard("s", 0, 4)]}


def source_annotations(function):
    """As written, since `Matrix` and `Stack` are both Any at run time."""
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    arguments = definition.args.args + definition.args.kwonlyargs
    return {argument.arg: ast.unparse(argument.annotation) for argument in arguments if argument.annotation}


def is_product(function):
    annotations = source_annotations(function).values()
    return bool({"Matrix", "Stack"} & set(annotations)) and bool({"Array", "Rows"} & set(annotations))


def call(name, *, partial, **given):
    """On the second of two ranks, with a back end that records. Every `Rows` argument has slots."""
    backend = MagicMock()
    arguments = {}
    for parameter, annotation in source_annotations(OPS[name]).items():
        rows = Rows("term" if partial else "whole", "slots", is_partial=partial)
        arguments[parameter] = [rows] if "[Rows]" in annotation else rows if "Rows" in annotation else MagicMock()
    result = OPS[name](Ops(backend, Rank(Parallelism(tensor=2), 1), MagicMock(), adapters=True), **arguments | given)
    return result, backend.mock_calls


def test_every_product_in_the_contract_takes_slots():
    contracts = {
        kind for module in (base, latent) for kind in vars(module).values() if getattr(kind, "_is_protocol", 0)
    }
    products = [
        op
        for kind in contracts
        for op in vars(kind).values()
        if inspect.isfunction(op) and op.__module__.startswith("octavo") and is_product(op)
    ]
    assert len(products) >= 4
    assert [op.__name__ for op in products if "slots" not in source_annotations(op)] == []


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if is_product(op)])
def test_a_product_passes_its_slots_on(name):
    shards = [{key: shard} for key in WEIGHTS if key in source_annotations(OPS[name]) for shard in WEIGHTS[key]]
    for given in [{}, *shards]:
        _, calls = call(name, partial=False, **given)
        products = [one for one in calls if not one[0].startswith(("ranks.", "scale", "latent.attend"))]
        assert products and all(one.kwargs.get("slots") == "slots" for one in products)


@pytest.mark.parametrize("name", OPS)
def test_results_keep_their_slots_and_terms_are_summed_before_they_are_read(name):
    result, calls = call(name, partial=True)
    if isinstance(result, Rows):
        assert (result.slots is None) == (name in TOWER_OPS)
        if result.is_partial:  # A linear op may leave the sum to a later one.
            return
    assert [one for one in calls if "'term'" in repr(one) and one[0] != "ranks.sum"] == []


def test_no_model_reaches_past_the_ops():
    for path in Path(inspect.getfile(Ops)).parent.glob("*/*.py"):
        assert not re.search(r"\bBackend\b|\bops\.(_|values)|\._values\b|\bRows\(", path.read_text()), path
