"""Which tokens would complete a bad word. The runner asks for each row of a step, and a request's check ahead of it."""

from array import array
from collections.abc import Sequence


def banned_next(words: Sequence["array[int]"], token_ids: Sequence[int], start: int, end: int) -> list[int]:
    """The last token of each word whose other tokens end the output, `token_ids[start:end]`.

    Words may have thousands of tokens, so each is an `array("i")`, whose bytes are compared in place.
    """
    banned = [word[0] for word in words if len(word) == 1]
    if start == end:
        return banned
    last = token_ids[end - 1]
    if begun := [word for word in words if 1 < len(word) <= end - start + 1 and word[-2] == last]:
        ending = array("i", token_ids[max(start, end - max(map(len, begun))) : end]).tobytes()
        banned += [word[-1] for word in begun if ending.endswith(memoryview(word)[:-1])]
    return banned
