"""The compiler's report of its time by pass."""

import re

FLAGS = ("--mlir-timing", "--mlir-timing-display=list")

_REPORT = re.compile(
    r"^===-+===\n +\.\.\. Execution time report \.\.\.\n.*?%\)  Total\n", re.MULTILINE | re.DOTALL
)
# The first column is the sum over all threads.
_ROW = re.compile(r"^ *(\d+\.\d+) \(.*%\)  (.+)$", re.MULTILINE)
# Totals, analyses, and what only runs other passes.
_NOT_A_PASS = re.compile(
    r"^(root|Total|Rest)$|^\(A\)|Pipeline|AllExecutables|ExecutableVariants|FixedPointIterator"
)
_MOST_KEPT = 20
_SHORTEST_KEPT_SECONDS = 0.05


def split_report(stderr: str, cpu_seconds: float) -> tuple[str, dict[str, float]]:
    """Return the compiler's other messages, and the seconds of its slowest passes.

    The report holds elapsed times, which a busy host stretches. They are scaled down to add up
    to no more than the compiler's CPU time.
    """
    rows = [row for report in _REPORT.findall(stderr) for row in _ROW.findall(report)]
    passes = [(float(seconds), name) for seconds, name in rows if not _NOT_A_PASS.search(name)]
    total = sum(seconds for seconds, _ in passes)
    scale = cpu_seconds / total if total > cpu_seconds else 1
    kept = {
        name: round(scale * seconds, 2)
        for seconds, name in sorted(passes, reverse=True)[:_MOST_KEPT]
        if scale * seconds >= _SHORTEST_KEPT_SECONDS
    }
    return _REPORT.sub("", stderr), kept
