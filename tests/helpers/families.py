"""Families of reasoning models: each one's chat template, its tags as the tokens that they are, and how it replies."""

import importlib.util
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
from tokenizers import AddedToken

from tests.helpers import tiny

# Small templates in both styles, for where TRL is not installed. They drop the reasoning of earlier questions.
_LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}"
)
TAGS = (
    _LAST_QUESTION + "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CHANNELS = (
    _LAST_QUESTION + "<|start|>system<|message|>{{ reasoning_effort }}{{ tools | tojson }}<|end|>"
    "{% for m in messages %}{% if m.thinking and loop.index > ns.last %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls and m.content %}<|start|>assistant<|channel|>commentary<|message|>{{ m.content }}<|end|>"
    "{% endif %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
THINK = ("<think>", "</think>")


@dataclass(frozen=True)
class Family:
    """A reply is `opening` REASONING `closing`, or else `skipping`, and then `answer` or `call`."""

    template: str  # Jinja text, or the name of one of TRL's
    special: tuple[str, ...]
    added: tuple[str, ...]
    opening: str  # empty if the template writes it
    closing: str
    skipping: str  # in place of both, in a reply without reasoning
    answer: str  # with its end token
    call: str  # of add(a=2), with its end token
    ends: tuple[str, ...]  # those of the generation config
    keeps_reasoning: bool = True  # whether the template shows it again after a tool's result

    @cached_property
    def tokenizer(self):
        tokenizer = tiny.byte_tokenizer(self.special, self._jinja())
        tokenizer.add_tokens([AddedToken(tag, special=False, normalized=False) for tag in self.added])
        return tokenizer

    def reasoned(self, reasoning, rest):
        return f"{self.opening}{reasoning}{self.closing}{rest}"

    def save(self, folder):
        ends = [tiny.TURN_END, *self.tokenizer.convert_tokens_to_ids(list(self.ends))]
        model = tiny.model(vocab_size=len(self.tokenizer), max_position_embeddings=4096, eos_token_id=ends)
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        return str(folder)

    def _jinja(self):
        if "{" in self.template:
            return self.template
        if (trl := importlib.util.find_spec("trl")) is None:
            pytest.skip("the real templates come with TRL")
        return (Path(trl.origin).parent / "chat_templates" / f"{self.template}.jinja").read_text(encoding="utf-8")


def _tagged(special=(), added=()):
    call = '<call>{"name": "add", "arguments": {"a": 2}}</call><end>'
    return Family(TAGS, ("<turn>", *special), added, *THINK, "", "{}<end>", call, ())


def _harmony(template, ends):
    return Family(
        template,
        special=tuple(f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call", "return")),
        added=(),
        opening="<|channel|>analysis<|message|>",
        closing="<|end|><|start|>assistant",
        skipping="",
        answer="<|channel|>final<|message|>{}<|return|>",
        call='<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":2}<|call|>',
        ends=ends,
    )


_CHATML = ("<|im_start|>", "<|im_end|>")
_TOOL_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
_JSON_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
_BAR, _GAP = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_R1_END = f"<{_BAR}end{_GAP}of{_GAP}sentence{_BAR}>"

FAMILIES = {
    "plain-tags": _tagged(),
    "added-tags": _tagged(added=THINK),
    "special-tags": _tagged(special=THINK),
    "channels": _harmony(CHANNELS, ends=("<|return|>",)),  # as gpt-oss's first generation config
    "gpt-oss": _harmony("gptoss", ends=("<|return|>", "<|call|>")),
    "qwen3": Family(
        "qwen3",
        special=_CHATML,
        added=(*THINK, *_TOOL_TAGS),
        opening="<think>\n",
        closing="\n</think>\n\n",
        skipping="",
        answer="{}<|im_end|>",
        call=f"{_JSON_CALL}<|im_end|>",
        ends=("<|im_end|>",),
    ),
    "qwen3.5": Family(
        "qwen3_5_think",
        special=_CHATML,
        added=(*THINK, *_TOOL_TAGS),
        opening="",
        closing="\n</think>\n\n",
        skipping="\n</think>\n\n",
        answer="{}<|im_end|>",
        call="<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
        ends=("<|im_end|>",),
    ),
    "deepseek-r1": Family(
        "deepseek_r1_distill",
        special=(_R1_END,),
        added=(*THINK, f"<{_BAR}User{_BAR}>", f"<{_BAR}Assistant{_BAR}>"),
        opening="",
        closing="\n</think>\n\n",
        skipping="\n</think>\n\n",
        answer="{}" + _R1_END,
        call=_JSON_CALL + _R1_END,
        ends=(_R1_END,),
        keeps_reasoning=False,
    ),
    "glm": Family(
        "glm4moe",
        special=("[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
        added=(*THINK, *_TOOL_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        opening="\n<think>",
        closing="</think>\n",
        skipping="\n<think></think>\n",
        answer="{}<|user|>",
        call="<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
        ends=("<|user|>", "<|observation|>"),
    ),
}
