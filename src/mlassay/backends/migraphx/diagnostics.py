"""Reading what MIGraphX says when it refuses a model."""

import re

_PRINTED = re.compile(r"^(?:MIGraphX|migraphx_\w+:) Error: (.*)", re.MULTILINE)
_SOURCE_LOCATION = re.compile(r"\S+\.[ch]pp:\d+: (?:(?:operator\(\)|\w+): )?")
# From release 2.16 on, a log goes to stderr. It begins with the driver's banner.
_LOGGED = re.compile(r"^\d{4}-\d\d-\d\d [\d:.]+ \[(\w+)\] (?:\[\S*:\d+\] )?(.*\n?)", re.MULTILINE)


def cause_of(message: str, stderr: str) -> str:
    """The module raises the reason and the C library prints it. Both must read the same."""
    message, stderr = _without_log(message), _without_log(stderr)
    reason = [message, *_PRINTED.findall(stderr)][-1]
    reason = _SOURCE_LOCATION.sub("", reason.strip().partition("\n")[0])
    return re.sub(r"\{[\d, ]*\}", "{…}", reason) or "MIGraphX gives no reason"


def _without_log(text: str) -> str:
    """Keep only the log's errors, without their times. Levels are words or their first letters."""
    return _LOGGED.sub(lambda line: line[2] if line[1][0] in "EeCc" else "", text)
