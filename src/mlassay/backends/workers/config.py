"""What the sections of stacks that run in a Python worker have in common."""

import json
from typing import Annotated

from pydantic import Field

from mlassay.config.configs import Section

Name = Annotated[str, Field(min_length=1)]


class WorkerOptions(Section):
    chip: Annotated[str, Field(pattern=r"^gfx[0-9a-f]+$")] | None = None
    """The AMD GPU that the config is for, such as `gfx90a`. On another GPU, or with none, the run
    exits with 4. Naming it needs ROCm 6 or later."""
    python: Name | None = None
    """The interpreter that runs the stack: 3.10 or later. By default it is mlassay's own, or
    `python3` under a launcher."""
    launcher: tuple[Name, ...] = ()
    """Goes before every command: a container or a chroot that sees the cache and the cases."""

    def as_flags(self) -> list[str]:
        """Spell what the config sets as `key=value`, for the record."""
        settings = self.model_dump(mode="json", exclude_unset=True)
        return [f"{key}={json.dumps(value)}" for key, value in settings.items()]
