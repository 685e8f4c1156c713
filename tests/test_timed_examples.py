"""The examples that time themselves beside transformers compute the same as it does. Their times are not judged."""

import runpy
import timeit
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(fully_optimised, monkeypatch):
    monkeypatch.setattr(timeit, "repeat", lambda *_, **__: [1])
    return lambda name: runpy.run_path(str(EXAMPLES / name))


def test_the_search_ends_as_sure_as_in_transformers(run):
    ours, theirs = run("latent_tree_search.py")["confidences"]
    assert theirs > 0.8 and ours == pytest.approx(theirs, abs=0.05)


def test_the_probe_reads_what_a_forward_hook_does(run):
    """After the prompts, 16 bits may draw other tokens. The first position is left out for its huge state."""
    names = run("probe.py")
    ours, theirs = (names[name][:, 1 : len(names["ids"][0])] for name in ("moods", "their_moods"))
    assert names["moods"].shape == names["their_moods"].shape
    assert np.abs(ours - theirs).max() < 0.05 * np.ptp(theirs)
    assert ours[:2, -1].min() > ours[2:, -1].max()


def test_the_learned_prefix_gives_the_facts(run):
    names = run("learn_a_prefix.py")
    for answers in (names["answers"], names["their_answers"]):
        assert [answer.partition(".")[0].strip() for answer in answers] == list(names["FACTS"].values())


def test_a_whole_clip_agrees_with_itself_and_a_fifth_of_it_less(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FRAMES", "4")
    monkeypatch.setattr("sys.argv", ["prune_video.py"])
    agreements = run("prune_video.py")["agreements"]
    assert agreements[0] == 1 and 0.3 < agreements[-1] < 1
    assert (tmp_path / "video_pruning.png").stat().st_size
