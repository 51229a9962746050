"""On-policy distillation and GKD, against stock transformers."""

import json
import time
from types import SimpleNamespace

import pytest
import torch
import transformers

import covey
from covey import InputError
from covey.model import head
from covey.training.learner import Learner
from tests.helpers import projects, stock, stock_losses, tiny, vision_models
from tests.helpers.agents import thrice
from tests.helpers.fake_vllm import FakeVllm
from tests.helpers.sgd_step import PLAIN_SGD
from tests.helpers.stock_losses import assert_step_is, by, rollouts

HINTED = [row | {"hint": f"say {row['want']}"} for row in tiny.ROWS]
ANSWERED = [row | {"response": f"{row['want']} it is"} for row in tiny.ROWS]


def gkd(**term):
    return {"recipe": "gkd", "objective": {"term": term}}


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    """Of another architecture and width, with a cap on its logits."""
    return tiny.save(tmp_path_factory.mktemp("teacher_folder"), "gemma2", seed=1, hidden_size=48)


@pytest.fixture
def server(teacher_folder):
    yield (running := FakeVllm(teacher_folder))
    running.stop()


@pytest.fixture
def train(train):
    return lambda **keys: train(**{"rewards": [], "optimizer": PLAIN_SGD} | keys)


@pytest.mark.parametrize("keys", [{"group_size": 1}, {"micro_batch_tokens": 45}, {"episode": thrice}])
def test_a_teacher_gives_each_token_an_advantage(train, llama, teacher_folder, keys):
    result = train(teacher=teacher_folder, sampling={"temperature": 0.7}, **keys)
    lines, teacher = rollouts(result), by(teacher_folder)
    assert_step_is(result, llama, stock_losses.on_policy(lines, teacher, temperature=0.7, rewarded="episode" in keys))
    gaps = stock_losses.gaps(stock.load(llama), lines, teacher, 0.7)
    assert result.metrics[0]["teacher_kl"] == pytest.approx((gaps.exp() - gaps - 1).mean().item(), rel=1e-4)


def test_the_teachers_advantage_is_added_to_that_of_the_rewards(train, llama, teacher_folder):
    result = train(teacher=stock.load(teacher_folder), rewards=[tiny.vowels], objective={"teacher_weight": 0.3})
    assert_step_is(result, llama, stock_losses.on_policy(rollouts(result), by(teacher_folder), 0.3, rewarded=True))


@pytest.mark.parametrize(
    ("term", "keys"),
    [
        ({"beta": 0}, {"micro_batch_tokens": 45}),
        ({"beta": 0.3}, {"gradient_checkpointing": True}),
        ({"beta": 1}, {"fast_path": False}),
        ({"top_k": 5}, {"episode": thrice}),
    ],
)
def test_a_gkd_step_is_the_stock_step_with_logits_made_in_chunks(train, llama, teacher_folder, monkeypatch, term, keys):
    chunk_sizes, logits = [], head.LMHead.logits
    monkeypatch.setitem(head._LOGITS_PER_CHUNK, "cpu", 8 * len(tiny.VOCABULARY))
    update = Learner.update

    def recording_update(*given, **keys):
        monkeypatch.setattr(
            head.LMHead, "logits", lambda self, hidden: chunk_sizes.append(len(hidden)) or logits(self, hidden)
        )
        return update(*given, **keys)

    monkeypatch.setattr(Learner, "update", recording_update)
    result = train(teacher=teacher_folder, sampling={"temperature": 0.7}, **gkd(**term), **keys)
    assert_step_is(
        result, llama, stock_losses.divergence(rollouts(result), by(teacher_folder), temperature=0.7, **term)
    )
    assert 0 < max(chunk_sizes) <= 8
    assert result.metrics[0]["sampler_gap"] < 1e-5 < result.metrics[0]["teacher_kl"]


def test_gkd_from_a_teacher_whose_vocabulary_is_padded_further(train, llama, tmp_path):
    padded = tiny.save(tmp_path / "padded", seed=1, vocab_size=40)
    result = train(teacher=padded, **gkd())
    assert_step_is(result, llama, stock_losses.divergence(rollouts(result), by(padded)))


def test_gkd_trains_on_the_datas_responses(train, llama, teacher_folder):
    keys = {"data": ANSWERED, "shuffle": False, "prompts_per_step": 2, "sampling": {"temperature": 2}}
    result = train(teacher=teacher_folder, **gkd(student_share=0, sft_weight=0.4), **keys)
    texts = [f"<s>s:be brief<end>u:{asked}<end>a:[a it is<end>]" for asked in ("apple", "apple pie with cream")]
    matching = stock_losses.divergence(rollouts(result), by(teacher_folder), temperature=2)
    assert_step_is(result, llama, lambda model: matching(model) + 0.4 * stock_losses.cross_entropy(model, texts))
    assert "teacher_kl" not in result.metrics[0]


