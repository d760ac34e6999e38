"""A chat template: the Jinja text that turns a conversation into what a model reads."""

import json
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from trainer import hub
from trainer.data.formats.conversations import Conversation, Malformed
from trainer.data.formats.unpack import reading
from trainer.data.saved import Saved
from trainer.errors import refuse
from trainer.extras import require
from trainer.wording import excerpt

KEY = "data.template"

PLAIN = r"""{{- bos_token | default('') }}
{%- if tools %}
    {{- 'Tools:\n' + tools | tojson + '\n\n' }}
{%- endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ':\n' + message.content | default('') }}
    {%- for call in message.tool_calls | default([]) %}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:\n' }}
{%- endif %}"""

_DEFAULT_SYSTEM = """{%- if not messages or messages[0].role != 'system' %}
    {%- set messages = [{'role': 'system', 'content': TEXT}] + messages %}
{%- endif -%}
"""
# Some templates write the date, and a run's tokens must not depend on the day that it starts.
_FIXED_DAY = datetime(2025, 1, 1)
_LONGEST_FILE = 2**20


class ChatTemplate(Saved):
    """A template as transformers takes it, with the special tokens that it may name."""

    source: str
    tool_source: str | None = None
    """What takes its place for a conversation with tools, if the model has two templates."""
    special: dict[str, str] = Field(default_factory=dict)
    """By role, as in `{"eos_token": "</s>"}`."""
    origin: str = "the tokenizer's own"

    @classmethod
    def plain(cls, special: dict[str, str]) -> Self:
        return cls(source=PLAIN, special=special, origin="plain")

    @classmethod
    def of_file(cls, path: Path, special: dict[str, str]) -> Self:
        with reading(KEY, str(path)), path.open(encoding="utf-8-sig") as file:
            source = file.read(_LONGEST_FILE + 1)
        if len(source) > _LONGEST_FILE:
            raise refuse(KEY, f"{path} has more than {_LONGEST_FILE:,} characters, the limit.")
        return cls(source=source, special=special, origin=path.name)

    def with_default_system(self, text: str) -> Self:
        """The template that gives this system prompt to a conversation without one."""
        start = _DEFAULT_SYSTEM.replace("TEXT", json.dumps(text, ensure_ascii=False))
        tool_source = self.tool_source and start + self.tool_source
        return self.model_copy(update={"source": start + self.source, "tool_source": tool_source})

    def render(
        self, conversation: Conversation, generation_prompt: bool = False, today: bool = False
    ) -> str:
        """Write a conversation out, in a sandbox. Raises `Malformed` if the template refuses it."""
        template = _compiled((conversation.tools and self.tool_source) or self.source)
        variables = {
            **conversation.options,
            **self.special,
            "messages": conversation.messages,
            "tools": conversation.tools,
            "documents": None,
            "add_generation_prompt": generation_prompt,
            "strftime_now": partial(_date, today),
        }
        try:
            return str(template.render(variables))
        except Exception as error:  # a template's expressions can raise anything
            raise Malformed(f"The chat template refuses it: {excerpt(str(error))}") from None


def load_template(key: str, name: str) -> tuple[ChatTemplate | None, dict[str, str]]:
    """Read the template of a model or a tokenizer, if it has one, and its special tokens."""
    with hub.reading(key, name, "tokenizer") as path:
        from transformers import AutoTokenizer

        loaded: Any = AutoTokenizer.from_pretrained(path, trust_remote_code=False)
    special = {role: t for role, t in loaded.special_tokens_map.items() if isinstance(t, str)}
    sources = loaded.chat_template
    sources = sources if isinstance(sources, dict) else {"default": sources}
    if not (source := sources.get("default")):
        return None, special
    return ChatTemplate(
        source=source, tool_source=sources.get("tool_use"), special=special
    ), special


def _date(today: bool, format: str) -> str:
    return (datetime.now() if today else _FIXED_DAY).strftime(format)


@cache
def _compiled(source: str) -> Any:
    """Compile a template as transformers does. The plain one needs only Jinja, as torch does."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    if source.endswith(PLAIN):
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        return environment.from_string(source)
    require(KEY, "huggingface", "transformers")
    # Its public function takes no variable that is a function, as `strftime_now` is.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        return _compile_jinja_template(source)
    except TemplateError as error:
        raise refuse(KEY, f"The chat template is not valid Jinja: {excerpt(str(error))}") from None
