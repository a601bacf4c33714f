"""What the searches found, as text: the report of `mlassay triage`, a bug report, and a piece."""

from collections.abc import Iterator, Sequence
from typing import Literal

from mlassay.backends.faults import excerpt
from mlassay.backends.interface import IR_FOLDER
from mlassay.records import Record, Redacted, Stored
from mlassay.text import markdown as md
from mlassay.text import wording
from mlassay.text.wording import counted
from mlassay.triage.explaining import (
    PIECE_FOLDER,
    REPRODUCER_FOLDER,
    SEARCH_TITLES,
    Cause,
    ExplainedCause,
    SearchResult,
    Unfinished,
)
from mlassay.triage.flags import DecidingFlags
from mlassay.triage.layers.search import FailingPiece
from mlassay.triage.releases import Boundary
from mlassay.triage.repro import DRIVER_FILE, SCRIPT_FILE, Reproduction, environment_lines

SECTIONS_FILE = "sections.json"
_TESTS_NAMED = 10
_OPERATIONS_SHOWN = 20
_LONGEST_QUOTED = 4000
_QUOTED_FILES = {f"{PIECE_FOLDER}/model.mlir": "mlir", f"{REPRODUCER_FOLDER}/{SCRIPT_FILE}": "sh"}


class TriageReport(Stored):
    """The report's Markdown in sections, so that an issue can quote as many causes as fit."""

    file_format: Literal["mlassay_triage_v1"] = "mlassay_triage_v1"
    heading: str
    causes: list[Redacted]

    def markdown(self) -> str:
        return md.within([self.heading, *self.causes])


def triage_report(
    explained: Sequence[ExplainedCause], waiting: Sequence[Cause] = ()
) -> TriageReport:
    """`waiting` holds the causes that have not had their turn yet."""
    causes = [*(explanation.cause for explanation in explained), *waiting]
    sections = []
    for number, cause in enumerate(causes, 1):
        parts = [f"### {number}. {md.text(cause.title)}", _tests_of(cause)]
        if number <= len(explained):
            parts += _findings(explained[number - 1])
        else:
            parts.append("Triage ended before it came to this one.")
        sections.append("\n\n".join(parts))
    tests = counted(sum(len(cause.records) for cause in causes), "red test")
    heading = f"## Triage: {tests}, {counted(len(causes), 'cause')}"
    return TriageReport(heading=heading, causes=sections)


def _tests_of(cause: Cause) -> str:
    names = [md.text(record.label) for record in cause.records[:_TESTS_NAMED]]
    if len(names) > 1 and cause.is_compiler_failure:
        names[0] += " (the smallest, which was searched)"
    if more := len(cause.records) - len(names):
        names.append(f"and {more:,} more")
    return "\n".join(f"- {name}" for name in names)


def _findings(explanation: ExplainedCause) -> Iterator[str]:
    record = explanation.cause.records[0]
    if record.failure is None:
        yield "Nothing failed. `mlassay update-xfails` takes these off the lists."
    elif not explanation.cause.is_compiler_failure:
        yield "No tool of the stack failed, so there is nothing to search."
        if record.triage_command:
            yield md.code_block(record.triage_command, "sh")
    if explanation.case_error:
        yield f"**The case.** {md.text(str(explanation.case_error))}"
    for search, result in explanation.results.items():
        sentence, listing = _answer(result, explanation.folder.name)
        yield f"**{SEARCH_TITLES[search]}.** {md.text(sentence)}"
        if listing:
            yield md.code_block("\n".join(listing))
    if record.failure and record.failure.details:
        yield md.folded("The failure", md.code_block(record.failure.details[:_LONGEST_QUOTED]))
    for name, language in _QUOTED_FILES.items():
        file = explanation.folder / name
        if file.is_file() and file.stat().st_size <= _LONGEST_QUOTED:
            yield md.folded(name, md.code_block(file.read_text(), language))


