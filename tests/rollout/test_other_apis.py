"""The Responses, Messages and Completions APIs, each through its maker's own client."""

import asyncio
import base64
import io
import json
from functools import partial

import anthropic
import httpx
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from PIL import Image
from pydantic import TypeAdapter

import covey
from covey.rollout.endpoint import response_store
from covey.rollout.policy import get_recording
from tests.helpers import scripted, stock, tiny
from tests.helpers.agents import add, anthropic_client, async_openai_client, call, openai_client, turns_of
from tests.helpers.families import FAMILIES
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of completions

KEYS = {"device": "cpu", "dtype": "float32", "sampling": {"max_tokens": 120}, "log_rollouts": "tokens"}
FAMILY, QUESTION, SYSTEM = FAMILIES["added-tags"], "Add 2 to 1, twice.", "Be brief."
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
OPENAI_TOOL = {"type": "function", "name": "add", "description": "Adds.", "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": "add", "description": "Adds.", "input_schema": SCHEMA}
USER = {"role": "user", "content": QUESTION}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return FAMILY.save(tmp_path_factory.mktemp("model"))


def said(turn, member):
    """Two calls and an answer. `abc` is one token, and the model spells it in three."""
    rest = [f"One abc moment. {FAMILY.call}", FAMILY.call, f"It is abc {member}.<end>"][turn]
    return FAMILY.reasoned(f"way {turn} of {member}", rest)


class Respelling:
    """The family's tokenizer, but for a spelling that tokenising the text again would not give."""

    decode = FAMILY.tokenizer.decode

    def encode(self, text):
        first, _, rest = text.partition("abc")
        pieces = [first, *"abc", rest] if rest else [text]
        return [token for piece in pieces for token in FAMILY.tokenizer.encode(piece)]


@pytest.fixture
def script(monkeypatch):
    def reply(context, _):
        return said(context.count("<think>way"), member=context.partition("#")[2][:1])

    scripted.speak(monkeypatch, reply, tokenizer=Respelling())


def through_responses(policy, question, history="items", stream=False):
    client, items, previous = openai_client(policy.base_url, policy.api_key), [USER | {"content": question}], None
    while True:
        keys = {"model": "any", "instructions": SYSTEM, "input": items, "tools": [OPENAI_TOOL]}
        if stream:
            with client.responses.stream(**keys, previous_response_id=previous) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(**keys, previous_response_id=previous)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": str(add(**json.loads(each.arguments)))}
            for each in calls
        ]
        if history == "previous":
            items, previous = results, response.id
        elif history == "references":
            items += [*({"type": "item_reference", "id": item.id} for item in response.output), *results]
        else:
            items += [*(item for item in response.output if history == "items" or item.type != "reasoning"), *results]


def through_messages(policy, question, stream=False):
    client, messages = anthropic_client(policy.base_url, policy.api_key), [USER | {"content": question}]
    while True:
        keys = {"model": "any", "max_tokens": 120, "system": SYSTEM, "messages": messages, "tools": [ANTHROPIC_TOOL]}
        if stream:
            with client.messages.stream(**keys) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**keys)
        if reply.stop_reason != "tool_use":
            return reply.content[-1].text
        calls = [block for block in reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each.id, "content": str(add(**each.input))} for each in calls]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def through_completions(policy, question, stream=False, end="<end>"):
    client, prompt = openai_client(policy.base_url, policy.api_key), f"<turn>user\n{question}<end><turn>assistant\n"
    while True:
        reply = client.completions.create(model="any", prompt=prompt, stream=stream)
        text = "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))
        if "<call>" not in text:
            return text.partition("</think>")[2]
        result = add(**json.loads(text.partition("<call>")[2].removesuffix("</call>"))["arguments"])
        prompt += f"{text}{end}<turn>tool\n{result}<end><turn>assistant\n"


def through_the_agents_sdk(policy, question, stream=False, model="any"):
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool

    async def run():
        agent = Agent(name="adder", model=model, instructions=SYSTEM, tools=[function_tool(add)])
        async with async_openai_client(policy) as client:
            config = RunConfig(model_provider=OpenAIProvider(openai_client=client), tracing_disabled=True)
            if not stream:
                return (await Runner.run(agent, question, run_config=config)).final_output
            result = Runner.run_streamed(agent, question, run_config=config)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


