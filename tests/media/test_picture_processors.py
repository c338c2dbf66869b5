"""Tiles and prompts against transformers' processors, with their Pillow back ends."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import transformers

from octavo.api.pictures import PictureIntake, PictureOptions
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import PromptTooLongError, SettingError, ValidationError
from octavo.core.pictures import VisionInfo
from octavo.text.picture_marks import Attachment
from octavo.text.tokenizer import Tokenizer
from tests.support.picture_files import image_part, noise

SPECIAL = """<image> <|image_pad|> <image_soft_token> <|image|> <fake_token_around_image> <global-img> <row_1_col_1>
    <|vision_start|> <|vision_end|> <start_of_image> <end_of_image> <|image> <image|> <end_of_utterance>""".split()  # noqa: SIM905
VISION = {
    "idefics3": VisionInfo("idefics3", 0, 8, 2, 32, 4),
    "qwen2_5_vl": VisionInfo("qwen2_5_vl", 1, 14, 2, None, 4096),
    "qwen3_vl": VisionInfo("qwen3_vl", 1, 16, 2, None, 4096),
    "gemma3": VisionInfo("gemma3", 2, 8, 2, 32, 4),
    "gemma4": VisionInfo("gemma4", 3, 4, 3, None, 1120),
}
IDEFICS = {"size": {"longest_edge": 100}, "max_image_size": {"longest_edge": 32}}
QWEN3 = {"size": {"shortest_edge": 4096, "longest_edge": 16384}, "patch_size": 16, "image_mean": [0.5, 0.4, 0.3]}
GEMMA3 = {"size": {"height": 32, "width": 32}}
PANS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 24, "pan_and_scan_max_num_crops": 4}
CASES = [
    ("idefics3", IDEFICS),
    ("idefics3", IDEFICS | {"size": {"longest_edge": 31}, "resample": 3}),
    ("idefics3", IDEFICS | {"do_image_splitting": False}),
    ("qwen2_5_vl", {"min_pixels": 3136, "max_pixels": 12544, "size": {"shortest_edge": 1, "longest_edge": 2}}),
    ("qwen3_vl", QWEN3),
    ("gemma3", GEMMA3),
    ("gemma3", GEMMA3 | PANS | {"pan_and_scan_min_ratio_to_activate": 1.2}),
    ("gemma4", {"patch_size": 4, "max_soft_tokens": 70}),
]
_rng = random.Random(0)
SIZES = [
    (1, 1),
    (32, 32),
    (199, 1),
    (2, 301),
    (70, 42),
    *((_rng.randint(3, 260), _rng.randint(3, 260)) for _ in range(12)),
]
TEMPLATE = """{% for message in messages %}[{{ message.role }}]{% if message.content is string %}{{ message.content }}
{%- elif message.role == 'tool' %}{{ message.content | tojson }}{% else %}{% for part in message.content %}
{%- if part.type == 'image' %}(<|image_pad|>){% else %}{{ part.text | trim }}{% endif %}{% endfor %}{% endif %}
{%- if message.tool_calls %}{{ message.tool_calls[0].function | tojson }}{% endif %}{% endfor %}"""


@pytest.fixture(scope="module")
def backend():
    """Bytes, and runs of line feeds, which Gemma's markers join."""
    names = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ", "ĊĊĊĊ"]
    merges = [("Ċ", "Ċ"), ("ĊĊ", "ĊĊ"), ("ĊĊ", "Ċ")]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: index for index, name in enumerate(names)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return backend


@pytest.fixture
def start(backend, tmp_path):
    def build(kind, stored, file="preprocessor_config.json", **keywords):
        backend.save(str(tmp_path / "tokenizer.json"))
        (tmp_path / file).write_text(json.dumps(stored))
        tokenizer, info = (
            Tokenizer(tmp_path),
            SimpleNamespace(max_model_len=999, model=SimpleNamespace(vision=VISION[kind])),
        )
        return PictureIntake(EngineArgs(str(tmp_path), **keywords), info, tokenizer), tokenizer

    return build


def read(intake, *images, **options):
    return intake.read([Attachment(image, "here") for image in images], PictureOptions("prompt", **options))


