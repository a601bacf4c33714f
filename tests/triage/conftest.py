import pytest

from support import Finished


@pytest.fixture
def mlassay(mlassay, command, tmp_path):
    """As elsewhere, but searches run in this process, which keeps the back ends' servers warm."""

    def run(*arguments):
        if arguments[0] == "run":
            return mlassay(*arguments)
        done = command(*arguments)
        return Finished(done.code, done.err + done.out, tmp_path / "results.json")

    return run
