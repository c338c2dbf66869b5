"""SmolVLM-256M with its real weights and default settings, against transformers in float32."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from octavo import LLM
from octavo.checkpoint.source import ModelSource
from tests.support.generation import greedy

pytestmark = pytest.mark.full

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What word is written in the image?"}


def test_it_reads_a_word():
    """A picture of this shape has four tiles and the overview."""
    image = Image.new("RGB", (730, 170), "ivory")
    ImageDraw.Draw(image).text((365, 85), "LANTERN", "navy", ImageFont.load_default(110), anchor="mm")
    chat = [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}, QUESTION]}]
    (output,) = LLM(MODEL).chat(chat, greedy(12, logprobs=5), use_tqdm=False)
    (completion,) = output.outputs
    assert "lantern" in completion.text.lower()

    folder = ModelSource(MODEL).weight_files()[0].parent
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, QUESTION]}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[image], return_tensors="pt")
    assert inputs.input_ids[0].tolist() == output.prompt_token_ids
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    token_ids = torch.tensor([[*output.prompt_token_ids, *completion.token_ids[:-1]]])
    with torch.no_grad():
        logits = model(token_ids, pixel_values=inputs.pixel_values, logits_to_keep=len(completion.token_ids)).logits
    expected = logits[0].log_softmax(-1).numpy()
    gaps = [
        one.logprob - row[i] for row, top in zip(expected, completion.logprobs, strict=True) for i, one in top.items()
    ]
    print(f"{completion.text!r}: the largest gap is {np.abs(gaps).max():.4f}")
    assert np.abs(gaps).max() < 0.05