def oracle(kind, stored, image):
    """Each tile as [height, width, 3], and the text in place of the placeholder."""
    name = {"idefics3": "Idefics3", "gemma3": "Gemma3", "gemma4": "Gemma4"}.get(kind, "Qwen2VL")
    processor = getattr(transformers, f"{name}ImageProcessorPil")(**json.loads(json.dumps(stored)))
    given = processor(image, return_tensors="np", **({"return_row_col_info": True} if kind == "idefics3" else {}))
    values, patch = given["pixel_values"], VISION[kind].patch_size
    if name == "Qwen2VL":
        _, rows, columns = given["image_grid_thw"][0]
        frame = values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[:, :, :, :, :, 0]
        tiles = [frame.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)]
    elif name == "Gemma4":
        columns, rows = given["image_position_ids"][0].max(0) + 1
        patches = values[0, : rows * columns].reshape(rows, columns, patch, patch, 3)
        tiles = [patches.transpose(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)]
    else:
        tiles = list(values.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    tokens = SimpleNamespace(
        image_processor=processor,
        image_token=SPECIAL[VISION[kind].image_token_id],
        image_seq_len=4,
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        full_image_sequence=f"\n\n<start_of_image>{'<image_soft_token>' * 4}<end_of_image>\n\n",
        boi_token="<|image>",
        eoi_token="<image|>",
    )
    return tiles, getattr(transformers, f"{name}Processor").replace_image_token(tokens, given, 0)


@pytest.mark.parametrize(("kind", "stored"), CASES)
def test_pixels_and_tokens_are_transformers(start, backend, kind, stored):
    intake, tokenizer = start(kind, stored)
    placeholder, image_token_id = intake.new_marks().token, VISION[kind].image_token_id
    prompt = f"Look:\n{placeholder}{placeholder}\nand {placeholder}?"
    for index in range(0, len(SIZES) - 2, 2):
        images = [noise(*size) for size in SIZES[index : index + 3]]
        expected, pictures = [oracle(kind, stored, image) for image in images], read(intake, *images)
        text = "Look:\n{}{}\nand {}?".format(*(text for _, text in expected))
        expected_ids = backend.encode(text).ids
        for form in (prompt, tokenizer.encode(prompt), expected_ids):
            token_ids, spans = intake.tokenise(form, pictures, "prompt", add_special_tokens=False)
            assert token_ids == expected_ids
            covered = [position for span in spans for position in range(span.start, span.stop)]
            assert covered == [position for position, one in enumerate(token_ids) if one == image_token_id]
        for (*_, tile), values in zip(spans, [one for tiles, _ in expected for one in tiles], strict=True):
            mean, std, rescale = tile.normalisation
            pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
            np.testing.assert_allclose((pixels * rescale - mean) / std, values, atol=1e-5)


def test_keywords_override_the_file(start):
    stored = {"image_processor": QWEN3 | {"do_pad": None}}
    intake, _ = start("qwen3_vl", stored, "processor_config.json", mm_processor_kwargs={"max_pixels": 9 * 1024})
    image, larger = noise(320, 320), {"size": {"longest_edge": 25 * 1024}}
    assert [read(intake, image, processor_kwargs=one)[0].num_tokens for one in (None, larger, {})] == [9, 25, 9]
    for wrong in ({"max_pixel": 1}, {"patch_size": 14}, {"do_resize": False}, {"image_std": 0}, {"size": 5}):
        with pytest.raises(ValidationError, match="In mm_processor_kwargs"):
            read(intake, image, processor_kwargs=wrong)
    with pytest.raises(SettingError, match=r"In --mm-processor-kwargs.*'max_pixel'"):
        start("qwen3_vl", QWEN3, mm_processor_kwargs={"max_pixel": 1})


def test_a_checkpoint_without_a_usable_processor_starts_and_refuses_pictures(start):
    for stored, file in (({}, "other.json"), ({"patch_size": 7}, "preprocessor_config.json")):
        with pytest.raises(ValidationError, match=r"takes no pictures, as its preprocessor_config\.json"):
            read(start("qwen3_vl", stored, file)[0], noise(8, 8))


def test_limits_and_mismatches(start):
    intake, _ = start("qwen3_vl", QWEN3, limit_mm_per_prompt={"image": {"count": 70}, "video": 0})
    image = noise(128, 128)
    with pytest.raises(ValidationError, match="has 71 pictures, and may have 70"):
        read(intake, *[image] * 71)
    with pytest.raises(PromptTooLongError):
        read(intake, *[image] * 63, "a URL that is never read")
    assert sum(picture.num_tokens for picture in read(intake, *[image] * 70, only_counts=True)) == 70 * 16
    with pytest.raises(ValidationError, match="200 times"):
        read(intake, noise(201, 1))
    for prompt in ("none", "<|image_pad|>" * 2, [1] * 15, [1] * 8 + [20] + [1] * 8):
        with pytest.raises(ValidationError, match="its pictures need"):
            intake.tokenise(prompt, read(intake, image), "prompt", add_special_tokens=False)


def text(words):
    return {"type": "text", "text": words}


def call(name):
    return {"id": name, "function": {"name": name, "arguments": {}}}


def test_a_template_gets_parts_where_it_prints_them_and_the_pictures_follow_their_messages(start):
    intake, tokenizer = start("qwen3_vl", QWEN3)
    messages = [
        {"role": "user", "content": [text(" a "), image_part("1"), {"image_url": "2"}, text("\nb")]},
        {"role": "assistant", "tool_calls": [call("f"), call("g")]},
        {"role": "tool", "tool_call_id": "g", "content": [image_part("4"), text("c")]},
        {"role": "tool", "tool_call_id": "f", "content": [{"type": "image", "image": "3"}]},
    ]
    prompt = tokenizer.render_chat(messages, chat_template=TEMPLATE, pictures=intake.new_marks())
    own, mention = "(<|image_pad|>)", "<|vision_start|><|image_pad|><|vision_end|>"
    f, g = (f'[assistant]{{"name": "{name}", "arguments": {{}}}}[tool]{mention}' for name in "fg")
    assert prompt == f"[user]a{own}{own}b{f}{g}\nc"
    assert [one.source for one in prompt.attachments] == ["1", "2", "3", "4"]
    assert prompt.attachments[2].where == "messages[3].content[0]"


@pytest.mark.parametrize(("kind", "stored"), [CASES[0], CASES[4], CASES[5], CASES[7]])
def test_text_that_spells_an_image_token_stays_text(start, kind, stored):
    intake, tokenizer = start(kind, stored)
    spelled, image = " ".join(SPECIAL), noise(40, 40)

    def special_ids(words):
        messages = [{"role": "user", "content": [text(words), {"type": "image_pil", "image_pil": image}, text(words)]}]
        template = "{{ messages[0].content }}"
        prompt = tokenizer.render_chat(messages, chat_template=template, pictures=intake.new_marks())
        token_ids, _ = intake.tokenise(prompt, read(intake, image), "prompt", add_special_tokens=False)
        assert tokenizer.decode(token_ids).count(words) == 2
        return [token_id for token_id in token_ids if token_id < len(SPECIAL)]

    assert special_ids(spelled) == special_ids("plain words") != []
