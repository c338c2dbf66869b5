"""Keeping a client's text apart from the control tokens of a chat format.

A template is a program, so the prompt alone does not show who wrote a token's spelling. Before it runs, a seam is put
into each spelling in the client's strings: a run of random digits, which survives trimming, splitting, JSON and repr.
The seams are then taken out of the prompt, which keeps their offsets. No control token is read across a seam.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, groupby, pairwise
from os.path import commonprefix
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from octavo.core.errors import ValidationError
from octavo.text.messages import Chat, Message
from octavo.text.picture_marks import Attachment

MAX_BRACKETS = 1 << 20
"""In one chat. Each costs a seam, so this bounds the time and the memory; no context holds so many."""

_MARKUP = re.compile(r"<.*[^\W\d_].*|[^\w\s].*[^\W\d_].*[^\w\s]")
# Some vocabularies add these to shorten web pages, and no chat format gives them a meaning.
_HTML_TAG = re.compile(
    r"</?([abisu]|h[1-6]|t[dhr]|t(able|body|foot|head)|caption|blockquote|strong|em|su[bp]|code|html|body|img|span"
    r"|[ou]l|li|div|iframe|footer)>"
)
_WIDE_BRACKETS = str.maketrans("<[", "\uff1c\uff3b")
_REASONING_TAG = re.compile("think|thought|reasoning", re.IGNORECASE)


class ChatPrompt(str):
    """A rendered chat. Text that is made from it, by slicing or joining, is a plain string again."""

    seams: Sequence[int] = ()
    """In ascending order, the offsets across which no control token may be read."""
    attachments: Sequence[Attachment] = ()
    """The pictures, in the order of their placeholders."""

    def parted(self, filler: str) -> str:
        """The text with the filler at each seam."""
        return filler.join(self[start:end] for start, end in pairwise((0, *self.seams, len(self))))


def window(text: str, start: int, end: int) -> str:
    """`text[start:end]`, which of a chat's prompt keeps the seams."""
    if not isinstance(text, ChatPrompt):
        return text[start:end]
    part = ChatPrompt(text[start:end])
    part.seams = [seam - start for seam in text.seams if start < seam < end]
    return part


def token_offsets(text: str, token: str) -> list[int]:
    """Where the text has a control token. In a chat's prompt, a client's spelling of it does not count."""
    seams = text.seams if isinstance(text, ChatPrompt) else ()
    matches = re.finditer(re.escape(token), text)
    return [found.start() for found in matches if bisect_right(seams, found.start()) == bisect_left(seams, found.end())]


def replace_token(text: str, token: str, offsets: Sequence[int], replacements: Sequence[str]) -> str:
    """The text with a replacement for the token at each of the offsets. Of a chat's prompt, it keeps the seams."""
    kept = zip((0, *(offset + len(token) for offset in offsets)), (*offsets, len(text)), strict=True)
    result = "".join(text[start:end] + new for (start, end), new in zip(kept, (*replacements, ""), strict=True))
    if not isinstance(text, ChatPrompt):
        return result
    shifts = [0, *accumulate(len(new) - len(token) for new in replacements)]
    prompt = ChatPrompt(result)
    prompt.seams = [seam + shifts[bisect_left(offsets, seam)] for seam in text.seams]
    return prompt


