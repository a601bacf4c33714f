"""Facts about this host: what identifies it in records and cache keys, and whether it is healthy.

Health is checked before a tool is blamed for a failure. Tools report a lack of disk or memory in
too many ways for patterns, and some do not report it at all.
"""

import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil

from mlassay.errors import UnfitError
from mlassay.process.running import Command, run_tool
from mlassay.records import Runner
from mlassay.storage.files import MIB, printable

_PACKAGE = Path(__file__).resolve().parents[1]

_LEAST_DISK = 16 * MIB
_LEAST_MEMORY = 64 * MIB
_MEMORY_EVENTS = Path("/sys/fs/cgroup/memory.events")
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")

_STACK_VARIABLE = re.compile(
    r"(IREE(?!_TEST_)|LLVM|MLIR|MIGRAPHX|MIOPEN|ORT|ROCBLAS|HIPBLASLT|AMD|HSA|HIP|CUDA|OMP)_\w+"
    r"(?<!_VISIBLE_DEVICES)|PYTHONPATH|LD_LIBRARY_PATH",
    re.ASCII,
)

_ci_job: dict[str, str | None] = {}


def bundle_root() -> Path:
    """Return the folder that holds `configs/` and `suites/`: the checkout, or a wheel's copy."""
    packaged = _PACKAGE / "bundled"
    return packaged if packaged.is_dir() else _PACKAGE.parents[1]


@cache
def cpu_identity() -> tuple[str, str]:
    """Return the processor's model and its instruction sets, which `host` targets depend on."""
    info = Path("/proc/cpuinfo")
    text = info.read_text().partition("\n\n")[0] if info.exists() else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    model = fields.get("model name") or platform.processor() or platform.machine()
    features = ("cpu family", "model", "flags", "CPU part", "Features")
    return model, " ".join(fields.get(name, "") for name in features)


def set_ci_job(runner_name: str | None, tested_commit: str | None, job_url: str | None) -> None:
    """Add what a CI service knows, and this layer cannot, to what `this_runner` returns."""
    _ci_job.update(
        name=runner_name or platform.node(), tested_commit=tested_commit, job_url=job_url
    )


def stack_variables() -> dict[str, str]:
    """Return the variables that tools inherit and obey, but for the choice of a device."""
    names = sorted(filter(_STACK_VARIABLE.fullmatch, os.environ))
    return {name: printable(os.environ[name]) for name in names}


def this_runner() -> Runner:
    return _this_host().model_copy(update=_ci_job)


@cache
def _this_host() -> Runner:
    return Runner(
        name=platform.node(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=cpu_identity()[0],
        cores=os.cpu_count() or 1,
        memory_bytes=psutil.virtual_memory().total,
        python=platform.python_version(),
        harness_version=version("mlassay"),
        harness_commit=_checkout_commit(),
    )


def _checkout_commit() -> str | None:
    if not (bundle_root() / ".git").exists() or not shutil.which("git"):
        return None
    try:
        head = run_tool(Command(["git", "rev-parse", "HEAD"], bundle_root()), timeout=10)
    except (UnfitError, OSError):  # The record of a machine's fault must not fail on it too.
        return None
    return head.stdout.strip() if head.exit_code == 0 else None


def machine_trouble(folders: Iterable[Path], environment: Mapping[str, str]) -> str | None:
    """Say what is wrong with the memory, the folders, or the temporary folder of a tool."""
    # In LLVM's order. Python would pass over a folder that is missing, but the tools do not.
    settings = {**os.environ, **environment}
    named = (settings.get(name) for name in ("TMPDIR", "TMP", "TEMP", "TEMPDIR"))
    temporary = Path(next(filter(None, named), "/tmp"))
    for folder in (temporary, *folders):
        try:
            tempfile.TemporaryFile(dir=folder).close()
            disk = shutil.disk_usage(folder)
        except OSError as error:
            return f"cannot write to {folder}: {error.strerror}"
        if disk.total and disk.free < _LEAST_DISK:  # Some network file systems report no size.
            return f"the disk of {folder} is full, with {disk.free // 1024:,} KiB left"
    if (available := psutil.virtual_memory().available) < _LEAST_MEMORY:
        return f"the machine is out of memory, with {available // MIB} MiB left"
    return None


def require_memory(size: int, what: str) -> None:
    """Refuse a size that cannot fit, before it fills the memory and the kernel kills something."""
    limit = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # A container without a limit says "max".
        limit = min(limit, int(_MEMORY_LIMIT.read_text()))
    if size > limit:
        raise UnfitError(
            f"{what} would take at least {size // MIB:,} MiB of memory, "
            f"and this machine has {limit // MIB:,} MiB"
        )


def kills_for_memory() -> int:
    """Count the processes that the kernel has killed at this container's memory limit."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", _MEMORY_EVENTS.read_text(), re.MULTILINE):
            return int(found[1])
    return 0