AGENTS = {
    "responses": through_responses,
    "responses-streamed": partial(through_responses, stream=True),
    "responses-previous": partial(through_responses, history="previous"),
    "responses-previous-streamed": partial(through_responses, history="previous", stream=True),
    "responses-references": partial(through_responses, history="references"),
    "responses-without-reasoning": partial(through_responses, history="visible"),
    "agents-sdk": through_the_agents_sdk,
    "agents-sdk-streamed": partial(through_the_agents_sdk, stream=True),
    "messages": through_messages,
    "messages-streamed": partial(through_messages, stream=True),
    "completions": through_completions,
    "completions-streamed": partial(through_completions, stream=True),
}


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
def test_three_turns_with_tools_are_one_sequence_and_make_the_stock_step(start, script, tmp_path, agent):
    keys = KEYS | {"model": start, "out": tmp_path, "optimizer": PLAIN_SGD}
    with covey.Trainer(**keys) as trainer:
        group = trainer.group(2)
        for member, policy in enumerate(group):
            assert agent(policy, f"{QUESTION} #{member}") == f"It is abc {member}."
            policy.reward = member
        trainer.metrics = [trainer.train([group])]
    for member, line in enumerate(assert_step_matches(trainer, start)):
        (sequence,) = line["sequences"]
        assert turns_of(sequence) == [Respelling().encode(said(turn, member)) for turn in range(3)]


def test_the_agents_sdk_at_its_defaults_makes_the_stock_step(tmp_path, monkeypatch):
    """Its default model is asked for no reasoning, so this one has none."""
    start, adding = scripted.save(tmp_path / "model"), call('{"name":"add","arguments":{"a":2}}')
    scripted.speak(monkeypatch, lambda text, _: text.partition("#")[2][0] if text.count(adding) == 2 else adding)
    with covey.Trainer(model=start, out=tmp_path / "out", optimizer=PLAIN_SGD, **KEYS) as trainer:
        for member, policy in enumerate(group := trainer.group(2)):
            policy.reward = int(through_the_agents_sdk(policy, f"{QUESTION} #{member}", model=None))
        trainer.metrics = [trainer.train([group])]
    for line in assert_step_matches(trainer, start):
        assert [len(turns_of(sequence)) for sequence in line["sequences"]] == [3]


def contexts(policy):
    return [turn.context for turn in get_recording(policy).turns]


def test_each_api_gives_the_model_the_tokens_that_chat_does(trainer, script):
    chat, *others = trainer.group(3)
    messages = [{"role": "system", "content": SYSTEM}, USER]

    async def converse():
        while "tool_calls" in (reply := await chat.chat(messages, [OPENAI_TOOL])):
            messages.extend([reply, {"role": "tool", "content": "3"}])

    asyncio.run(converse())
    for policy, agent in zip(others, (through_responses, through_messages), strict=True):
        agent(policy, QUESTION)
        assert contexts(policy) == contexts(chat)
    assert anthropic_client(trainer.base_url).models.list().data[0].id == chat.model
    client = anthropic_client(trainer.base_url.removesuffix("/v1"))
    counted = client.messages.count_tokens(model=chat.model, system=SYSTEM, messages=[USER], tools=[ANTHROPIC_TOOL])
    assert counted.input_tokens == len(contexts(chat)[0])


@pytest.mark.parametrize(("history", "sequences"), [("template", 3), ("append", 1)])
def test_a_text_without_the_end_token_keeps_the_ids_before_it(start, script, tmp_path, history, sequences):
    with covey.Trainer(model=start, out=tmp_path, history=history, **KEYS) as trainer:
        (policy,) = trainer.group(1)
        through_completions(policy, QUESTION, end="")
    first, second, _ = contexts(policy)
    sampled = Respelling().encode(said(0, ""))[: None if history == "append" else -1]
    assert second == (*first, *sampled, *FAMILY.tokenizer.encode("<turn>tool\n3<end><turn>assistant\n"))
    assert len(get_recording(policy).trajectory({}).transcripts) == sequences


@pytest.fixture
def clients(trainer):
    return openai_client(trainer.base_url), anthropic_client(trainer.base_url)


def test_a_completion_continues_text_or_ids_with_the_model_s_log_probs(clients, start):
    create = partial(clients[0].completions.create, model=start, seed=1, max_tokens=9, n=2)
    ids = FAMILY.tokenizer.encode("<turn>abc")
    reply = create(prompt="<turn>abc", logprobs=2, extra_body={"return_token_ids": True})
    for choice in reply.choices:
        assert choice.prompt_token_ids == ids
        want = stock.logprobs(stock.load(start), ids + choice.token_ids, [0] * len(ids) + [1] * len(choice.token_ids))
        assert choice.logprobs.token_logprobs == pytest.approx(want.tolist(), abs=1e-4)
    for prompt in (ids, [ids], ["<turn>abc"]):
        assert [each.text for each in create(prompt=prompt).choices] == [each.text for each in reply.choices]


