import pytest

from mlassay.cli.main import main
from support import Finished, run_mlassay


@pytest.fixture
def mlassay(tmp_path, monkeypatch, capfd):
    """As elsewhere, but searches run in this process, where the slow imports are paid once."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        if arguments[0] == "run":
            return run_mlassay(tmp_path, *arguments)
        capfd.readouterr()
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        printed = capfd.readouterr()
        return Finished(code, printed.err + printed.out, tmp_path / "results.json")

    return run
