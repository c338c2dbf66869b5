"""The messages between the front and the engine's process, as pickles.

A sequence's stop matcher and guide refer to things that both sides have, or that only the engine's side really has:
the tokenizer, the grammars' pool and its grammars. Those travel by name. An adapter travels once, for as long as it is
among the last used.
"""

import io
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from octavo.core.adapter import Adapter, WeightUpdate
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineStats, StepSummary
from octavo.core.sequence import SequenceUpdate
from octavo.text.detokenizer import TokenBytes
from octavo.text.grammar.pool import Grammar, GrammarPool
from octavo.text.grammar.recipe import Recipe
from octavo.text.tokenizer import Tokenizer


class Order(NamedTuple):
    """From the front."""

    ticket: int | None
    """Names the answer, if one is wanted."""
    replica: int | None
    """The engine whose thread is to run it between steps. None has it run as soon as it arrives."""
    method: str
    arguments: bytes


NewsKind: TypeAlias = Literal["report", "answer", "failure", "log", "death"]
"""The engine's process sends a kind, a replica or a ticket or a log level, and the content."""

_USUAL = ("sequence_id", "token_ids", "num_cached_tokens")
_rare_values = attrgetter(*(field.name for field in fields(SequenceUpdate) if field.name not in _USUAL))
_NOTHING_RARE = _rare_values(SequenceUpdate(0))


@dataclass(slots=True)
class Report:
    """An engine's state after a step, or after orders that led to none."""

    stats: EngineStats
    summary: StepSummary
    has_work: bool = False
    num_orders: int = 0
    """Those that it has run so far."""
    updates: Sequence[SequenceUpdate] = ()
    bare_tokens: Sequence[int] = ()
    """The other updates, as `from_bare_tokens` reads them."""


def take_bare_tokens(updates: Sequence[SequenceUpdate], bare_tokens: list[int]) -> list[SequenceUpdate]:
    """Returns the updates that have more than a token. Numbers pickle far faster than objects."""
    others = []
    for one in updates:
        if len(one.token_ids) == 1 and _rare_values(one) == _NOTHING_RARE:
            bare_tokens += (one.sequence_id, one.token_ids[0], one.num_cached_tokens)
        else:
            others.append(one)
    return others


class PoolStandIn:
    """Becomes the engine's `GrammarPool` on the way."""


_AdapterContent: TypeAlias = tuple[Mapping[str, WeightUpdate], Mapping[str, Any]]
"""Its `updates` and its `head`."""


class _RecentAdapters(dict[str, Adapter | None]):
    """By digest, the least recently used first. Both sides note the same uses in the same order."""

    def __init__(self, args: EngineArgs) -> None:
        self._most = max(args.max_cpu_loras or 0, 2 * args.max_loras)

    def note_use(self, digest: str, adapter: Adapter | None = None) -> None:
        self.pop(digest, None)
        self[digest] = adapter
        if len(self) > self._most:
            del self[next(iter(self))]


class Packer:
    """The front's side. What it packs must be unpacked in the same order."""

    def __init__(self, args: EngineArgs) -> None:
        self._adapters = _RecentAdapters(args)

    def pack(self, value: object) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.adapters = self._adapters
        pickler.dump(value)
        return file.getvalue()


class _Pickler(pickle.Pickler):
    adapters: _RecentAdapters

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Adapter):
            content = None if value.digest in self.adapters else (value.updates, value.head)
            self.adapters.note_use(value.digest)
            return _by_name, ("find_adapter", value.name, value.digest, content)
        if isinstance(value, Grammar):
            return _by_name, ("find_grammar", value.recipe)
        if isinstance(value, PoolStandIn):
            return _by_name, ("find_pool",)
        if isinstance(value, Tokenizer):
            return _by_name, ("find_tokenizer",)
        return (_by_name, ("find_token_bytes",)) if isinstance(value, TokenBytes) else NotImplemented


def _by_name(method: str, *arguments: object) -> None:
    """In a pickle, this stands for a method of the `Unpacker` that reads it."""


class Unpacker:
    """The engine's side."""

    def __init__(self, args: EngineArgs, tokenizer: Tokenizer | None) -> None:
        self.pool: GrammarPool | None = None
        self._tokenizer = tokenizer
        self._recent = _RecentAdapters(args)
        self._in_use: WeakValueDictionary[str, Adapter] = WeakValueDictionary()

    def unpack(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.unpacker = self
        return unpickler.load()

    def find_adapter(self, name: str, digest: str, content: _AdapterContent | None) -> Adapter:
        """However often it has travelled, the sequences that wait for an adapter share one copy."""
        if content is None or digest in self._in_use:
            known = self._in_use[digest]
        else:
            updates, head = content
            known = Adapter(name, digest, updates, head=head)
        self._in_use[digest] = adapter = replace(known, name=name) if known.name != name else known
        self._recent.note_use(digest, adapter)
        return adapter

    def find_grammar(self, recipe: Recipe) -> Grammar:
        return self.find_pool().find(recipe)

    def find_pool(self) -> GrammarPool:
        assert self.pool is not None
        return self.pool

    def find_tokenizer(self) -> Tokenizer:
        assert self._tokenizer is not None
        return self._tokenizer

    def find_token_bytes(self) -> TokenBytes:
        return self.find_tokenizer().pieces


class _Unpickler(pickle.Unpickler):
    unpacker: Unpacker

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _by_name.__name__):
            return lambda method, *arguments: getattr(self.unpacker, method)(*arguments)
        return super().find_class(module, name)