@pytest.mark.parametrize(("share", "lag", "fewest", "most"), [(None, 1, 6, 14), (0.9, 0, 1, 5)])
def test_student_share_sets_how_many_steps_are_sampled(train, teacher_folder, share, lag, fewest, most):
    keys = {"data": ANSWERED, "steps": 20, "prompts_per_step": 1, "group_size": 1, "optimizer": {}, "lag": lag}
    result = train(
        teacher=teacher_folder, **gkd(student_share=share), **keys, sampling={"max_tokens": 8}, rewards=[tiny.vowels]
    )
    given = [line["step"] for line in result.metrics if "completions/from_data" in line]
    assert fewest <= len(given) <= most
    assert [step for step in range(1, 21) if rollouts(result, step)[0]["completion"].endswith(" it is")] == given


def hinted(model):
    def read(line, sequence):
        question, tokenizer = line["prompt"][-1]["content"], tiny.tokenizer()
        start = len(tokenizer.encode(f"s:be brief<end>u:{question}"))
        opening = tokenizer.encode(f"s:be brief<end>u:say {question[0]}")
        return model, {
            "tokens": opening + sequence["tokens"][start:],
            "mask": [0] * len(opening) + sequence["mask"][start:],
        }

    return read


async def adds_to_the_question(row, policy):
    row["prompt"][-1]["content"] += " please"
    await thrice(row, policy)


@pytest.mark.parametrize("episode", [None, adds_to_the_question])
@pytest.mark.parametrize("whole", [False, True])
def test_the_policy_teaches_itself_from_a_privileged_prompt(train, llama, episode, whole):
    result = train(teacher={"prompt": "hint"}, data=HINTED, episode=episode, **gkd() if whole else {})
    loss = stock_losses.divergence if whole else stock_losses.on_policy
    assert_step_is(result, llama, loss(rollouts(result), hinted(stock.load(llama))))


def test_an_episode_that_drops_the_question_is_refused(train):
    async def play(row, policy):
        await policy.chat("something else")

    with pytest.raises(InputError, match=r"row .*never put the row's question"):
        train(teacher={"prompt": "hint"}, data=HINTED, episode=play)


@pytest.mark.parametrize("top_k", [None, 4])
def test_rows_are_routed_to_a_server_a_model_and_the_policy(train, llama, teacher_folder, server, tmp_path, top_k):
    other = tiny.save(tmp_path / "other", "lfm2", seed=2)
    teachers = [
        {"url": server.url, "when": {"want": ["a", "f"]}},
        {"model": other, "when": {"want": "g"}},
        {"prompt": "hint"},
    ]
    result = train(teacher=teachers, data=HINTED, prompts_per_step=6, group_size=2, **gkd(top_k=top_k) if top_k else {})
    readers = (
        dict.fromkeys("af", by(teacher_folder)) | {"g": by(other)} | dict.fromkeys("kl", hinted(stock.load(llama)))
    )

    def teacher(line, sequence):
        return readers[line["prompt"][-1]["content"][0]](line, sequence)

    lines = rollouts(result)
    assert_step_is(
        result,
        llama,
        stock_losses.divergence(lines, teacher, top_k=top_k) if top_k else stock_losses.on_policy(lines, teacher),
    )
    assert len(server.asked) == 2 + 3 * 2  # a fixed text is also scored at the start, and after the batch


def test_a_server_that_fails_leaves_a_checkpoint_of_a_whole_step(train, server, tmp_path):
    server.before = lambda path: 400 if len(server.asked) > 15 and path == "/v1/completions" else None
    with pytest.raises(InputError, match=f"{server.url} refused"):
        train(teacher=server.url, **gkd(top_k=3), steps=3, updates_per_step=2, keep_checkpoints=1, out=tmp_path / "o")
    assert [each.name for each in (tmp_path / "o/checkpoints").iterdir()] == ["step-000001"]


def test_a_teachers_server_has_its_own_timeouts(train, server, no_weights):
    server.before = lambda path: time.sleep(1) if path == "/detokenize" else None
    with pytest.raises(InputError, match=r"within 0.2 s \(teacher.timeout"):
        train(teacher={"url": server.url, "timeout": 0.2})
    server.stop()
    with pytest.raises(InputError, match=r"within 0.2 s \(teacher.start_timeout"):
        train(teacher={"url": server.url, "start_timeout": 0.2})


