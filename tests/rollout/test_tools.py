"""Tools and environments."""

import enum
import json
import threading
import time
from functools import partial
from typing import ClassVar, Literal

import pytest

import covey
from covey import InputError, UserCodeError
from covey.chat.tool_schemas import tool_schema, validate_arguments
from tests.helpers import ROOT, scripted, tiny
from tests.helpers.agents import add, call, turns_of
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches, rollouts

NATIVE = (
    "{% if tools %}s:{{ tools | tojson }}<end>{% endif %}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
KEYS = {"prompts_per_step": 1, "optimizer": PLAIN_SGD, "sampling": {"max_tokens": 200}, "rewards": [tiny.ids]}


async def shout(text: str, times: int) -> str:
    return text.upper() * times


@pytest.mark.parametrize(("template", "tag"), [(tiny.TEMPLATE, "tool_call"), (NATIVE, "call")])
def test_calls_are_run_and_their_own_spelling_is_kept(train, tmp_path, monkeypatch, template, tag):
    def reply(context, key):
        first = call(f'{{"name":"add",  "arguments":{{"a":"{key[3]}"}}}}', tag)
        second = call('{"name": "shout", "arguments": {"text": "hi", "times": 2}}', tag)
        return "done" if "HIHI" in context else f"Let me see. {first}{second}"

    scripted.speak(monkeypatch, reply)
    result = train(model=(start := scripted.save(tmp_path / "start", template)), tools=[add, shout], **KEYS)
    for member, line in enumerate(assert_step_matches(result, start)):
        assert [m["content"] for m in line["messages"][2:]] == ["Let me see.", str(member + 1), "HIHI", "done"]
        (sequence,), decode = line["sequences"], tiny.byte_tokenizer().decode
        assert list(map(decode, turns_of(sequence))) == [reply("", [member] * 4) + "<end>", "done<end>"]
        assert ("<end>t:HIHI<end>a:" if tag == "call" else ">HIHI</tool_response><end>a:") in decode(sequence["tokens"])
    assert (result.metrics[0]["tools/call_frequency"], result.metrics[0]["tools/failure_frequency"]) == (2, 0)
    assert result.metrics[0]["sampler_gap"] < 1e-5


def test_bad_calls_go_back_to_the_model(train, tmp_path, monkeypatch):
    def divide(a: int) -> float:
        return 1 / a

    firsts = [
        call(""),
        '<tool_call>{"name": "add", "argu',
        call('{"name": "sub", "arguments": {}}'),
        call('{"name": "add", "arguments": {"a": "one", "c": 1}}'),
        call('{"name": "divide", "arguments": {"a": 0}}'),
        call('{"name": "add", "arguments": {"a": 1}}'),  # for ever
        call('{"name": "shout", "arguments": {"text": "x", "times": 100000000}}'),
        "no call",
    ]
    scripted.speak(monkeypatch, lambda context, key: "sorry" if "Error" in context else firsts[key[3]])
    keys = {"tools": [add, divide, shout], "group_size": 8, "limits": {"turns": 3}, "log_rollouts": "tokens"}
    result = train(model=(start := scripted.save(tmp_path / "start")), **KEYS | keys)
    lines = assert_step_matches(result, start)
    assert [line["finish"] for line in lines] == ["stop"] * 5 + ["turns", "tokens", "stop"]
    for line, words in zip(lines, ["Error", "Error", "add, divide, shout", "a: Input should", "by zero"], strict=False):
        assert words in line["messages"][3]["content"]
        assert line["completion"] == "sorry"
    assert all(line["rewards"]["ids"] > 0 and len(line["sequences"]) == 1 for line in lines)
    assert (result.out / "rollouts.jsonl").stat().st_size < 1e6
    assert result.metrics[0]["tools/failure_frequency"] == 5 / 9


def test_schemas_come_from_signatures():
    class Unit(enum.Enum):
        cm = "cm"

    def measure(key, schema: list[int], unit: Unit = Unit.cm, side: Literal["l", "r"] | None = None):
        """Measures
        things.

        Args:
            schema (list): The sizes,
                in order.
        """

    function = tool_schema(partial(measure, key=1))["function"]
    assert (function["name"], function["description"]) == ("measure", "Measures\nthings.")
    assert function["parameters"]["required"] == ["schema"]
    sizes = {"type": "array", "items": {"type": "integer"}, "description": "The sizes, in order."}
    assert function["parameters"]["properties"]["schema"] == sizes
    assert validate_arguments(measure, {"key": 1, "schema": ["2"], "unit": "cm"}) == {
        "key": 1,
        "schema": [2],
        "unit": Unit.cm,
    }

    def odd(thread: threading.Thread): ...

    with pytest.raises(InputError, match="odd cannot be described"):
        tool_schema(odd)


class Counting:
    closed: ClassVar = []

    def __init__(self, each=1.0):
        self.each, self.thread = each, threading.get_ident()

    def reset(self, turns, seed):
        self.left, self.turns = turns, turns
        return f"count {'x' * (seed % 5)}", {}

    def step(self, action):
        assert threading.get_ident() == self.thread
        time.sleep(600 * (self.turns == 0))
        self.left -= 1
        return "more", self.each * len(action) / self.turns, self.left == 0, False, {}

    def close(self):
        self.closed.append(self.turns)


class Brief:
    async def reset(self):
        return [{"role": "user", "content": "say"}]

    async def step(self, action):
        return None, len(action), True


@pytest.fixture
def closed():
    Counting.closed.clear()
    return Counting.closed


def test_environments_are_chosen_per_row_and_their_totals_are_rewards(train, llama, closed):
    rows = [{"environment": "long", "turns": 3}, {"environment": "Brief", "prompt": "well"}]
    environments = [{"use": Counting, "name": "long", "each": 3}, Brief]
    keys = {"prompts_per_step": 2, "shuffle": False, "rewards": [], "optimizer": PLAIN_SGD}
    lines = assert_step_matches(train(data=rows, environment=environments, **keys), llama)
    for line in lines:
        said = sum(len(m["content"]) for m in line["messages"] if m["role"] == "assistant")
        assert line["rewards"] == [{"long": said, "Brief": None}, {"long": None, "Brief": said}][line["group"]]
    assert [len(turns_of(line["sequences"][0])) for line in lines] == [3] * 4 + [1] * 4
    assert len({line["messages"][0]["content"] for line in lines[:4]}) == 1
    assert closed == [3] * 4


def test_close_is_called_after_a_limit_a_hang_or_a_failure(train, closed):
    keys = {"environment": Counting, "group_size": 2, "shuffle": False, "prompts_per_step": 2}
    result = train(**keys, data=[{"turns": 9}, {"turns": 0}], limits={"turns": 2, "seconds": 1})
    assert [line["finish"] for line in rollouts(result)] == ["turns", "turns", "time", "time"]
    assert rollouts(result)[0]["rewards"]["Counting"] > 0
    assert sorted(closed) == [0, 0, 9, 9]
    closed.clear()
    stopping = {"environment": {"use": Counting, "on_error": "stop"}}
    with pytest.raises(UserCodeError, match="TypeError"):
        train(**keys | stopping, data=[{"turns": 0}, {"turns": "x"}])
    assert sorted(closed, key=str) == [0, 0, "x", "x"]


def test_reset_takes_a_table_s_cells_as_a_reward_does(train, closed):
    class Typed(Counting):
        def reset(self, most_turns: int):
            return super().reset(most_turns, 0)

    train(environment=Typed, data=[{"Most turns": "2"}], group_size=2, prompts_per_step=1)
    assert closed == [2, 2]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"environment": Counting}, "reset takes 'turns', which is no column"),
        ({"environment": [Counting, Brief]}, "row's `environment` is None"),
        ({"environment": {"use": Counting, "eac": 1}}, "cannot be made from these keys"),
        ({"tools": [add], "data": [{"prompt": "x", "tools": [{"name": "sub"}]}]}, "`tools` of its own"),
        ({"tools": [add, add]}, "same name"),
        ({"tools": [add], "rewards": []}, "'rewards' is required"),
    ],
)
def test_bad_tool_and_environment_settings_are_refused(train, no_weights, keys, words):
    with pytest.raises(InputError, match=words):
        train(**keys)


