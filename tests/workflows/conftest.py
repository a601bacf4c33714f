import pytest

from workflows.stand_ins.api import REPOSITORY, Api


@pytest.fixture
def api(monkeypatch):
    api = Api()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield api
    api.close()


@pytest.fixture
def github(command, monkeypatch, api):
    """Run `mlassay github` in this process, and return its exit code and all that it printed."""
    monkeypatch.setenv("GITHUB_API_URL", api.url)
    monkeypatch.setenv("GITHUB_REPOSITORY", REPOSITORY)
    monkeypatch.setenv("GITHUB_TOKEN", "issues,pull-requests")

    def run(*arguments):
        done = command("github", *arguments)
        return done.code, done.out + done.err

    return run
