from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_notebook_trains_twice_in_one_kernel_and_plots(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks/lora_babyai.ipynb", as_version=4)
    sizes, _, training, *_ = (cell for cell in notebook.cells if cell.cell_type == "code")
    sizes.source += "\nROLLOUTS, EVAL_TASKS = 1, 2"
    training.source = training.source.replace("tasks_per_rollout=4", "tasks_per_rollout=1")
    again = training.source.replace("gamma=0.9", "environment_workers=2")
    notebook.cells.append(nbformat.v4.new_code_cell(again))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert len(list(tmp_path.glob("outputs/*/adapter_model.safetensors"))) == 2
