"""Every family of reasoning models, by single turn, tool episode and endpoint, with each kind of reply."""

import asyncio
import json

import pytest

import covey
from tests.helpers import scripted
from tests.helpers.agents import openai_client, turns_of
from tests.helpers.families import FAMILIES

QUESTION = [{"role": "user", "content": "Add 1 to 2."}]
AGAIN = {"role": "user", "content": "Sure?"}
ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
KEYS = {"device": "cpu", "dtype": "float32", "log_rollouts": "tokens"}
KINDS = ("closed", "unclosed", "without")  # of reply; a group's members give one each
THOUGHT, RESULT = "Maybe 40. No.", "seventy-three"
IN_CI = ("special-tags", "channels")  # the others with small templates add nothing that test_replies.py lacks
REAL = ("qwen3", "qwen3.5", "gpt-oss", "deepseek-r1", "glm")


@pytest.fixture(scope="module", params=[*IN_CI, *REAL])
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def start(family, tmp_path_factory):
    return family.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def trainer(start, tmp_path_factory):
    with covey.Trainer(model=start, out=tmp_path_factory.mktemp("out"), sampling={"max_tokens": 200}, **KEYS) as made:
        yield made


def said(family, kind, rest):
    """The unclosed reply has `rest` inside its reasoning, where the model then ends its turn."""
    if kind == "unclosed":
        return family.opening + THOUGHT + (rest if rest == family.call else family.answer.partition("{}")[2])
    return family.reasoned(THOUGHT, rest) if kind == "closed" else family.skipping + rest


def speak(monkeypatch, family, reply):
    scripted.speak(monkeypatch, reply, tokenizer=family.tokenizer)


def calls_then_answers(family, kind_of):
    def reply(context, key):
        return said(family, kind_of(key), family.answer.format("3") if RESULT in context else family.call)

    return reply


def lines_of(result):
    return [json.loads(line) for line in (result.out / "rollouts.jsonl").read_text().splitlines()]


def sequences_of(policy, family):
    """Each sequence's text, and that of each of its runs of sampled ids."""
    decode, transcripts = family.tokenizer.decode, policy._recording.trajectory({}).transcripts
    return [(decode(each.tokens), list(map(decode, turns_of(vars(each))))) for each in transcripts]


def client_of(policy):
    return openai_client(policy.base_url, policy.api_key).chat.completions


def test_a_single_turn_s_rewards_get_its_reasoning_and_final_text(family, start, train, monkeypatch):
    seen = []

    def record(reasoning, final_text, completion, messages):
        seen.append((reasoning or "", final_text, completion, messages[-1]["content"]))
        return 0

    texts = [said(family, kind, family.answer.format("3")) for kind in KINDS]
    speak(monkeypatch, family, lambda _, key: texts[key[3]])
    rewards = [{"use": record, "in_process": True}]
    keys = {"group_size": 3, "prompts_per_step": 1, "sampling": {"max_tokens": 80}, "rewards": rewards}
    train(model=start, data=[{"prompt": QUESTION}], **keys)
    undivided = [family.tokenizer.decode(family.tokenizer.encode(each), skip_special_tokens=True) for each in texts]
    want = zip((THOUGHT, THOUGHT, ""), ("3", "", "3"), undivided, undivided, strict=True)
    assert sorted(seen) == sorted(want)


