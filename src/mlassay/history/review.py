"""The review of a history: its findings and gaps as data, and their descriptions in plain text.

`history check` and the dashboard both show a `Review`.
"""

import shlex
from collections.abc import Sequence
from functools import cached_property

from mlassay.history.absences import find_absences, silent_sources, unfinished_nights
from mlassay.history.change_points import SHORTEST_SERIES
from mlassay.history.findings import (
    Analysis,
    Finding,
    FindingStatus,
    KernelShift,
    changed_kernels,
    findings_of,
)
from mlassay.history.series import ERROR, History
from mlassay.history.store import Header
from mlassay.metrics import TIME, Unit
from mlassay.text import wording
from mlassay.text.kernels import change_word, changed_facts, concern
from mlassay.text.markdown import Table

_NAMES_SHOWN = 10
_FINDINGS_WITH_KERNELS = 10
_KERNELS_SHOWN = 3
_FACTS_SHOWN = 3


class Review:
    """The regressions in a history, and the gaps that could hide one.

    Attributes:
        open: the regressions that make `history check` fail.
        unconfirmed: large worsenings that are too recent to count yet.
        absences: the tests and benchmarks that have stopped reporting.
        missing: those absences that are neither retired nor moved to another machine.
        silent: the last night of each config that has stopped reporting altogether.
        red_tests: the tests that still run, and were red in their latest run.
        judged: the number of series that are long enough to judge.
        has_gated_series: whether any series can be red. A numerical error's cannot.
    """

    def __init__(self, history: History, analyses: Sequence[Analysis]) -> None:
        self.history, self.analyses = history, analyses
        self.open = findings_of(analyses, FindingStatus.OPEN)
        self.unconfirmed = findings_of(analyses, FindingStatus.UNCONFIRMED)
        self.absences = find_absences(history)
        self.missing = [absence for absence in self.absences if not absence.is_explained]
        self.silent = silent_sources(history, self.absences)
        gone = {absence.key for absence in self.absences if not absence.still_runs}
        self.red_tests = []
        for key, timeline in sorted(history.timelines.items()):
            if key not in gone and not timeline.spans[-1].ending.outcome.green:
                self.red_tests.append(key)
        gated = [analysis for analysis in analyses if analysis.metric is not ERROR]
        self.judged = sum(analysis.judged for analysis in gated or analyses)
        self.has_gated_series = bool(gated)

    @property
    def headline(self) -> str:
        if not self.judged:
            line = f"No series has the {SHORTEST_SERIES} nights that it takes to judge one"
        elif self.open:
            line = f"{wording.counted(len(self.open), 'open regression')} in {self.judged:,} series"
        else:
            line = f"No open regression in {self.judged:,} series"
        if self.red_tests:
            line += f"; {wording.counted(len(self.red_tests), 'red test')}"
        if self.unconfirmed:
            line += f"; {len(self.unconfirmed):,} unconfirmed"
        if self.missing:
            line += f"; {len(self.missing):,} stopped reporting"
        return line

    @property
    def misdated(self) -> list[str]:
        return [f"{run.night} in {'/'.join(run.path.parts[-2:])}" for run in self.history.misdated]

    @cached_property
    def remarks(self) -> list[str]:
        """A line for each kind of thing that is not red, but keeps the verdict from being green."""
        untimed, untested = [], []
        for absence in self.missing:
            if absence.key.source in self.silent:
                continue  # Its whole config is listed instead.
            if absence.timed:
                untimed.append(f"{absence.key} after {absence.last_night}")
            else:
                untested.append(f"{absence.key} after {absence.last_night}")
        silent = [
            f"{str(source) or 'imported times'} after {night}"
            for source, night in self.silent.items()
        ]
        unfinished = [
            f"{str(source) or 'a run'} on {night.date}: {', '.join(night.unfinished)}"
            for source, night in unfinished_nights(self.history)
        ]
        unconfirmed = list(map(_finding_text, self.unconfirmed))
        suspected = list(map(_finding_text, findings_of(self.analyses, FindingStatus.SUSPECTED)))
        groups = {
            "Unconfirmed: far beyond the noise, but too recent to count": unconfirmed,
            "Suspected, but could be chance among so many series": suspected,
            "Configs that are no longer timed or tested": silent,
            "No longer timed": untimed,
            "No longer tested": untested,
            "Red in their latest run": list(map(str, self.red_tests)),
            "Unfinished": unfinished,
            "Left out, since dated far in the future": self.misdated,
            f"Not judged, with fewer than {SHORTEST_SERIES} nights of baseline": self._not_judged(),
        }
        return [_remark(title, names) for title, names in groups.items() if names]

    def text(self, findings: Sequence[Finding]) -> str:
        """Return the review for a terminal, with a table of these findings."""
        parts = [*self.kernel_lines(), *self.remarks, self.latest_night_line(), self.headline]
        if findings:
            parts.insert(0, findings_table(findings).aligned())
        return "\n\n".join(parts)

    def latest_night_line(self) -> str:
        newest = self.history.newest
        return f"The latest night is {newest.date()}." if newest else "No run has been added."

    def kernel_lines(self) -> list[str]:
        lines = []
        for finding in [*self.open, *self.unconfirmed][:_FINDINGS_WITH_KERNELS]:
            if kernels := kernel_rows(self.history, finding)[:_KERNELS_SHOWN]:
                changes = "; ".join(f"{name} ({change})" for name, change in kernels)
                lines.append(f"Kernels of {finding.key}, for its {finding.metric.label}: {changes}")
        return lines

    def _not_judged(self) -> list[str]:
        gone = {absence.key for absence in self.absences}
        young = [a for a in self.analyses if a.metric is TIME and not a.judged]
        return [str(analysis.key) for analysis in young if analysis.key not in gone]


