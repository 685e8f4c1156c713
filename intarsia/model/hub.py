"""Fetches a model's files from the Hugging Face hub, or finds them in its cache when the hub cannot be reached."""

import glob
import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import huggingface_hub

logger = logging.getLogger(__name__)


def download(
    name: str, patterns: Sequence[str], revision: str | None, cache_dir: str | None, token: str | bool | None
) -> Path:
    """The folder of one commit, which is named after it. A pattern matches only at its own depth."""

    def snapshot(files: list[str], local_files_only: bool) -> Path:
        where = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            cache_dir=cache_dir,
            token=token,
            allow_patterns=list(map(glob.escape, files)),
            local_files_only=local_files_only,
        )
        return Path(str(where))

    # The client raises classes of its own and of its HTTP library, with no common base.
    try:
        # Asked here, since `snapshot_download` would wait for this answer without end.
        patience = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
        listed = huggingface_hub.model_info(name, revision=revision, token=token, timeout=patience).siblings or []
    except Exception as error:
        try:
            folder = snapshot([], local_files_only=True)
            if any(folder.glob(patterns[0])) and all((folder / one).exists() for one in patterns if "*" not in one):
                return folder
        except (OSError, ValueError):
            pass
        raise ValueError(
            f"{name!r} is not a folder, and its files are not in the hub's cache. Check the name, the token and the "
            f"connection: {str(error).strip() or type(error).__name__}"
        ) from error
    try:
        paths = [PurePosixPath("/", file.rfilename) for file in listed]
        return snapshot([str(path)[1:] for path in paths if any(path.match(f"/{one}") for one in patterns)], False)
    except Exception as error:
        is_refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        advice = "accept its terms on the hub, and set HF_TOKEN" if is_refused else "run this again to resume it"
        raise ValueError(f"The download of {name!r} failed; {advice}. {error}") from error
