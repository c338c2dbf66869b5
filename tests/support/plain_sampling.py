"""The rules of `Draw`, word for word, in Python's own numbers."""

import math

GOLDEN, MASK = 0x9E3779B97F4A7C15, 2**64 - 1


def mix(state):
    z = state & MASK
    z = ((z ^ z >> 30) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ z >> 27) * 0x94D049BB133111EB) & MASK
    return z ^ z >> 31


def kept_weights(logits, draw):
    """The tokens that pass the filters, with their weights."""
    kept = {token: math.exp((logit - max(logits)) / draw.temperature) for token, logit in enumerate(logits)}
    kept = {token: weight for token, weight in kept.items() if weight >= draw.min_p}

    def larger(token):
        return [weight for other, weight in kept.items() if logits[other] > logits[token]]

    if draw.top_k:
        kept = {token: weight for token, weight in kept.items() if len(larger(token)) < draw.top_k}
    if draw.top_p < 1:
        kept = {token: weight for token, weight in kept.items() if sum(larger(token)) < draw.top_p * sum(kept.values())}
    return kept


def plain_draw(logits, draw):
    def speed(token, weight):
        u = ((mix(mix(mix(draw.seed) + draw.position) + token * GOLDEN) >> 11) + 0.5) / 2**53
        return weight / -math.log1p(-u)

    return max(kept_weights(logits, draw).items(), key=lambda item: speed(*item))[0]
