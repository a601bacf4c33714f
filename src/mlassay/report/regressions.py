"""What `history check` says: in the terminal, in a job summary and as JSON."""

import math
import shlex
from collections.abc import Iterator, Sequence
from functools import cached_property

from mlassay.history.absences import Absence, find_absences, silent_sources, unfinished_nights
from mlassay.history.change_points import SHORTEST_SERIES
from mlassay.history.entries import Header, Key
from mlassay.history.findings import Analysis, Finding, Status, findings_of
from mlassay.history.kernels import KernelChange, changed_kernels
from mlassay.history.series import ERROR, History, Run
from mlassay.metrics import TIME, Unit
from mlassay.report import verdicts
from mlassay.report.kernels import change_word, changes_table, concern
from mlassay.text import markdown as md
from mlassay.text import wording
from mlassay.text.markdown import Table

_NAMES_SHOWN = 10
_ROWS_IN_SUMMARY = 200
_FINDINGS_WITH_KERNELS = 10
_KERNELS_SHOWN = 3
_FACTS_SHOWN = 3


class Review:
    """What a history shows, and what it leaves out: silence must never be taken for health."""

    def __init__(self, history: History, analyses: Sequence[Analysis]) -> None:
        self.history, self.analyses = history, analyses
        self.open = findings_of(analyses, Status.OPEN)
        self.unconfirmed = findings_of(analyses, Status.UNCONFIRMED)
        self.absences = find_absences(history)
        self.silent = silent_sources(history, self.absences)
        gone = {absence.key for absence in self.absences if not absence.still_runs}
        self.red_tests: list[Key] = [
            key
            for key, course in sorted(history.courses.items())
            if key not in gone and not course.spans[-1].ending.outcome.green
        ]

    @cached_property
    def verdict(self) -> verdicts.Verdict:
        # An error is never red here, so errors alone are counted but earn no green verdict.
        gated = [a for a in self.analyses if a.metric is not ERROR]
        judged = sum(a.judged for a in gated or self.analyses)
        if not judged:
            line = f"No series has the {SHORTEST_SERIES} nights that it takes to judge one"
        elif self.open:
            line = f"{wording.counted(len(self.open), 'open regression')} in {judged:,} series"
        else:
            line = f"No open regression in {judged:,} series"
        if self.red_tests:
            line += f"; {wording.counted(len(self.red_tests), 'red test')}"
        if self.unconfirmed:
            line += f"; {len(self.unconfirmed):,} unconfirmed"
        if missing := sum(not absence.is_explained for absence in self.absences):
            line += f"; {missing:,} stopped reporting"

        if self.open:
            status = verdicts.Status.RED
        elif self.unconfirmed or missing or self.red_tests:
            status = verdicts.Status.DOUBTFUL
        elif gated and judged and not self.remarks:
            status = verdicts.Status.GREEN
        else:
            status = verdicts.Status.INCONCLUSIVE
        return verdicts.Verdict(status=status, line=line)

    @cached_property
    def remarks(self) -> list[str]:
        """Say what is not red, but keeps the verdict from being green."""
        missing = [
            absence
            for absence in self.absences
            if not absence.is_explained and absence.key.source not in self.silent
        ]
        groups = {
            "Unconfirmed, far beyond the noise but less than three nights old": list(
                map(_finding_text, self.unconfirmed)
            ),
            "Suspected, but could be luck among so many series": list(
                map(_finding_text, findings_of(self.analyses, Status.SUSPECTED))
            ),
            "Configs that are no longer timed or tested": [
                f"{str(source) or 'imported times'} after {night}"
                for source, night in self.silent.items()
            ],
            "No longer timed": [_absence_text(one) for one in missing if one.timed],
            "No longer tested": [_absence_text(one) for one in missing if not one.timed],
            "Red in their latest run": list(map(str, self.red_tests)),
            "Unfinished": [
                f"{str(source) or 'a run'} on {night.date}: {', '.join(night.unfinished)}"
                for source, night in unfinished_nights(self.history)
            ],
            f"Not judged, with fewer than {SHORTEST_SERIES} nights of baseline": self._not_judged(),
        }
        return [f"{title} ({len(its):,}): {_some(its)}" for title, its in groups.items() if its]

    def text(self, findings: Sequence[Finding]) -> str:
        table = [findings_table(findings).aligned()] if findings else []
        notes = [*self._kernel_lines(), *self.remarks, self._latest_night()]
        return "\n\n".join([*table, *notes, self.verdict.line])

    def sections(self) -> Iterator[str]:
        """Yield the Markdown sections, the most needed first."""
        yield self.verdict.heading
        if self.open:
            yield findings_table(self.open[:_ROWS_IN_SUMMARY]).markdown()
        if (more := len(self.open) - _ROWS_IN_SUMMARY) > 0:
            yield f"The dashboard has the other {more:,}."
        yield from map(md.text, [*self.remarks, *self._kernel_lines(), self._latest_night()])

    def _latest_night(self) -> str:
        newest = self.history.newest
        return f"The latest night is {newest.date()}." if newest else "No run has been added."

    def _not_judged(self) -> list[str]:
        gone = {absence.key for absence in self.absences}
        young = [a for a in self.analyses if a.metric is TIME and not a.judged]
        return [str(analysis.key) for analysis in young if analysis.key not in gone]

    def _kernel_lines(self) -> Iterator[str]:
        for finding in [*self.open, *self.unconfirmed][:_FINDINGS_WITH_KERNELS]:
            if kernels := kernel_rows(self.history, finding)[:_KERNELS_SHOWN]:
                changes = "; ".join(f"{name} ({change})" for name, change in kernels)
                yield f"Kernels of {finding.key}, for its {finding.metric.label}: {changes}"


