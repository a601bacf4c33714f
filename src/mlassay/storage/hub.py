"""Files from the Hugging Face hub. Its client locks, resumes and keeps its own cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from mlassay.errors import OptionalFileError, UnfitError

ABSENT = (401, 403, 404, 410)
"""The HTTP statuses of a file that is absent or forbidden. Any other is a fault of the server."""


def hub_download(repository: str, name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    with _explaining(f"{name} from {repository}"):
        return Path(hf_hub_download(repository, name, revision=revision))


def hub_listing(repository: str, revision: str | None) -> tuple[list[str], str]:
    """Return the repository's file names and the commit that they belong to."""
    from huggingface_hub import model_info

    with _explaining(repository):
        info = model_info(repository, revision=revision)
    return [file.rfilename for file in info.siblings or []], str(info.sha)


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    """Only a file that is absent or forbidden is optional: an outage must not become a skip."""
    from huggingface_hub import constants

    try:
        yield
    except Exception as error:  # The client's releases differ in their HTTP library.
        # With no local copy either, the client raises that, and the server's answer is the cause.
        causes = [error, *filter(None, [error.__cause__])]
        statuses = [getattr(getattr(c, "response", None), "status_code", None) for c in causes]
        reason = str(causes[-1]).strip().partition("\n")[0] or type(causes[-1]).__name__
        message = f"cannot get {what} on the Hugging Face hub: {reason}"
        if constants.HF_HUB_OFFLINE or any(status in ABSENT for status in statuses):
            raise OptionalFileError(message) from error
        if HTTPStatus.TOO_MANY_REQUESTS in statuses:
            message += "; a token in HF_TOKEN raises the rate limit"
        raise UnfitError(message) from error
