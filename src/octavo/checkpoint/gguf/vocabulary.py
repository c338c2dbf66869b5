"""A GGUF model's tokens, and the roles that some of them have."""

from enum import IntEnum

import numpy as np

from octavo.checkpoint.gguf.header import Strings
from octavo.checkpoint.gguf.model import GgufModel

TOKENS = "tokenizer.ggml.tokens"
_END_TOKENS = frozenset(
    (
        "</s>",
        "<EOT>",
        "<end_of_turn>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|end|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|im_end|>",
        "<\uff5cend▁of▁sentence\uff5c>",
    )
)
"""A file names one end token where a chat model has several, so llama.cpp knows the others by their spelling."""
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


class Vocabulary:
    def __init__(self, model: GgufModel) -> None:
        self._model = model
        self.kind = model.get("tokenizer.ggml.model", str)
        self.tokens = model.get(TOKENS, Strings)
        self.types = model.numbers("tokenizer.ggml.token_type", len(self.tokens), TokenType.NORMAL)

    def id_of(self, role: str) -> int | None:
        """The token that the header names for a role such as `bos`."""
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.kind == "llama" else -1
        token_id = self._model.get(f"tokenizer.ggml.{role}_token_id", int, default)
        return token_id if 0 <= token_id < len(self.tokens) else None

    def added_ids(self) -> list[int]:
        """The tokens that are matched whole, before the rest of a text is cut up."""
        added = np.isin(self.types, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED))
        return [token_id for token_id in np.flatnonzero(added).tolist() if self.tokens[token_id]]

    def end_ids(self) -> list[int]:
        named = (self.id_of(role) for role in ("eos", "eot", "eom"))
        known = (token_id for token_id in self.added_ids() if self.tokens[token_id] in _END_TOKENS)
        return [token_id for token_id in dict.fromkeys((*named, *known)) if token_id is not None]
