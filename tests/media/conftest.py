import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="session")
def picture_model(tmp_path_factory):
    """SmolVLM's tokenizer and template on a tiny config, for dummy weights. A tile is 4 tokens."""
    folder = tmp_path_factory.mktemp("smolvlm")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copyfile(hf_hub_download(SMOLVLM, name), folder / name)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "idefics3", "image_token_id": 49190, "scale_factor": 2}
    config["text_config"] = shape | {"model_type": "llama", "vocab_size": 49280, "max_position_embeddings": 256}
    config["vision_config"] = shape | {"image_size": 32, "patch_size": 8}
    processor = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    for name, content in (("config.json", config), ("preprocessor_config.json", processor)):
        (folder / name).write_text(json.dumps(content))
    return folder
