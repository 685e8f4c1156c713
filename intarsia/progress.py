"""Shows progress bars where somebody can watch them, and keeps them out of files and pipes."""

import sys
from typing import Any

from tqdm.auto import tqdm


def progress_bar(*arguments: Any, is_wanted: bool = True, **options: Any) -> tqdm:
    """Makes a bar from tqdm's arguments."""
    if not (is_wanted and is_watched()):
        options["disable"] = True
    return tqdm(*arguments, **options)


def is_watched() -> bool:
    is_notebook = "ipykernel" in sys.modules
    return is_notebook or bool(sys.stderr and sys.stderr.isatty())
