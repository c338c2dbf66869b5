"""NCCL needs the ranks of an exchange to replay one capture together, or none, and to agree on its size.

They run on the meta device, where a stand-in for a graph notes the exchanges that its capture made.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.gpu.runtime.graphs import CapturedStep
from octavo.backends.gpu.tracing_backend import TracingBackend
from octavo.core.cache_layout import lay_out_cache
from octavo.core.engine_args import EngineArgs
from octavo.core.plan import Chunk, ChunkPictures, PlacedTile, SamplingRule, StepPlan, TowerOrder, TowerRun
from octavo.runner.runner import Runner
from tests.executor.test_shared_experts import connected
from tests.speculation.test_eagle3 import VOCAB, Draft
from tests.support.families import write_family
from tests.support.tiny_vision import random_tile, write_vision_model

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def pretended_graphs(monkeypatch):
    def replayer(step, recorder, batch):
        log = step._gpu.exchanges
        result = step._forward(batch)
        captured = [(*exchange, f"graph of {batch.num_rows}") for exchange in log]
        log.clear()
        return lambda: log.extend(captured) or result

    monkeypatch.setattr(CapturedStep, "_replayer", replayer)
    monkeypatch.setattr(Gpu, "launch", lambda *call, **keywords: None)


class Peers:
    """It takes on an `ExpertExchange`'s rounds from a `Lockstep`."""

    def __init__(self, lockstep=None):
        self.log, self._lockstep = [], lockstep

    def send(self, buffer, *others):
        self.log.append(tuple(buffer.shape))

    receive = gather = all_to_all = send

    def __getattr__(self, name):
        return getattr(self._lockstep, name)


class MetaRank:
    def __init__(self, args, rank, lockstep=None):
        gpu, peers = Gpu(TARGETS["sm_90"], torch.device("meta"), torch.bfloat16), Peers(lockstep)
        self.exchanges = gpu.exchanges = peers.log
        self.runner = Runner(args, TracingBackend.for_settings(gpu, args), rank=rank, collectives=peers)
        self.layout = lay_out_cache(self.runner.model_info.states, 16, 8)
        self.runner.load(self.layout, max_tokens=8, max_sequences=1, max_context=64)

    def prompt(self, length, **options):
        tables = [[0] * -(-length // group.block_size) for group in self.layout.groups]
        return Chunk([7] * length, length, 0, length, tables, SamplingRule(), True, **options)


def stages_of(model, **settings):
    args = EngineArgs(str(model), pipeline_parallel_size=2, **settings)
    return [MetaRank(args, rank) for rank in args.parallelism.ranks()]


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_stages_pad_alike_though_the_last_keeps_every_row_for_its_drafter(method, tmp_path):
    model = write_family(tmp_path / "model", "deepseek_v3" if method == "mtp" else "llama", vocab_size=VOCAB)
    draft = Draft("original").write(tmp_path / "draft", {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]})
    first, last = stages_of(model, spec_method=method, spec_model=draft if method == "eagle3" else None)
    for stage in (first, last):
        stage.runner.execute(StepPlan([stage.prompt(7)]))
    assert first.exchanges == last.exchanges and first.exchanges[0][-1] == "graph of 8"


def test_no_stage_replays_a_graph_while_the_first_places_a_picture(tmp_path):
    first, last = stages_of(write_vision_model(tmp_path, "qwen2_5_vl"))
    tower = TowerOrder(runs=[TowerRun(b"key", random_tile(first.runner.model_info.vision, 2, 2, 0), 1.0)])
    pictures = ChunkPictures(0, [PlacedTile(b"key", 1, 2, 2)])
    for stage in (first, last):
        stage.runner.execute(StepPlan([stage.prompt(7, pictures=pictures)], tower=tower))
    assert first.exchanges == last.exchanges and first.exchanges[0][0] == 7


@pytest.mark.parametrize(("lengths", "graph"), [((3, 1), "graph of 4"), ((9, 1), None)])
def test_replicas_that_share_experts_all_replay_one_graph_or_none(lengths, graph, tmp_path):
    """The third is idle. Whether the others share a round is left to chance."""
    model = write_family(tmp_path, "qwen3_moe", num_hidden_layers=1)
    args, (ends, inboxes) = EngineArgs(str(model), data_parallel_size=3, enable_expert_parallel=True), connected(3)
    replicas = [MetaRank(args, args.parallelism.ranks(index)[0], end) for index, end in enumerate(ends)]

    def work(index, length):
        with ends[index].turn():
            replicas[index].runner.execute(StepPlan([replicas[index].prompt(length)]))

    for end in ends:
        end.start()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2), lengths))
    for end in ends:
        with end.turn():  # It has finished standing in.
            pass
    for inbox in inboxes:
        inbox.put(None)
    logs = [replica.exchanges for replica in replicas]
    assert logs == [logs[0]] * 3
    assert (4, 64, graph) in logs[0] if graph else (16, 64) in logs[0]
