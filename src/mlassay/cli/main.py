"""The `mlassay` command. It imports only the subcommand that was asked for, to start quickly."""

import argparse
import io
import sys
import textwrap
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from mlassay.ci.log_stream import as_log
from mlassay.errors import MlassayError
from mlassay.process.signals import signals_as_interrupts
from mlassay.storage.files import printable

COMMANDS = {
    "run": "Run cases under configs. Takes pytest's arguments.",
    "doctor": "Say which configs can compile and run on this machine.",
    "check": "Validate configs and cases without compiling anything.",
    "update-xfails": "Edit configs' lists so that they are true of a run.",
    "summary": "Merge results, such as those of shards, into one verdict and summary.",
    "add": "Make a model a case, or list its layers.",
    "export": "Remake the bundled cases, or pin real weights to SDXL.",
    "bench": "Verify and time cases, and check them against their baselines.",
    "compare": "Compare two benchmark runs.",
    "kernels": "List a case's kernels, or those that differ from another config's or compiler's.",
    "history": "Track benchmark runs over time, and find regressions.",
    "triage": "Explain a run's red tests, with a reproducer for each cause.",
    "bisect": "Find the release, the flags or the layer that makes a case fail.",
    "sensitivity": "Measure what int8 costs a case, and find the nodes to leave in float.",
    "repro": "Write a folder and a bug report that reproduce a failure without mlassay.",
    "github": "Run a workflow's steps: jobs, the pull-request comment, the tracking issue.",
    "cache": "Show what the cache holds, or prune it.",
}
UNFIT = 4
INTERRUPTED = 2
STOP_GIT_BISECT = 255
"""git would take any of our other codes for a bad commit."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A runner's locale may be ASCII.
    with redirect_stderr(as_log(sys.stderr)), redirect_stdout(as_log(sys.stdout)):
        try:
            return _exit_code(arguments)
        finally:
            sys.stdout.flush()  # Here a closed pipe gets a message, and at exit a traceback.


def _exit_code(arguments: list[str]) -> int:
    if arguments[:2] != ["bisect", "step"]:
        return _dispatch(arguments)
    try:
        code = _dispatch(arguments)
    except SystemExit as stop:
        code = int(stop.code or 0)
    except Exception:
        import traceback

        traceback.print_exc()
        code = UNFIT
    return STOP_GIT_BISECT if code in (UNFIT, INTERRUPTED) else code


def _dispatch(arguments: list[str]) -> int:
    try:
        with signals_as_interrupts():
            from mlassay.ci.earlier_outputs import set_aside_earlier_outputs

            copies = set_aside_earlier_outputs(arguments)
            code = _run_command(arguments)
            if code != UNFIT:
                for copy in filter(Path.is_file, copies):
                    copy.unlink(missing_ok=True)
            return code
    except (MlassayError, OSError) as error:
        print(f"mlassay: {printable(error)}", file=sys.stderr)
        return UNFIT
    except UnicodeEncodeError as error:
        line = error.object[max(error.start - 200, 0) : error.end].splitlines()[-1]
        print(f"mlassay: a name is not {error.encoding} text: {printable(line)}", file=sys.stderr)
        return UNFIT
    except KeyboardInterrupt:
        return INTERRUPTED


def _run_command(arguments: list[str]) -> int:
    if arguments[:1] == ["run"]:  # pytest parses these itself.
        from mlassay.cli.run import run

        return run(arguments[1:])
    args = parser_for(arguments[0] if arguments else None).parse_args(arguments)
    from mlassay.ci.runner import identify_job

    identify_job()
    return int(args.run(args))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(UNFIT, f"{self.prog}: {message}\n")  # As pytest does, where 2 means interrupted.


def parser_for(chosen: str | None) -> argparse.ArgumentParser:
    """Return a parser that names every command, and has the arguments of the chosen one."""
    parser = _Parser(
        prog="mlassay", description="A regression and benchmark suite for ML compilers."
    )
    if chosen == "--version":
        from importlib.metadata import version

        parser.add_argument("--version", action="version", version=f"mlassay {version('mlassay')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name == chosen:
            module = import_module(f"mlassay.cli.{name.replace('-', '_')}")
            command.description = module.__doc__
            command.formatter_class = argparse.RawDescriptionHelpFormatter
            module.add_arguments(command)
            command.epilog = _flags_without_effect(command)
            command.set_defaults(run=module.run)
    return parser


def _flags_without_effect(command: argparse.ArgumentParser) -> str | None:
    """Name the flags that are accepted only so that one set of flags suits several commands."""
    flags = [one.option_strings[0] for one in command._actions if one.help == argparse.SUPPRESS]
    if not flags:
        return None
    return textwrap.fill(
        f"Accepted, without effect here: {', '.join(flags)}", break_on_hyphens=False
    )
