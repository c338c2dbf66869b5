"""Vocabularies as a GGUF header holds them, and texts that tell rules of cutting apart."""

import json
import random

from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

_PIECES = [
    *(" ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "'s", "'LL", "'d", "'", ".", "?!", "/", "$", "=="),
    *("the", "The", "THE", "cat", "camelCase", "naïve", "e\u0301", "да", "日本", "한", "🦩", "1", "23", "4567", "½"),
]


def awkward_text(seed, length, extras=()):
    return "".join(random.Random(seed).choices([*_PIECES, *extras], k=length))


def from_tokenizer_json(text, **values):
    """`values` are further keys under tokenizer.ggml. Without `pre` it is a SentencePiece vocabulary."""
    description = json.loads(text)
    types = {
        token["content"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in description["added_tokens"]
    }
    ids = description["model"]["vocab"] | {token["content"]: token["id"] for token in description["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    if "pre" in values:
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in description["model"]["merges"]]
        values = {"model": "gpt2", "merges": merges} | values
    else:
        types |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
        # SentencePiece gives every run of spaces one score, the lowest.
        scores = [-1e9 if set(token) == {"▁"} else -float(ids[token]) for token in tokens]
        values = {"model": "llama", "scores": scores} | values
    values = {"tokens": tokens, "token_type": [int(types.get(token, TokenType.NORMAL)) for token in tokens]} | values
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def train_across_words(size, *, byte_level):
    """A tokenizer.json whose tokens span any boundary between words, so that a wrong boundary changes the ids."""
    tokenizer, lines = Tokenizer(models.BPE()), [awkward_text(seed, 12) for seed in range(600)]
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        lines = [line.replace(" ", "▁").replace("🦩", "") for line in lines]
    trainer = trainers.BpeTrainer(
        vocab_size=size - (1 if byte_level else 257),
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if byte_level else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines, trainer)
    description = json.loads(tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(0 if byte_level else 256)}
    description["added_tokens"].append({"content": "<think>", "id": len(vocabulary), "special": False})
    return json.dumps(description)
