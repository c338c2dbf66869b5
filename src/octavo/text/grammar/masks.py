"""Token masks: bit `i % 8` of byte `i // 8` is set if token i is allowed."""


def allows(mask: bytes | bytearray, token_id: int) -> bool:
    return bool(mask[token_id >> 3] >> (token_id & 7) & 1)


def allow(mask: bytearray, token_id: int) -> None:
    mask[token_id >> 3] |= 1 << (token_id & 7)


def forbid(mask: bytearray, token_id: int) -> None:
    mask[token_id >> 3] &= ~(1 << (token_id & 7))


def only(token_id: int, vocab_size: int) -> bytes:
    return (1 << token_id).to_bytes(-(-vocab_size // 8), "little")
