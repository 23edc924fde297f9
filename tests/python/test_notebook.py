"""Executes the notebook, with a text from here in place of its download."""

import nbclient
import nbformat
from conftest import ROOT, metrics


def test_the_notebook_trains_a_model_and_draws_it(tmp_path):
    notebook = nbformat.read(ROOT / "examples/first_model.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    text = tmp_path / "text.txt"
    text.write_text("".join(f"ROMEO:\nTo be, or not to be, {n} times.\n" for n in range(500)))
    code[0].source += f"\nTEXT = {text.as_uri()!r}"
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)

    outputs = [output for cell in code for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 4
    assert sum("text/html" in output.get("data", {}) for output in outputs) == 1
    assert any("ROMEO:\nTo be, or not to be" in output.get("text", "") for output in outputs)
    assert metrics(next(tmp_path.glob("*/run")))[-1]["val_loss"] < 0.5
