"""What the user asked of a run."""

import os
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from mlassay.backends.protocol import Toolchains
from mlassay.spec.suite import Suite
from mlassay.system.cache import default_cache_root
from mlassay.system.remote_cache import REMOTE_CACHE_VARIABLE

DEFAULT_TIMEOUT_SECONDS = 1800.0


@dataclass(frozen=True)
class RunOptions:
    cache_dir: Path = field(default_factory=default_cache_root)
    compile_cache: bool = True
    remote_cache: str | None = field(default_factory=lambda: os.environ.get(REMOTE_CACHE_VARIABLE))
    toolchains: Toolchains = field(default_factory=Toolchains)
    skip_all_runs: bool = False
    ignore_xfails: bool = False
    skip_missing_files: bool = True
    strict_checks: bool | None = None
    """None leaves it to each suite."""
    timeout: float | None = None
    """None leaves it to each suite, and 0 means no deadline."""
    retries: int = 0
    retry_delay: float = 0.0
    repeat: int = 1
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """Shared by the workers of one run."""
    images_dir: Path | None = None
    """For pictures of wrong images. By default they go with the test's scratch files."""

    def is_strict(self, suite: Suite) -> bool:
        return suite.settings.strict_checks if self.strict_checks is None else self.strict_checks

    def seconds_allowed(self, suite: Suite) -> float | None:
        if self.timeout is None:
            return suite.settings.timeout or DEFAULT_TIMEOUT_SECONDS
        return self.timeout if self.timeout > 0 else None