def findings_table(findings: Sequence[Finding]) -> Table:
    header = ["Benchmark", "Metric", "Night", "Change", "Level before", "Level after"]
    header += ["Kind", "Compiler", "Commits", "Note"]
    rows = [
        [
            str(finding.key),
            finding.metric.label,
            nights_text(finding),
            change_text(finding),
            level_text(finding, finding.shift.before),
            level_text(finding, finding.shift.after),
            kind_text(finding),
            compilers_text(finding),
            commits_text(finding),
            "; ".join(filter(None, [_status_note(finding), machine_note(finding)])),
        ]
        for finding in findings
    ]
    # Imported times have no commits, and most findings no note. Those columns come last.
    kept = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return Table([header[c] for c in kept], [[row[c] for c in kept] for row in rows], (3, 4, 5))


def finding_object(finding: Finding) -> dict[str, object]:
    shift = finding.shift
    before, after = float(f"{shift.before:.6g}"), float(f"{shift.after:.6g}")
    if finding.metric.unit in (Unit.COUNT, Unit.BYTES):
        before, after = round(shift.before), round(shift.after)
    return {
        "benchmark": finding.key.benchmark,
        "date": _date(finding.first),
        "change": round(shift.change, 4) if math.isfinite(shift.change) else None,
        "kind": "drift" if finding.is_drift else "step",
        "config": finding.key.config or None,
        "machine": finding.key.machine or None,
        "before_ms": before if finding.metric is TIME else None,
        "after_ms": after if finding.metric is TIME else None,
        "compiler_before": compiler_of(finding.surely_old.header),
        "compiler_after": compiler_of(finding.surely_new.header),
        "likely_machine": finding.likely_machine,
        "metric": finding.metric.label,
        "status": finding.status,
        "before": before,
        "after": after,
        "earliest_date": _date(finding.earliest),
        "latest_date": _date(finding.latest_start),
        "commit_before": finding.surely_old.header.tested_commit,
        "commit_after": finding.surely_new.header.tested_commit,
    }


def level_text(finding: Finding, level: float) -> str:
    return f"{level:.2e}" if finding.metric is ERROR else wording.figure_text(finding.metric, level)


