"""Progress in a real notebook kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

CELL = """
import covey
rows = [{{"prompt": [{{"role": "user", "content": "<img src=x> fig"}}]}}]
result = covey.train(
    model={model!r}, data=rows, eval_data=rows, rewards=lambda completion: len(completion), steps=30, group_size=4,
    prompts_per_step=1, sampling={{"max_tokens": 8}}, reward_workers=0, device="cpu", print_completions=2, out="out",
)
"""


@pytest.mark.slow
def test_one_display_follows_the_run(llama, tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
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
