"""Writing a folder that shows a failure to the stack's developers, who do not have mlassay."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from mlassay.backends.faults import excerpt
from mlassay.backends.interface import IR_FOLDER, Reproducer
from mlassay.config.configs import Config
from mlassay.errors import UnfitError
from mlassay.pipeline.stages import Attempt
from mlassay.process.running import Completed, run_tool
from mlassay.records import FailureKind, Record, Stage
from mlassay.storage.cache import Cache
from mlassay.text import markdown as md
from mlassay.text import wording
from mlassay.triage import repro_script
from mlassay.triage.repro_script import SCRIPT_FILE
from mlassay.triage.trials import Trials, describe, sound, stacks_failure

REPORT_FILE = "report.md"


def write_reproducer(trials: Trials, config: Config, folder: Path, *, dump_ir: bool) -> bool:
    """Return whether its script fails as the test does. The folder appears whole or not at all."""
    target = trials.first_target(config)
    record, attempt = target.test_with_attempt(trials.case)
    failure = stacks_failure(sound(record))
    if failure.kind is FailureKind.GOLDEN:
        raise UnfitError(
            f"no tool fails on {record.name}: {failure.cause}.\n{failure.details}\n"
            "'mlassay bisect releases' and 'mlassay kernels' find what changed."
        )
    assert attempt is not None
    trials.say(f"{record.name}: {describe(record)}")
    reproducer = Reproducer(folder.with_name(f".{folder.name}.draft"), dump_ir, failure.stage)
    shutil.rmtree(reproducer.folder, ignore_errors=True)
    reproducer.folder.mkdir(parents=True)
    try:
        target.backend.reproduce(attempt.job, reproducer, attempt.invocation)
        repro_script.add_checks(
            reproducer, attempt.invocation.references if attempt.invocation else ()
        )
        repro_script.write_script(reproducer, config.settings.environment)
        done = _try_script(reproducer, attempt, target.seconds_allowed(trials.case))
        confirmed = repro_script.fails_alike(done, failure)
        for image in map(Path, record.images):
            reproducer.add(image, f"images/{image.name}")
        if reproducer.requirements:
            (reproducer.folder / "requirements.txt").write_text(
                "\n".join(reproducer.requirements) + "\n"
            )
        sections = _report(record, reproducer, done, trials.workspace.cache, confirmed=confirmed)
        (reproducer.folder / REPORT_FILE).write_text("\n\n".join(sections) + "\n", encoding="utf-8")
        reproducer.folder.rename(folder)
    finally:
        shutil.rmtree(reproducer.folder, ignore_errors=True)
    return confirmed


def _try_script(reproducer: Reproducer, attempt: Attempt, seconds: float | None) -> Completed:
    job, devices = attempt.job, attempt.devices
    runs = any(stage is Stage.RUN for stage, _ in reproducer.commands)
    command = repro_script.script_command(reproducer)
    with (
        devices.host(job),
        devices.lease(job) if runs else nullcontext(),
        job.progress.doing(job.label, f"trying {SCRIPT_FILE}"),
    ):
        leased = dict(job.device.environment) if job.device else {}
        done = run_tool(replace(command, environment={**command.environment, **leased}), seconds)
    repro_script.remove_products(reproducer)
    return done


def _report(
    record: Record, reproducer: Reproducer, done: Completed, cache: Cache, *, confirmed: bool
) -> Iterator[str]:
    assert record.failure is not None
    yield f"# {md.text(f'{record.name}: {wording.headline(record)}')}"
    yield md.code_block(record.failure.details or record.failure.cause)
    yield "## To reproduce"
    install = ["pip install -r requirements.txt"] if reproducer.requirements else []
    yield "In the attached folder, with the version below:"
    yield md.code_block("\n".join([*install, f"./{SCRIPT_FILE}"]), "sh")
    yield "The script runs:"
    settings = [f"export {key}={shlex.quote(text)}" for key, text in record.environment.items()]
    yield md.code_block(
        "\n".join([*settings, *(line for _, line in reproducer.commands)])[:8000], "sh"
    )
    if not confirmed:
        yield "**The script did not fail in the same way as the test.**"
    ending = f"was stopped after {done.seconds:.0f} s" if done.timed_out else "ended"
    printed = md.code_block(excerpt(f"{done.stdout}{done.stderr}"))
    yield md.folded(f"What it printed before it {ending}", printed)
    if reproducer.dump_ir:
        yield f"`{IR_FOLDER}/` holds the IR after each phase that the compiler got through."
    if reproducer.large_weights:
        yield "## Weights that are not attached"
        rows = [
            [name, wording.size_text(path.stat().st_size), cache.file_digest(path)]
            for name, path in reproducer.large_weights.items()
        ]
        yield md.Table(["Put it at", "Size", "SHA-256"], rows).markdown()
    yield "## Versions"
    yield md.Table(["", ""], [[key, text] for key, text in _versions(record) if text]).markdown()


def _versions(record: Record) -> list[tuple[str, str | None]]:
    stack, runner = record.stack, record.runner
    assert stack is not None
    assert runner is not None
    return [
        ("Stack", stack.backend),
        ("Compiler", " ".join(filter(None, [stack.compiler_version, stack.compiler_commit]))),
        ("Runtime", " ".join(filter(None, [stack.runtime_version, stack.runtime_commit]))),
        ("Device", stack.device and f"{stack.device} ({stack.driver})"),
        ("Host", f"{runner.cpu}, {runner.system}, Python {runner.python}"),
        ("Found by", f"mlassay {runner.harness_version}, under the config {record.config}"),
    ]
