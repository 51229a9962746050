"""ms-swift's multi-turn schedulers and gym environments."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from covey import InputError
from tests.helpers import scripted, tiny
from tests.helpers.sgd_step import PLAIN_SGD, assert_step_matches
from tests.helpers.swift_plugins import RUNTIME, plugin, reward

SOURCE = """
import swift
swift.seen = seen = []

class Again(MultiTurnScheduler):
    def check_finished(self, request, choice, turn):
        return turn == 3
    def step(self, request, choice, turn):
        request.messages.append({"role": "user", "content": request.data_dict.get("solution", "none")})
        return {"infer_request": request, "rollout_infos": {f"after{turn}": request.uuid}}

class Masking(Again):
    def step(self, request, choice, turn):
        ids = choice.token_ids
        masked = {"response_token_ids": ids, "response_loss_mask": [at % 2 for at in range(len(ids))]}
        return super().step(request, choice, turn) | (masked if turn == 1 else {})

class Tool(Again):
    bit = 0
    def step(self, request, choice, turn):
        added = self.infer_engine.default_template.tokenizer.encode(" ok ", add_special_tokens=False)
        request.messages[-1]["content"] += " ok "
        mask = [1] * len(choice.token_ids) + [self.bit] * len(added)
        choice.token_ids.extend(added)
        return {"infer_request": request, "response_token_ids": choice.token_ids, "response_loss_mask": mask}

class Forging(Tool):
    bit = 1

class Texting(Again):
    def step(self, request, choice, turn):
        request.messages[-1]["content"] += " ok "
        return {"infer_request": request}

class Encoding(Again):
    def step(self, request, choice, turn):
        ids = [i for letter in choice.message.content for i in self.tokenizer.encode(letter)]
        return super().step(request, choice, turn) | {"response_token_ids": ids, "response_loss_mask": [1] * len(ids)}

class Own(MultiTurnScheduler):
    async def run(self, request, config, **kwargs):
        await self.infer_engine.infer_async(RolloutInferRequest([{"role": "user", "content": "aside"}]), config)
        response = await self.infer_engine.infer_async(request, config, **kwargs)
        ids = response.choices[0].token_ids
        request.messages.append({"role": "assistant", "content": response.choices[0].message.content})
        mask = [0] + [1] * (len(ids) - 1)
        trained = {"response_token_ids": ids, "response_loss_mask": mask}
        return RolloutOutput(response=response, messages=request.messages, **trained)

class Resuming(MultiTurnScheduler):
    async def run(self, request, config):
        first = (await self.infer_engine.infer_async(request, config)).choices[0]
        request.messages.append({"role": "assistant", "content": first.message.content + " ok "})
        response = await self.infer_engine.infer_async(request, config)
        request.messages[-1]["content"] += response.choices[0].message.content
        pieces = first.token_ids[:-1], self.tokenizer.encode(" ok "), response.choices[0].token_ids
        mask = [bit for bit, piece in zip((1, 0, 1), pieces) for _ in piece]
        ids = sum(pieces, [])
        trained = {"response_token_ids": ids, "response_loss_mask": mask}
        return RolloutOutput(response=response, messages=request.messages, **trained)

class Calling(Again):
    def step(self, request, choice, turn):
        request.messages.append({"role": "tool", "content": choice.message.tool_calls[0].function.arguments})
        return {"infer_request": request}

class Counting(Env):
    pay = 1
    async def reset(self, config):
        return "go", {}, "rules"
    async def step(self, action):
        return "more", self.pay * self.env_config.get("times", 1), False, {}
    async def close(self):
        seen.append("closed")

class Rich(Counting):
    pay = 10

class Latest(ContextManager):
    def manage_context(self, history, trajectory_id):
        return history[-1:]

class Seeing(ORM):
    def __call__(self, completions, **kwargs):
        seen.append(kwargs | {"completions": completions})
        return [at % 3 for at in range(len(completions))]