def test_a_tool_episode_keeps_the_reasoning_and_sampled_ids(family, start, train, monkeypatch):
    seen = []

    def add(a: int) -> str:
        """Adds."""
        return RESULT

    def record(final_text, completion):
        seen.append((final_text, THOUGHT in completion))
        return 0

    speak(monkeypatch, family, calls_then_answers(family, lambda key: KINDS[key[3]]))
    rewards = [{"use": record, "in_process": True}]
    keys = {"group_size": 3, "prompts_per_step": 1, "sampling": {"max_tokens": 200}, "rewards": rewards}
    result = train(model=start, data=[{"prompt": QUESTION}], tools=[add], log_rollouts="tokens", **keys)
    assert sorted(seen) == [("", True), ("3", False), ("3", True)]
    closed, unclosed, without = lines_of(result)
    for kind, line in (("closed", closed), ("without", without)):
        turns = [family.tokenizer.decode(turn) for sequence in line["sequences"] for turn in turns_of(sequence)]
        assert turns == [said(family, kind, rest) for rest in (family.call, family.answer.format("3"))]
        assert [each["content"] for each in line["messages"][1:]] == ["", RESULT, "3"]
        assert line["messages"][1]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 2}}
        assert len(line["sequences"]) == (1 if family.keeps_reasoning else 2)
    assert [each.get("reasoning_content") for each in closed["messages"][1:]] == [THOUGHT, None, THOUGHT]
    assert [(each["content"], "tool_calls" in each) for each in unclosed["messages"][1:]] == [("", False)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_endpoint_separates_reasoning_from_content(family, trainer, monkeypatch, kind):
    speak(monkeypatch, family, lambda *_: said(family, kind, family.answer.format("It is 3.")))
    (policy,) = trainer.group(1)
    chat, keys = client_of(policy), {"model": "any", "messages": QUESTION}
    want = ("" if kind == "without" else THOUGHT, "" if kind == "unclosed" else "It is 3.")
    message = chat.create(**keys).choices[0].message
    assert (getattr(message, "reasoning_content", ""), message.content) == want
    deltas = [chunk.choices[0].delta for chunk in chat.create(**keys, stream=True)]
    assert tuple("".join(getattr(d, k, None) or "" for d in deltas) for k in ("reasoning_content", "content")) == want


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking", None])
def test_reasoning_comes_back_under_any_key_or_none(family, trainer, monkeypatch, key):
    speak(monkeypatch, family, calls_then_answers(family, lambda _: "closed"))
    (policy,) = trainer.group(1)
    chat, keys = client_of(policy), {"model": "any", "tools": [ADD]}
    first = chat.create(messages=QUESTION, **keys).choices[0].message
    back = {"role": "assistant", "content": first.content, "tool_calls": first.tool_calls}
    back |= {key: first.reasoning_content} if key else {}
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": RESULT}
    assert chat.create(messages=[*QUESTION, back, result], **keys).choices[0].message.content == "3"
    sequences = sequences_of(policy, family)
    turns = [said(family, "closed", rest) for rest in (family.call, family.answer.format("3"))]
    assert [sampled for _, sampled in sequences] == ([turns] if family.keeps_reasoning else [turns[:1], turns[1:]])
    assert sequences[-1][0].count(THOUGHT) == 1 + family.keeps_reasoning
    assert policy.messages[1]["reasoning_content"] == THOUGHT


def test_text_before_a_call_is_content_and_still_joins(family, trainer, monkeypatch):
    has_channels = family.answer.startswith("<|channel|>")
    preamble = f"<|channel|>commentary<|message|>Adding.{family.closing}" if has_channels else "Adding.\n"
    speak(monkeypatch, family, lambda *_: family.reasoned(THOUGHT, preamble + family.call))
    (policy,) = trainer.group(1)
    message = asyncio.run(policy.chat(QUESTION, [ADD]))
    assert (message["reasoning_content"], message["content"]) == (THOUGHT, "Adding.")
    asyncio.run(policy.chat([*QUESTION, message, {"role": "tool", "content": RESULT}], [ADD]))
    assert len(sequences_of(policy, family)) == (1 if family.keeps_reasoning else 2)


@pytest.mark.parametrize("kind", ["closed", "without"])
def test_a_later_question_is_read_as_the_template_writes_it(family, trainer, monkeypatch, kind):
    speak(monkeypatch, family, lambda *_: said(family, kind, family.answer.format("40")))  # also in the reasoning
    (policy,) = trainer.group(1)
    chat, keys = client_of(policy), {"model": "any", "extra_body": {"return_token_ids": True}}
    first = chat.create(messages=QUESTION, **keys).choices[0].message
    second = chat.create(messages=[*QUESTION, first, AGAIN], **keys).choices[0]
    messages = [*QUESTION, {"role": "assistant", "content": "40"}, AGAIN]
    stock = family.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert second.prompt_token_ids == stock