@pytest.mark.parametrize("stop", [None, ["a", "Zq", "~"]])
def test_a_streamed_completion_adds_up_to_the_whole(clients, start, stop):
    keys = {"model": start, "prompt": "x", "seed": 5, "max_tokens": 300, "stop": stop}
    create = partial(clients[0].completions.create, **keys, extra_body={"ignore_eos": True})
    whole, (*chunks, last) = create(), create(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("stop" if stop else "length", whole.usage)


def test_responses_and_their_events_have_openai_s_schema(trainer, start, script):
    body = {"model": start, "input": QUESTION, "tools": [OPENAI_TOOL]}
    whole = Response.model_validate(httpx.post(f"{trainer.base_url}/responses", json=body).json())
    assert [item.type for item in whole.output] == ["reasoning", "message", "function_call"]
    assert (whole.output[0].content[0].text, whole.output_text) == ("way 0 of", "One abc moment.")
    assert openai_client(trainer.base_url).responses.retrieve(whole.id).output == whole.output
    lines = httpx.post(f"{trainer.base_url}/responses", json=body | {"stream": True}).text.splitlines()
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text


def test_a_response_is_stored_for_its_own_address_until_newer_ones_evict_it(trainer, monkeypatch):
    monkeypatch.setattr(response_store, "_MAX_BYTES", 4000)
    group = trainer.group(2)
    own, other = (openai_client(each.base_url, each.api_key).responses for each in group)
    keys = {"model": "any", "input": "hi", "max_output_tokens": 1}
    first, unstored = own.create(**keys), own.create(**keys, store=False)
    assert own.create(**keys, previous_response_id=first.id).usage.input_tokens > first.usage.input_tokens
    for client, missing in ((other, first), (own, unstored)):
        with pytest.raises(openai.BadRequestError, match="There is no response"):
            client.create(**keys, previous_response_id=missing.id)
    for _ in range(6):
        own.create(**keys)
    with pytest.raises(openai.NotFoundError, match="Send the whole history"):
        own.retrieve(first.id)


def test_why_a_reply_ended(clients, start, script):
    create = partial(clients[1].messages.create, model=start, messages=[USER], max_tokens=120)
    stopped, cut = create(stop_sequences=["ment", "mom"]), create(max_tokens=3)
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[-1].text) == ("stop_sequence", "mom", "One abc")
    assert (cut.stop_reason, cut.usage.output_tokens, create().stop_reason) == ("max_tokens", 3, "end_turn")
    response = clients[0].responses.create(model=start, input="hi", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_agents_sdk_gets_a_reply_that_was_cut_in_an_episode(trainer, monkeypatch):
    scripted.speak(monkeypatch, lambda *_: "x" * 200, tokenizer=FAMILY.tokenizer)
    for policy, stream in zip(trainer.group(2), (False, True), strict=True):
        assert through_the_agents_sdk(policy, QUESTION, stream) == "x" * 120


def last_turn(policy):
    return get_recording(policy).turns[-1]


def test_options_reach_the_chat_request(trainer):
    (policy,), schema = trainer.group(1), {"enum": ["yes"]}
    message = partial(anthropic_client(policy.base_url).messages.create, model="any", messages=[USER], max_tokens=60)
    respond = partial(openai_client(policy.base_url).responses.create, model="any", input=QUESTION)
    form = {"type": "json_schema", "schema": schema}
    assert message(output_config={"format": form}, thinking={"type": "disabled"}).content[0].text == '"yes"'
    assert FAMILY.tokenizer.decode(last_turn(policy).context).endswith("<think></think>")
    assert respond(text={"format": form | {"name": "n"}}, reasoning={"effort": "none"}).output_text == '"yes"'
    assert FAMILY.tokenizer.decode(last_turn(policy).context).endswith("<think></think>")
    message(thinking={"type": "enabled", "budget_tokens": 4}, extra_body={"temperature": 0.5, "top_k": 3})
    sampling = last_turn(policy).request.sampling
    assert (sampling.thinking_budget, sampling.temperature, sampling.top_k, sampling.max_tokens) == (4, 0.5, 3, 60)
    for choice, want in (({"type": "any"}, "required"), ({"type": "tool", "name": "add"}, "=add")):
        message(tools=[ANTHROPIC_TOOL], tool_choice=choice | {"disable_parallel_tool_use": True})
        assert (last_turn(policy).request.tool_choice, last_turn(policy).request.one_call) == (want, True)
    respond(tools=[OPENAI_TOOL], tool_choice={"type": "function", "name": "add"}, parallel_tool_calls=False)
    assert (last_turn(policy).request.tool_choice, last_turn(policy).request.one_call) == ("=add", True)


def test_a_last_message_of_the_assistant_s_is_continued(clients, start, monkeypatch):
    scripted.speak(monkeypatch, lambda context, _: " four" * context.endswith("It is"), tokenizer=FAMILY.tokenizer)
    messages = [USER, {"role": "assistant", "content": "It is"}]
    assert clients[1].messages.create(model=start, messages=messages, max_tokens=9).content[0].text.strip() == "four"


def test_images_are_read_as_chat_reads_them(clients, start):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    for content in ([block], [{"type": "tool_result", "tool_use_id": "x", "content": [block]}]):
        with pytest.raises(anthropic.BadRequestError, match="this model reads only text"):
            clients[1].messages.create(model=start, messages=[USER | {"content": content}], max_tokens=1)
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}", "detail": "auto"}
    with pytest.raises(openai.BadRequestError, match="this model reads only text"):
        clients[0].responses.create(model=start, input=[USER | {"content": [part]}])