@pytest.mark.parametrize("whole", [False, True])
def test_student_and_teacher_can_both_have_adapters(train, llama, teacher_folder, whole):
    ours, theirs = (
        train(model=model, lora=2, rewards=[tiny.vowels]).out / "model" for model in (llama, teacher_folder)
    )
    result = train(model=ours, teacher={"model": teacher_folder, "adapter": theirs}, **gkd() if whole else {})
    assert_step_is(
        result, ours, (stock_losses.divergence if whole else stock_losses.on_policy)(rollouts(result), by(theirs))
    )


def test_a_quantised_teacher_is_near_the_exact_one(train, teacher_folder):
    exact, rounded = (
        train(teacher={"model": teacher_folder, "quantize": each}).metrics[0]["teacher_kl"] for each in (None, "nf4")
    )
    assert 1e-4 < abs(rounded / exact - 1) < 0.5


def test_a_local_teacher_reads_the_students_images(train, tmp_path):
    config, (processor,) = vision_models.idefics()
    for seed, name in enumerate(("start", "teacher_folder")):
        torch.manual_seed(seed)
        for part in (transformers.AutoModelForImageTextToText.from_config(config), processor):
            part.save_pretrained(tmp_path / name)
    keys = vision_models.KEYS | {"rewards": [], "model": tmp_path / "start", "vision": {"train": True}}
    result = train(teacher=tmp_path / "teacher_folder", **keys)
    lines = vision_models.with_pixels(result, tmp_path / "start")
    assert_step_is(result, tmp_path / "start", stock_losses.on_policy(lines, by(tmp_path / "teacher_folder")))
    with pytest.raises(InputError, match="need a local `model`"):
        train(teacher={"prompt": "question"}, **keys)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"lag": 1}, gkd(beta=1) | {"passes": 2}])
def test_the_student_comes_to_agree_on_held_out_rows(train, teacher_folder, keys):
    held_out = {"data": tiny.ROWS[:4], "eval_data": tiny.ROWS[4:], "eval_group_size": 16}
    result = train(teacher=teacher_folder, steps=24, optimizer={"lr": 5e-3}, **held_out, **keys)
    assert result.metrics[-1]["eval_teacher_kl"] < 0.5 * result.metrics[0]["eval_teacher_kl"]


@pytest.mark.parametrize("keys", [{}, gkd() | {"lag": 1, "lora": 2}])
def test_a_resumed_run_ends_as_an_unbroken_one(train, teacher_folder, tmp_path, keys):
    keys = keys | {"teacher": teacher_folder, "data": ANSWERED, "steps": 4, "save_every": 2, "keep_checkpoints": 1}
    keys |= {"optimizer": {"lr": 1e-2}, "demonstrations": {"data": ANSWERED, "decay": 4, "rows_per_update": 4}}
    unbroken = train(**keys)
    projects.crash(train, 2, **keys, out=tmp_path / "broken")
    projects.assert_same_run(train(**keys, out=tmp_path / "broken").out, unbroken.out)


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "whole"), [("fsdp", True), ("fsdp", False), ("ddp", True)])
def test_a_step_on_two_ranks_is_the_stock_step(tmp_path, llama, teacher_folder, server, parallel, whole):
    """One rank has no row for some teachers."""
    teachers = [
        {"model": teacher_folder, "when": {"want": "a"}},
        {"url": server.url, "when": {"want": "f"}},
        {"prompt": "hint"},
    ]
    keys = {
        "teacher": teachers,
        "rewards": [],
        "steps": 1,
        "optimizer": PLAIN_SGD,
        "prompts_per_step": 5,
        "shuffle": False,
    }
    keys |= {"demonstrations": {"data": "shown.jsonl", "weight": 0.25, "rows_per_update": 1}, "micro_batch_tokens": 60}
    file = projects.project(tmp_path, llama, parallel=parallel, **keys, **gkd(top_k=6) if whole else {})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, HINTED)))
    (tmp_path / "shown.jsonl").write_text('{"question": "hi", "response": "hello"}')
    projects.succeed(projects.train(file, ranks=2))
    result = SimpleNamespace(out=tmp_path / "out", metrics=tiny.lines(tmp_path / "out/metrics.jsonl"))
    readers = dict.fromkeys("af", by(teacher_folder)) | dict.fromkeys("gk", hinted(stock.load(llama)))

    def teacher(line, sequence):
        return readers[line["prompt"][-1]["content"][0]](line, sequence)

    own = (
        stock_losses.divergence(rollouts(result), teacher, top_k=6)
        if whole
        else stock_losses.on_policy(rollouts(result), teacher)
    )
    shown = ["<s>u:hi<end>a:[hello<end>]"]
    assert_step_is(result, llama, lambda model: 0.75 * own(model) + 0.25 * stock_losses.cross_entropy(model, shown))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("term", [None, {}, {"top_k": 5}])
