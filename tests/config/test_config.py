import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlassay.config.checks import write_schemas
from mlassay.config.configs import bundled_configs, find_config, load_config, load_configs
from mlassay.config.lists import ListEntry, ListIndex, Lists, listings_of, names_path
from mlassay.errors import BadFileError
from support import CHECKOUT, write_config

HEAD = '{\n  config_name: "a", // JSON5\n  iree_compile_flags: [], iree_run_module_flags: [],\n'


@pytest.mark.parametrize(
    ("rest", "says"),
    [
        ("skip_run_test: []}", ":4: unknown key 'skip_run_test'; did you mean 'skip_run_tests'?"),
        ("expected_timeouts: [\n{case: 'a', reson: ''}]}", ":5: unknown key"),
        ("expected_timeouts: [{case: 'a', reson: ''}]}", "did you mean 'reason'?"),
        ("skip_run_tests: 'a'}", ":4: skip_run_tests: Input should be a list"),
        ("skip_run_tests: ['']}", "must name a case"),
        ("skip_run_tests: [{case: 'a', match: '('}]}", "not a regular expression"),
        ("skip_run_tests: [{case: 'a', versions: '3.14'}]}", "not a range of versions"),
        ("skip_run_tests: [],\nskip_run_tests: []}", ":5: the key 'skip_run_tests' appears twice"),
        ("skip_run_tests: ['a'\n'b']}", ":5: not valid JSON5"),
        ("file_format: 'mlassay_config_v9'}", "this release reads 'mlassay_config_v1'"),
        ("migraphx: null, migraph: {}}", "did you mean 'migraphx'?"),
    ],
)
def test_a_bad_config_names_the_line_and_the_fix(tmp_path, rest, says):
    (path := tmp_path / "c.json").write_text(HEAD + rest)
    with pytest.raises(BadFileError, match=r"c\.json:\d") as raised:
        load_config(path)
    assert says in str(raised.value)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "not valid JSON5"),
        (b"[]", "a config is an object"),
        (b"{config_name: 'a'}", "'iree_compile_flags' is missing"),
        ("{}".encode("utf-16"), "save the file as UTF-8"),
        (b"[" * 5000, "not valid JSON5"),
        (b" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_config_is_refused(tmp_path, content, says):
    (path := tmp_path / "c.json").write_bytes(content)
    with pytest.raises(BadFileError, match=says):
        load_config(path)


def test_configs_come_from_the_option_then_the_environment_then_the_default(monkeypatch):
    assert [config.name for config in load_configs(None)] == ["iree_cpu_default"]
    monkeypatch.setenv("IREE_TEST_CONFIG_FILES", "iree_cpu_o3.json; iree_sm80_default;")
    assert [config.name for config in load_configs(None)] == ["iree_cpu_o3", "iree_sm80_default"]
    assert [config.name for config in load_configs(["iree_cpu_o3"] * 2)] == ["iree_cpu_o3"]


def test_a_misspelt_bundled_name_gets_the_nearest():
    with pytest.raises(BadFileError, match="did you mean 'iree_gfx90a_tuned'"):
        find_config("iree_gfx90_tuned")


def test_configs_that_share_a_name_are_told_apart(tmp_path):
    paths = [str(write_config(tmp_path / name)) for name in ("a.json", "b.json")]
    assert [config.name for config in load_configs(paths)] == ["a", "b"]


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("test_abs", True),
        ("onnx/node/test_abs/", True),
        ("node\\test_abs", True),
        ("node/test_*", True),
        ("abs", False),
        ("node", False),
        ("onnx/*", False),
        ("a/b/onnx/node/test_abs", False),
    ],
)
def test_an_entry_matches_trailing_whole_parts(pattern, matches):
    assert names_path(pattern, ("/", "onnx", "node", "test_abs")) is matches


parts = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3)
globs = st.lists(st.sampled_from(["a", "b", "ab", "*", "a*"]), min_size=1, max_size=3).map("/".join)


@given(st.lists(globs, max_size=6), parts, st.sampled_from(["", "a"]))
def test_the_index_finds_what_a_full_search_finds(patterns, folder, variant):
    listings = listings_of(Lists(skip_run_tests=patterns), CHECKOUT)
    paths = [tuple(folder), *([(*folder, variant)] if variant else [])]
    expected = [x for x in listings if any(names_path(x.entry.case, path) for path in paths)]
    found = ListIndex(listings).naming(tuple(folder), variant, None)
    assert sorted(x.index for x in found) == [x.index for x in expected]


@pytest.mark.parametrize(
    ("version", "applies"), [("3.14.0rc20261115", True), ("3.13.0", False), (None, True)]
)
def test_a_release_candidate_counts_as_its_release(version, applies):
    assert ListEntry(case="a", versions=">=3.14").applies_to(version) is applies


def test_the_published_schemas_are_current(tmp_path):
    for path in write_schemas(tmp_path):
        published = (CHECKOUT / "schemas" / path.name).read_text()
        assert path.read_text() == published, "run: mlassay check --write-schemas schemas"


def test_the_config_schema_agrees_with_the_reader():
    schema = json.loads((CHECKOUT / "schemas/config.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    for path in bundled_configs():
        validator.validate(json.loads(path.read_text()))
    assert validator.is_valid({"config_name": "a", "skip_run_tests": ["b", {"case": "c"}]})
    assert not validator.is_valid({"config_name": "a", "skip_run_test": []})