LIBRARIES = [pytest.param(name, marks=pytest.mark.slow) for name in ("mcp", "openenv", "verifiers")]


@pytest.mark.parametrize("name", ["agent", "guess", "tools", *LIBRARIES])
def test_the_examples_run(tmp_path, name):
    file = ROOT / "examples" / name / "run.yaml"
    keys = {"steps": 1, "group_size": 2, "data": {"holdout": 2}, "reward_workers": 0, "device": "cpu"}
    result = covey.train(file, model=scripted.save(tmp_path / "start"), out=tmp_path / "out", **keys)
    assert result.metrics[1]["num_turns"] >= 1


def test_check_eval_and_data_take_episodes(covey):
    (covey.folder / "bare.csv").write_text("turns\n2\n")
    (covey.folder / "game.py").write_text(
        "class Game:\n    def reset(self, turns): return turns\n    def step(self, action): return 'no', 1, False\n"
    )
    text = (covey.folder / "run.yaml").read_text().replace("rows.jsonl", "bare.csv")
    (covey.folder / "run.yaml").write_text(
        f"{text}environment: game.py:Game\nlimits: {{turns: 2}}\nreward_workers: 0\n"
    )
    assert "2 turn(s), ended by 'turns'" in covey("check", "run.yaml")[1]
    assert json.loads(covey("eval", "run.yaml")[1])["eval_rewards/Game/mean"] == 2
    assert json.loads(covey("data", "run.yaml")[1]) == {"prompt": [], "turns": "2"}
