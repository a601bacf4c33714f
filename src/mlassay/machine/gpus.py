"""The GPUs that this process may use, under names that are the same in every container."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlassay.process.running import Command, run_tool

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
RENDER_NODES = Path("/dev/dri")
_HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
"""The first of these that is set says which devices HIP shows."""

Variables = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Gpu:
    name: str
    """Identifies the hardware, for its lease."""
    environment: Variables = ()
    """Makes a tool use this device."""
    launcher_environment: Variables = ()
    """Makes it the only device in a container, where devices may have other numbers."""


@dataclass(frozen=True)
class _Card:
    uuid: str
    model: str = ""


def usable_gpus(uri: str, settings: Mapping[str, str]) -> list[Gpu]:
    """Return the devices over which runs may be spread.

    `uri` is `hip` or `cuda` for any visible device, or names one as in `hip://3`. Only devices of
    the first one's model are returned, since that is the one on which the config was tried.
    """
    api, _, pinned = uri.partition("?")[0].partition("://")
    environment = {**os.environ, **settings}
    if api == "hip":
        return _hip_gpus(_amd_uuid(pinned), environment)
    if api == "cuda":
        return _cuda_gpus(pinned, environment)
    return [Gpu(uri)]


def _hip_gpus(pinned: str, environment: Mapping[str, str]) -> list[Gpu]:
    # ROCR_VISIBLE_DEVICES filters first; HIP's own variable then counts within what is left.
    cards = list(_visible(_amd_cards(), environment.get("ROCR_VISIBLE_DEVICES")).values())
    listed = next(filter(None, map(environment.get, _HIP_VARIABLES)), None)
    visible = _visible(cards, listed)
    gpus = []
    for selector, card in _candidates(visible, pinned).items():
        # A pinned index counts within the whole list, so that list stays. Either way it goes into
        # HIP's own variable, since some releases ignore GPU_DEVICE_ORDINAL.
        shown = listed if pinned or not visible else selector
        gpus.append(Gpu(f"hip-{card.uuid}", _hip_showing(shown), _hip_alone(card, selector)))
    return gpus


def _hip_showing(listed: str | None) -> Variables:
    return (("HIP_VISIBLE_DEVICES", listed),) if listed else ()


def _hip_alone(card: _Card, selector: str) -> Variables:
    """Select the card by its UUID if it has one, which holds however the devices are numbered."""
    if card.uuid.startswith("GPU-"):
        return ("ROCR_VISIBLE_DEVICES", card.uuid), *_hip_showing("0")
    return _hip_showing(selector)


def _cuda_gpus(pinned: str, environment: Mapping[str, str]) -> list[Gpu]:
    visible = _visible(_nvidia_cards(), environment.get("CUDA_VISIBLE_DEVICES"))
    gpus = []
    for card in _candidates(visible, pinned).values():
        # CUDA and nvidia-smi may count in different orders, so the UUID is passed on.
        only_it = (("CUDA_VISIBLE_DEVICES", card.uuid),) if card.uuid else ()
        gpus.append(Gpu(f"cuda-{card.uuid}", () if pinned else only_it, only_it))
    return gpus


def _candidates(visible: dict[str, _Card], pinned: str) -> dict[str, _Card]:
    """Return the pinned card, or else all of the first one's model."""
    if visible and not pinned:
        model = next(iter(visible.values())).model
        return {selector: card for selector, card in visible.items() if card.model == model}
    if pinned:
        named = _visible(list(visible.values()), pinned).values()
        for selector, card in visible.items():
            if card in named:
                return {selector: card}
    return {pinned: _Card(pinned)}  # It cannot be looked up here; the probe finds out if it works.


def _amd_uuid(pinned: str) -> str:
    """HIP's UUID is ROCm's 16 hexadecimal digits as text, and IREE prints that text's bytes."""
    digits = pinned.removeprefix("GPU-").replace("-", "")
    if re.fullmatch(r"(3[0-9]|6[1-6]){16}", digits):
        return f"GPU-{bytes.fromhex(digits).decode()}"
    return pinned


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
