"""The geometry of the dashboard's charts. The template turns it into SVG."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime

import numpy as np

from mlassay.perf.history.findings import Analysis
from mlassay.records import Outcome
from mlassay.report import wording

WIDTH, HEIGHT = 520, 170
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 12, 20, HEIGHT - 22

_BAND_SPREADS = 2
_PASSES = (Outcome.PASSED, Outcome.FLAKY, Outcome.UNEXPECTED_PASS)


@dataclass(frozen=True)
class Marker:
    x: float
    kind: str
    label: str
    title: str


@dataclass
class Chart:
    line: str
    """The points of a polyline. The same goes for the bands and levels."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    bands: list[str] = field(default_factory=list)
    levels: list[str] = field(default_factory=list)
    spikes: list[tuple[float, float, str]] = field(default_factory=list)
    markers: list[Marker] = field(default_factory=list)


@dataclass(frozen=True)
class _Frame:
    first: datetime
    last: datetime
    low: float
    high: float

    def x(self, time: datetime) -> float:
        share = (time - self.first) / (self.last - self.first) if self.last > self.first else 0.5
        return round(LEFT + (RIGHT - LEFT) * min(max(share, 0), 1), 1)

    def y(self, value: float) -> float:
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    def points(self, pairs: Iterable[tuple[datetime, float]]) -> str:
        return " ".join(f"{self.x(time):g},{self.y(value):g}" for time, value in pairs)

    def x_ticks(self) -> list[tuple[float, str]]:
        ends = dict.fromkeys((self.first, self.last))
        return [(self.x(time), f"{time:%Y-%m-%d}") for time in ends]


def time_chart(analysis: Analysis) -> Chart:
    """Spikes are drawn apart, at the edge if need be, so that they do not flatten the rest."""
    points = analysis.points
    spikes = {start + index for start, fit in analysis.fits.items() for index in fit.spikes}
    usual = [(point.time, point.ms) for index, point in enumerate(points) if index not in spikes]
    low, high = 0.97 * min(ms for _, ms in usual), 1.03 * max(ms for _, ms in usual)
    frame = _Frame(points[0].time, points[-1].time, low, high)
    y_ticks = [(frame.y(ms), wording.number_text(ms)) for ms in (low, (low + high) / 2, high)]
    chart = Chart(frame.points(usual), frame.x_ticks(), y_ticks, markers=_markers(analysis, frame))
    for start, fit in analysis.fits.items():
        corners = [(points[start + i].time, fit.levels[i]) for i in _corners(fit.levels.tolist())]
        width = 1 + _BAND_SPREADS * fit.noise
        upper, lower = ([(t, ms * factor) for t, ms in corners] for factor in (width, 1 / width))
        chart.bands.append(frame.points([*upper, *reversed(lower)]))
        chart.levels.append(frame.points(corners))
    for time, ms, _ in (points[index] for index in sorted(spikes)):
        title = f"spike on {time:%Y-%m-%d}: {wording.ms_text(ms)}"
        chart.spikes.append((frame.x(time), frame.y(ms), title))
    return chart


def pass_rate(outcomes: Counter[Outcome]) -> float | None:
    """Of the tests that were tried. An expected failure is green, but it is not a pass."""
    tried = outcomes.total() - outcomes[Outcome.SKIPPED]
    return sum(outcomes[outcome] for outcome in _PASSES) / tried if tried else None


def pass_rate_chart(nights: Mapping[date, Counter[Outcome]]) -> Chart | None:
    rates = [
        (datetime(night.year, night.month, night.day, tzinfo=UTC), rate)
        for night, outcomes in sorted(nights.items())
        if (rate := pass_rate(outcomes)) is not None
    ]
    if not rates:
        return None
    low = max(float(np.floor(10 * min(rate for _, rate in rates) - 0.1)) / 10, 0)
    frame = _Frame(rates[0][0], rates[-1][0], low, 1)
    y_ticks = [(frame.y(rate), f"{rate:.0%}") for rate in (low, (low + 1) / 2, 1)]
    return Chart(frame.points(rates), frame.x_ticks(), y_ticks)


def _corners(levels: Sequence[float]) -> list[int]:
    """Leave out the nights inside a flat stretch: they would double the size of the page."""
    last = len(levels) - 1
    return [i for i in range(last + 1) if i in (0, last) or len(set(levels[i - 1 : i + 2])) > 1]


def _markers(analysis: Analysis, frame: _Frame) -> list[Marker]:
    markers = [
        Marker(frame.x(time), "accepted", "accepted", f"accepted from {time:%Y-%m-%d}: {reason}")
        for time, reason in analysis.acceptances
    ]
    for finding in analysis.findings:
        change, time = wording.percent_text(finding.shift.change), finding.first.time
        title = f"{change} from {time:%Y-%m-%d}: {finding.status}"
        markers.append(Marker(frame.x(time), finding.status, change, title))
    return markers
