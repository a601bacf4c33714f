"""The data inside the dashboard, which templates/data.js reads.

The index has all that lists and counts need. The nightly values, which are most of the page, lie
in chunks that the browser unpacks only when it draws one of their charts.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlassay.bench.statistics import Floats
from mlassay.history.absences import Absence, unfinished_nights
from mlassay.history.change_points import SHORTEST_SERIES, Fit
from mlassay.history.dashboard.grouping import SuiteMean, common_causes, suite_means
from mlassay.history.findings import Analysis, Finding, FindingStatus, findings_of
from mlassay.history.outcomes import Night, NightResult
from mlassay.history.review import (
    Review,
    accept_command,
    change_text,
    commits_text,
    compiler_of,
    compilers_text,
    kernel_rows,
    kind_text,
    level_text,
    machine_note,
    nights_text,
)
from mlassay.history.series import Numbering, Series, StoredRun, is_noisy, tracked_metrics
from mlassay.history.store import Key, RunSource
from mlassay.metrics import TIME, Metric, Unit
from mlassay.records import Outcome

_ITEMS_PER_CHUNK = 50
_DIGITS = 4
"""As elements.js shows a figure. An error has one fewer."""
_FINDINGS_WITH_KERNELS = 200
_KERNELS_SHOWN = 12

PageJson = dict[str, Any]


class PageData:
    """Turns a review into the page's JSON. Read all of `chunks` first, then call `index`.

    An item is one test or benchmark under one config on one machine. Items, runs and endings are
    each listed once in the index, and referred to by their numbers elsewhere.
    """

    def __init__(self, review: Review) -> None:
        self._review, self._history = review, review.history
        self._items = {key: number for number, key in enumerate(review.history.keys)}
        self._analyses: dict[Key, list[Analysis]] = defaultdict(list)
        for analysis in review.analyses:
            self._analyses[analysis.key].append(analysis)
        sources = sorted({*(key.source for key in self._items), *self._history.nights})
        self._sources = {source: number for number, source in enumerate(sources)}
        self._runs: Numbering[StoredRun] = Numbering()
        self._endings: Numbering[NightResult] = Numbering()

    def chunks(self) -> Iterator[list[PageJson]]:
        """Yield each item's series by metric. This numbers the runs that `index` lists."""
        keys = list(self._items)
        for start in range(0, len(keys), _ITEMS_PER_CHUNK):
            yield [
                {analysis.metric.name: self._series(analysis) for analysis in self._analyses[key]}
                for key in keys[start : start + _ITEMS_PER_CHUNK]
            ]

    def index(self) -> PageJson:
        absences = {absence.key: absence for absence in self._review.absences}
        unfinished = dict(unfinished_nights(self._history))
        items = [self._item(key, absences.get(key)) for key in self._items]
        findings = findings_of(self._review.analyses, *FindingStatus)
        causes: dict[int, str] = {}
        for together in common_causes(findings):
            lead = together[0]
            name = f"{lead.first.night} {lead.metric.name} {lead.status} {lead.key}"
            causes |= dict.fromkeys(map(id, together), name)
        findings_json = [
            self._finding(finding, rank) | {"cause": causes.get(id(finding))}
            for rank, finding in enumerate(findings)
        ]
        return {
            "itemsPerChunk": _ITEMS_PER_CHUNK,
            "shortestSeries": SHORTEST_SERIES,
            "metrics": list(map(_metric, tracked_metrics())),
            "redOutcomes": [outcome for outcome in Outcome if not outcome.green],
            "sources": [self._source(source, source in unfinished) for source in self._sources],
            "items": items,
            "findings": findings_json,
            "means": [self._mean(mean) for mean in suite_means(self._history)],
            "misdated": self._review.misdated,
            "endings": [ending._asdict() for ending in self._endings],
            "runs": [_run(run) for run in self._runs],
        }

    def _source(self, source: RunSource, unfinished: bool) -> PageJson:
        silent = self._review.silent.get(source)
        return source._asdict() | {
            "nights": [_night(night) for night in self._history.nights.get(source, [])],
            "silentAfter": silent and silent.isoformat(),
            "unfinished": unfinished,
        }

    def _item(self, key: Key, absence: Absence | None) -> PageJson:
        timeline = self._history.timelines.get(key)
        spans = timeline.spans if timeline else []
        item: PageJson = {
            "name": key.benchmark,
            "source": self._sources[key.source],
            "spans": [[span.first, span.last, self._endings[span.ending]] for span in spans],
            "latest": {
                a.metric.name: [_recent_value(a), self._runs[a.series.runs[-1]], a.judged]
                for a in self._analyses[key]
            },
            "acceptances": [
                {"time": time.isoformat(), "reason": reason, "metric": metric}
                for time, reason, metric, _ in self._history.acceptances.get(key, [])
            ],
        }
        if absence:
            item["absence"] = {
                "lastNight": absence.last_night.isoformat(),
                "timed": absence.timed,
                "stillRuns": absence.still_runs,
                "retired": absence.retired,
                "moved": absence.moved,
            }
        return item

    def _finding(self, finding: Finding, rank: int) -> PageJson:
        kernels = []
        if finding.status.is_unresolved and rank < _FINDINGS_WITH_KERNELS:
            kernels = kernel_rows(self._history, finding)
        return {
            "item": self._items[finding.key],
            "metric": finding.metric.name,
            "status": finding.status,
            "change": change_text(finding),
            "before": level_text(finding, finding.shift.before),
            "after": level_text(finding, finding.shift.after),
            "nights": nights_text(finding),
            "kind": kind_text(finding),
            "accept": finding.status.is_unresolved and accept_command(finding),
            "compilers": compilers_text(finding),
            "commits": commits_text(finding),
            "note": machine_note(finding),
            "kernels": kernels[:_KERNELS_SHOWN],
            "moreKernels": max(len(kernels) - _KERNELS_SHOWN, 0),
            "first": self._runs[finding.first],
            "surelyOld": self._runs[finding.surely_old],
            "earliest": self._runs[finding.earliest],
            "surelyNew": self._runs[finding.surely_new],
        }

    def _mean(self, mean: SuiteMean) -> PageJson:
        return {
            "name": mean.key.benchmark,
            "source": self._sources[mean.key.source],
            "benchmarks": mean.benchmarks,
            "unchecked": mean.unchecked,
            "series": self._points(TIME, mean.series) | {"spikes": [], "levels": []},
        }

    def _series(self, analysis: Analysis) -> PageJson:
        spikes, levels = [], []
        if is_noisy(analysis.metric):
            for start, fit in analysis.fits.items():
                spikes += [start + night for night in fit.spikes]
                levels.append(_corners(fit, start))
        return self._points(analysis.metric, analysis.series) | {"spikes": spikes, "levels": levels}

    def _points(self, metric: Metric, series: Series) -> PageJson:
        """Values are whole multiples of a power of ten, and runs are steps: both pack well."""
        values, exponent = _as_shown(metric, series.values), 0
        if np.any(values % 1):
            digits = _DIGITS + {Unit.BYTES: 2, Unit.RATIO: -1}.get(metric.unit, 0)
            exponent = (
                math.floor(math.log10(max(abs(values[values != 0]).min(), 1e-30))) + 1 - digits
            )
            exponent = exponent if metric.unit is Unit.BYTES else min(exponent, 0)
        runs = np.fromiter(map(self._runs.__getitem__, series.runs), int)
        return {
            "runSteps": np.diff(runs, prepend=0).tolist(),
            "exponent": exponent,
            "values": list(map(round, (values / 10.0**exponent).tolist())),
        }


