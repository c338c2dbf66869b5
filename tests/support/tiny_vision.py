"""Tiny models with vision towers, which transformers builds and saves, and prompts with tiles of random pixels."""

import copy
import functools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import transformers

from octavo.core.engine_args import EngineArgs
from octavo.core.pictures import Normalisation, Tile
from octavo.core.plan import SamplingRule
from octavo.core.sequence import SequenceRequest
from octavo.engine.startup import start_engine

VOCAB = 96
IMAGE_TOKEN = 5
NORMALISATION = Normalisation((0.48, 0.46, 0.41), (0.27, 0.26, 0.28))

TEXT = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 72, "num_hidden_layers": 4, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "pad_token_id": 3}
SIGLIP = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 32, "patch_size": 4}
QWEN = {"hidden_size": 32, "intermediate_size": 40, "depth": 3, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
QWEN3 = QWEN | {"num_position_embeddings": 25}
DEEPSTACK = QWEN3 | {"deepstack_visual_indexes": [0, 1]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 32, "linear_key_head_dim": 16}
HYBRID |= {"linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 11}
GEMMA4_TEXT = WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCAB}
GEMMA4 = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "head_dim": 8, "patch_size": 4}
GEMMA4 |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 96}


def mrope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


PARTIAL_MROPE = mrope(3, 3, 2, partial_rotary_factor=0.5)
MODELS = {
    "idefics3": ("idefics3", {"model_type": "llama"}, SIGLIP, {"scale_factor": 2}),
    "smolvlm": ("smolvlm", {"model_type": "llama"}, SIGLIP | {"image_size": 38}, {"scale_factor": 3}),
    "qwen2_5_vl": ("qwen2_5_vl", mrope(2, 3, 3), QWEN | {"window_size": 16, "fullatt_block_indexes": [1]}, {}),
    "qwen3_vl": ("qwen3_vl", mrope(4, 2, 2), DEEPSTACK, {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", mrope(4, 2, 2) | EXPERTS, DEEPSTACK, {}),
    "qwen3_5": ("qwen3_5", HYBRID | PARTIAL_MROPE, QWEN3, {}),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        HYBRID | PARTIAL_MROPE | EXPERTS | {"shared_expert_intermediate_size": 24},
        QWEN3,
        {},
    ),
    "gemma3": ("gemma3", WINDOWS | {"query_pre_attn_scalar": 16}, SIGLIP, {"mm_tokens_per_image": 16}),
    "gemma4": (
        "gemma4",
        GEMMA4_TEXT | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0},
        GEMMA4 | {"standardize": True},
        {},
    ),
    "gemma4_small": (
        "gemma4",
        GEMMA4_TEXT | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2},
        GEMMA4 | {"use_clipped_linears": True},
        {},
    ),
}
"""The `model_type`, and the changes to the text model's config, the tower's config and the outer one."""


