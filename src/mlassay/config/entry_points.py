"""Loading what installed packages, mlassay among them, register under an entry point group."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from mlassay.errors import UnfitError

BACKENDS = "mlassay.backends"
CASE_FORMATS = "mlassay.case_formats"


@cache
def registered(group: str) -> dict[str, Any]:
    """Return the group's objects, sorted by name.

    One that cannot be loaded stops the run: without it, its tests would be left out in silence.
    """
    found = {}
    for point in sorted(entry_points(group=group), key=lambda point: point.name):
        where = f"the entry point '{point.name}' of {group} ({point.value})"
        if point.name in found:
            raise UnfitError(f"{where} has the name of another package's; uninstall one")
        try:
            found[point.name] = point.load()
        except Exception as error:
            raise UnfitError(f"{where} cannot be loaded: {error!r}") from error
    if not found:
        raise UnfitError(f"nothing is registered under {group}; install mlassay again with pip")
    return found