def _answer(result: SearchResult, folder: str) -> tuple[str, list[str]]:
    """Return a sentence, and lines to show as they are."""
    match result:
        case FailingPiece():
            size = counted(len(result.operations), "operation")
            found = f"{size}, found in {counted(result.compiles, 'compile')}."
            return " ".join([found, *result.notes]), piece_lines(result)
        case Reproduction():
            return script_verdict(result, f"{folder}/{REPRODUCER_FOLDER}"), []
        case DecidingFlags():
            share = f"{len(result.changes)} of {counted(result.differences, 'difference')}"
            return f"With {share}, {result.passing.name} fails too:", result.changes
        case Boundary():  # The search went back from the newest.
            sentence = f"It changed after {result.first_different}, in {result.last_same}."
            if result.skipped:
                sentence += f" These could not be judged: {', '.join(result.skipped)}."
            return sentence, []
        case Unfinished():
            return "The budget ran out.", [result.command] if result.command else []
    return str(result), []


def piece_lines(piece: FailingPiece) -> list[str]:
    lines = []
    if (hidden := len(piece.operations) - _OPERATIONS_SHOWN) > 0:
        lines.append(f"{hidden:,} operations, and then:")
    for operation in piece.operations[-_OPERATIONS_SHOWN:]:
        title = f"{operation.operator} {operation.place}".strip()
        lines.append(f"{title} ({', '.join(filter(None, [operation.label, operation.number]))})")
        lines.append(f"  {', '.join(operation.inputs)} -> {', '.join(operation.outputs)}")
        lines += [f"  weight {weight}" for weight in operation.weights]
    return lines + [f"kernel {name}" for name in piece.kernels[:_OPERATIONS_SHOWN]]


def script_verdict(tried: Reproduction, folder: str) -> str:
    verb = "fails" if tried.confirmed else "does NOT fail"
    verdict = f"{folder}/{SCRIPT_FILE} {verb} in the same way."
    if driver := tried.reproducer.with_driver:
        verdict += f" {DRIVER_FILE} beside it shows the failure with {min(driver.tools)} alone."
    return verdict


def bug_report(tried: Reproduction) -> str:
    return "\n\n".join(_bug_report_parts(tried)) + "\n"


def _bug_report_parts(tried: Reproduction) -> Iterator[str]:
    record, reproducer, done = tried.record, tried.reproducer, tried.script_run
    assert record.failure is not None
    yield f"# {md.text(f'{record.name}: {wording.headline(record)}')}"
    yield md.code_block(record.failure.details or record.failure.cause)
    yield "## To reproduce"
    if driver := reproducer.with_driver:
        yield f"On inputs of its own, the stack's tool fails too. `./{DRIVER_FILE}` runs:"
        lines = [*environment_lines(record), *(line for _, line in driver.commands)]
        yield md.code_block("\n".join(lines), "sh")
    install = ["pip install -r requirements.txt"] if reproducer.requirements else []
    yield "In the attached folder, with the version below:"
    yield md.code_block("\n".join([*install, f"./{SCRIPT_FILE}"]), "sh")
    yield "The script runs:"
    lines = environment_lines(record)
    lines += [line for _, line in reproducer.commands]
    yield md.code_block("\n".join(lines)[:8000], "sh")
    if not tried.confirmed:
        yield "**The script did not fail in the same way as the test.**"
    ending = f"was stopped after {done.seconds:.0f} s" if done.timed_out else "ended"
    printed = md.code_block(excerpt(f"{done.stdout}{done.stderr}"))
    yield md.folded(f"What it printed before it {ending}", printed)
    if reproducer.dump_ir:
        yield f"`{IR_FOLDER}/` holds the IR after each phase that the compiler got through."
    if reproducer.large_weights:
        yield "## Weights that are not attached"
        rows = [
            [name, wording.size_text(path.stat().st_size), tried.weight_digests[name]]
            for name, path in reproducer.large_weights.items()
        ]
        yield md.Table(["Put it at", "Size", "SHA-256"], rows).markdown()
    yield "## Versions"
    yield md.Table(["", ""], [[key, text] for key, text in _versions(record) if text]).markdown()


def _versions(record: Record) -> list[tuple[str, str]]:
    stack, runner = record.stack, record.runner
    assert stack is not None
    assert runner is not None
    return [
        ("Stack", stack.backend),
        ("Compiler", " ".join(filter(None, [stack.compiler_version, stack.compiler_commit]))),
        ("Runtime", " ".join(filter(None, [stack.runtime_version, stack.runtime_commit]))),
        ("Device", f"{stack.device} ({stack.driver})" if stack.device else ""),
        ("Host", f"{runner.cpu}, {runner.system}, Python {runner.python}"),
        ("Found by", f"mlassay {runner.harness_version}, under the config {record.config}"),
    ]
