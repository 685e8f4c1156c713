"""The manual's snippets run, its commands parse, and its links lead somewhere."""

import re
import shlex

import pytest
import transformers

from docs import generate
from intarsia.cli import parse_arguments
from tests.support import tiny
from tests.support.docs import PAGES, ROOT, run_snippet, snippets
from tests.support.families import use_family
from tests.support.reference import Reference, greedy

# What each must print. The README's first is in test_real_model.py, Ray's in tests/cluster, the agents' in
# tests/clients, and the family's below.
PRINTS = {
    "README.md": [None, r"^\d+ positions"],
    "docs/adapters.md": [r"\(30, 3, \d+, 64\) +walrus"],
    "docs/agents.md": [None],
    "docs/batch.md": [None, "generated_text"],
    "docs/encoders.md": [r"\(3, 576\)", "17 positions", r"\[5, 5, 5, 5, 5, 5, 5, 5\]"],
    "docs/hooks.md": [r"\(8,\)$"],
    "docs/images.md": ["[Cc]at"],
    "docs/prompts.md": [r"\(576,\)"],
    "docs/python.md": [r"(\w+\W+){8}"],
    "docs/reaching-in.md": ["terrible|bad|awful|waste"],
    "docs/responses.md": ["Paris"],
    "docs/sampling.md": ["^(yes|no)$"],
    "docs/scoring.md": [r"(?s)loved.*\[0\.[6-9].*hated.*\[0\.[0-4]"],
    "docs/sessions.md": [r"^\[6, 6, 7\]"],
    "docs/start.md": [r"^\d\d positions", "10 rows", "[Cc]at", r"\(\d\d, 576\)", "^True$"],
    "docs/video.md": ["[Cc]at"],
    "CONTRIBUTING.md": [None],
}


def test_no_snippet_is_left_out():
    assert {page: len(found) for page in PAGES if (found := snippets(page))} == {p: len(v) for p, v in PRINTS.items()}


@pytest.mark.parametrize("page", generate.PAGES)
def test_a_generated_page_is_current(page):
    assert (ROOT / "docs" / page).read_text() == generate.PAGES[page](), "run `make docs`"


@pytest.mark.install
@pytest.mark.parametrize(("page", "index"), [(p, i) for p, texts in PRINTS.items() for i, t in enumerate(texts) if t])
def test_snippets_run(page, index, tmp_path, monkeypatch, capsys):
    run_snippet(page, index, tmp_path, monkeypatch)
    assert re.search(PRINTS[page][index], capsys.readouterr().out)


def test_the_family_in_contributing_matches_transformers(start, tmp_path, monkeypatch):
    exec(snippets("CONTRIBUTING.md")[0], defined := {})
    use_family(monkeypatch, "gemma", defined["gemma1"])
    monkeypatch.setitem(tiny.CONFIGS, "gemma1", lambda: transformers.GemmaConfig(**tiny.SHAPE, head_dim=16))
    reference = Reference(tiny.save_model("gemma1", tmp_path))
    parts = [5, 6], reference.random_rows(4)
    [output] = start(tmp_path).generate({"prompt_parts": parts}, greedy())
    reference.assert_same(output, reference.rows(*parts))


def test_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "\n".join((ROOT / page).read_text() for page in PAGES)
    commands = re.findall(r"^ {4}intarsia (.*)", text, re.MULTILINE)
    assert len(commands) > 15
    for command in commands:
        assert parse_arguments(shlex.split(command.replace("[options]", "")))[0] == command.split()[0]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^ *)make ([\w-]+)(?=`| +[#AH]|$)", text, re.MULTILINE)) == set(targets)
    paths = re.findall(r"\b(?:configs|tests|examples)/[\w./-]*\w", text)
    for name in re.findall(r"-m benchmarks\.(\w+)", text):
        is_package = (ROOT / "benchmarks" / name).is_dir()
        paths.append(f"benchmarks/{name}/__main__.py" if is_package else f"benchmarks/{name}.py")
    sources = [str(path) for path in (ROOT / "intarsia").rglob("*.py")] + list(map(str, ROOT.glob("examples/*.py")))
    named = [name for name in re.findall(r"`([\w/]+\.py)`", text) if not name.startswith("tests/")]
    assert named and paths
    assert [name for name in named if not any(source.endswith(f"/{name}") for source in sources)] == []
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
