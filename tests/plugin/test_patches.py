from importlib.metadata import version
from types import SimpleNamespace

import pytest
from packaging.specifiers import SpecifierSet

from mlassay.plugin import patches


@pytest.mark.parametrize(("package", "known"), patches.KNOWN_VERSIONS.items())
def test_the_pinned_releases_are_those_that_the_patches_know(package, known):
    assert version(package) in SpecifierSet(known)


def test_an_unknown_release_or_a_missing_internal_gets_a_warning(monkeypatch, tmp_path):
    with pytest.warns(pytest.PytestWarning, match="may not work"):
        patches.set_cache_folder(SimpleNamespace(), tmp_path)
    monkeypatch.setattr(patches, "version", lambda _package: "12.0")
    config = SimpleNamespace(_inicache={})
    with pytest.warns(pytest.PytestWarning, match=r"with 12\.0"):
        patches.set_cache_folder(config, tmp_path)
    assert config._inicache == {"cache_dir": str(tmp_path)}
