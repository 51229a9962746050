"""ms-swift's reward classes and reward-model plugins, in files written for ms-swift."""

import os
import sys
from types import ModuleType

import pytest

from covey import InputError
from covey.compat.reader import OptionReader
from covey.compat.swift.options import OPTIONS
from covey.compat.swift.translate_rewards import rewards_and_episode
from tests.helpers import scripted, tiny
from tests.helpers.reward_checks import CHAT, classifier, load, score
from tests.helpers.swift_plugins import RUNTIME, plugin, reward

REWARDS = """
import os, threading

class Scaled(ORM):
    def __call__(self, completions, want, messages, trainer_state, **kwargs):
        assert [m[-1]["content"] for m in messages] == completions and "prompts" not in kwargs
        assert (trainer_state.global_step, trainer_state.max_steps) == (0, 1)
        assert len(set(kwargs["prompt_id"])) == 3 and len(set(kwargs["request_id"])) == 12
        assert kwargs["is_truncated"] == [reason == "length" for reason in kwargs["finish_reason"]]
        pairs = zip(kwargs["response_token_ids"], kwargs["is_truncated"])
        return [self.args.beta * len(ids) + cut for ids, cut in pairs]

class Old(ORM):
    def __init__(self, tokenizer, beta=0, other=1):
        self.value = len(tokenizer) + beta + other
    def __call__(self, completions):
        return [self.value] * len(completions)

class Where(AsyncORM):
    def __init__(self):
        self.lock = threading.Lock()
    async def __call__(self, completions, **kwargs):
        from swift.rewards import orms
        import neighbour, sys
        return [neighbour.SIGN * os.getpid() * ("where" in orms) * ("torch" not in sys.modules)] * len(completions)

class Needy(ORM):
    def __call__(self, completions, target, **kwargs): ...

orms.update(scaled=Scaled, old=Old, where=Where, needy=Needy)
"""
MODELS = """
class Negated(DefaultRMPlugin):
    def __call__(self, inputs, **kwargs):
        batch = to_device(self.template.data_collator([self.template.encode(row) for row in inputs]), self.model.device)
        return self.model(**batch).logits[:, 0] * inputs[0]["sign"]

class Asking:
    def __init__(self, model, template):
        self.engine = PtEngine.from_model_template(model, template, max_batch_size=0)
    def __call__(self, inputs, **kwargs):
        asked = [{"messages": [{"role": "user", "content": row["messages"][-1]["content"]}]} for row in inputs]
        results = self.engine.infer(asked, RequestConfig(max_tokens=3, temperature=0), use_tqdm=False)
        return [len(result.choices[0].message.content) for result in results]

class Judging(ORM):
    def __init__(self, model):
        self.engine = TransformersEngine(model)
    def __call__(self, completions, messages, **kwargs):
        return Asking.__call__(self, [{"messages": each} for each in messages])

orms["judging"] = Judging
rm_plugins.update(negated=Negated, asking=Asking)
"""


def test_reward_classes_are_made_and_called_as_in_both_versions(train, llama, tmp_path):
    file = plugin(tmp_path, REWARDS)
    result = train(rewards=[reward(key, file, model=llama, beta=2) for key in ("scaled", "old")])
    for line in tiny.lines(result.out / "rollouts.jsonl"):
        scaled = 2 * sum(line["sequences"][0]["mask"]) + (line["finish"] == "length")
        assert line["rewards"] == {"Scaled": scaled, "Old": len(tiny.VOCABULARY) + 3}


def test_a_worker_runs_an_async_reward_with_its_late_imports(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "swift", ModuleType("swift"))  # as if ms-swift were installed
    (tmp_path / "neighbour.py").write_text("SIGN = -1")
    result = train(rewards=[reward("where", plugin(tmp_path, REWARDS))], reward_workers=1)
    assert 0 < -result.metrics[0]["rewards/Where/mean"] != os.getpid()


def test_mistakes_are_found_before_the_weights_load(train, tmp_path, no_weights):
    file = plugin(tmp_path, REWARDS)
    for spec, message in [
        (reward("scald", file), "no 'scald' in `orms`. Did you mean 'scaled'"),
        (reward("needy", file), "'Needy' takes 'target', which is no column"),
        (reward("scaled"), "no 'scaled' in `orms`"),  # the last run's registrations are gone
        (reward("a", plugin(tmp_path, "from swift.trainers import X", "b.py")), "does not offer.*swift.trainers"),
        (reward("a", str(tmp_path / "none.py")), "does not exist"),
        (reward("soft_overlong", max_completion_length=8), "needs the option soft_cache_length"),
    ]:
        with pytest.raises(InputError, match=message):
            train(rewards=[spec])


