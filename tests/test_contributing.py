"""The examples in CONTRIBUTING.md."""

import re
import runpy

import pytest

from tests.helpers import ROOT

PAGE = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")


def test_the_examples_train_with_a_new_loss_reward_and_engine(llama, tmp_path, monkeypatch, capsys):
    code = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    (tmp_path / "examples.py").write_text(re.sub(r'model="[^"]+"', lambda _: f"model={llama!r}", code))
    monkeypatch.chdir(tmp_path)
    metrics = runpy.run_path("examples.py", run_name="__main__")["result"].metrics
    assert "naive, without a KV cache" in capsys.readouterr().out
    assert [step["sampler_gap"] for step in metrics] == pytest.approx([0, 0], abs=1e-4)
    assert max(step["rewards/mentions/mean"] for step in metrics) > 0
    assert max(step["grad_norm"] for step in metrics) > 0


def test_the_linked_files_exist():
    assert [link for link in re.findall(r"\]\(([^)]+)\)", PAGE) if not (ROOT / link).exists()] == []
