"""AdamW with 16-bit state, against torch's AdamW on float32 masters."""

import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from covey.kernels import compact_adamw
from covey.kernels.cpu import library
from covey.model.precision import MasterWeights
from covey.parallel.ranks import Ranks
from covey.training.checkpoints.storage import Checkpoint
from covey.training.optimizer import AdamW, ScheduledOptimizer
from tests.helpers import stock, tiny

KEYS = {"dtype": "bfloat16", "keep_checkpoints": 1, "sampling": {"ignore_eos": True}, "rewards": [tiny.ids]}


@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32) | st.sampled_from([1 + 2**-8, -1 - 3 * 2**-8]), min_size=1))
def test_a_weight_and_its_residual_hold_the_float32_value(values):
    master = torch.tensor(values)
    weight, residual = compact_adamw.split_master(master)
    joined = compact_adamw.join_master(weight, residual)
    is_tie = master.view(torch.int32) & 0x1FFFF == 0x8000
    assert torch.equal(joined.view(torch.int32), master.view(torch.int32) - is_tie.int())
    assert torch.equal(weight, master.bfloat16())
    assert torch.equal(weight, joined.bfloat16())


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("weight_decay", [0, 5])
def test_at_a_rate_of_1e_6_the_weights_follow_float32_masters(monkeypatch, kernel, weight_decay):
    """The gradients shrink tenfold on the way, which a second moment rounded to the nearest would not follow."""
    if not kernel:
        monkeypatch.setattr(library, "supports", lambda *_: False)
    torch.manual_seed(0)
    layer = torch.nn.Linear(50, 20, bias=False)
    start, exact = layer.weight.detach().clone(), torch.nn.Parameter(layer.weight.detach().clone())
    masters, settings = MasterWeights(layer, torch.bfloat16, compact=True), {"lr": 1e-6, "weight_decay": weight_decay}
    ours = ScheduledOptimizer(AdamW(**settings, max_grad_norm=None), masters, 2000)
    theirs, direction = torch.optim.AdamW([exact], **settings), torch.randn_like(start) * 0.3
    for step in range(2000):
        layer.weight.grad = ((direction + torch.randn_like(start)) * (1 if step < 200 else 0.1)).bfloat16()
        exact.grad = layer.weight.grad.float()
        ours.step(), theirs.step()
    assert stock.relative_error(masters.in_float32(layer.weight) - start, exact.detach() - start) < 0.01


def held_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
    tensors += [each.grad for each in tensors if not each._is_view() and each.is_leaf and each.grad is not None]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors if x.is_cpu}.values())


@pytest.mark.parametrize(("precision", "expected"), [("auto", 10), ("float32", 18)])
@pytest.mark.slow
def test_the_bytes_that_a_trained_parameter_takes(train, tmp_path, monkeypatch, precision, expected):
    start, held, step = (
        tiny.save(tmp_path / "start", hidden_size=256, intermediate_size=2048),
        [],
        ScheduledOptimizer.step,
    )
    monkeypatch.setattr(ScheduledOptimizer, "step", lambda *a, **k: held.append(held_bytes()) or step(*a, **k))
    before, sizes = held_bytes(), {"steps": 2, "prompts_per_step": 1, "group_size": 2, "sampling": {"max_tokens": 2}}
    result = train(model=start, optimizer={"precision": precision}, **KEYS | sizes)
    assert (held[1] - before) / result.model.num_parameters() == pytest.approx(
        expected, abs=0.3
    )  # the engine holds 0.7 MB


def test_a_step_is_that_of_float32_state(train, llama):
    runs = [
        train(**KEYS, micro_batch_tokens=40, optimizer={"lr": 1e-4, "eps": 1e-2, "precision": p})
        for p in ("auto", "float32")
    ]
    start = stock.flat(parameter for _, parameter in sorted(stock.load(llama).named_parameters()))
    changes = [stock.flat(value for _, value in sorted(masters(run).items())) - start for run in runs]
    assert 0 < stock.relative_error(*changes) < 0.02


def masters(result):
    folder = max((result.out / "checkpoints").iterdir())
    checkpoint = Checkpoint.read(folder)
    tensors = {key: torch.empty(entry.size) for key, entry in checkpoint.shapes().items() if key.startswith("weights/")}
    checkpoint.read_into(tensors, Ranks())
    return tensors


def moment_dtypes(result):
    shapes = Checkpoint.read(max((result.out / "checkpoints").iterdir())).shapes()
    return {entry.properties.dtype for key, entry in shapes.items() if "exp_avg" in key}


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [("auto", "auto", torch.bfloat16), ("float32", "auto", torch.float32), ("auto", "float32", torch.float32)],
)
def test_a_run_resumes_in_the_wider_of_its_old_and_new_precision(train, tmp_path, first, second, dtype):
    def run(precision, steps, **keys):
        return train(**KEYS, steps=steps, optimizer={"lr": 1e-5, "precision": precision}, **keys)

    run(first, 2, out=tmp_path / "out")
    resumed, unbroken = run(second, 3, out=tmp_path / "out"), run(first, 3)
    assert moment_dtypes(resumed) == {dtype}
    torch.testing.assert_close(masters(resumed), masters(unbroken), rtol=0, atol=0 if second == "auto" else 2e-6)


def test_the_saved_model_is_the_masters_rounded(train):
    result = train(**KEYS, optimizer={"lr": 1e-3})
    saved = load_file(result.out / "model/model.safetensors")
    assert all(torch.equal(saved[key.removeprefix("weights/")], x.bfloat16()) for key, x in masters(result).items())


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, 4])
def test_on_a_gpu_a_resumed_run_has_the_same_weights_bit_for_bit(train, tmp_path, lora):
    keys = KEYS | {"device": "cuda", "lora": lora, "optimizer": {"lr": 1e-3}, "sampling": {"max_tokens": 150}}
    train(**keys, steps=2, out=tmp_path / "out")
    resumed, unbroken = train(**keys, steps=4, out=tmp_path / "out"), train(**keys, steps=4)
    torch.testing.assert_close(masters(resumed), masters(unbroken), rtol=0, atol=0)
    assert [line["engine/graph_share"] for line in resumed.metrics] == [1] * 4
