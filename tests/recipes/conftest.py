from collections.abc import Callable
from pathlib import Path

import pytest

from mlassay.records import Record


@pytest.fixture
def suite(tmp_path: Path) -> Path:
    return tmp_path / "sdxl"


@pytest.fixture
def export(suite: Path, command: Callable) -> Callable[..., str]:
    """Runs `mlassay export` into `suite`. Returns its complaint, which is empty if it succeeded."""

    def run(*arguments: object) -> str:
        done = command("export", "--to", suite, *arguments)
        assert done.code in (0, 4)
        return done.err if done.code else ""

    return run


@pytest.fixture
def run_case(suite: Path, mlassay: Callable) -> Callable[[str, str], Record]:
    """Runs one kind of weights of a case in `suite` on IREE's CPU backend."""

    def run(case: str, kind: str) -> Record:
        done = mlassay("run", f"{suite / case / 'case.json'}::{kind}")
        assert done.code in (0, 1), done.output
        (record,) = done.records.values()
        assert record.outcome.green == (done.code == 0)
        return record

    return run


@pytest.fixture
def snapshot(suite: Path) -> Callable[[], dict[Path, bytes]]:
    return lambda: {path: path.read_bytes() for path in suite.rglob("*") if path.is_file()}
