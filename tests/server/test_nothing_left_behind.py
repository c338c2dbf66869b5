"""A leak of a few bytes a request is too small to weigh, so this counts what the server's containers hold."""

import asyncio
import gc
import json
from collections import OrderedDict, defaultdict, deque

from octavo import AsyncLLM, EngineArgs
from octavo.server.args import ServerArgs
from octavo.server.in_process import InProcessClient
from octavo.server.service import Service

CONTAINERS = (list, tuple, dict, set, deque, OrderedDict, defaultdict)


def count_held():
    """Octavo's live objects, the engine's included, and the items in the containers that they lead to."""
    gc.collect()
    stack = [item for item in gc.get_objects() if str(type(item).__module__).startswith("octavo.")]
    total, seen = len(stack), set(map(id, stack))
    while stack:
        item = stack.pop()
        total += len(item) if type(item) in CONTAINERS else 0
        for inner in gc.get_referents(item):
            if type(inner) in CONTAINERS and id(inner) not in seen:
                seen.add(id(inner))
                stack.append(inner)
    return total


def test_unique_requests_and_aborts_leave_nothing(tiny_model):
    args = EngineArgs(str(tiny_model("llama")), max_model_len=256, num_gpu_blocks_override=16)
    llm = AsyncLLM(args)
    service = Service(llm, args, ServerArgs(), [])
    client = InProcessClient(service)

    async def one(number):
        # The cache of tokens' bytes grows up to the vocabulary, so the same few tokens spell every prompt and answer.
        prompt = [100 + int(bit) for bit in f"{number:040b}"]
        body = {"prompt": prompt, "max_tokens": 1, "cache_salt": str(number), "request_id": str(number)}
        schema = {"temperature": 0, "structured_outputs": {"json": {"const": [number]}}}
        assert (await client.post("/v1/completions", json.dumps(body | schema).encode())).status == 200
        started = asyncio.Event()
        body |= {"max_tokens": 200, "ignore_eos": True, "stream": True, "n": 2, "allowed_token_ids": [100]}
        task = asyncio.create_task(client.post("/v1/completions", json.dumps(body).encode(), lambda _: started.set()))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    async def held_after(numbers):
        for number in numbers:
            await one(number)
        while not await llm.reset_prefix_cache():
            await asyncio.sleep(0.01)
        return count_held()

    async def rounds():
        # The first round fills the cache of grammars.
        return await held_after(range(70)), await held_after(range(70, 170))

    warm, later = asyncio.run(rounds())
    assert (service.queue.num_jobs, llm.count_prefilled_tokens(), llm.stats().cache_usage) == (0, 0, 0)
    llm.shutdown()
    assert later - warm < 50
