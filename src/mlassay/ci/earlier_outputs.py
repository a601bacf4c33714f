"""Making sure that a command which stops early leaves no earlier run's verdict in its files.

This happens before the command line is parsed, since a bad flag is one way to stop early.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mlassay.options import full_path
from mlassay.records import NOT_FINISHED, Results
from mlassay.report.verdicts import ReportFile, Status, Verdict
from mlassay.storage.files import printable, write_atomically
from mlassay.text import markdown as md

_RESULTS, _OLD_RESULTS = "--results-file", "--against-results-file"
_SUMMARY, _REPORT = "--summary-file", "--report-file"
_IREE_FOLDER = "--job-summary-path"
_OUTPUT_FLAGS = {
    "run": (_RESULTS, _SUMMARY, _IREE_FOLDER, "--junitxml", "--junit-xml", "--report-log"),
    "bench": (_RESULTS, _OLD_RESULTS, _SUMMARY, _REPORT),
    "summary": (_RESULTS, _SUMMARY),
    "compare": (_SUMMARY, _REPORT),
    "history": (_SUMMARY, _REPORT),
    "github": (_SUMMARY,),
}
_WRITES_NOTHING = {"-h", "--help", "--version", "--collect-only", "--collectonly", "--co"}


def set_aside_earlier_outputs(arguments: Sequence[str]) -> list[Path]:
    """Replace each output file that exists by one that says the command has not finished.

    Return the hidden copies, to be removed once the command has a verdict. Until then they save a
    file that was named as an output by mistake. One that is also named as an input is left alone.
    """
    if not arguments or _WRITES_NOTHING & set(arguments):
        return []
    outputs, other_words = _split(arguments)
    inputs = {os.path.realpath(os.path.expanduser(word)) for word in other_words}  # noqa: PTH111
    copies = []
    for flag, path in outputs:
        with suppress(OSError):  # The command will say what is wrong with the path.
            file = path.resolve()
            is_stream = str(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
            if is_stream or str(file) in inputs:
                continue
            copies.append(copy := file.with_name(f".{file.name}.earlier"))
            if not file.is_file():
                continue
            if copy.exists():  # The last command did not finish either.
                file.unlink()
            else:
                file.rename(copy)
            why = f"{NOT_FINISHED} The file that was here is now {printable(copy.name)}."
            if text := _unfinished(arguments[0], flag, why):
                write_atomically(file, text)
                file.chmod(copy.stat().st_mode)
    return copies


def _split(arguments: Sequence[str]) -> tuple[list[tuple[str, Path]], list[str]]:
    """Return each output file after its flag, and all other words and values."""
    command, *words = arguments
    flags = _OUTPUT_FLAGS.get(command, ())
    outputs: list[tuple[str, Path]] = []
    others = []
    while words:
        word = words.pop(0)
        name, _, value = word.partition("=")
        # pytest takes no abbreviations, and a bare --against may be meant for the old config.
        if command == "run" or "--against-".startswith(name):
            meant = [flag for flag in flags if flag == name]
        else:
            meant = [flag for flag in flags if flag.startswith(name)]
        if len(meant) != 1:
            others += [word, value]
            continue
        if not value and words and not words[0].startswith("-"):
            value = words.pop(0)
        if value:
            outputs += _files_of(meant[0], full_path(value))
    if list(arguments[:2]) in (["github", "summary"], ["github", "check"]):
        from mlassay.ci.jobs import VERDICT_FILE  # Slow to import, and only this needs it.

        outputs.append(("", VERDICT_FILE))
    return outputs, others


def _files_of(flag: str, path: Path) -> Iterator[tuple[str, Path]]:
    if flag == _IREE_FOLDER:
        yield _SUMMARY, path / "job_summary.md"
        yield _RESULTS, path / "job_summary.json"
    else:
        yield flag, path


def _unfinished(command: str, flag: str, why: str) -> str | None:
    """Return None for a file whose absence says as much."""
    verdict = Verdict(status=Status.RED, line=md.text(why))
    if flag == _SUMMARY:
        return f"{verdict.heading}\n"
    if flag == _REPORT:
        return ReportFile(verdict=verdict, sections=[verdict.heading]).model_dump_json()
    if flag not in (_RESULTS, _OLD_RESULTS):
        return None
    if command != "bench":
        return Results.unfinished(why).model_dump_json()
    from mlassay.bench.results import BenchmarkRun

    return BenchmarkRun.unfinished().model_copy(update={"incomplete": why}).model_dump_json()
