"""Replaying what a job asked of a worker, from a reproducer's folder.

The worker's files go along. They need only Python and the stack, and show each call that is made.
"""

import json
import shlex
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mlassay.backends.interface import OUTPUT_FOLDER, Reproducer
from mlassay.backends.job import Job
from mlassay.backends.workers.client import SAMPLES_FILE, Worker
from mlassay.backends.workers.serving import SECOND_FOLDER, Json
from mlassay.graphs.onnx_outline import read_outline
from mlassay.records import Stage

_SEARCH_PATH = "PYTHONPATH=worker${PYTHONPATH:+:$PYTHONPATH}"


def add_requests(
    job: Job,
    reproducer: Reproducer,
    worker: Worker,
    compile_options: Json | None = None,
    packages: Sequence[str] = (),
) -> None:
    """`compile_options` are added to the request to compile. The worker imports `packages`."""
    for name, path in worker.sources().items():
        place = Path("worker", *name.split(".")).with_suffix(".py")
        reproducer.add(path, str(place))
        for package in place.parents[:-2]:
            (reproducer.folder / package / "__init__.py").touch()
    if worker.loader:
        exists = f"[ -e {shlex.quote(worker.loader[0])} ]"
        reproducer.preamble += [
            "# On the reporter's machine, the stack needs a C library of its own.",
            f"if {exists}; then set -- {shlex.join(worker.loader)}; else set --; fi",
        ]
    launcher = map(shlex.quote, replace(worker, loader=()).beside([]).argv)
    python = _python(worker, reproducer)
    prefix = [*launcher, *(['"$@"'] if worker.loader else []), python]
    reproducer.preamble += [f"require {name} {' '.join(prefix)}" for name in packages]
    mover = _Mover(reproducer)
    made: Counter[str] = Counter()
    for action, request, written_to in job.requests:
        made[action] += action != "run"  # Each model is compiled apart, but all runs are alike.
        name = f"{action}_{made[action]}" if made[action] > 1 else action
        folder = f"{OUTPUT_FOLDER}/{name}"
        extra = compile_options if action == "compile" else None
        if action == "run" and not job.second_call:
            extra = {"spare_seconds": 0}
        places = {"folder": folder, "log": f"{folder}/log.jsonl"}
        moved = worker.common | mover.moved(request) | (extra or {}) | places
        (reproducer.folder / f"{name}.json").write_text(json.dumps(moved, indent=1) + "\n")
        call = f'{" ".join(prefix)} -m {worker.modules[0]} {action} "$(cat {name}.json)"'
        stage = Stage.RUN if action == "run" else Stage.COMPILE
        reproducer.commands.append((stage, f"{_SEARCH_PATH} {call}"))
        if written_to:
            mover.made[written_to] = folder


def _python(worker: Worker, reproducer: Reproducer) -> str:
    """Spell the worker's Python. The config's own is used only on a machine that has it."""
    options = worker.options
    if options.launcher:  # It is the container's.
        return shlex.quote(options.python or "python3")
    if not options.python:
        return '"$PYTHON"'
    own = shlex.quote(str(Path(shutil.which(options.python) or options.python).absolute()))
    reproducer.preamble.append(f'WORKER_PYTHON=$(command -v {own} || echo "$PYTHON")')
    return '"$WORKER_PYTHON"'


def result_file(job: Job, index: int) -> str:
    """Name a result of the call that failed."""
    folder = f"run/{SECOND_FOLDER}" if job.second_call else "run"
    return f"{OUTPUT_FOLDER}/{folder}/result_{index}.bin"


@dataclass
class _Mover:
    reproducer: Reproducer
    made: dict[Path, str] = field(default_factory=dict)
    """The folders that earlier commands fill, by where the cache has them."""
    models: dict[Path, Path] = field(default_factory=dict)
    """Where each model goes. All but the first get a folder, since their data has one name."""

    def moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.moved(item) for item in value]
        if not (isinstance(value, str) and value.startswith("/")):
            return value
        path = Path(value)
        for cached, folder in self.made.items():
            if path.is_relative_to(cached):
                return str(folder / path.relative_to(cached))
        return self._copied(path) if path.is_file() else value

    def _copied(self, path: Path) -> str:
        if path.name == SAMPLES_FILE:
            return f"{self.reproducer.add(path.parent, 'calibration')}/{path.name}"
        if path.suffix != ".onnx":
            return self.reproducer.add(path, f"inputs/{path.name}")
        unused = Path(f"model_{len(self.models) + 1}" if self.models else "")
        folder = self.models.setdefault(path, unused)
        for data in read_outline(path).data_files:
            self.reproducer.add(data, str(folder / data.relative_to(path.parent)), weights=True)
        return self.reproducer.add(path, str(folder / "model.onnx"))