def test_what_a_neighbour_registers_comes_back_with_it(tmp_path):
    plugin(tmp_path, REWARDS, "registering.py")
    file = plugin(tmp_path, "import registering")
    assert [load(spec)[0].name for spec in (reward("needy", file), reward("format"), reward("needy", file))] == [
        *("Needy", "Format", "Needy")
    ]


def test_a_reward_that_holds_a_model_stays_in_the_trainers_process(tmp_path):
    source = "import torch\nclass Heavy(Needy):\n    def __init__(self): self.net = torch.nn.Linear(1, 1)\n"
    file = plugin(tmp_path, REWARDS + source + "orms['heavy'] = Heavy")
    assert [load(reward(key, file))[0].in_process for key in ("heavy", "needy")] == [True, False]


def test_the_built_in_classes_give_ms_swifts_values():
    good = "<think>a</think> <answer>4</answer>"
    assert score(reward("format"), [good, good + " "]) == [1, 0]
    assert score(reward("react_format"), ["<think>a</think>Action: b Action Input: c", good]) == [1, 0]
    assert score(reward("accuracy"), [good, "5"], solution="4") == [1, 0]
    assert score(reward("cosine", cosine_max_len=2), ["4", "55"], solution="4") == pytest.approx([0.75, 0])
    assert score(reward("repetition", repetition_n_grams=1), ["a A b b"]) == [-0.5]
    assert score(reward("soft_overlong", soft_max_length=4, soft_cache_length=2), ["a", "abc", "a" * 6]) == [
        0,
        -0.5,
        -2,
    ]


def test_a_classifier_plugin_gives_each_conversations_own_logit(tmp_path):
    spec, alone = classifier(tmp_path / "rm")
    spec |= {"use": f"{RUNTIME}.RewardModel", "plugins": [plugin(tmp_path, MODELS)]}
    want = alone("<s>u:hi<end>a:a<end>", "<s>u:hi<end>a:a longer one<end>")
    assert score(spec, ["a", "a longer one"], prompt=CHAT) == want
    assert [-x for x in score(spec | {"key": "negated"}, ["a", "a longer one"], prompt=CHAT, sign=-1)] == want
    with pytest.raises(InputError, match="needs a chat model"):
        load(spec | {"key": "genrm"})


def test_generative_plugins_ask_the_model(tmp_path, monkeypatch):
    scripted.speak(monkeypatch, lambda text, _: "So. Reward: 0.25" if "Assistant: fine" in text else "No")
    spec = {"use": f"{RUNTIME}.RewardModel", "model": scripted.save(tmp_path / "judge"), "key": "genrm"}
    assert score(spec, ["fine", "poor"], prompt=CHAT) == [0.25, None]
    asking = spec | {"key": "asking", "plugins": [plugin(tmp_path, MODELS)]}
    assert score(asking, ["Assistant: fine", "poor"], prompt=CHAT) == [3, 2]
    judging = reward("judging", *asking["plugins"], model=spec["model"])
    assert score(judging, ["Assistant: fine", "poor"], prompt=CHAT) == [3, 2]


@pytest.mark.parametrize("key", ["accuracy", "cosine", "format", "react_format", "repetition", "soft_overlong"])
@pytest.mark.parametrize("solution", ["4", "<answer>4</answer>", 4.0, "no idea", "", None])
def test_a_built_in_gives_the_same_values_by_its_name_in_a_config_and_as_a_class(key, solution):
    options = {"cosine_max_len": 64, "soft_max_length": 64, "soft_cache_length": 32}
    reader = OptionReader(OPTIONS, options | {"reward_funcs": [key]}, overrides={}, is_live=False)
    (translated,) = rewards_and_episode(reader, {})["rewards"]
    texts = ["4", "5", "a b c a b c", "<think>4", "<think>a</think><answer>4</answer>"]
    texts += ["<think>4</think>Action: b Action Input: 5"]
    values = score(translated, texts, solution=solution)
    assert values == pytest.approx(score(reward(key, **options), texts, solution=solution))
    if key == "accuracy":  # as in ms-swift, a solution that cannot be parsed gives 0
        assert values == ([0] * 6 if solution in ("no idea", "", None) else [1, 0, 0, 0, 1, 0])
