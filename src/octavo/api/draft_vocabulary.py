"""Refuses a draft model whose ids mean other text: it would change no output, but slow every step."""

from pathlib import Path

from octavo.checkpoint.locate import open_model
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError
from octavo.core.speculation import blaming_the_draft
from octavo.text.tokenizer import Tokenizer

_RENAMED_SHARE = 0.01
"""Relatives often spell a few markers differently, as a chat model and its base do."""


def check_draft_vocabulary(args: EngineArgs, tokenizer: Tokenizer | None) -> None:
    """Without both tokenizers, only the sizes can be compared, which the runner does."""
    if tokenizer is None or (draft := args.draft_args) is None:
        return
    with blaming_the_draft():
        metadata = open_model(draft).metadata
        if isinstance(metadata, Path) and not (metadata / "tokenizer.json").is_file():
            return
        other = Tokenizer(metadata)
    token_ids = range(min(len(tokenizer), len(other)))
    unlike = [token_id for token_id in token_ids if tokenizer.token_bytes(token_id) != other.token_bytes(token_id)]
    if len(unlike) > _RENAMED_SHARE * len(token_ids):
        token_id = unlike[-1]
        raise SettingError(
            f"The draft model {draft.model} has another vocabulary: its token {token_id} is "
            f"{other.token_text(token_id)!r}, not {tokenizer.token_text(token_id)!r}, and {len(unlike) - 1} more "
            "differ; choose a draft with the same tokenizer, or the method ngram."
        )
