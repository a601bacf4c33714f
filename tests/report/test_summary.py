import html
import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mlassay.cli.main import main
from mlassay.records import (
    Failure,
    OutputError,
    Record,
    Results,
    Stack,
    read_results,
    write_results,
)
from mlassay.report.merging import merge_results
from mlassay.report.summary import render_summary
from mlassay.text import markdown, wording

NOW = datetime(2026, 1, 1, tzinfo=UTC)
to_html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render


def record(case, config="cpu", cause=None, details=""):
    failure = cause and Failure(stage="compile", kind="diagnostic", cause=cause, details=details)
    outcome, extent = ("failed", "nothing") if cause else ("passed", "verified")
    return Record(
        case=case, config=config, started=NOW, outcome=outcome, extent=extent, failure=failure
    )


def results(*records):
    return Results(file_format="mlassay_results_v1", started=NOW, seconds=1, records=records)


def test_the_verdict_comes_first_then_the_table_then_causes_by_size():
    records = [record("a"), record("a", "gpu", "rare"), *(record(c, "gpu", "common") for c in "bc")]
    summary = render_summary(results(*records))
    assert summary.startswith(
        "## ❌ 3 failed, 1 passed (1 verified)\n\n| Case | cpu | gpu |\n| --- | --- | --- |\n"
        "| a | ✅ verified | ❌ failed at compile |\n"
    )
    titles = re.findall("<summary>(.*?)</summary>", summary)
    assert titles[:2] == ["2 tests: compile failed: common", "1 test: compile failed: rare"]


def test_thousands_of_failures_fit_githubs_limit_and_stay_well_formed():
    records = [record(f"c{n}", cause=f"cause {n % 900}", details="é" * 9000) for n in range(5000)]
    summary = render_summary(results(*records), xfail_diff="+ entry\n" * 5000)
    assert len(summary.encode()) <= 1 << 20
    assert summary.startswith("## ❌ 5,000 failed")
    assert summary.count("<details>") == summary.count("</details>") > 10
    assert "more causes are left out" in summary


def test_an_intermittent_failure_is_a_warning_by_its_field_and_not_by_its_words():
    listed, other = record("listed"), record("other")
    listed.reason, listed.intermittent = "passed this time", True
    other.reason = "seen once (intermittent)"
    assert wording.notices(results(listed, other)) == ["listed [cpu]: passed this time"]


def test_a_large_green_run_is_counted_not_listed():
    summary = render_summary(results(*(record(f"c{n}") for n in range(1000))))
    assert "| 1,000 cases | 1,000 passed (1,000 verified) |" in summary


def test_cases_that_no_config_suits_are_counted_and_bury_nothing():
    skip = {"outcome": "skipped", "skip_kind": "unsuited", "reason": "no form"}
    skips = [Record(case=f"a{n}", config="cpu", started=NOW, **skip) for n in range(500)]
    summary = render_summary(results(record("z"), *skips))
    assert "| z | ✅ verified |\n| 500 more cases | 500 skipped |" in summary
    assert "| 500 | no form |" in summary


def test_results_of_other_compilers_or_days_do_not_merge_in_silence():
    parts = {name: results(record(name)) for name in "ab"}
    for part in parts.values():
        part.records[0].stack = Stack(backend="iree", compiler_version="3.14")
    assert (merge_results(parts).green, merge_results(parts).warnings) == (True, [])
    parts["b"].records[0].stack.compiler_version = "3.11"
    parts["b"].started -= timedelta(days=2)
    merged = merge_results(parts)
    assert merged.incomplete.endswith("different compilers: 3.14 in a, 3.11 in b.")
    assert merged.warnings[0].startswith("b started 48 hours before a")
    assert {"iree 3.14", "iree 3.11"} == set(re.findall(r"iree 3\.\d+", render_summary(merged)))


def test_a_tools_output_cannot_leave_its_block():
    nasty = "```\n</details><script>x</script>\n````"
    page = to_html(render_summary(results(record("<b>|*a*", "[x](y)", "<i>`", nasty))))
    assert not re.search("<(script|b|i|em|a )>?\\b", page)
    assert page.count("<details>") == page.count("</details>")


@pytest.mark.slow
@given(st.text("a_*`|[]()<>&\\!#~-+=: 1.\n", min_size=1).filter(str.strip))
def test_any_text_stays_text_in_a_table(raw):
    page = to_html(markdown.Table(["h"], [[raw]]).markdown())
    (cell,) = re.findall("<td>(.*)</td>", page)
    assert "<" not in cell
    assert html.unescape(cell) == " ".join(raw.split())


def test_results_survive_their_file_even_with_an_infinite_error(tmp_path):
    stored = results(record("a"))
    stored.records[0].outputs = [OutputError(name="y", matches=False, relative_l2=float("inf"))]
    write_results(tmp_path / "r.json", stored)
    assert read_results(tmp_path / "r.json") == stored


def test_the_merged_files_may_be_named_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_results(tmp_path / "1.json", results(record("a")))
    assert main(["summary", "1.json", "--results-file=~/all.json", "--summary-file=~/s.md"]) == 0
    assert {file.name for file in tmp_path.glob("home/*")} == {"all.json", "s.md"}


def test_seconds_that_round_up_carry_into_the_minutes():
    assert wording.seconds_text(179.7) == "3 min 0 s"
