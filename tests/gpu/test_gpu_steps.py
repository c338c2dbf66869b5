"""What graphs need of a step, the overlapped loop, the profiling run and the same bits, on the gpu back end."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from octavo import LLM, SamplingParams
from octavo.backends.gpu.runtime.batch import Download
from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.gpu.tracing_backend import TracingBackend
from octavo.core.adapter import Adapter
from octavo.core.cache_layout import lay_out_cache
from octavo.core.engine_args import EngineArgs
from octavo.core.memory import GIB, blocks_for_context
from octavo.core.plan import Chunk, SamplingRule, StepPlan
from octavo.runner.runner import Runner
from tests.support.gpu_rig import ON_CARD
from tests.support.runner_rig import random_tokens
from tests.support.tiny_deepseek import DEEPSEEK_CONFIGS, write_tiny_deepseek
from tests.support.tiny_models import write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, about padding rows.
on_a_card = pytest.mark.skipif(not ON_CARD, reason="Only a card has graphs, and is fast enough.")

VOCAB = 101
FAMILIES = ["qwen3", "qwen2_windows", "qwen2_moe", "deepseek_v3", "deepseek_v32", "deepseek_v4"]


def write_model(folder, name, **changes):
    write = write_tiny_deepseek if name in DEEPSEEK_CONFIGS else write_tiny_model
    return write(folder, name, vocab_size=VOCAB, **changes)


def start(model, **settings):
    usual = {"skip_tokenizer_init": True, "max_model_len": 512, "max_num_seqs": 8, "num_gpu_blocks_override": 2048}
    return LLM(model, backend="gpu", **usual | settings)


def bits(llm, prompts, params):
    return [(output.prompt_logprobs, output.outputs) for output in llm.generate(prompts, params, use_tqdm=False)]


class Tape(TorchDispatchMode):
    """Each call on the device: its numbers, its tensors' shapes, and which of them are the same memory as before."""

    def __init__(self):
        super().__init__()
        self.calls, self.made = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.note(function, args, kwargs)
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view and not function._schema.is_mutable:
            self.made[result.untyped_storage()._cdata] = len(self.calls), result
        return result

    def note(self, *call):
        self.calls.append(tree_map(self._outline, call))

    def _outline(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        assert value.is_meta, "a graph would keep the values of a host tensor"
        storage = value.untyped_storage()._cdata
        return self.made.get(storage, [storage])[0], value.storage_offset(), str(value.shape), value.stride()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name != "qwen3")) for name in FAMILIES]
)
def test_a_decode_step_reads_no_device_value_and_keeps_its_shapes_and_addresses(name, tmp_path, monkeypatch):
    """On the meta device any read of a value raises. A replay is right only if the ops are those that were captured."""
    args = EngineArgs(str(write_model(tmp_path, name)), enable_lora=True)
    backend = TracingBackend.for_settings(Gpu(TARGETS["sm_90"], torch.device("meta"), torch.bfloat16), args)
    tapes, capture = [], backend.capture

    def taped(forward, batch):
        tapes.append(Tape())
        with tapes[-1], monkeypatch.context() as patch:
            patch.setattr(backend.gpu, "launch", lambda *call, **keywords: tapes[-1].note(call, keywords))
            return forward(batch)

    backend.gpu.launch = lambda *call, **keywords: None
    backend.capture = lambda forward, limits: capture(lambda batch: taped(forward, batch), limits)
    monkeypatch.setattr(Download, "wait", lambda self: pytest.fail("the host waited for the device"))
    runner = Runner(args, backend)
    layout = lay_out_cache(runner.model_info.states, 16, 64)
    runner.load(layout, max_tokens=64, max_sequences=8, max_context=4096)

    def decode(ends, **options):
        tables = [[[3] * -(-end // group.block_size) for group in layout.groups] for end in ends]
        rule, sequences = SamplingRule(temperature=1.0, top_p=0.9), zip(ends, tables, strict=True)
        chunks = [Chunk([7] * end, 1, end - 1, end, table, rule, True, **options) for end, table in sequences]
        runner.submit(
            StepPlan([replace(chunk, token_ids=chunk.token_ids[:-1]) if chunk.awaited else chunk for chunk in chunks])
        )
        return tapes[-1].calls[:]

    decode([2, 2, 2, 2])  # As before a capture, a first run makes what lasts.
    steps = [decode([5, 9, 2]), decode([4096, 300, 17, 129], awaited=1, adapter=Adapter("a", "a", {}))]
    assert len(steps[0]) > 20 and steps[0] == steps[1]


@pytest.mark.full
def test_overlapped_steps_give_the_portable_back_ends_tokens(tmp_path, unprofiled):
    model, prompts = write_model(tmp_path, "qwen3", num_hidden_layers=1), [[5, 6, 7], [8] * 9, [9]]
    common = {"max_tokens": 4, "ignore_eos": True, "seed": 1}
    params = [
        SamplingParams(temperature=0, **common),
        SamplingParams(frequency_penalty=2.0, allowed_token_ids=[3, 4, 5], **common),
        SamplingParams(**common | {"max_tokens": 2}),
    ]
    llm = start(model, dtype="float32", max_num_batched_tokens=8)
    assert llm.llm_engine.info.overlaps_planning
    expected = bits(LLM(model, backend="portable", dtype="float32", skip_tokenizer_init=True), prompts, params)
    assert bits(llm, prompts, params) == expected


@pytest.mark.full
def test_the_cache_gets_what_the_profiling_run_leaves(tmp_path, monkeypatch):
    """A card of 10 GiB, of which 1 is another program's, and on which the run takes 3 in all."""
    free_bytes = iter([9 * GIB, 6 * GIB])
    monkeypatch.setattr(Gpu, "memory", lambda gpu: (next(free_bytes), 10 * GIB))
    model = write_model(tmp_path, "llama", num_hidden_layers=1)
    settings = {"max_num_batched_tokens": 2, "max_model_len": 8, "num_gpu_blocks_override": None}
    settings["enforce_eager"] = ON_CARD  # A card would set memory aside for its graphs too.
    info = start(model, gpu_memory_utilization=0.35, **settings).llm_engine.info
    assert info.cache_bytes == pytest.approx((3.5 - 3 - 0.25) * GIB, rel=1e-3)


def crowd(lengths, max_tokens):
    shared = random_tokens(max(lengths), VOCAB)
    prompts = [shared[: length // 2] + random_tokens(length - length // 2, VOCAB, length) for length in lengths]
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2}
    styles = [SamplingParams(temperature=0, prompt_logprobs=0, **common), SamplingParams(seed=7, **common)]
    return prompts, [styles[index % 2] for index in range(len(prompts))]


@pytest.mark.full
def test_batch_invariance_in_16_bits(tmp_path, unprofiled):
    model, (prompts, params) = write_model(tmp_path, "qwen2", num_hidden_layers=1), crowd([9, 6], 2)
    settings = {"dtype": "half", "batch_invariant": True, "block_size": 4}
    alone = start(model, enforce_eager=True, max_num_seqs=1, enable_prefix_caching=False, **settings)
    assert bits(start(model, max_num_batched_tokens=6, **settings), prompts, params) == bits(alone, prompts, params)


@on_a_card
@pytest.mark.parametrize("name", FAMILIES)
def test_the_same_bits_in_graphs_crowds_chunks_cache_hits_and_after_preemption(name, tmp_path):
    model, (prompts, params) = write_model(tmp_path, name), crowd([300, 270, 129, 33, 2, 1, 257], 40)
    alone = {"enforce_eager": True, "async_scheduling": False, "max_num_seqs": 1, "enable_prefix_caching": False}
    expected = bits(start(model, batch_invariant=True, **alone), prompts, params)
    plain = [SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)] * len(prompts)
    for settings in (
        {},
        {"max_num_batched_tokens": 13},
        {"num_gpu_blocks_override": None, "kv_cache_memory_bytes": 64 << 20, "block_size": 8, "enforce_eager": True},
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
        {"speculative_config": {"model": str(model), "num_speculative_tokens": 2}},
    ):
        llm = start(model, batch_invariant=True, **settings)
        assert bits(llm, prompts, params) == bits(llm, prompts, params) == expected, settings
        for (_, [found]), (_, [wanted]) in zip(bits(llm, prompts, plain)[::2], expected[::2], strict=True):
            assert found.token_ids == wanted.token_ids, settings  # Without logprobs, tokens stay on the device.
    info = llm.llm_engine.info
    blocks = blocks_for_context(lay_out_cache(info.model.states, 32), 344, 13)
    squeezed = start(
        model, batch_invariant=True, max_model_len=344, max_num_batched_tokens=13, num_gpu_blocks_override=blocks
    )
    assert bits(squeezed, prompts, params) == expected
    assert squeezed.llm_engine.stats().num_preemptions > 0


@on_a_card
@pytest.mark.parametrize("name", FAMILIES)
def test_graphs_against_eager_with_torchs_products(name, tmp_path):
    """128 rows and then four, all of them outputs, need no padding. So the two run the same products."""
    model, (prompts, params) = write_model(tmp_path, name), crowd([40, 33, 21, 34], 20)
    params = params[:1] * len(prompts)
    assert bits(start(model), prompts, params) == bits(start(model, enforce_eager=True), prompts, params)
