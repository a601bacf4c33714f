"""In the resident: running one layer after another. See `machine.resident_supervisor`.

It imports torch, so that the supervisor does so once for all the processes that it forks.
"""

from collections.abc import Callable
from pathlib import Path

from mlassay.backends.pytorch import graphs, worker
from mlassay.backends.workers.serving import Json, Log


def open_device() -> Callable[[Json], Json]:
    return _respond


def _respond(request: Json) -> Json:
    graphs.free_memory()  # Or a result could be given the memory of an earlier, equal one.
    return worker.run(request, Log(Path(request["log"])))