@functools.cache
def reference(name):
    model_type, text, vision, outer = copy.deepcopy(MODELS[name])
    token_key = "image_token_index" if name == "gemma3" else "image_token_id"
    config = transformers.AutoConfig.for_model(
        model_type, text_config=TEXT | text, vision_config=vision, **{token_key: IMAGE_TOKEN}, **outer
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if key.endswith(("_min", "_max")):  # One bound stays infinite, as transformers leaves them.
            if not key.endswith("o_proj.input_min"):
                tensor.copy_((1.5 + 0.1 * noise) * (1 if key.endswith("max") else -1))
        elif tensor.ndim == 1:
            tensor.copy_(0.2 * noise + (0 if key.endswith("bias") else 0.7))
        else:
            tensor.copy_(noise / (tensor[0].numel() if "patch_embed" in key else tensor.shape[-1]) ** 0.5)
    return model


def write_vision_model(folder, name):
    reference(name).save_pretrained(folder)
    return folder


@dataclass
class Prompt:
    token_ids: list
    spans: list

    def request(self, sequence_id=0, max_tokens=4, *, scored=False, **options):
        rule = SamplingRule(num_logprobs=VOCAB, num_prompt_logprobs=VOCAB if scored else None)
        return SequenceRequest(sequence_id, self.token_ids, rule, max_tokens, tile_spans=self.spans, **options)


def random_tile(vision, rows, columns, seed):
    """A tower with one size of tile gets that. Gemma 4 normalises for itself."""
    height, width = (vision.tile_size or count * vision.token_size for count in (rows, columns))
    pixels = np.random.default_rng(seed).bytes(3 * height * width)
    return Tile.of(pixels, height, width, Normalisation() if vision.kind == "gemma4" else NORMALISATION)


def make_prompt(vision, *parts):
    """Each part is a count of text tokens, or a tile's rows, columns and seed. Text goes by its position alone."""
    prompt = Prompt([], [])
    for part in parts:
        start = len(prompt.token_ids)
        if isinstance(part, int):
            prompt.token_ids += [6 + position * 37 % 89 for position in range(start, start + part)]
        else:
            prompt.spans.append(vision.span(start, random_tile(vision, *part)))
            prompt.token_ids += [vision.image_token_id] * prompt.spans[-1].num_tokens
    return prompt


def two_pictures(vision, seed=1):
    return make_prompt(vision, 9, (3, 5, seed), 3, (7, 3, 2), 6)


def expected_logprobs(model, prompt, output):
    """transformers', after each token but the last. Its own processors lay the pixels out."""
    config, tiles = model.config, [span.tile for span in prompt.spans]
    images = [np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3).copy() for tile in tiles]
    options = {"do_resize": False, "image_mean": NORMALISATION.mean, "image_std": NORMALISATION.std}
    kinds = torch.zeros(1, len(prompt.token_ids) + len(output), dtype=torch.long)
    for span in prompt.spans:
        kinds[0, span.start : span.stop] = 1
    if config.model_type.startswith("qwen"):
        processor = transformers.Qwen2VLImageProcessorPil(**options, patch_size=4)
        inputs = {**processor(images, return_tensors="pt"), "mm_token_type_ids": kinds}
    elif config.model_type == "gemma4":
        processor = transformers.Gemma4ImageProcessorPil(do_resize=False, patch_size=4, max_soft_tokens=70)
        inputs = {**processor(images, return_tensors="pt"), "mm_token_type_ids": kinds}
        del inputs["num_soft_tokens_per_image"]
    else:
        pixels = transformers.SiglipImageProcessorPil(**options)(images, return_tensors="pt")["pixel_values"]
        is_gemma = config.model_type == "gemma3"
        inputs = {"pixel_values": pixels, "token_type_ids": kinds} if is_gemma else {"pixel_values": pixels[None]}
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([[*prompt.token_ids, *output]]), **inputs).logits
    return logits[0, :-1].log_softmax(-1).numpy()


def start(folder, **settings):
    usual = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 16 << 20}
    return start_engine(EngineArgs(str(folder), **usual | {"block_size": 8} | settings))


@dataclass
class Answer:
    token_ids: list
    logprobs: list
    """A row for each scored position of the prompt, and then for each output token."""
    num_cached_tokens: int = 0

    def __eq__(self, other):
        return self.token_ids == other.token_ids and np.array_equal(self.logprobs, other.logprobs)


def run(engine, *requests, after_each_step=lambda: None):
    answers = defaultdict(lambda: Answer([], []))
    for request in requests:
        engine.add(request)
    while engine.has_work:
        for update in engine.step():
            assert update.finish_reason != "error", update.stop_reason
            answer = answers[update.sequence_id]
            answer.token_ids += update.token_ids
            answer.num_cached_tokens = update.num_cached_tokens
            for one in (*(update.prompt_logprobs or ()), *update.logprobs):
                answer.logprobs.append(np.array(one.top_logprobs)[np.argsort(one.top_token_ids)])
        assert not engine.last_step.is_stalled
        after_each_step()
    return [answers[request.sequence_id] for request in requests]
