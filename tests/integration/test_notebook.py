"""The example notebook, in a real kernel and on a tiny model."""

import nbformat
from helpers import ROOT
from nbclient import NotebookClient

INTERRUPTED = """
import os, signal
class Interrupt(ramet.Callback):
    def on_step_end(self, event):
        if event.step == 2:
            os.kill(os.getpid(), signal.SIGINT)  # This is what the kernel's stop button sends.
settings["steps"] = 4
ramet.train(settings, train_dataset=dataset, reward_funcs=score, callbacks=[Interrupt()])
"""


def test_it_goes_from_a_data_set_to_a_plot_and_a_model(llama, tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "notebook.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source += f"\nMODEL, STEPS = {llama!r}, 1"
    reward, training = cells[2].source, cells[3].source.replace("STEPS", "4")
    more = [INTERRUPTED, reward, training, reward.replace("0.2", "0.3"), training]
    notebook.cells += map(nbformat.v4.new_code_cell, more)
    for cell in notebook.cells[-5], notebook.cells[-1]:
        cell.metadata.tags = ["raises-exception"]
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    result, plot, reply = (cell.outputs[-1].data for cell in cells[3:])
    assert "pass@1" in result["text/html"]
    assert "image/png" in plot
    assert "text/plain" in reply
    assert (tmp_path / "runs" / "notebook-model" / "README.md").exists()
    interrupted, _, resumed, _, changed = (str(cell.outputs) for cell in notebook.cells[-5:])
    assert "The run is saved as it was after step 2" in interrupted
    assert "Resuming after step 2" in resumed
    assert "the contents of task.reward have changed" in changed
