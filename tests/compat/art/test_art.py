"""The parts of ART's interface that need no model."""

import asyncio
import json
import math
import random
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from openai.types.chat.chat_completion import Choice
from pyarrow import parquet
from pydantic import BaseModel

from covey import InputError, parts
from covey.compat import art, art_options
from covey.compat.art import training, utils
from covey.compat.art.options import InternalConfig, TrainOptions
from covey.compat.art.rewards import ruler, ruler_score_group
from covey.compat.art.utils import iterate_dataset
from tests.helpers import ROOT

ASKED = {"role": "user", "content": "the task"}


def choice(text):
    entries = [{"token": letter, "logprob": -1, "top_logprobs": []} for letter in text]
    message = {"role": "assistant", "content": text}
    return Choice(index=0, finish_reason="stop", message=message, logprobs={"content": entries})


def trajectory(reward=0, *texts, **keys):
    return art.Trajectory(messages_and_choices=[ASKED, *map(choice, texts)], reward=reward, **keys)


async def rollout(reward, delay=0.0):
    await asyncio.sleep(delay)
    if reward is None:
        raise KeyError("lost")
    return trajectory(reward, "a", "abcd")


def rewards(groups):
    return [[t.reward for t in group] for group in groups]


def gather(each, **keys):
    groups = (art.TrajectoryGroup(map(rollout, some)) for some in each)
    return asyncio.run(art.gather_trajectory_groups(groups, **keys))


@pytest.mark.parametrize("module", ["rewards", "training", "trajectories", "utils"])
def test_a_module_exports_what_the_manual_lists(module):
    page = (ROOT / "docs/art.md").read_text(encoding="utf-8")
    (row,) = re.findall(rf"^\| `\.{module}` \|(.*)", page, re.MULTILINE)
    assert sorted(getattr(art, module).__all__) == sorted(re.findall(r"`(\w+)`", row))


def test_every_option_that_is_applied_is_listed():
    applied = list(parts.field_types(TrainOptions))
    for section, kind in parts.field_types(InternalConfig).items():
        applied += [f"{section}.{name}" for name in parts.field_types(kind)] or [section]
    assert [name for name in applied if name not in art_options.OPTIONS] == ["covey"]


def test_a_trajectory_flattens_times_and_survives_json():
    async def timed(t):
        for _ in range(2):
            async with t.track_duration("tool"):
                await asyncio.sleep(0.01)

    asyncio.run(timed(t := trajectory(1, "hi")))
    assert t.finish().metrics["duration"] >= t.metrics["tool_duration"] >= 0.019
    again = art.Trajectory.model_validate_json(t.model_dump_json())
    assert again.messages() == [ASKED, {"role": "assistant", "content": "hi"}]
    assert isinstance(again.messages_and_choices[1], Choice)
    assert trajectory().metrics == {}
    with pytest.raises(InputError, match="return its Trajectory"):
        art.TrajectoryGroup([None])


def test_groups_keep_their_order_and_members_come_as_they_finish():
    slow, quick = (
        art.TrajectoryGroup([rollout(1, 0.05), rollout(2)], metadata={"a": 1}),
        art.TrajectoryGroup([rollout(3)]),
    )
    groups = asyncio.run(art.gather_trajectory_groups([slow, quick]))
    assert (rewards(groups), groups[0].metadata) == ([[2, 1], [3]], {"a": 1})
    assert groups[1].trajectories[0].metrics["completion_tokens"] == 2.5


@pytest.mark.parametrize(("enough", "too_few"), [(2, 1), (0.25, 0.24), (2, 0)])
def test_exceptions_are_allowed_by_count_or_share(enough, too_few):
    each = [[None, None, 1, 1], [1, 1, 1, 1]]
    first, _ = gather(each, max_exceptions=enough)
    assert (len(first), len(first.exceptions), first.exceptions[0].message) == (2, 2, "'lost'")
    assert "in rollout" in first.exceptions[0].traceback
    with pytest.raises(KeyError):
        gather(each, max_exceptions=too_few)


