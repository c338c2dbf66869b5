"""Putting a pooling model's texts into a chat template, as sentence-transformers does.

An embedder's text has the role `user`. A reranker's score template has the roles `query` and `document`. Either may
follow a `system` instruction. The results are to be encoded without special tokens, and control tokens that the texts
spell stay text.
"""

import re
from collections.abc import Mapping

from octavo.core.pooling import TemplateOptions
from octavo.text.tokenizer import Tokenizer

_QWEN3_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_QWEN3_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
# Jinja drops a template's last line break, so an empty expression follows it.
_QWEN3_BARE = _QWEN3_START + "{{ messages[-2].content }}{{ messages[-1].content }}" + _QWEN3_END + '{{ "" }}'
QWEN3_RERANKER = (
    _QWEN3_START
    + f'<Instruct>: {{{{ messages[0].content if messages | length > 2 else "{_QWEN3_INSTRUCTION}" }}}}\n'
    + "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}"
    + _QWEN3_END
    + '{{ "" }}'
)


def is_score_template(source: str | None) -> bool:
    return all(re.search(f"""["']{role}["']""", source or "") for role in ("query", "document"))


def render_text(tokenizer: Tokenizer, options: TemplateOptions, text: str, instruction: str | None) -> str:
    return _render(tokenizer, None, options, {"system": instruction, "user": text})


def render_pair(
    tokenizer: Tokenizer, template: str, options: TemplateOptions, query: str, document: str, instruction: str | None
) -> str:
    if "Judge whether the Document" in template and query.startswith(_QWEN3_START) and document.endswith(_QWEN3_END):
        # vLLM has no prompt of its own for this model, so its clients send the two halves of it.
        template, query, document = _QWEN3_BARE, query.removeprefix(_QWEN3_START), document.removesuffix(_QWEN3_END)
        options = TemplateOptions()
    return _render(tokenizer, template, options, {"system": instruction, "query": query, "document": document})


def _render(
    tokenizer: Tokenizer, template: str | None, options: TemplateOptions, texts: Mapping[str, str | None]
) -> str:
    return tokenizer.render_chat(
        [{"role": role, "content": text} for role, text in texts.items() if text is not None],
        chat_template=template,
        content_format=options.content_format,
        add_generation_prompt=options.add_generation_prompt,
        chat_template_kwargs=options.variables,
        fits=False,
    )