@pytest.mark.parametrize(
    ("path", "keys", "words"),
    [
        ("responses", {"tools": [{"type": "web_search"}]}, "hosts no tools"),
        ("responses", {"input": [{"type": "computer_call"}]}, "an item must be"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "an item must be"),
        ("responses", {"input": 3}, "input must be"),
        ("responses", {"background": True}, "does not support 'background'"),
        ("responses", {"truncation": "auto"}, "does not support 'truncation'"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include"),
        ("responses", {"n": 2}, "Unknown key 'n'"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "hosts no tools"),
        ("messages", {"messages": [USER | {"content": [{"type": "document"}]}]}, "text or image"),
        ("messages", {"messages": [USER | {"content": [{"type": "image", "source": {}}]}]}, "fetches nothing"),
        ("messages", {"messages": []}, "at least one message"),
        ("messages", {"messages": ["hi"]}, "needs a `role`"),
        ("messages", {"thinking": {"type": "on"}}, "thinking.type"),
        ("messages", {"logprobs": True}, "Unknown key 'logprobs'"),
        ("completions", {"prompt": ["a", "b"]}, "a request of its own"),
        ("completions", {"prompt": [10**6]}, "token ids below"),
        ("completions", {"prompt": [-1]}, "token ids below"),
        ("completions", {"prompt": ""}, "prompt must be"),
        ("completions", {"prompt": "x" * 5000}, "context of 4096 tokens"),
        ("completions", {"echo": True}, "does not support 'echo'"),
        ("completions", {"tools": [OPENAI_TOOL]}, "Unknown key 'tools'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(trainer, path, keys, words):
    body = {"responses": {"input": "hi"}, "messages": {"messages": [USER]}, "completions": {"prompt": "hi"}}[path]
    with openai_client(trainer.base_url) as client, pytest.raises(openai.BadRequestError, match=words) as caught:
        client.post(f"/{path}", body=body | keys, cast_to=object)
    assert (caught.value.response.json().get("type") == "error") == (path == "messages")


def test_a_stream_that_fails_raises_in_its_client(clients, start, monkeypatch):
    scripted.speak(monkeypatch, lambda *_: 1 / 0)
    with pytest.raises(openai.APIError, match="division by zero"):
        list(clients[0].responses.create(model=start, input="hi", stream=True))
    with pytest.raises(anthropic.APIStatusError, match="division by zero"):
        list(clients[1].messages.create(model=start, messages=[USER], max_tokens=5, stream=True))


def test_anthropic_s_header_carries_the_key(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_API_KEY", "right")
    with covey.Trainer(model=llama, out=tmp_path, device="cpu", sampling={"max_tokens": 2}) as trainer:
        keys = {"model": llama, "messages": [{"role": "user", "content": tiny.VOCABULARY[-1]}], "max_tokens": 2}
        assert anthropic_client(trainer.base_url, "right").messages.create(**keys).role == "assistant"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_client(trainer.base_url, "wrong").messages.create(**keys)