def findings_table(findings: Sequence[Finding]) -> Table:
    header = ["Benchmark", "Metric", "Night", "Change", "Level before", "Level after"]
    header += ["Kind", "Compiler", "Commits", "Note"]
    # Imported times have no commits, and most findings no note.
    return Table(header, list(map(_finding_row, findings)), right=(3, 4, 5)).without_empty_columns()


def _finding_row(finding: Finding) -> list[str]:
    status = "" if finding.status is FindingStatus.OPEN else finding.status
    return [
        str(finding.key),
        finding.metric.label,
        nights_text(finding),
        change_text(finding),
        level_text(finding, finding.shift.before),
        level_text(finding, finding.shift.after),
        kind_text(finding),
        compilers_text(finding),
        commits_text(finding),
        "; ".join(filter(None, [status, machine_note(finding)])),
    ]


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
    earliest, latest = finding.earliest.night, finding.latest_start.night
    if earliest == latest:
        return earliest
    return f"{finding.first.night} ({earliest} to {latest})"


def kind_text(finding: Finding) -> str:
    return f"drift until {finding.first_new.night}" if finding.is_drift else "step"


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
    words = ["mlassay", "history", "accept", name, "--history", "DIR"]
    words += ["--config", config, "--machine", machine, "--metric", finding.metric.label]
    return shlex.join([*words, "--date", finding.first.night, "--reason", "WHY"])


def kernel_rows(history: History, finding: Finding) -> list[tuple[str, str]]:
    """Return each kernel that changed across the shift, and how, the likeliest cause first."""
    changes = changed_kernels(history, finding)
    if not finding.metric.of_kernel:
        changes.sort(key=lambda one: (-one.growth_ms, concern(one.pair.kernel) if one.pair else ()))
    return [(change.name, _kernel_text(change)) for change in changes]


def _kernel_text(change: KernelShift) -> str:
    parts = []
    if change.before_ms or change.after_ms:
        times = (wording.figure_text(TIME, ms) for ms in (change.before_ms, change.after_ms))
        parts.append(" → ".join(time or "absent" for time in times))
    if (pair := change.pair) and pair.changed:
        parts += changed_facts(pair)[:_FACTS_SHOWN] or [change_word(pair)]
    return ", ".join(parts)


def _finding_text(finding: Finding) -> str:
    change = f"{finding.metric.label} {change_text(finding)}"
    return f"{finding.key} {change} on {finding.first.night}"


def _remark(title: str, names: Sequence[str]) -> str:
    line = f"{title} ({len(names):,}): {'; '.join(names[:_NAMES_SHOWN])}"
    return f"{line}; and more" if len(names) > _NAMES_SHOWN else line