class ControlTokens:
    """The special tokens, and the added tokens that look like markup, as many formats leave `<tool_call>` unflagged."""

    def __init__(self, backend: tokenizers.Tokenizer, special_ids: Collection[int]) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if len(token.content.strip()) > 1 and (token_id in special_ids or _is_markup(token.content.strip()))
        }
        spellings = sorted(self._ids)
        self._token = re.compile(_one_of(spellings))
        # Matching only the first character also finds spellings that overlap.
        starts = (f"{re.escape(first)}(?={_one_of(rests)})" for first, rests in _by_first_character(spellings))
        self._start = re.compile("|".join(starts) or _one_of([]))
        bracketed = [text for text in spellings if _MARKUP.fullmatch(text)]
        self._beginnings = {text[:length] for text in bracketed for length in range(1, len(text))}
        self._longest = max(map(len, bracketed), default=0)
        self._openers = {text[0] for text in bracketed}
        self._closers = {text[-1] for text in bracketed if not text[-1].isalnum()}
        self._names = {text[1:-1].lstrip("/") for text in bracketed}
        self._opener = re.compile(_one_of(sorted(self._openers)))
        self._bracket_or_start = re.compile(_one_of(sorted({*self._closers, *(text[0] for text in spellings)})))
        # Noncharacters, drawn at random so that no client's text holds them.
        self._filler = "\ufdef" + "".join(chr(0xFDD0 + secrets.randbelow(31)) for _ in range(11))

    def render(self, write: Callable[[Chat], str], chat: Chat, call_markup: str) -> ChatPrompt:
        """The prompt that `write` makes, in which the control tokens that the chat spells are text.

        An answer may hold those that a model writes in one: the tags of reasoning, and the tokens in `call_markup`.
        """
        seam = f"9{secrets.randbelow(8**20):020o}"  # Its one 9 keeps it from matching across the digits beside it.
        num_brackets = 0

        def part_tokens(text: str, is_answer: bool) -> str:
            nonlocal num_brackets
            if not self._bracket_or_start.search(text):
                return text
            num_brackets += sum(map(text.count, self._openers | self._closers))
            if num_brackets > MAX_BRACKETS:
                raise ValidationError(f"The chat is too long: it holds over {MAX_BRACKETS} brackets.", "messages")
            return self._part_tokens(seam, call_markup, text, is_answer)

        parted = _map_strings(chat, part_tokens)
        try:
            prompt = _cut_out(write(parted), seam)
        except ValidationError as error:
            raise ValidationError(str(error).replace(seam, ""), error.param) from None
        # A template may put a spelling together: from parts, by deleting what lies between them, or round a key.
        # Seams at every bracket show that. They could also change what it writes, and then count for nothing.
        if (finely_parted := _map_strings(chat, partial(self._part_brackets, seam, call_markup))) != parted:
            with suppress(ValidationError):
                if (other := _cut_out(write(finely_parted), seam)) == prompt:
                    prompt = other
        prompt.seams = self._within_tokens(prompt)
        return prompt

    def encoder_for(self, prompt: ChatPrompt) -> tuple[tokenizers.Tokenizer, str]:
        """A tokenizer that reads only the control tokens that the template wrote, and the text to give it."""
        if prompt.seams or self._backend.encode_special_tokens or self._normalizer_spells_tokens:
            return self._seam_reader, prompt.parted(self._filler)
        return self._backend, prompt

    def _part_tokens(self, seam: str, call_markup: str, text: str, is_answer: bool) -> str:
        """Part each whole spelling, and one that begins at the end of the text."""
        if is_answer:
            return self._outside_own_tokens(partial(self._part_tokens, seam, call_markup), text, call_markup)
        text = self._start.sub(rf"\g<0>{seam}", text)
        end = len(text.rstrip())
        for found in self._opener.finditer(text, max(end - self._longest, 0)):
            if text[found.start() : end] in self._beginnings:
                return text[: found.end()] + seam + text[found.end() :]
        return text

    def _part_brackets(self, seam: str, call_markup: str, text: str, is_answer: bool) -> str:
        if is_answer:
            return self._outside_own_tokens(partial(self._part_brackets, seam, call_markup), text, call_markup)
        if text.strip() in self._names:
            return text.replace(text.strip(), text.strip() + seam)
        if not self._bracket_or_start.search(text):
            return text
        text = self._start.sub(rf"\g<0>{seam}", text)
        for opener in self._openers:
            text = text.replace(opener, opener + seam)
        for closer in self._closers:
            text = text.replace(closer, seam + closer)
        return text

    def _outside_own_tokens(self, part: Callable[[str, bool], str], answer: str, call_markup: str) -> str:
        pieces, start = [], 0
        for found in self._token.finditer(answer):
            if found[0] in call_markup or _REASONING_TAG.search(found[0]):
                # A NUL stands in for the token, so that the text before it is not taken for the end.
                pieces += [part(answer[start : found.start()] + "\0", False)[:-1], found[0]]
                start = found.end()
        return "".join(pieces) + part(answer[start:], False)

    def _within_tokens(self, prompt: ChatPrompt) -> list[int]:
        """Only the seams that lie in a spelling. Most prompts have none, and are encoded as any text is."""
        seams, index, kept = prompt.seams, 0, []
        for found in self._start.finditer(prompt) if seams else ():
            while index < len(seams) and seams[index] <= found.start():
                index += 1
            token = self._token.match(prompt, found.start())
            if token and index < len(seams) and seams[index] < token.end():
                kept.append(seams[index])
        return list(dict.fromkeys(kept))

    @cached_property
    def _normalizer_spells_tokens(self) -> bool:
        """Whether other text becomes a control token once it is normalised, as capitals or wide brackets may."""
        if (normalizer := self._backend.normalizer) is None:
            return False
        texts = (text for text, token_id in self._ids.items() if self._added[token_id].normalized)
        return any(
            other != text and normalizer.normalize_str(other) == normalizer.normalize_str(text)
            for text in texts
            for other in (text.swapcase(), text.translate(_WIDE_BRACKETS))
        )

    @cached_property
    def _seam_reader(self) -> tokenizers.Tokenizer:
        """The library looks for added tokens first, where the filler hides them, and its normalizer then deletes that.

        The text on both sides is thus cut as one, exactly as if the token did not exist. The model is shared.
        """
        backend = self._backend
        reader = tokenizers.Tokenizer(backend.model)
        steps = [normalizers.Replace(self._filler, ""), backend.normalizer]
        reader.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        splits = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
        # A vocabulary may also reach a control token by merging its characters.
        if merged := [text for text, one in self._ids.items() if [t.id for t in backend.model.tokenize(text)] == [one]]:
            splits.append(pre_tokenizers.Split(tokenizers.Regex(f"(?={_one_of(sorted(merged))})."), "isolated"))
        reader.pre_tokenizer = pre_tokenizers.Sequence(splits)
        if backend.post_processor is not None:
            reader.post_processor = backend.post_processor
        added = []
        for _, token in sorted(self._added.items()):  # In this order, they get the same ids.
            flags = token.__getstate__()
            flags["normalized"] = token.normalized and token.content not in self._ids
            added.append(tokenizers.AddedToken(**flags))
        reader.add_tokens(added)
        return reader