def test_a_step_on_a_gpu_is_the_stock_step(train, llama, teacher_folder, term, dtype):
    shown = {"data": [{"question": "hi", "response": "hello"}], "weight": 0.25}
    result = train(
        teacher=teacher_folder, demonstrations=shown, device="cuda", dtype=dtype, **{} if term is None else gkd(**term)
    )
    own = (stock_losses.on_policy if term is None else stock_losses.divergence)(
        rollouts(result), by(teacher_folder), **term or {}
    )
    texts, tolerance = ["<s>u:hi<end>a:[hello<end>]"], 1e-3 if dtype == "float32" else 0.1
    assert_step_is(
        result, llama, lambda model: 0.75 * own(model) + 0.25 * stock_losses.cross_entropy(model, texts), tolerance
    )


def test_a_loop_of_the_user_s_own_needs_no_reward(llama, teacher_folder, tmp_path):
    keys = {"optimizer": PLAIN_SGD, "sampling": {"max_tokens": 8}, "log_rollouts": "tokens", "dtype": "float32"}
    with covey.Trainer(model=llama, teacher=teacher_folder, device="cpu", out=tmp_path / "own", **keys) as trainer:
        metrics = trainer.train(trainer.sample(["hi"], 2))
    result = SimpleNamespace(out=tmp_path / "own", metrics=[metrics])
    assert_step_is(result, llama, stock_losses.on_policy(rollouts(result), by(teacher_folder)))


def test_check_names_the_teacher_and_counts_its_memory(covey, tmp_path):
    large = tiny.save(tmp_path / "large", intermediate_size=2**16)
    code, said = covey("check", "run.yaml", "--rewards", "null", "--teacher", large)
    assert (code, f"teacher    {large}" in said) == (0, True)
    code, said = covey("check", "run.yaml", "--teacher", large, "--dtype", "float32", "--max-memory", "0.04")
    assert (code, "at least 0.1 GB" in said, "teacher.url" in said) == (2, True, True)


def test_mismatched_tokenizers_are_refused(train, tmp_path, no_weights):
    tiny.model(vocab_size=300).save_pretrained(other := tmp_path / "other")
    tiny.byte_tokenizer().save_pretrained(other)
    with pytest.raises(InputError, match=r"same tokenizer. 'a' is 4 to the student"):
        train(teacher=other)
    with pytest.raises(InputError, match="has another tokenizer"):
        train(teacher=(running := FakeVllm(other)).url)
    running.stop()
    with pytest.raises(InputError, match=r"teacher: .*reads at most 30"):
        train(teacher={"model": tiny.model(max_position_embeddings=30), "tokenizer": tiny.tokenizer()})


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"teacher": {"prompt": "hint", "when": {"want": "a"}}}, r"row 3: no teacher takes a row with \{'want': 'f'"),
        ({"teacher": {"prompt": "hnt"}}, "row 1: .*'hnt' must hold text"),
        ({"teacher": [{"prompt": "hint"}] * 2}, "must come last"),
        ({"teacher": {}}, "give a `model`"),
        ({"teacher": "/no/such/folder"}, "teacher: .*config.json"),
        ({"teacher": {"url": "127.0.0.1:1", "quantize": "nf4"}}, "no effect without `model`"),
        ({"teacher": "http://127.0.0.1:1"} | gkd(), "top_k"),
        ({"teacher": None} | gkd(), "needs a `teacher`"),
        (gkd(student_share=0.5), "row 1: .*no response.*student_share: 1"),
        ({"recipe": "gkd", "objective": {"ratio": "sequence"}}, "would have no effect"),
        ({"recipe": "dapo"}, "resample acts on rewards"),
        ({"recipe": "real", "rewards": [tiny.vowels]}, "cannot use"),
        ({"objective": {"teacher_weight": 0}}, "nothing would be learnt"),
    ],
)
def test_bad_teacher_settings_are_refused(train, no_weights, keys, words):
    with pytest.raises(InputError, match=words):
        train(**{"teacher": {"prompt": "hint"}, "data": HINTED} | keys)