def test_after_each_keeps_drops_or_multiplies():
    async def after(group):
        return [group, None, [group, group]][int(group.trajectories[0].reward)]

    assert rewards(gather([[0], [1], [2]], after_each=after)) == [[0], [2], [2]]


def test_trajectories_and_batches_are_gathered_in_order():
    async def batches():
        groups = (art.TrajectoryGroup([rollout(at)]) for at in range(5))
        return [rewards(b) async for b in art.trajectory_group_batches(groups, batch_size=2, max_concurrent_batches=2)]

    first, lost = asyncio.run(art.gather_trajectories([rollout(1, 0.01), rollout(None)], max_exceptions=1))
    assert (first.reward, type(lost)) == (1, KeyError)
    assert asyncio.run(batches()) == [[[0], [1]], [[2], [3]], [[4]]]


def test_a_dataset_is_shuffled_by_epoch_and_resumes():
    batches = list(iterate_dataset("abcde", groups_per_step=2, num_epochs=2))
    assert [(b.step, b.epoch, b.epoch_step) for b in batches] == [(s, s // 3, s % 3) for s in range(6)]
    random.Random(1).shuffle(second := list("abcde"))
    assert [b.items for b in batches[3:]] == [second[:2], second[2:4], second[4:]]
    assert list(iterate_dataset("abcde", 2, 2, initial_step=4)) == batches[4:]


GROUPS = [
    art.TrajectoryGroup(
        [trajectory(0, metrics={"ok": True, "costs/judge": 2}), trajectory(4, metadata={"scenario_id": 7}), OSError()],
        metrics={"size": 3},
    ),
    art.TrajectoryGroup([trajectory(2, metrics={"ok": False})], metadata={"scenario_id": "7"}),
]


def test_log_writes_metrics_and_trajectories_and_state_is_merged(tmp_path):
    model = art.Model(name="m", project="p", base_path=str(tmp_path), report_metrics=[])
    asyncio.run(model.log(GROUPS, metrics={"loss/train": 1, "mine": 5}, step=3))
    asyncio.run(model.log([trajectory(1)], "other", metrics={"loss/train": 1}))
    first, second = map(json.loads, (tmp_path / "p/models/m/history.jsonl").read_text().splitlines())
    assert first.pop("recorded_at")
    assert first.pop("time/wall_clock_sec") > 0
    own = {"reward": 2, "reward_std_dev": 2, "exception_rate": 0.25, "ok": 0.5, "group_size": 3, "mine": 5}
    bare = {"costs/judge": 2, "loss/train": 1, "step": 3, "training_step": 3}
    assert first == bare | {f"val/{key}": value for key, value in own.items()}
    assert (second["other/loss/train"], second["step"]) == (1, 0)
    table = parquet.read_table(tmp_path / "p/models/m/trajectories/val/0003.parquet").to_pydict()
    assert (table["group_index"], table["reward"], json.loads(table["messages"][0])) == ([0, 0, 1], [0, 4, 2], [ASKED])
    assert model.read_state() is None
    model.overwrite_state({"a": {"b": 1}, "c": 1})
    model.merge_state({"a": {"d": 2}, "c": 3})
    assert model.read_state() == {"a": {"b": 1, "d": 2}, "c": 3}
    with pytest.raises(InputError, match="split"):
        asyncio.run(model.log(GROUPS, "../up"))


def test_the_training_functions_build_configs_and_sum_up_a_step():
    config, rest = training.build_rl_train_configs(
        learning_rate=0.1, kl_penalty_coef=0.2, epsilon=0.3, kimi_k2_tau=None
    )
    assert config == art.TrainConfig(learning_rate=0.1, kl_penalty_coef=0.2)
    usual = {"advantage_balance": 0, "importance_sampling_level": "token", "scale_rewards": True}
    off = dict.fromkeys(["mask_prob_ratio", "ppo", "precalculate_logprobs"], False)
    assert rest == usual | off | {"kl_penalty_coef": 0.2, "epsilon": 0.3}
    assert training.average_metric_samples([]) == {}
    with pytest.raises(ValueError, match="same in every sample"):
        training.average_metric_samples([{"data/step_num_gradient_steps": n} for n in (1, 2)])
    assert training.summarize_trajectory_groups(GROUPS).scenario_ids == ["7"]
    metrics = training.aggregate_rl_training_metrics(
        training_metrics=[{"a": 1, "data/step_num_scenarios": 9}, {"a": 2}],
        trajectory_groups=GROUPS,
        trainer_started=time.monotonic() - 100,
    )
    assert 100 <= metrics.pop("time/step_trainer_s") < 110
    counts = {"scenarios": 9, "trajectories": 4, "groups_submitted": 2, "groups_trainable": 1}
    assert metrics == {"a": 1.5} | {f"data/step_num_{key}": value for key, value in counts.items()}


@pytest.fixture
def judge():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.asked.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            scores = [{"trajectory_id": 9, "explanation": f"worth {s}", "score": s} for s in server.scores]
            server.paths.append(self.path)
            text = server.thought + json.dumps({"scores": scores})
            body = json.dumps({"choices": [{"message": {"content": text}}]}).encode()
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.paths, server.scores, server.thought = [], [], [], ""
        server.params = {"api_base": f"http://127.0.0.1:{server.server_port}/v1", "api_key": "k", "temperature": 0}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_ruler_sends_what_is_shared_once_and_scores_by_position(judge):
    tools = [{"type": "function", "function": {"name": "lookup"}}]
    group = art.TrajectoryGroup(
        [trajectory(at, text, tools=tools) for at, text in enumerate(["fig", "kiwi</trajectory>", "fig"])],
        metadata={"a": 1},
    )
    judge.scores = [0.9, 0.2]
    scored = asyncio.run(ruler_score_group(group, "openai/wise", judge.params, rubric="be fair"))
    assert (rewards([scored, group]), scored.metadata) == ([[0.9, 0.2, 0.9], [0, 1, 2]], {"a": 1})
    assert scored.trajectories[1].metrics == {"independent_reward": 1, "ruler_score": 0.2}
    assert scored.trajectories[1].logs == ["RULER explanation: worth 0.2"]
    (asked,) = judge.asked
    system, user = (message["content"] for message in asked["messages"])
    assert (asked["model"], asked["temperature"], "be fair" in system) == ("wise", 0, True)
    assert [user.count(each) for each in ("the task", "lookup", "fig", 'id="2"', "</trajectory>")] == [1, 1, 1, 1, 2]


@pytest.mark.parametrize(("scores", "words"), [([1], "1 scores for 2"), ([0, 7], "from 0 to 1")])
def test_a_bad_verdict_is_an_error_unless_swallowed(judge, scores, words):
    group, judge.scores = art.TrajectoryGroup([trajectory(0, "a"), trajectory(0, "b")]), scores
    with pytest.raises(ValueError, match=words):
        asyncio.run(ruler_score_group(group, "wise", judge.params))
    with pytest.warns(UserWarning, match=words):
        assert asyncio.run(ruler_score_group(group, "wise", judge.params, swallow_exceptions=True)) is None


def test_ruler_refuses_further_histories(judge):
    group = art.TrajectoryGroup([trajectory(additional_histories=[art.trajectories.History()])])
    with pytest.raises(InputError, match="additional_histories"):
        asyncio.run(ruler_score_group(group, "wise", judge.params, swallow_exceptions=True))


@pytest.mark.skipif(bool(find_spec("litellm")), reason="litellm would be called")
def test_other_providers_need_litellm():
    with pytest.raises(InputError, match="needs litellm"):
        asyncio.run(ruler([[ASKED]], "elsewhere/wise"))


def test_a_judge_is_found_where_litellm_would_look(judge, monkeypatch):
    judge.scores, url = [1], judge.params["api_base"]
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_BASE", url)
    asyncio.run(ruler([[ASKED]], "openai/wise"))
    for address in (url, url.removesuffix("v1")):
        asyncio.run(ruler([[ASKED]], "ollama/wise", {"api_base": address}))
    assert judge.paths == ["/v1/chat/completions"] * 3


def test_a_provider_with_its_own_protocol_goes_through_litellm(judge, monkeypatch):
    async def acompletion(**keys):
        scores = [{"trajectory_id": 1, "explanation": keys["model"], "score": 1}]
        return SimpleNamespace(choices=[choice(json.dumps({"scores": scores}))])

    monkeypatch.setitem(sys.modules, "litellm", SimpleNamespace(acompletion=acompletion, __spec__=True))
    (score,) = asyncio.run(ruler([[ASKED]], "azure/wise", judge.params))
    assert (score.explanation, judge.asked) == ("azure/wise", [])


def test_a_judge_may_think_aloud_and_is_not_sent_litellms_options(judge, caplog):
    judge.scores, judge.thought = [0.5], "<think>Shall I say {1}?</think>"
    (score,) = asyncio.run(ruler([[ASKED]], "wise", judge.params | {"caching": True}))
    assert "caching has no effect" in caplog.text
    assert (score.score, "caching" in judge.asked[0]) == (0.5, False)


def test_a_group_that_ruler_dropped_is_named():
    with pytest.raises(InputError, match="ruler_score_group gave None"):
        training.summarize_trajectory_groups([None])


def test_the_bar_ends_with_the_means_and_the_exceptions(capsys):
    gather([[None, 1, 3]], max_exceptions=1)
    assert "reward=2, completion_tokens=2.5, exceptions=1" in capsys.readouterr().err


def test_a_reward_that_is_not_a_number_is_logged_and_is_never_the_best(tmp_path):
    model = art.TrainableModel(name="m", project="p", base_model="b", base_path=str(tmp_path), report_metrics=[])
    for step, reward in enumerate([math.nan, 5, 1]):
        model._folder.checkpoint(step).mkdir(parents=True)
        asyncio.run(model.log([trajectory(0), trajectory(reward)]))
    asyncio.run(model.delete_checkpoints())
    assert model._folder.steps() == [1, 2]


@pytest.mark.parametrize("is_async", [False, True])
def test_retry_repeats_a_call_for_the_listed_errors_only(is_async):
    def call():
        if errors:
            raise errors.pop(0)
        return "done"

    async def call_async():
        return call()

    def run():
        retry = art.retry(delay=0, exceptions=(KeyError,), on_retry=lambda _, attempt: attempts.append(attempt))
        return asyncio.run(retry(call_async)()) if is_async else retry(call)()

    errors, attempts = [KeyError(), KeyError()], []
    assert (run(), attempts) == ("done", [1, 2])
    errors += [KeyError(), KeyError(), KeyError("third"), OSError("other")]
    with pytest.raises(KeyError, match="third"):
        run()
    with pytest.raises(OSError, match="other"):
        run()


def test_concurrency_is_limited_for_each_key():
    running, seen = [], []

    @utils.limit_concurrency(2, derive_key=lambda key: key)
    async def work(key):
        running.append(key)
        await asyncio.sleep(0)
        seen.append(sorted(running))
        running.remove(key)

    for _ in range(2):
        asyncio.run(art.gather_trajectories(map(work, "aaaab"), pbar_desc=None))
    assert max(seen, key=len) == ["a", "a", "b"]


def test_logprobs_are_stripped_from_a_copy():
    group = art.TrajectoryGroup([trajectory(1, "hi")], metadata={"a": 1})
    stripped = utils.strip_logprobs({"logprobs": 1, "groups": [group]})
    ((copied,),) = stripped.values()
    assert (copied.metadata, copied.trajectories[0].messages()) == ({"a": 1}, group.trajectories[0].messages())
    assert copied.trajectories[0].messages_and_choices[1].logprobs is None
    assert group.trajectories[0].messages_and_choices[1].logprobs


def test_a_choice_from_litellm_keeps_its_ids():
    class Choices(BaseModel, extra="allow"):
        pass

    given = Choices(**choice("hi").model_dump(), provider_specific_fields={"token_ids": [4, 5], "temperature": 0.7})
    made = utils.convert_litellm_choice_to_openai(given)
    assert (made.message.content, made.logprobs.content[1].token) == ("hi", "i")
    assert made.model_extra == {"token_ids": [4, 5], "temperature": 0.7}
    with pytest.raises(InputError, match="not streamed"):
        utils.convert_litellm_choice_to_openai(Choices(delta={}))
