import runpy
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.install
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("batch_from_embeddings", ["> Tokyo<", "16 cached", "Italy  Rome"]),
        ("image_features", ["(32, 576)", "cat"]),
        ("new_sense", ["step 2: loss", "untrained:", "of 8 held-out digits", "8 Axes"]),
        pytest.param(
            "ears",
            ["step 2: loss", "untrained: 0.0% of 8 held-out clips", "\ntrained: "],
            marks=pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
        ),
    ],
)
def test_notebooks_run(name, expected, monkeypatch):
    monkeypatch.setenv("STEPS", "3")
    monkeypatch.setenv("ASKED", "8")
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    client = nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": EXAMPLES}})
    client.execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = "".join(
        o.get("text") or o.get("data", {}).get("text/html") or o.get("data", {}).get("text/plain", "") for o in outputs
    )
    assert [text for text in expected if text.lower() not in shown.lower()] == []


def test_steering_moves_the_mood_with_its_scale(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lowest, *effects = runpy.run_path(str(EXAMPLES / "steer.py"))["effects"]
    assert effects == sorted(effects) and effects[0] < 0 < effects[-1]
    assert lowest < effects[1]  # the effect levels off below a scale of -1, so it is compared with that at -0.5
    assert (tmp_path / "steering.png").stat().st_size


def test_the_reward_rises_in_the_training_loop():
    rewards = runpy.run_path(str(EXAMPLES / "train_in_a_loop.py"))["mean_rewards"]
    assert rewards[-1] > rewards[0] + 0.2
