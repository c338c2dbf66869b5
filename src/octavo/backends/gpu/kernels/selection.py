"""Choosing among a row's logits: a draw, as `Draw` specifies it, or the best few. Nothing is sorted.

The vocabulary is read once, by many programs, and the rest of the work is on a shortlist:

1. `_survey` finds the largest logit in each run of 64 tokens, and sums up each part of 64 runs.
2. `_shortlist` lists the runs that can matter. Only the k runs with the largest maxima can hold the k best tokens.
3. `_draw` or `_collect_best` finds the exact cut among those runs, by bisection.

The token drawn is the winner of an exponential race, which is the Gumbel-max trick without its second logarithm. Top-p
needs no cut: the race is run without it, and stands if the larger logits hold less than the nucleus. Otherwise only
they can be in the nucleus, and they race again with the same noise. A row with neither top-k nor min-p is "open": its
first race, which is among all tokens, is part of the survey.

Logits are float32, and NaN counts as -inf.
"""

import torch
import triton
import triton.language as tl

from octavo.backends.gpu.kernels.primitives import without_nan
from octavo.backends.gpu.runtime.device import Gpu

RUN = tl.constexpr(64)
_RUNS = tl.constexpr(64)
"""A program holds so many runs at a time."""
_PART = tl.constexpr(RUN * _RUNS)
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_WARPS = 8


def draw_tokens(
    gpu: Gpu, logits: torch.Tensor, numbers: torch.Tensor, filters: torch.Tensor, *, keep_processed: bool
) -> torch.Tensor:
    """numbers [n, 4] has the row, top_k, seed and position, and filters [n, 3] the temperature, top_p and min_p."""
    n = numbers.shape[0]
    token_ids = gpu.empty(n, dtype=torch.int32)
    arrays = logits, numbers, filters, *_find_shortlists(gpu, logits, numbers, filters, 0), token_ids
    gpu.launch(_draw, (n,), *arrays, logits.shape[1], int(keep_processed), num_warps=2 * _WARPS)
    return token_ids


