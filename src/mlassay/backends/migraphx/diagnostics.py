"""Reading what MIGraphX says when it refuses a model."""

import re

_PRINTED = re.compile(r"^(?:MIGraphX|migraphx_\w+:) Error: (.*)", re.MULTILINE)
_SOURCE_LOCATION = re.compile(r"\S+\.[ch]pp:\d+: (?:(?:operator\(\)|\w+): )?")


def cause_of(message: str, stderr: str) -> str:
    """The module raises the reason and the C library prints it. Both must read the same."""
    reason = [message, *_PRINTED.findall(stderr)][-1]
    reason = _SOURCE_LOCATION.sub("", reason.strip().partition("\n")[0])
    return re.sub(r"\{[\d, ]*\}", "{…}", reason) or "MIGraphX gives no reason"
