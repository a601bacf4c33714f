"""The GPUs that this process may use, under names that are the same in every container."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlassay.system.command import Command
from mlassay.system.process import run_tool

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
RENDER_NODES = Path("/dev/dri")


@dataclass(frozen=True)
class Gpu:
    name: str
    """Identifies the hardware, for its lease."""
    environment: tuple[tuple[str, str], ...] = ()
    """Makes it the only device that a tool sees."""


@dataclass(frozen=True)
class _Card:
    uuid: str
    model: str = ""


def usable_gpus(uri: str, settings: Mapping[str, str]) -> list[Gpu]:
    """Return the devices over which runs may be spread.

    `uri` is `hip` or `cuda` for any visible device, or names one as in `hip://3`. Only devices of
    the first one's model are returned, since that is the one on which the config was tried.
    """
    api, _, pinned = uri.partition("://")
    environment = {**os.environ, **settings}
    if api == "hip":
        # ROCR_VISIBLE_DEVICES filters first; HIP's own variable then counts within what is left.
        cards = list(_visible(_amd_cards(), environment.get("ROCR_VISIBLE_DEVICES")).values())
        variable = "HIP_VISIBLE_DEVICES"
        kin = (variable, "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
        visible = _visible(cards, next(filter(None, map(environment.get, kin)), None))
    elif api == "cuda":
        variable = "CUDA_VISIBLE_DEVICES"
        visible = _visible(_nvidia_cards(), environment.get(variable))
    else:
        return [Gpu(uri)]
    if pinned or len(visible) <= 1:
        chosen = _visible(list(visible.values()), pinned or "0")
        return [Gpu(f"{api}-{next((card.uuid for card in chosen.values()), pinned)}")]
    model = next(iter(visible.values())).model
    # CUDA and nvidia-smi may count in different orders, so there the UUID is passed on.
    return [
        Gpu(f"{api}-{card.uuid}", ((variable, card.uuid if api == "cuda" else selector),))
        for selector, card in visible.items()
        if card.model == model
    ]


def _visible(cards: list[_Card], listed: str | None) -> dict[str, _Card]:
    """Apply a list of indices or UUID prefixes. The keys select each card among `cards`."""
    by_index = {str(index): card for index, card in enumerate(cards)}
    if listed is None:
        return by_index
    visible = {}
    for word in filter(None, map(str.strip, listed.split(","))):
        by_uuid = (card for card in cards if not word.isdigit() and card.uuid.startswith(word))
        # A device that cannot be looked up, such as a MIG instance, goes by the user's own word.
        known = by_index.get(word) or next(by_uuid, None)
        if known is None and cards and not word.startswith("MIG-"):
            break  # The runtimes stop at the first entry that names nothing.
        visible[word] = known or _Card(word)
    return visible


def _amd_cards() -> list[_Card]:
    cards = []
    for node in sorted(KFD_NODES.glob("[0-9]*"), key=lambda node: int(node.name)):
        try:
            facts = dict(re.findall(r"(\w+) (\d+)", (node / "properties").read_text()))
        except OSError:  # A container may not read the nodes of devices that it was not given.
            continue
        render_node = RENDER_NODES / f"renderD{facts.get('drm_render_minor')}"
        if facts.get("simd_count", "0") != "0" and os.access(render_node, os.R_OK | os.W_OK):
            unique = int(facts.get("unique_id", 0))
            uuid = f"GPU-{unique:016x}" if unique else render_node.name
            cards.append(_Card(uuid, facts.get("gfx_target_version", "")))
    return cards


def _nvidia_cards() -> list[_Card]:
    if not shutil.which("nvidia-smi"):
        return []
    listing = run_tool(Command(["nvidia-smi", "-L"]), timeout=60).stdout
    found = re.findall(r"^GPU \d+: (.*) \(UUID: (\S+)\)", listing, re.MULTILINE)
    return [_Card(uuid, model) for model, uuid in found]
