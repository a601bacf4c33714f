"""The Markdown report of `mlassay triage`."""

from collections.abc import Iterator, Sequence

from mlassay.text import markdown as md
from mlassay.text.wording import counted
from mlassay.triage.causes import Cause
from mlassay.triage.explaining import PIECE_FOLDER, REPRODUCER_FOLDER, Explanation
from mlassay.triage.repro_script import SCRIPT_FILE

_TESTS_NAMED = 10
_LONGEST_QUOTED = 4000
_QUOTED_FILES = {f"{PIECE_FOLDER}/model.mlir": "mlir", f"{REPRODUCER_FOLDER}/{SCRIPT_FILE}": "sh"}


def render(explanations: Sequence[Explanation], waiting: Sequence[Cause] = ()) -> str:
    """`waiting` holds the causes that have not had their turn yet."""
    causes = [*(explanation.cause for explanation in explanations), *waiting]
    tests = counted(sum(len(cause.records) for cause in causes), "red test")
    sections = [f"## Triage: {tests}, {counted(len(causes), 'cause')}"]
    for number, cause in enumerate(causes, 1):
        parts = [f"### {number}. {md.text(cause.title)}", _tests_of(cause)]
        if number <= len(explanations):
            parts += _findings(explanations[number - 1])
        else:
            parts.append("Triage ended before it came to this one.")
        sections.append("\n\n".join(parts))
    return md.within(sections)


def _tests_of(cause: Cause) -> str:
    names = [md.text(record.label) for record in cause.records[:_TESTS_NAMED]]
    if len(names) > 1 and cause.is_the_stacks:
        names[0] += " (the smallest, which was searched)"
    if more := len(cause.records) - len(names):
        names.append(f"and {more:,} more")
    return "\n".join(f"- {name}" for name in names)


def _findings(explanation: Explanation) -> Iterator[str]:
    record = explanation.cause.records[0]
    if record.failure is None:
        yield "Nothing failed. `mlassay update-xfails` takes these off the lists."
    elif not explanation.cause.is_the_stacks:
        yield "No tool of the stack failed, so there is nothing to search."
        if record.triage_command:
            yield md.code_block(record.triage_command, "sh")
    for answer in explanation.answers:
        yield f"**{answer.question}.** {md.text(answer.text)}"
        if answer.listing:
            yield md.code_block("\n".join(answer.listing))
    if record.failure and record.failure.details:
        yield md.folded("The failure", md.code_block(record.failure.details[:_LONGEST_QUOTED]))
    for name, language in _QUOTED_FILES.items():
        file = explanation.folder / name
        if file.is_file() and file.stat().st_size <= _LONGEST_QUOTED:
            yield md.folded(name, md.code_block(file.read_text(), language))
