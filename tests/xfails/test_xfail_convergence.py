"""After an update that leaves nothing alone, the lists are true, and stay so."""

import json
import shutil
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlassay.config.configs import find_config, load_config
from mlassay.pipeline.outcomes import Observation, decide
from mlassay.records import Extent, Failure, Record
from mlassay.xfails.editing import unified_diff
from mlassay.xfails.updates import plan_update
from support import write_case, write_config

CASES = ["add", "q/add", "r/q/add", "q/mul", "a[d]d", "suite/add"]
ENTRIES = [*CASES, "mul", "suite/q/add", "q/*"]
LISTS = ["expected_compile_failures", "expected_run_failures"]
# Two configs share lists.json, and link.json is the first under another path.
CONFIGS = ["one.json", "two.json", "link.json"]
BEHAVIOURS = {
    "passes": None,
    "refused": Failure(stage="compile", kind="diagnostic", cause="no lowering"),
    "crashes": Failure(stage="run", kind="crash", cause="it crashed"),
    "wrong": Failure(stage="compare", kind="wrong output", cause="wrong numbers"),
    "faults": Failure(stage="run", kind="GPU memory fault", cause="illegal address"),
}


@dataclass
class Project:
    root: Path

    def reset(self, lists, *, shared=False):
        extra = {"suite_lists": {"suite": "lists.json"}} if shared else lists
        shared_lists = {"file_format": "mlassay_lists_v1", **(lists if shared else {})}
        (self.root / "lists.json").write_text(json.dumps(shared_lists, indent=1))
        for name in ("one", "two"):
            write_config(self.root / f"{name}.json", config_name=name, **extra)

    def record(self, config, case, behaviour):
        failure = BEHAVIOURS[behaviour]
        extent = {"passes": Extent.VERIFIED, "refused": Extent.NOTHING}.get(behaviour, "compiled")
        return Record(
            case=f"suite/{case}",
            case_folder=str(self.root / "suite" / case),
            suite="suite",
            config=Path(config).stem,
            config_file=str(self.root / config),
            started=datetime.now(UTC),
            outcome="failed" if failure else "passed",
            extent=extent,
            failure=failure,
            binary_sha256=None if behaviour == "refused" else "0",
        )

    def verdicts(self, config, case):
        """Return the outcome that each behaviour would have."""
        lists = load_config(self.root / config).lists
        listings = lists.naming((self.root / "suite" / case).parts, "", "suite")
        records = {name: self.record(config, case, name) for name in BEHAVIOURS}
        seen = {name: Observation(r.extent, r.failure) for name, r in records.items()}
        return {name: decide(seen[name], listings).outcome for name in BEHAVIOURS}

    def update(self, records):
        update = plan_update(records)
        for edit in update.edits:
            edit.path.write_text(edit.after)
        return update


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("lists")
    for case in CASES:
        write_case(root / "suite" / case)
    (root / "suite/suite.json").write_text('{"file_format": "mlassay_suite_v1"}')
    (root / "link.json").symlink_to("one.json")
    yield Project(root)
    shutil.rmtree(root)


entries = st.sampled_from(ENTRIES) | st.fixed_dictionaries(
    {"case": st.sampled_from(ENTRIES), "kind": st.sampled_from(["crash", "wrong output"])}
)
runs = st.dictionaries(
    st.tuples(st.sampled_from(["one.json", "two.json"]), st.sampled_from(CASES)),
    st.tuples(st.sampled_from(list(BEHAVIOURS)), st.booleans()),
    min_size=1,
    max_size=6,
)


@pytest.mark.slow
@settings(max_examples=120)
@given(st.dictionaries(st.sampled_from(LISTS), st.lists(entries, max_size=3)), st.booleans(), runs)
def test_an_update_converges_or_names_the_conflict(project, lists, shared, run):
    project.reset(lists, shared=shared)
    records = [
        project.record("link.json" if linked and config == "one.json" else config, case, behaviour)
        for (config, case), (behaviour, linked) in run.items()
    ]
    not_run = [case for case in CASES if case not in {case for _, case in run}]
    before = [project.verdicts(config, case) for config in CONFIGS[:2] for case in not_run]
    was_green = {key for key, (does, _) in run.items() if project.verdicts(*key)[does].green}

    update = project.update(records)

    green = {key for key, (does, _) in run.items() if project.verdicts(*key)[does].green}
    assert len(update.left_alone) == len(run) - len(green)
    assert green >= was_green
    assert [project.verdicts(config, case) for config in CONFIGS[:2] for case in not_run] == before
    assert plan_update(records).edits == []


def test_an_entry_is_as_long_as_it_must_be_to_name_one_case(project):
    project.reset({"expected_run_failures": ["add"]})
    run = {"q/add": "passes", "add": "refused"}
    update = project.update([project.record("one.json", *test) for test in run.items()])
    lists = json.loads((project.root / "one.json").read_text())
    assert update.left_alone == []
    assert lists["expected_compile_failures"] == [f"{project.root.name}/suite/add"]
    assert lists["expected_run_failures"] == ["suite/add", "suite/r/q/add"]


def test_configs_that_share_a_list_and_disagree_are_a_named_conflict(project):
    project.reset({}, shared=True)
    run = [("one.json", "q/mul", "wrong"), ("two.json", "q/mul", "passes")]
    update = project.update([project.record(*test) for test in run])
    assert update.edits == []
    assert update.left_alone[0].endswith("in lists.json is wrong for suite/q/mul [two]")


def test_a_users_own_case_is_not_listed_in_a_bundled_config(project):
    update = plan_update([project.record(find_config("iree_cpu_default"), "add", "wrong")])
    assert update.edits == []
    assert "copy it" in update.left_alone[0]


lines = st.lists(st.sampled_from("abcd"), min_size=1, max_size=12)


@given(lines, lines)
def test_a_diff_turns_the_old_text_into_the_new(old, new):
    patched, copied = [], 0
    for line in unified_diff("f", "\n".join(old), "\n".join(new)).splitlines()[2:]:
        if line[0] == "@":
            start = int(line[4:].partition(",")[0]) - 1
            patched, copied = patched + old[copied:start], start
            continue
        if line[0] in " -":
            assert old[copied] == line[1:]
            copied += 1
        if line[0] in " +":
            patched.append(line[1:])
    assert patched + old[copied:] == new
