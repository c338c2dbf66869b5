"""The engine for scripts: give it a batch, and wait for the answers."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from octavo.api.beam_outputs import BeamSearchOutput, as_search_output
from octavo.api.inputs import PromptType, TextPrompt, as_batch, one_each
from octavo.api.llm_engine import LLMEngine
from octavo.api.llm_pooling import PoolingMethods
from octavo.api.metrics import Metric
from octavo.api.outputs import RequestOutput
from octavo.api.pictures import PictureOptions
from octavo.api.raw_chat import for_raw_text
from octavo.api.request import Request
from octavo.api.training_methods import TrainingMethods
from octavo.compat.arg_utils import EngineArgs
from octavo.compat.refusals import RefusedMethods
from octavo.compat.tokenizer import ScriptTokenizer
from octavo.core.beam_params import BeamSearchParams
from octavo.core.checks import check_integer, wrong
from octavo.core.errors import ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.text.chat_template import load_chat_template
from octavo.text.messages import ContentFormat


class LLM(PoolingMethods, TrainingMethods, RefusedMethods):
    """A loaded model. The keywords are the fields of `EngineArgs`. Dropping the object frees the model."""

    def __init__(self, model: str | PathLike[str], *, chat_template: str | Path | None = None, **keywords: Any) -> None:
        args = EngineArgs(fspath(model), **keywords)
        self._chat_template = None if chat_template is None else load_chat_template(chat_template)
        self._request_ids = map(str, itertools.count())
        self.llm_engine = LLMEngine(args)
        self.model_config = self.llm_engine.model_config
        self._control = self.llm_engine.control
        self._trainer = self.llm_engine.trainer

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType] | None = None,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
    ) -> list[RequestOutput]:
        """One output a prompt, in the prompts' order. If any prompt is wrong, none is run.

        Give one `SamplingParams` for all prompts or one for each; without any, the model's defaults apply.
        Likewise give one `lora_request` or one for each, where None stands for the base model.
        """
        batch = as_batch(prompts) if prompt_token_ids is None else _from_old_keyword(prompts, prompt_token_ids)
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = one_each("sampling_params", sampling_params, len(batch))
        priorities = one_each("priority", 0 if priority is None else priority, len(batch))
        loras = one_each("lora_request", lora_request, len(batch))

        checked = []
        for index, arguments in enumerate(zip(batch, all_params, priorities, strict=True)):
            try:
                checked.append(self.llm_engine.intake.check(*arguments, tokenization_kwargs))
            except ValidationError as error:
                error.add_note(f"This is about the prompt at index {index}.")
                raise
        due: SimpleQueue[int] = SimpleQueue()
        requests, job_id = [], object()
        for index, (one, lora, adapter) in enumerate(zip(checked, loras, self._adapters(loras), strict=True)):
            if lora is not None:
                one = replace(one, lora_request=lora, adapter=adapter)
            one.params.output_kind = RequestOutputKind.FINAL_ONLY
            notify = partial(due.put, index)
            requests.append(self.llm_engine.create(next(self._request_ids), one, notify, job_id=job_id))
        return self._run(requests, due, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        chat_template: str | None = None,
        chat_template_content_format: ContentFormat = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them. The answers are the model's raw text."""
        if not isinstance(messages, list | tuple):
            raise wrong("messages", "a list of messages or of conversations", messages)
        intake = self.llm_engine.intake
        tokenizer = intake.require_tokenizer("messages")
        render = partial(
            tokenizer.render_chat,
            chat_template=self._chat_template if chat_template is None else chat_template,
            content_format=chat_template_content_format,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        conversations = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        all_params = one_each(
            "sampling_params", sampling_params or self.get_default_sampling_params(), len(conversations)
        )
        adapt = partial(for_raw_text, tokenizer=tokenizer, has_parser=intake.reasoning_format is not None)
        rendered = [render(one, pictures=intake.pictures.new_marks()) for one in conversations]
        pairs = list(map(adapt, rendered, all_params))
        options = PictureOptions("messages", processor_kwargs=mm_processor_kwargs)
        pictures = [{"image": intake.pictures.read(one.attachments, options)} for one in rendered]
        return self.generate(
            [TextPrompt(prompt=text, multi_modal_data=data) for (text, _), data in zip(pairs, pictures, strict=True)],
            [params for _, params in pairs],
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            # The template has written BOS already.
            tokenization_kwargs={"add_special_tokens": False, **(tokenization_kwargs or {})},
        )

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """One output a prompt, in the prompts' order. They are searched in batches of `concurrency_limit`."""
        if not isinstance(params, BeamSearchParams):
            raise wrong("params", "a BeamSearchParams", params)
        batch, sampling = as_batch(prompts), params.as_sampling()
        size = len(batch) + 1 if concurrency_limit is None else check_integer("concurrency_limit", concurrency_limit, 1)
        loras = one_each("lora_request", lora_request, len(batch))
        outputs = []
        for part in (slice(start, start + size) for start in range(0, len(batch), size)):
            outputs += self.generate(batch[part], sampling, use_tqdm=use_tqdm, lora_request=loras[part])
        decode = None
        if self.llm_engine.intake.has_tokenizer:
            decode = partial(self.get_tokenizer().decode, skip_special_tokens=params.skip_special_tokens)
        return [as_search_output(output, decode) for output in outputs]

    def get_tokenizer(self) -> ScriptTokenizer:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """The parameters that apply when a call passes none."""
        return SamplingParams(**self.llm_engine.generation_defaults.sampling)

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. False means that another thread's requests still hold blocks."""
        self._trainer.finish_taken()
        return self.llm_engine.reset_prefix_cache().result()

    def reset_mm_cache(self) -> None:
        """Forget the resized pictures that are kept for later requests."""
        self.llm_engine.intake.pictures.forget()

    def is_paused(self) -> bool:
        return self.llm_engine.is_paused

    def get_metrics(self) -> list[Metric]:
        """The engine's counters and gauges, under the names that a server's /metrics gives them."""
        return self.llm_engine.get_metrics()

    def _run(self, requests: list[Request], due: SimpleQueue[int], with_progress: bool) -> list[RequestOutput]:
        try:
            self.llm_engine.submit(requests)
            outputs = self._as_finished(requests, due)
            if with_progress and requests:
                from octavo.api.progress import show_progress  # rich is slow to import.

                outputs = show_progress(outputs, len(requests))
            by_id = {output.request_id: output for output in outputs}
        finally:
            self.llm_engine.release(requests)
        return [by_id[request.request_id] for request in requests]

    def _as_finished(self, requests: list[Request], due: SimpleQueue[int]) -> Iterator[RequestOutput]:
        for _ in requests:
            while (output := self.llm_engine.read(requests[due.get()])) is None:
                pass
            yield output


def _from_old_keyword(texts: Any, token_ids: Any) -> list[Any]:
    advice = 'pass {"prompt_token_ids": ids} as each prompt'
    warnings.warn(f"generate(prompt_token_ids=) is an old spelling; {advice}.", FutureWarning, stacklevel=3)
    batch = as_batch(token_ids)
    all_texts = one_each("prompts", texts, len(batch))
    return [{"prompt": text, "prompt_token_ids": ids} for text, ids in zip(all_texts, batch, strict=True)]