def change_text(finding: Finding) -> str:
    """A count changes by a number, an error by a factor, and anything else by a share."""
    shift = finding.shift
    if finding.metric.unit is Unit.COUNT or not shift.before:
        return f"{shift.after - shift.before:+,.0f}"
    if finding.metric is ERROR and shift.change > 0:
        return f"{shift.change + 1:,.1f}x"
    return wording.percent_text(shift.change)


def nights_text(finding: Finding) -> str:
    """Give the likeliest night, and the range if it may have been another."""
    earliest, latest = _date(finding.earliest), _date(finding.latest_start)
    if earliest == latest:
        return earliest
    return f"{_date(finding.first)} ({earliest} to {latest})"


def kind_text(finding: Finding) -> str:
    return f"drift until {_date(finding.first_new)}" if finding.is_drift else "step"


def compiler_of(header: Header) -> str | None:
    version, commit = header.compiler_version, header.compiler_commit
    return wording.build_text(version, commit) if version or commit else None


def compilers_text(finding: Finding) -> str:
    before, after = compiler_of(finding.surely_old.header), compiler_of(finding.surely_new.header)
    if before == after:
        return f"{before}, unchanged" if before else "not recorded"
    return f"{before or 'not recorded'} → {after or 'not recorded'}"


def commits_text(finding: Finding) -> str:
    """Give the tested commits among which the cause lies, as `git log` takes them."""
    before, after = finding.surely_old.header.tested_commit, finding.surely_new.header.tested_commit
    if not (before and after):
        return ""
    return f"{before[:10]}, unchanged" if before == after else f"{before[:10]}..{after[:10]}"


def machine_note(finding: Finding) -> str:
    if not finding.likely_machine:
        return ""
    note = "likely the machine: nearly all of its series shifted at once"
    if compiler_of(finding.surely_old.header) != compiler_of(finding.surely_new.header):
        note += ", though the compiler changed too"
    return note


def accept_command(finding: Finding) -> str:
    name, config, machine = finding.key
    options = {"config": config, "machine": machine, "metric": finding.metric.label}
    options |= {"date": _date(finding.first), "reason": "WHY"}
    words = [word for option, value in options.items() for word in (f"--{option}", value)]
    return shlex.join(["mlassay", "history", "accept", name, "--history", "DIR", *words])


def kernel_rows(history: History, finding: Finding) -> list[tuple[str, str]]:
    """Return each kernel that changed across the shift, and how, the likeliest cause first."""
    changes = changed_kernels(history, finding)
    if not finding.metric.of_kernel:
        changes.sort(key=lambda one: (-one.growth_ms, concern(one.pair.kernel) if one.pair else ()))
    return [(change.name, _kernel_text(change)) for change in changes]


def _kernel_text(change: KernelChange) -> str:
    parts = []
    if change.before_ms or change.after_ms:
        times = (wording.figure_text(TIME, ms) for ms in (change.before_ms, change.after_ms))
        parts.append(" → ".join(time or "absent" for time in times))
    if (pair := change.pair) and pair.changed:
        if pair.old and pair.new:
            table = changes_table([pair])
            cells = zip(table.header, table.rows[0], strict=True)
            facts = [f"{title} {cell.replace('->', '→')}" for title, cell in cells if "->" in cell]
            parts += facts[:_FACTS_SHOWN] or ["changed"]
        else:
            parts.append(change_word(pair))
    return ", ".join(parts)


def _status_note(finding: Finding) -> str:
    return "" if finding.status is Status.OPEN else finding.status


def _finding_text(finding: Finding) -> str:
    change = f"{finding.metric.label} {change_text(finding)}"
    return f"{finding.key} {change} on {_date(finding.first)}"


def _absence_text(absence: Absence) -> str:
    return f"{absence.key} after {absence.last_night}"


def _some(names: Sequence[str]) -> str:
    more = ["and more"] if len(names) > _NAMES_SHOWN else []
    return "; ".join([*names[:_NAMES_SHOWN], *more])


def _date(run: Run) -> str:
    return f"{run.time:%Y-%m-%d}"
