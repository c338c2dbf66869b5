"""Names for cache content: a SHA-256 chain, in which each link commits to every token before it and to a namespace.

Every hashed message starts with a tag and every field with its length, so no two inputs share an encoding.
"""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from struct import Struct

from octavo.core.pictures import TileSpan

_ROOT_TAG = b"root"
_LINK_TAG = b"link"


class KeyChain:
    """The digests of a growing list of tokens, one for each whole span, computed when first asked for."""

    __slots__ = ("_digests", "_lookahead", "_pack", "_span", "_tiles", "_token_ids")

    def __init__(
        self,
        token_ids: list[int],
        span: int,
        namespace: Mapping[str, str | None],
        lookahead: int = 0,
        tile_spans: Sequence[TileSpan] = (),
    ) -> None:
        """Chains agree only if their namespaces do. A field that is None counts as absent.

        A span's content may also depend on the `lookahead` tokens after it, as an MTP layer's does on one.
        A picture's tile enters the link in which its first token lies.
        """
        message = bytearray(_ROOT_TAG)
        for name, value in sorted(namespace.items()):
            if value is not None:
                message += _framed(name) + _framed(value)
        self._digests = [sha256(message).digest()]
        self._token_ids = token_ids
        self._span = span
        self._lookahead = lookahead
        self._pack = Struct(f"{span + lookahead}q").pack
        self._tiles: dict[int, bytes] = {}
        for start, _, _, tile in tile_spans:
            self._tiles[start // span] = self._tiles.get(start // span, b"") + start.to_bytes(8) + tile.key

    @property
    def reach(self) -> int:
        """Spans that end here or before can be named."""
        return len(self._token_ids) - self._lookahead

    def digest(self, index: int) -> bytes:
        """The name of the tokens up to the end of span `index`."""
        digests = self._digests
        while len(digests) <= index + 1:
            end = len(digests) * self._span
            assert end <= self.reach
            tokens = self._pack(*self._token_ids[end - self._span : end + self._lookahead])
            tiles = self._tiles.get(len(digests) - 1, b"")
            digests.append(sha256(_LINK_TAG + digests[-1] + tokens + tiles).digest())
        return digests[index + 1]


def _framed(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")  # JSON can carry a lone surrogate.
    return len(data).to_bytes(8) + data