def score_rows(gpu: Gpu, logits: torch.Tensor, asked: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """asked [n, 2] has rows and tokens. Returns floats [n, 3 + count] and ints [n, 1 + count].

    The floats are the peak, the total weight, the token's logit and the best logits. The ints are the token's rank and
    the best tokens, in the order of their ids.
    """
    floats = gpu.empty(len(asked), 3 + count, dtype=torch.float32)
    ints = gpu.empty(len(asked), 1 + count, dtype=torch.int32)
    arrays = logits, asked, *_find_shortlists(gpu, logits, asked, None, count), floats, ints
    gpu.launch(_collect_best, (len(asked),), *arrays, logits.shape[1], count, num_warps=2 * _WARPS)
    return floats, ints


def _find_shortlists(
    gpu: Gpu, logits: torch.Tensor, numbers: torch.Tensor, filters: torch.Tensor | None, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Without `filters`, rows are to be scored. Returns `summaries` and `lists`, as `_shortlist` describes them."""
    n, vocab_size = numbers.shape[0], logits.shape[1]
    parts = -(-vocab_size // _PART.value)  # Triton's own helpers take microseconds, in every step.
    maxima = gpu.scratch("maxima", n * parts * _RUNS.value, torch.float32)
    part_sums = gpu.scratch("part_sums", n * parts * 4, torch.float32)
    part_tokens = gpu.scratch("part_tokens", n * parts, torch.int32)
    summaries = gpu.scratch("summaries", n * 4, torch.float32)
    lists = gpu.scratch("lists", n * (2 + parts * _RUNS.value), torch.int32)
    shared = logits, numbers, filters, maxima, part_sums, part_tokens, vocab_size
    gpu.launch(_survey, (n, parts), *shared, num_warps=_WARPS)
    gpu.launch(_shortlist, (n,), *shared, summaries, lists, count, 1 << (parts - 1).bit_length(), num_warps=_WARPS)
    return summaries, lists


@triton.jit
def _survey(
    logits: tl.tensor,
    numbers: tl.tensor,
    filters: tl.tensor,
    maxima: tl.tensor,
    part_sums: tl.tensor,
    part_tokens: tl.tensor,
    vocab_size: tl.tensor,
) -> None:
    """logits [rows, vocab_size] to maxima [n, runs], part_sums [n, parts, 4] and part_tokens [n, parts].

    Grid: (n, parts). A part's sums are its peak, its weight and its winner's speed beside that peak, and 1 if it holds
    NaN. Its token is that winner, or for scoring the number of logits above the asked one.
    """
    index = tl.program_id(0).to(tl.int64)
    place = index * tl.num_programs(1) + tl.program_id(1)
    numbers += index * (2 if filters is None else 4)
    logits += tl.load(numbers).to(tl.int64) * vocab_size
    tokens = _tokens_of(tl.program_id(1) * _RUNS + tl.arange(0, _RUNS))
    given = tl.load(logits + tokens, mask=tokens < vocab_size, other=-float("inf"))
    values = without_nan(given)
    run_maxima = tl.max(values, 1)
    tl.store(maxima + place * _RUNS + tl.arange(0, _RUNS), run_maxima)
    peak = tl.max(run_maxima)
    weight, speed, token = 0.0, 0.0, 0
    if filters is None:
        weight = tl.sum(_weigh(values, peak, 1.0))
        token = tl.sum((values > without_nan(tl.load(logits + tl.load(numbers + 1)))).to(tl.int32))
    elif _is_open(numbers, filters + 3 * index, vocab_size):
        weights = _weigh(values, peak, tl.load(filters + 3 * index))
        weight = tl.sum(weights)
        speed, token = _first_best(weights / _exponential_noise(_noise_key(numbers), tokens), tokens)
    tl.store(part_sums + 4 * place, peak)
    tl.store(part_sums + 4 * place + 1, weight)
    tl.store(part_sums + 4 * place + 2, speed)
    tl.store(part_sums + 4 * place + 3, tl.max(tl.where(given == given, 0.0, 1.0)))
    tl.store(part_tokens + place, token)


@triton.jit(do_not_specialize=["num_best"])
def _shortlist(
    logits: tl.tensor,
    numbers: tl.tensor,
    filters: tl.tensor,
    maxima: tl.tensor,
    part_sums: tl.tensor,
    part_tokens: tl.tensor,
    vocab_size: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    num_best: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """The survey to summaries [n, 4] and lists [n, 2 + runs]. Grid: (n,).

    A summary is the row's peak, its total weight, a floor under all logits that matter, and 1 if the row holds NaN.
    A list has its length, then an open row's winner or the asked token's rank, and then the runs that reach the floor.
    """
    index = tl.program_id(0).to(tl.int64)
    num_parts = tl.cdiv(vocab_size, _PART)
    num_runs = tl.cdiv(vocab_size, RUN)
    maxima += index * num_parts * _RUNS
    lists += index * (2 + num_parts * _RUNS)
    parts = index * num_parts + tl.arange(0, PARTS)
    is_part = tl.arange(0, PARTS) < num_parts
    peaks = tl.load(part_sums + 4 * parts, mask=is_part, other=-float("inf"))
    weights = tl.load(part_sums + 4 * parts + 1, mask=is_part, other=0)
    tokens = tl.load(part_tokens + parts, mask=is_part, other=0)
    peak = tl.max(peaks)

    temperature, min_p = 1.0, 0.0
    floor = tl.full([], -float("inf"), tl.float32)
    if filters is None:
        token = 1 + tl.sum(tokens)
        wanted = tl.maximum(num_best, 1)
    else:
        numbers += 4 * index
        filters += 3 * index
        token = 0
        wanted = 1
        if (tl.load(filters) > 0) & (tl.abs(peak) < float("inf")):
            temperature, min_p, floor = tl.load(filters), tl.load(filters + 2), tl.maximum(floor, _LOWEST)
            wanted = tl.load(numbers + 1).to(tl.int32)
            if _is_open(numbers, filters, vocab_size):
                speeds = tl.load(part_sums + 4 * parts + 2, mask=is_part, other=0)
                _, token = _first_best(tl.where(is_part, speeds * _weigh(peaks, peak, temperature), -1.0), tokens)
                own = without_nan(tl.load(logits + tl.load(numbers) * vocab_size + token))
                floor = tl.where(tl.load(filters + 1) < 1, own, float("inf"))
    if wanted == 1:
        floor = peak
    elif (wanted > 0) & (wanted <= num_runs) & (wanted < vocab_size):
        floor = _find_cut(maxima, None, tl.cdiv(num_runs, RUN), num_runs, wanted, floor, peak, None, None)

    length = 0
    for start in range(0, num_runs, _PART):
        runs = start + tl.arange(0, _PART)
        own_maxima = tl.load(maxima + runs, mask=runs < num_runs, other=0)
        is_listed = (runs < num_runs) & (own_maxima >= floor) & (_weigh(own_maxima, peak, temperature) >= min_p)
        tl.store(lists + 1 + length + tl.cumsum(is_listed.to(tl.int32), 0), runs, mask=is_listed)
        length += tl.sum(is_listed.to(tl.int32))
    tl.store(lists, length)
    tl.store(lists + 1, token)
    tl.store(summaries + 4 * index, peak)
    tl.store(summaries + 4 * index + 1, tl.sum(weights * _weigh(peaks, peak, temperature)))
    tl.store(summaries + 4 * index + 2, floor)
    tl.store(summaries + 4 * index + 3, tl.max(tl.load(part_sums + 4 * parts + 3, mask=is_part, other=0)))


@triton.jit(do_not_specialize=["keep_processed"])
def _draw(
    logits: tl.tensor,
    numbers: tl.tensor,
    filters: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    token_ids: tl.tensor,
    vocab_size: tl.tensor,
    keep_processed: tl.tensor,
) -> None:
    """The shortlists to token_ids [n]. Grid: (n,)."""
    index = tl.program_id(0).to(tl.int64)
    numbers += 4 * index
    filters += 3 * index
    summaries += 4 * index
    lists += index * (2 + tl.cdiv(vocab_size, _PART) * _RUNS)
    logits += tl.load(numbers) * vocab_size
    runs, num_runs, all_runs = lists + 2, tl.load(lists), tl.cdiv(vocab_size, RUN)
    top_k = tl.load(numbers + 1).to(tl.int32)
    temperature, top_p, min_p = tl.load(filters), tl.load(filters + 1), tl.load(filters + 2)
    peak, total, has_nan = tl.load(summaries), tl.load(summaries + 1), tl.load(summaries + 3) > 0
    is_drawn = (temperature > 0) & (tl.abs(peak) < float("inf")) & ~has_nan
    token, floor = tl.load(lists + 1), tl.full([], _LOWEST, tl.float32)
    if is_drawn:
        key = _noise_key(numbers)
        if not _is_open(numbers, filters, vocab_size):
            floor = tl.load(summaries + 2)
            if (top_k > 0) & (top_k < vocab_size):
                floor = _find_cut(logits, runs, num_runs, vocab_size, top_k, floor, peak, None, None)
            total, _, _ = _measure(logits, runs, num_runs, vocab_size, floor, peak, temperature, min_p)
            token = _race(logits, runs, num_runs, vocab_size, floor, peak, temperature, min_p, key)
        if top_p < 1:
            nucleus = tl.maximum(top_p * total, 1e-30)
            own = tl.load(logits + token)
            is_outside = own < peak
            while is_outside:
                higher = _float_at(_place_of(own) + 1)
                ahead, _, _ = _measure(logits, runs, num_runs, vocab_size, higher, peak, temperature, min_p)
                is_outside = ahead >= nucleus
                if is_outside:
                    token = _race(logits, runs, num_runs, vocab_size, higher, peak, temperature, min_p, key)
                    own = tl.load(logits + token)
            if keep_processed:  # Only this needs the cut itself. Its rounding must not drop the token drawn.
                floor = _find_cut(logits, None, all_runs, vocab_size, nucleus, floor, peak, temperature, min_p)
                floor = tl.minimum(floor, own)
    else:
        first_run = tl.load(runs, mask=num_runs > 0, other=0) * RUN + tl.arange(0, RUN)
        first_values = tl.load(logits + first_run, mask=first_run < vocab_size, other=-float("inf"))
        _, token = _first_best(without_nan(first_values), first_run)
    tl.store(token_ids + index, tl.where(has_nan, -1, token))

    tl.debug_barrier()  # No warp may overwrite a logit while another has yet to read it.
    for start in range(0, all_runs * keep_processed, _RUNS):
        tokens, values = _load_runs(logits, None, start, all_runs, vocab_size)
        if is_drawn:
            is_kept = (values >= floor) & (_weigh(values, peak, temperature) >= min_p)
            values = tl.where(is_kept, tl.div_rn(values, tl.zeros_like(values) + temperature), -float("inf"))
        tl.store(logits + tokens, values, mask=tokens < vocab_size)


@triton.jit(do_not_specialize=["num_best"])
def _collect_best(
    logits: tl.tensor,
    asked: tl.tensor,
    summaries: tl.tensor,
    lists: tl.tensor,
    floats: tl.tensor,
    ints: tl.tensor,
    vocab_size: tl.tensor,
    num_best: tl.tensor,
) -> None:
    """The shortlists to `floats` and `ints`, as `score_rows` describes them. Grid: (n,)."""
    index = tl.program_id(0).to(tl.int64)
    logits += tl.load(asked + 2 * index).to(tl.int64) * vocab_size
    summaries += 4 * index
    lists += index * (2 + tl.cdiv(vocab_size, _PART) * _RUNS)
    floats += index * (3 + num_best)
    ints += index * (1 + num_best)
    runs, num_runs, peak = lists + 2, tl.load(lists), tl.load(summaries)
    own = tl.load(logits + tl.load(asked + 2 * index + 1))
    tl.store(floats, peak)
    tl.store(floats + 1, tl.load(summaries + 1))
    tl.store(floats + 2, tl.where(tl.load(summaries + 3) > 0, float("nan"), own))
    tl.store(ints, tl.load(lists + 1))
    if num_best > 0:
        least = _find_cut(logits, runs, num_runs, vocab_size, num_best, tl.load(summaries + 2), peak, None, None)
        above, _, _ = _measure(logits, runs, num_runs, vocab_size, _float_at(_place_of(least) + 1), peak, None, None)
        ties_left = num_best - above.to(tl.int32)
        num_found = 0
        for start in range(0, num_runs, _RUNS):
            tokens, values = _load_runs(logits, runs, start, num_runs, vocab_size)
            ties = (values == least).to(tl.int32)
            is_best = (values > least) | ((values == least) & (_running_count(ties) <= ties_left))
            places = num_found + _running_count(is_best.to(tl.int32))
            tl.store(floats + 2 + places, values, mask=is_best)
            tl.store(ints + places, tokens, mask=is_best)
            ties_left -= tl.sum(ties)
            num_found = tl.max(places)


# Passes over some runs of a row: those that `runs` lists, or without it the first `num_runs`


@triton.jit
def _tokens_of(runs: tl.tensor) -> tl.tensor:
    return runs[:, None] * RUN + tl.arange(0, RUN)[None, :]


@triton.jit
def _load_runs(
    logits: tl.tensor, runs: tl.tensor, start: tl.tensor, num_runs: tl.tensor, size: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """[_RUNS, RUN] tokens and their logits. Padding lies past the row's `size`, and is -inf."""
    numbers = start + tl.arange(0, _RUNS)
    if runs is not None:
        numbers = tl.load(runs + numbers, mask=numbers < num_runs, other=tl.cdiv(size, RUN))
    tokens = _tokens_of(numbers)
    return tokens, without_nan(tl.load(logits + tokens, mask=tokens < size, other=-float("inf")))


@triton.jit
def _measure(
    logits: tl.tensor,
    runs: tl.tensor,
    num_runs: tl.tensor,
    size: tl.tensor,
    cut: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the logits that reach the cut, the least of them, and the largest of the others.

    With no `temperature` each weighs 1.
    """
    held = tl.zeros([_RUNS], tl.float32)
    least = tl.full([_RUNS], float("inf"), tl.float32)
    largest = -least
    for start in range(0, num_runs, _RUNS):
        _, values = _load_runs(logits, runs, start, num_runs, size)
        weights = 1.0
        if temperature is not None:
            weights = _weigh(values, peak, temperature)
            weights = tl.where(weights >= min_p, weights, 0.0)
        held += tl.sum(tl.where(values >= cut, weights, 0.0), 1)
        least = tl.minimum(least, tl.min(tl.where(values >= cut, values, float("inf")), 1))
        largest = tl.maximum(largest, tl.max(tl.where(values >= cut, -float("inf"), values), 1))
    return tl.sum(held), tl.min(least), tl.max(largest)


@triton.jit
def _find_cut(
    logits: tl.tensor,
    runs: tl.tensor,
    num_runs: tl.tensor,
    size: tl.tensor,
    wanted: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
) -> tl.tensor:
    """The largest logit that, with all above it, holds `wanted` weight, or else the floor.

    Each pass at least halves the floats that are left, and moves an end of the range onto a logit.
    """
    low, high = _place_of(floor), _place_of(peak)
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # Their mean, rounded up, without overflow.
        held, least, largest = _measure(logits, runs, num_runs, size, _float_at(middle), peak, temperature, min_p)
        if held >= wanted:
            low = tl.maximum(_place_of(least), middle)
            high = tl.where(held == wanted, low, high)
        else:
            high = tl.minimum(_place_of(largest), middle - 1)
    return _float_at(low)


@triton.jit
def _race(
    logits: tl.tensor,
    runs: tl.tensor,
    num_runs: tl.tensor,
    size: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
) -> tl.tensor:
    """The winner among the tokens that reach the floor."""
    speeds = tl.full([_RUNS, RUN], -1, tl.float32)
    winners = tl.zeros([_RUNS, RUN], tl.int32)
    for start in range(0, num_runs, _RUNS):
        tokens, values = _load_runs(logits, runs, start, num_runs, size)
        weights = _weigh(values, peak, temperature)
        speed = tl.where((values >= floor) & (weights >= min_p), weights / _exponential_noise(key, tokens), -1.0)
        winners = tl.where(speed > speeds, tokens, winners)
        speeds = tl.maximum(speeds, speed)
    _, token = _first_best(speeds, winners)
    return token


# The arithmetic


@triton.jit
def _is_open(numbers: tl.tensor, filters: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    top_k = tl.load(numbers + 1)
    return (tl.load(filters) > 0) & (tl.load(filters + 2) == 0) & ((top_k <= 0) | (top_k >= vocab_size))


@triton.jit
def _weigh(values: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    weights = tl.where(values == peak, 1.0, tl.exp((values - peak) / temperature))
    return tl.where(values == -float("inf"), 0.0, weights)


@triton.jit
def _first_best(values: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, 0x7FFFFFFF))


@triton.jit
def _running_count(flags: tl.tensor) -> tl.tensor:
    """Row by row through a matrix."""
    counts = tl.sum(flags, 1)
    return (tl.cumsum(counts, 0) - counts)[:, None] + tl.cumsum(flags, 1)


@triton.jit
def _place_of(value: tl.tensor) -> tl.tensor:
    """An int32 that sorts as the float does. Both zeros have 0."""
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _float_at(place: tl.tensor) -> tl.tensor:
    """The place after infinity's gives NaN, which no logit reaches."""
    return tl.where(place < 0, -place | -0x80000000, place).to(tl.float32, bitcast=True)


@triton.jit
def _noise_key(numbers: tl.tensor) -> tl.tensor:
    return _mix(_mix(tl.load(numbers + 2).to(tl.uint64)) + tl.load(numbers + 3).to(tl.uint64))


@triton.jit
def _exponential_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """-log1p(-u) to float32's precision, for any u: most cards are slow in float64."""
    steps = (_mix(key + tokens.to(tl.uint64) * 0x9E3779B97F4A7C15) >> 11).to(tl.int64)
    u = (steps.to(tl.float32) + 0.5) * 2.0**-53
    rest = ((2**53 - 1 - steps).to(tl.float32) + 0.5) * 2.0**-53
    # `rest` is 1 - u, rounded. The factor u / (1 - rest) corrects the logarithm for that rounding.
    return tl.where(rest == 1, u, -tl.log(rest) * u / (1 - rest))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
