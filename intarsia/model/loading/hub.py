"""A repository on the Hugging Face hub, or its copy in the hub's cache when the hub cannot be reached."""

import glob
import logging
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError, HTTPError, LocalEntryNotFoundError, XetDownloadError

logger = logging.getLogger(__name__)

# HTTPError is the base class of whichever HTTP library the hub's client uses.
_HUB_ERRORS = (HTTPError, OSError)


class HubRepository:
    """The first download pins the commit, so that all files come from the same one."""

    def __init__(self, name: str, revision: str | None, cache_dir: str | None, token: str | bool | None) -> None:
        self._name = name
        self._revision = revision
        self._cache_dir = cache_dir
        self._token = token
        self._listing_error: Exception | None = None  # if set, only the cache is used
        try:
            self.files = self._list_on_hub()
        except HFValidationError as error:
            raise ValueError(f"{name!r} is not a folder, and no name that the hub could have: {error}") from None
        except _HUB_ERRORS as error:
            self._listing_error = error
            self.files = self._list_in_cache()

    def fetch(self, files: Sequence[str]) -> Path:
        """The folder that holds these files, which are downloaded if need be."""
        if self._listing_error:
            if not files or not set(files) <= self.files:
                raise self._not_cached()
            return self._snapshot([])
        try:
            folder = self._snapshot(files)
        except (*_HUB_ERRORS, XetDownloadError, RuntimeError) as error:  # the Xet client raises RuntimeError
            raise ValueError(f"The download of {self._name!r} failed; {_advice_for(error)}. {error}") from error
        self._revision = folder.name  # a snapshot's folder is named after its commit
        return folder

    def _list_on_hub(self) -> set[str]:
        # Ask with a time limit first. `snapshot_download` makes the same request, and would wait for ever.
        info = huggingface_hub.model_info(
            self._name, revision=self._revision, token=self._token, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        return {file.rfilename for file in info.siblings or ()}

    def _list_in_cache(self) -> set[str]:
        try:
            folder = self._snapshot([])
        except LocalEntryNotFoundError:
            raise self._not_cached() from self._listing_error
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
            local_files_only=self._listing_error is not None,
        )
        return Path(str(folder))

    def _not_cached(self) -> ValueError:
        return ValueError(
            f"{self._name!r} is not a folder, and its files are not in the hub's cache. Check the name, the token and "
            f"the connection: {self._cause()}"
        )

    def _cause(self) -> str:
        return str(self._listing_error).strip() or type(self._listing_error).__name__


def _advice_for(download_error: Exception) -> str:
    response = getattr(download_error, "response", None)
    status = getattr(response, "status_code", None)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return "accept its terms on the hub, and set HF_TOKEN"
    return "run this again to resume it"


def files_in(folder: Path) -> set[str]:
    """Relative paths. It looks only one subfolder deep, as a model has no files below that."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}
