"""Progress in a real notebook kernel, and the example notebook."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import ROOT, tiny

CELL = """
import covey
rows = [{{"prompt": [{{"role": "user", "content": "<img src=x> fig"}}]}}]
result = covey.train(
    model={model!r}, data=rows, eval_data=rows, rewards=lambda completion: len(completion), steps=30, group_size=4,
    prompts_per_step=1, sampling={{"max_tokens": 8}}, reward_workers=0, device="cpu", print_completions=2, out="out",
)
"""


@pytest.fixture(autouse=True)
def own_jupyter_folders(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.mark.slow
def test_one_display_follows_the_run(llama, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL.format(model=str(llama)))])
    NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = notebook.cells[0].outputs
    (shown,) = [output.data for output in outputs if output.output_type != "stream"]
    printed = "".join(output.get("text", "") for output in outputs)
    assert all(words in shown["text/plain"] for words in ("step 30/30  100%", "eval  0/30", "eval 30/30", "samples"))
    assert "&lt;img src=x&gt;" in shown["text/html"]
    assert "<img" not in shown["text/html"]
    assert "Saved the model" in printed
    assert "/30" not in printed


def run_example(folder, **parameters):
    """Runs the example notebook with other parameters, and without installing. Returns its last two cells' outputs."""
    notebook = nbformat.read(ROOT / "examples/notebook/free_gpu.ipynb", as_version=4)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters.items())
    NotebookClient(notebook, skip_cells_with_tag="install", resources={"metadata": {"path": folder}}).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"][-2:]


@pytest.mark.slow
def test_the_example_runs_in_float16_as_on_a_t4(tmp_path):
    scores, reply = run_example(tmp_path, MODEL=tiny.save(tmp_path / "qwen3", "qwen3"), STEPS=2, DTYPE="float16")
    before, *steps = tiny.lines(tmp_path / "runs/notebook/metrics.jsonl")
    assert [line["loss_scale"] for line in steps] == [2**16] * 2
    assert f"step 0: {before['eval_pass@1']:.0%} of the held-out lists" in scores[0].text
    assert "&lt;title&gt;" in scores[-1].data["text/html"]
    assert "Reverse this list of words" in reply[-1].text
    assert (tmp_path / "runs/notebook/model/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_the_example_teaches_a_real_model(tmp_path):
    run_example(tmp_path, MODEL="HuggingFaceTB/SmolLM2-135M-Instruct", STEPS=10)
    before, *_, after = tiny.lines(tmp_path / "runs/notebook/metrics.jsonl")
    assert after["eval_reward"] > before["eval_reward_high"]
