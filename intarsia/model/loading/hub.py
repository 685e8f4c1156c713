"""A repository on the Hugging Face hub, or its copy in the hub's cache when the hub cannot be reached."""

import glob
import logging
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError, HTTPError, LocalEntryNotFoundError, XetDownloadError

logger = logging.getLogger(__name__)

# HTTPError is the base class of whichever HTTP library the hub's client uses.
_HUB_ERRORS = (HTTPError, OSError)


class HubRepository:
    """All that is fetched through one of these comes from one commit."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None, token: str | bool | None) -> None:
        self._name = name
        self._revision = revision
        self._cache_dir = cache_dir
        self._token = token
        self._unreachable: Exception | None = None
        try:
            self.files = self._list_on_hub()
        except HFValidationError as error:
            raise ValueError(f"{name!r} is not a folder, and no name that the hub could have: {error}") from None
        except _HUB_ERRORS as error:
            self._unreachable = error
            self.files = self._list_in_cache()

    def fetch(self, files: Sequence[str]) -> Path:
        """The folder that holds these files, which are downloaded if need be."""
        if self._unreachable:
            if not files or not set(files) <= self.files:
                raise self._not_cached()
            return self._snapshot([])
        try:
            folder = self._snapshot(files)
        except (*_HUB_ERRORS, XetDownloadError, RuntimeError) as error:  # the Xet client raises RuntimeError
            status = getattr(getattr(error, "response", None), "status_code", None)
            advice = "run this again to resume it"
            if status in (401, 403):
                advice = "accept its terms on the hub, and set HF_TOKEN"
            raise ValueError(f"The download of {self._name!r} failed; {advice}. {error}") from error
        self._revision = folder.name  # the commit
        return folder

    def _list_on_hub(self) -> set[str]:
        # With a time limit, since `snapshot_download` would wait for this answer without end.
        info = huggingface_hub.model_info(
            self._name, revision=self._revision, token=self._token, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        return {file.rfilename for file in info.siblings or ()}

    def _list_in_cache(self) -> set[str]:
        try:
            folder = self._snapshot([])
        except LocalEntryNotFoundError:
            raise self._not_cached() from self._unreachable
        if not constants.HF_HUB_OFFLINE:
            logger.warning("Using the cached files of %s, as the hub did not list it: %s", self._name, self._cause())
        return files_in(folder)

    def _snapshot(self, files: Sequence[str]) -> Path:
        folder = huggingface_hub.snapshot_download(
            self._name,
            revision=self._revision,
            cache_dir=self._cache_dir,
            token=self._token,
            allow_patterns=[glob.escape(file) for file in files],
            local_files_only=self._unreachable is not None,
        )
        return Path(str(folder))

    def _not_cached(self) -> ValueError:
        return ValueError(
            f"{self._name!r} is not a folder, and its files are not in the hub's cache. Check the name, the token and "
            f"the connection: {self._cause()}"
        )

    def _cause(self) -> str:
        return str(self._unreachable).strip() or type(self._unreachable).__name__


def files_in(folder: Path) -> set[str]:
    """A model's files are at most one folder deep."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
