"""A few steps of TRL's GRPO, written as for vLLM. It prints the logprobs that its engine gives before and after."""

import json
import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.generation.vllm_client import VLLMClient
from vllm import SamplingParams
from vllm.utils.network_utils import get_open_port

model, folder, sleeps, prompt, url = sys.argv[1:]
check = VLLMClient._check_weight_transfer
VLLMClient._check_weight_transfer = lambda client, _: check(client, "cuda")  # It insists on that, for NCCL's sake.
config = GRPOConfig(
    output_dir=folder,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    max_steps=3,
    learning_rate=1e-2,
    optim="sgd",
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=6,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    use_vllm=True,
    vllm_mode="server" if url else "colocate",
    vllm_server_base_url=url or None,
    vllm_group_port=get_open_port(),
    vllm_max_model_length=64,
    vllm_enable_sleep_mode=sleeps == "True",
)
trainer = GRPOTrainer(
    model,
    reward_funcs=lambda completions, **_: [float(len(text)) for text in completions],
    args=config,
    train_dataset=Dataset.from_dict({"prompt": ["Once upon a time", "My favourite animal is", "Yesterday we"]}),
)


def served_logprobs():
    generation = trainer.vllm_generation
    generation.sync_weights()
    if url:
        tokens = trainer.processing_class(prompt).input_ids
        return [at[0] for at in generation.vllm_client.get_sequence_logprobs([tokens], [1], 1)["actual_logprobs"][0]]
    generation.llm.wake_up()
    [output] = generation.llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    return [
        at[token].logprob for token, at in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ]


before = served_logprobs()
trainer.train()
trainer.save_model()
print(json.dumps({"before": before, "after": served_logprobs(), "log": trainer.state.log_history[:-1]}))