def _is_markup(token: str) -> bool:
    return bool(_MARKUP.fullmatch(token)) and not _HTML_TAG.fullmatch(token)


def _cut_out(text: str, seam: str) -> ChatPrompt:
    pieces = text.split(seam)
    prompt = ChatPrompt("".join(pieces))
    prompt.seams = list(accumulate(map(len, pieces[:-1])))
    return prompt


def _map_strings(chat: Chat, change: Callable[[str, bool], str]) -> Chat:
    """Change every string, keys too. `change` is told whether it is the text of an answer."""

    def walk(value: Any, is_answer: bool = False) -> Any:
        if isinstance(value, str):
            return change(value, is_answer)
        if isinstance(value, dict):
            return {walk(key): walk(item, is_answer) for key, item in value.items()}
        return [walk(item, is_answer) for item in value] if isinstance(value, list) else value

    def walk_message(message: Message) -> Message:
        is_answer = (role := message["role"]) == "assistant"
        changed = {key: walk(value, is_answer and key == "content") for key, value in message.items()}
        # Some templates make a role's token from its name.
        return changed | {"role": role} if role.isidentifier() else changed

    variables = {name: walk(value) for name, value in chat.variables.items()}
    return replace(chat, messages=list(map(walk_message, chat.messages)), variables=variables)


def _by_first_character(ordered: Iterable[str]) -> list[tuple[str, list[str]]]:
    return [(first, [text[1:] for text in group]) for first, group in groupby(ordered, key=lambda text: text[:1])]


def _one_of(ordered: Sequence[str]) -> str:
    """A pattern for the longest of some sorted strings. As a trie, it takes no longer for a thousand than for ten."""
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    shared = commonprefix(ordered)  # noqa: RUF071 (these are not paths)
    groups = _by_first_character(text[len(shared) :] for text in ordered)
    return f"{re.escape(shared)}(?:{'|'.join(re.escape(first) + _one_of(rests) for first, rests in reversed(groups))})"