def _as_shown(metric: Metric, values: Floats) -> Floats:
    """Round as the page will. Rounded to other digits first, a figure could end in a wrong one."""
    if not np.any(values % 1) and not is_noisy(metric):
        return values
    units = np.ones(len(values))
    if metric.unit is Unit.BYTES:
        units = 1024 ** np.clip(np.log2(np.maximum(values, 1)) // 10, 1, 3)
    magnitudes = np.floor(np.log10(np.maximum(abs(values / units), 1e-30)))
    digits = _DIGITS - (metric.unit is Unit.RATIO)
    steps = units * 10 ** np.minimum(magnitudes + 1 - digits, 0)
    shown: Floats = (values / steps).round() * steps
    return shown


def _metric(metric: Metric) -> PageJson:
    fields = {name: getattr(metric, name) for name in ("name", "label", "unit", "worse", "slack")}
    return fields | {"title": metric.title, "noisy": is_noisy(metric)}


def _recent_value(analysis: Analysis) -> float:
    """Of a noisy metric, the median of the last three, so that one spike does not stand for it."""
    if is_noisy(analysis.metric):
        return float(np.median(analysis.series.values[-3:]))
    return float(analysis.series.values[-1])


def _corners(fit: Fit, start: int) -> list[list[float]]:
    """Return night, level and noise wherever the fit bends. The page draws lines between them."""
    slopes = np.diff(np.log([fit.levels, fit.nightly_noise + 1]))
    bends = np.flatnonzero((np.abs(np.diff(slopes)) > 1e-9).any(axis=0)) + 1
    return [
        [start + night, float(f"{fit.levels[night]:.5g}"), round(fit.nightly_noise[night], 4)]
        for night in [0, *bends.tolist(), len(fit.levels) - 1]
    ]


def _night(night: Night) -> PageJson:
    jobs = [header.job_url for header in night.headers if header.job_url]
    return {
        "date": night.date.isoformat(),
        "runs": night.runs,
        "unfinished": night.unfinished,
        "jobs": list(dict.fromkeys(jobs)),
        "compiler": compiler_of(night.headers[-1]),
        "commit": night.headers[-1].tested_commit,
    }


def _run(run: StoredRun) -> PageJson:
    return {
        "time": run.time.isoformat(),
        "compiler": compiler_of(run.header),
        "commit": run.header.tested_commit,
        "job": run.header.job_url,
        "unfinished": run.header.incomplete,
    }
