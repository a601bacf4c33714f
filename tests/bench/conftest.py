from dataclasses import dataclass

import pytest

from mlassay.cli.main import main


@dataclass
class Printed:
    code: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `mlassay` in this process, in the test's folder: starting Python is most of its cost."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main(list(map(str, arguments)))
        return Printed(code, *capsys.readouterr())

    return run
