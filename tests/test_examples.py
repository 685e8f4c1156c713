from pathlib import Path

import nbclient
import nbformat
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("batch_from_embeddings", ["> Tokyo<", "16 cached", "Italy  Rome"]), ("image_features", ["(32, 576)", "cat"])],
)
def test_notebooks_run(name, expected):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    client = nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": EXAMPLES}})
    client.execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "".join(
        o.get("text") or o.get("data", {}).get("text/html") or o.get("data", {}).get("text/plain", "") for o in outputs
    )
    assert [text for text in expected if text.lower() not in shown.lower()] == []
