"""Small tokenizers of each kind that checkpoints ship, trained on the spot."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIALS = ["<unk>", "<s>", "</s>", "<tool>"]
UNK, BOS, EOS, TOOL = range(4)
WORDS = ["red", "green", "blue", "pink", "a", "ab", "aab", "naïve", "日本", "🦩", "鱻", "ğ", "12", ".", "\n", " ", "  "]
KINDS = ["byte_level", "byte_fallback", "metaspace"]
_CORPUS = ["red green blue pink a ab aab naïve 日本 12.\n"] * 3


def write_tokenizer(folder, kind, **config):
    """Returns the library's own tokenizer, to serve as an oracle."""
    tokenizer = _byte_level() if kind == "byte_level" else _sentencepiece(kind)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config}))
    return tokenizer


def random_text(rng, num_words):
    return "".join(rng.choice(WORDS) + rng.choice(["", " "]) for _ in range(num_words))


def _train(tokenizer, **options):
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIALS, show_progress=False, **options)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _train(tokenizer, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def _sentencepiece(kind):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    model = json.loads(_train(trained).to_str())["model"]
    vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(map(tuple, model["merges"])), byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    if kind == "byte_fallback":  # Llama 2 and Mistral.
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Metaspace(), decoders.ByteFallback()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
