"""Has MkDocs build the site from the repository's own Markdown, so that the same links work in both places."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
# These are the pages, and the other files that the pages link to.
_PUBLISHED = ("*.md", "LICENSE", "docs/*.md", "docs/*.svg", "docs/flag_notes.py", "examples/*.*", "tests/*/README.md")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Gives each file the path that it has in the repository, where MkDocs would take only those in docs/."""
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT).as_posix() for pattern in _PUBLISHED for path in ROOT.glob(pattern))
    return Files(of_the_theme + [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths])


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Drops the backslash that GitHub needs before a pipe in a table's code, since MkDocs would show it."""
    return re.sub(r"^\|.*", lambda row: row[0].replace(r"\|", "|"), markdown, flags=re.MULTILINE)
