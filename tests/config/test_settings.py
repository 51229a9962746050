"""Run files, flags and keywords."""

import pytest

from covey import InputError, parts
from covey.config import flags, runfile, settings
from covey.training.optimizer import SGD
from tests.helpers import tiny

BASE = "model: org/name\ndata: rows.jsonl\nrewards: [rewards.py:exact]\n"


@pytest.fixture
def load(tmp_path):
    def load(text="", *words, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes((BASE + text).encode(encoding))
        return settings.load(*flags.parse([str(tmp_path / "run.yaml"), *words], settings.Run))

    return load


def test_paths_are_relative_to_the_file_and_in_flags_to_the_working_folder(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    run = load("out: 2024\n", "--eval-data", "held.jsonl")
    assert (run.model, run.data.path, run.out) == ("org/name", str(tmp_path / "rows.jsonl"), str(tmp_path / "2024"))
    assert run.rewards[0].use == f"{tmp_path}/rewards.py:exact"
    assert run.eval_data.path == str(tmp_path / "elsewhere/held.jsonl")


def test_flags_override_single_keys(load):
    text = "optimizer: {name: sgd, lr: 1e-6, max_grad_norm: 2}\nsampling: {max_tokens: 9}\nsteps: 5\n"
    words = ["--optimizer.lr", "2e-5", "--prompts-per-step=8", "--optimizer.max-grad-norm", "null", "--epochs", "2"]
    words += [
        "--sampling.ignore_eos",
        "--data.system",
        "[note]: yes",
        "--sampling.stop",
        "[1]",
        "\n",
        "--shuffle",
        "false",
    ]
    run = load(text, *words, "--eval-sampling", "{temperature: 0}")
    assert run.optimizer == SGD(lr=2e-5, max_grad_norm=None)
    assert (run.prompts_per_step, run.steps, run.epochs, run.shuffle) == (8, None, 2, False)
    assert (run.sampling.max_tokens, run.sampling.ignore_eos, run.sampling.stop) == (9, True, ("[1]", "\n"))
    assert (run.eval_sampling.max_tokens, run.eval_sampling.temperature) == (9, 0)
    assert (run.data.system, run.data.path.endswith("rows.jsonl")) == ("[note]: yes", True)


def test_a_bare_flag_keeps_the_other_settings_of_its_key(load):
    assert load("optimizer: {name: adamw, lr: 0.1}\n", "--optimizer", "sgd").optimizer == SGD(lr=0.1)
    held_out = load("eval_data: {path: a.jsonl, system: be}\n", "--eval-data", "/b.jsonl").eval_data
    assert (held_out.path, held_out.system) == ("/b.jsonl", "be")


def test_a_list_of_stop_strings_can_be_one_flag(load):
    assert load("", "--sampling.stop", '["a", "\\n"]').sampling.stop == ("a", "\n")


def test_scalars_are_read_as_people_mean_them(load):
    run = load("optimizer: {lr: 5e-5}\nshuffle: no\nsampling: {stop: [no, 007, 1:30]}\nseed: 010\n")
    assert (run.optimizer.lr, run.shuffle, run.sampling.stop, run.seed) == (5e-5, False, ("no", "007", "1:30"), 10)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_run_file_saved_on_windows(load, encoding):
    assert load("sampling:\r\n  stop: é\r\n", encoding=encoding).sampling.stop == ("é",)


def test_no_break_spaces_count_as_spaces_except_inside_a_value(load):
    run = load("sampling:\u00a0\n\u00a0\u00a0stop:\u00a0[a\u00a0b,\u00a0'c\u00a0']\nsteps\u00a0: 3\u00a0\n")
    assert (run.sampling.stop, run.steps) == (("a\u00a0b", "c\u00a0"), 3)


def test_a_dumped_run_loads_as_itself(load, tmp_path):
    run = load("optimizer: {name: sgd, lr: 1e-7}\nsampling: {stop: ['1e5', 'no', 'null']}\nengine: {width: 3}\n")
    (tmp_path / "again.yaml").write_text(runfile.render(parts.dump(run, settings.Run)))
    assert settings.load(tmp_path / "again.yaml", {}) == run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("group_sise: 4", "Unknown key 'group_sise'. Did you mean 'group_size'"),
        ("sampling: {temprature: 1}", "Did you mean 'sampling.temperature'"),
        ("lr: 1e-5", "Did you mean 'optimizer.lr'"),
        ("num_generations: 4", "Did you mean 'group_size'"),
        ("optimizer: {name: adam}", "Did you mean 'adamw'"),
        ("optimizer: {name: sgd, betas: [0.9, 0.9]}", "Unknown key 'optimizer.betas'"),
        ("optimizer: {min_lr_ratio: 0.1}", "no effect on a constant rate"),
        ("optimizer: {lr: nan}", "optimizer.lr cannot be 'nan'"),
        ("dtype: bf16", "dtype cannot be 'bf16'.*bfloat16"),
        ("steps: 0", "steps cannot be 0: it should be greater than or equal to 1"),
        ("steps: true", "steps cannot be true"),
        ("steps: 2.5", "steps cannot be 2.5"),
        ("micro_batch_tokens: lots", "micro_batch_tokens cannot be 'lots'"),
        ("steps: 2\nepochs: 1", "not both"),
        ("group_size: 1", "needs 2 or more"),
        ("sampling: {temperature: 0}", "nothing is learnt"),
        ("sampling: {stop: ['']}", "empty string"),
        ("sampling: 5", "sampling takes a mapping"),
        ("seed: 1\nseed: 2", "line 5: 'seed' is given twice"),
        ("sampling:\n\tmax_tokens: 3", "line 5.*not tabs"),
        ("seed: &a [*a]", "contains itself"),
        (
            "a: &a [x,x,x,x,x,x,x,x]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "expands",
        ),
        ("seed: !!python/object/apply:os.getpid []", "line 4"),
        ("#" * 2**20, "over 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize("missing", ["model", "data", "rewards"])
def test_a_required_key_is_asked_for(missing):
    with pytest.raises(InputError, match=f"'{missing}' is required"):
        settings.load(None, {key: "x" for key in ("model", "data", "rewards") if key != missing})


def test_saving_and_evaluating_at_shares_of_the_run(train):
    keys = {"steps": 5, "rewards": [lambda: 0], "keep_checkpoints": 9}
    result = train(**keys, eval_every=0.5, eval_data=tiny.ROWS[:1])
    assert [line["step"] for line in result.metrics if "eval_reward" in line] == [0, 3, 5]
    assert {int(each.name[5:]) for each in (train(**keys, save_every=0.4).out / "checkpoints").iterdir()} == {2, 4, 5}


def test_saving_by_epochs(train):
    out = train(steps=7, prompts_per_step=1, save_every="epoch/2", rewards=[lambda: 0], keep_checkpoints=9).out
    assert {int(each.name[5:]) for each in (out / "checkpoints").iterdir()} == {3, 6, 7}


def test_a_label_and_completions_are_printed(train, capsys):
    lines = tiny.lines(train(label="mine", print_completions=2).out / "rollouts.jsonl")
    shown = capsys.readouterr().out.partition("mine step 1/1")[2].splitlines()[1:4]
    assert [each.split()[0] for each in shown] == [*(f"{line['advantage']:+.2f}" for line in lines[:2]), "Saved"]


def test_a_prompt_can_be_cut_to_its_end(train, capsys):
    result = train(data={"path": [{"prompt": "abcdefgh"}], "max_prompt_tokens": 3, "overlong": "cut"})
    (sequence,) = tiny.lines(result.out / "rollouts.jsonl")[0]["sequences"]
    assert tiny.tokenizer().decode(sequence["tokens"][: sequence["mask"].index(1)]) == "fgh"
    assert "lose their start" in capsys.readouterr().out


def test_lora_can_take_peft_s_usual_targets(train):
    names = {name.split(".")[-4] for name in train(lora={"targets": "usual"}).model.state_dict() if "lora_A" in name}
    assert names == {"q_proj", "v_proj"}