multi_turns.update(again=Again, masking=Masking, tool=Tool, forging=Forging, texting=Texting)
multi_turns.update(own=Own, encoding=Encoding, resuming=Resuming, calling=Calling)
envs.update(counting=Counting, rich=Rich)
context_managers["latest"] = Latest
orms["seeing"] = Seeing
"""
ROW = {"prompt": [{"role": "user", "content": "q"}], "solution": "4"}


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return scripted.save(tmp_path_factory.mktemp("speaker"))


@pytest.fixture
def play(train, speaker, tmp_path, monkeypatch):
    """Gives the result, with the first rollout as `line`, and its sequences as `shown` with trained text in []."""
    file, tokenizer = plugin(tmp_path, SOURCE), tiny.byte_tokenizer()

    def marked(sequence):
        pairs = zip(sequence["tokens"], sequence["mask"], strict=True)
        return "".join(f"[{tokenizer.decode(t)}]" if m else tokenizer.decode(t) for t, m in pairs).replace("][", "")

    def run(key, says=lambda text, key: "xy", row=ROW, keys=None, **episode):
        if says:
            scripted.speak(monkeypatch, says)
        usual = {"model": speaker, "data": [row], "prompts_per_step": 1, "group_size": 2, "optimizer": PLAIN_SGD}
        usual |= {"rewards": [reward("seeing", file)], "sampling": {"max_tokens": 40 if says else 5}}
        episode |= {"use": f"{RUNTIME}.Scheduler", "key": key, "plugins": [file], "tokenizer": speaker}
        result = train(episode=episode, **usual | (keys or {}))
        line, seen = tiny.lines(result.out / "rollouts.jsonl")[0], sys.modules["swift"].seen
        shown = list(map(marked, line["sequences"]))
        return SimpleNamespace(result=result, line=line, shown=shown, seen=seen, given=seen[-1])

    return run


def test_the_hooks_drive_the_turns_and_rewards_get_what_they_left(play, capsys):
    run = play("again")
    assert run.shown == ["<s>u:q<end>a:[xy<end>]u:4<end>a:[xy<end>]u:4<end>a:[xy<end>]"]
    given, uuid = run.given, run.given["request_id"][0]
    assert given["rollout_infos"][0] == {"num_turns": 3, "after1": uuid, "after2": uuid}
    assert given["response_token_ids"][0] == [[*tiny.byte_tokenizer().encode("xy"), tiny.TURN_END]] * 3
    assert (given["completions"], given["finish_reason"], len(given["messages"][0])) == (["xy"] * 2, ["stop"] * 2, 6)
    assert [rows[0]["solution"] for rows in given["trajectory_inputs"].values()] == ["4", "4"]
    assert list(run.line["rewards"]) == ["Seeing"]
    assert "missing" not in capsys.readouterr().out


def test_max_turns_pass_dataset_and_last_round(play):
    run = play("again", max_turns=2, pass_dataset=False, last_round=True)
    assert run.shown == ["<s>u:q<end>a:xy<end>u:none<end>a:[xy<end>]"]


def test_a_returned_mask_wins_over_last_round(play):
    assert play("masking", last_round=True).shown == ["<s>u:q<end>a:x[y]<end>u:4<end>a:xy<end>u:4<end>a:[xy<end>]"]


@pytest.mark.parametrize("key", ["masking", "tool"])
def test_a_step_on_the_models_own_samples_is_the_stock_step(play, speaker, key):
    run = play(key, says=None, keys={"group_size": 6})
    assert_step_matches(run.result, speaker)
    assert run.result.metrics[0]["sampler_gap"] < 1e-5


@pytest.mark.parametrize("key", ["tool", "texting"])
def test_a_continued_message_extends_its_ids_without_the_end_token(play, key):
    run = play(key, says=lambda text, _: "12" if "ok" in text else "xy", max_turns=2)
    assert run.shown == ["<s>u:q<end>a:[xy<end>]", "<s>u:q<end>a:xy ok [12<end>]"]
    assert run.given["completions"][0] == run.line["completion"] == "xy ok 12"


def test_loss_on_ids_that_were_not_sampled_is_refused_unless_they_spell_the_sample(play):
    with pytest.raises(InputError, match="trains on ' ok ', which the model did not sample"):
        play("forging")
    run = play("encoding", says=lambda *_: "xabc", max_turns=2)
    assert run.shown == ["<s>u:q<end>a:[xabc<end>]u:4<end>a:[xabc<end>]"]
    assert sum(run.line["sequences"][0]["mask"]) == 6  # `abc` is one token


def test_a_schedulers_own_run_trains_only_what_it_returns(play):
    run = play("own", says=lambda text, _: "zz" if "aside" in text else "xy")
    assert run.shown == ["<s>u:q<end>a:x[y<end>]"]
    assert play("resuming").shown == ["<s>u:q<end>a:[xy] ok [xy<end>]"]


def test_tool_calls_are_read_and_stay_in_the_text(play):
    call = '<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>'
    row = ROW | {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]}
    run = play("calling", lambda *_: call, row, {"sampling": {"max_tokens": 80}}, max_turns=2)
    assert (len(run.shown), run.shown[0].count(f"[{call}<end>]")) == (1, 2)
    assert run.given["messages"][0][1:3] == [
        {"role": "assistant", "content": call},
        {"role": "tool", "content": '{"n": 1}'},
    ]


def test_a_gym_episode_pays_its_total_and_is_closed_at_max_turns(play):
    gym = {"gym_env": "counting", "max_turns": 2, "use_gym_env": True, "name": "gym_reward"}
    run = play("gym_scheduler", row={"env_config": {"times": 2}}, **gym)
    assert run.shown == ["<s>s:rules<end>u:go<end>a:[xy<end>]u:more<end>a:[xy<end>]"]
    assert run.line["rewards"]["gym_reward"] == 4
    assert run.given["rollout_infos"][0] == {
        "num_turns": 2,
        "total_reward": 4,
        "step_rewards": [2, 2],
        "gym_done": False,
    }
    assert run.seen.count("closed") == 2


def test_a_row_chooses_its_environment_and_a_limit_keeps_the_total(play):
    row = {"env_config": {"name": "rich"}, "ctx_config": {"name": "latest"}}
    gym = {"gym_env": "counting", "use_gym_env": True, "name": "gym_reward"}
    run = play("gym_scheduler", row=row, keys={"limits": {"turns": 2}}, **gym)
    assert run.shown == ["<s>u:go<end>a:[xy<end>]", "<s>u:more<end>a:[xy<end>]"]
    assert (run.line["rewards"]["gym_reward"], run.line["finish"], run.line["completion"]) == (20, "turns", "xy")


def test_mistakes_are_found_before_the_weights_load(play, no_weights):
    for key, episode, message in [
        ("agin", {}, "Did you mean 'again'"),
        ("gym_scheduler", {"gym_env": "countin"}, "Did you mean 'counting'"),
        ("gym_scheduler", {}, "no environment is named"),
        ("math_tip_trick", {"pass_dataset": False}, "reads the column 'solution'"),
    ]:
        with pytest.raises(InputError, match=message):
            play(key, **episode)


def test_the_tips_schedulers_give_a_wrong_answer_another_turn(play):
    def says(text, _):
        return "<answer>4</answer>" if "mistake" in text else "so</think><answer>5</answer>"

    assert play("math_tip_trick", says).shown == [
        "<s>u:q<end>a:[so]Wait, I think I made a mistake,[<answer>4</answer><end>]"
    ]
    run = play("thinking_tips_scheduler", says, last_round=True)
    assert run.shown[0] == "<s>u:q<end>a:[so</think><answer>5</answer><end>]"
    assert run.shown[1].startswith("<s>u:q<end>a:<answer>5</answer><end>u:That answer is wrong.")
    assert [len(rows) for rows in run.given["trajectory_inputs"].values()] == [2, 2]
    run = play("gym_scheduler", says, {"problem": "q", "solution": "4"}, gym_env="math_env")
    assert run.given["rollout_infos"][0]["step_rewards"] == [0, 1]


def test_openenv_gets_parsed_actions(play, monkeypatch):
    calls = []

    class Client:
        def __init__(self, base_url):
            calls.append(base_url)

        def sync(self):
            return self

        __enter__ = sync

        def __exit__(self, *_):
            calls.append("closed")

        def reset(self, level):
            return SimpleNamespace(observation={"level": level})

        def step(self, action):
            return SimpleNamespace(observation={}, reward=action["n"], done=True)

    monkeypatch.setitem(sys.modules, name := "openenv.core.generic_client", module := ModuleType(name))
    module.GenericEnvClient = Client
    row = {"env_config": {"base_url": "there", "reset_kwargs": {"level": 2}, "system_message": "s"}}
    run = play("openenv_scheduler", lambda *_: '```json\n{"n": 7}\n```', row, use_gym_env=True, name="gym_reward")
    assert run.shown[0].startswith('<s>s:s<end>u:{"level": 2}<end>a:[```')
    assert (run.line["rewards"]["gym_reward"], sorted(calls)) == (7, ["closed", "closed", "there", "there"])
