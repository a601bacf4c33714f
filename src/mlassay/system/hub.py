"""Files from the Hugging Face hub. Its client locks, resumes and keeps its own cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlassay.system.errors import OptionalFileError


def hub_download(repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    with _as_optional(f"{name} from {repository}"):
        return Path(hf_hub_download(repository, name, revision=revision))


def hub_listing(repository: str, revision: str | None) -> tuple[list[str], str]:
    """Return the repository's file names and the commit that they belong to."""
    from huggingface_hub import model_info

    with _as_optional(repository):
        info = model_info(repository, revision=revision)
    return [file.rfilename for file in info.siblings or []], str(info.sha)


@contextmanager
def _as_optional(what: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except (errors.HfHubHTTPError, errors.EntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        reason = str(error).strip().splitlines()[0]
        raise OptionalFileError(f"cannot get {what} on the Hugging Face hub: {reason}") from error
