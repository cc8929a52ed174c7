"""Turns TORCH_CUDA_ARCH_LIST, or the visible cards, into CMake's targets. Capability 8.6 is the number 86."""

import platform
import re
from collections.abc import Collection
from typing import NamedTuple

from .system import BuildError

OLDEST = 75
# The code for x.y also runs on later cards x.z, except on Jetsons.
_ALL = (75, 80, 86, 90, 100, 120)
_JETSONS = (87, 110)
_NAMED = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0 5.2+PTX",
    "Pascal": "6.0 6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0 12.0+PTX",
    "Rubin": "10.7+PTX",
}


class Target(NamedTuple):
    capability: int
    has_ptx: bool = False


def dotted(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"


def _parsed(entry: str) -> Target:
    match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
    if not match:
        raise BuildError(
            f"TORCH_CUDA_ARCH_LIST has the entry {entry!r}. Expected the like of 8.6, 9.0+PTX or Ampere, or All alone."
        )
    return Target(int(match[1] + match[2]), bool(match[3]))


def listed_targets(arch_list: str) -> list[Target]:
    """Cards that are too old are left out, since one list often serves every extension on a machine."""
    entries = [entry for word in arch_list.replace(";", " ").split() for entry in _NAMED.get(word, word).split()]
    targets = [target for target in map(_parsed, entries) if target.capability >= OLDEST]
    if not targets:
        raise BuildError(f"TORCH_CUDA_ARCH_LIST is {arch_list!r}, but the kernels need {dotted(OLDEST)} or later.")
    return targets


def all_targets(known: Collection[int]) -> list[Target]:
    """Every generation that an nvcc knows, and PTX for later ones."""
    has_jetsons = platform.machine() == "aarch64"
    *older, newest = sorted(number for number in (*_ALL, *_JETSONS * has_jetsons) if number in known)
    return [*map(Target, older), Target(newest, has_ptx=True)]


def card_targets(cards: Collection[int], known: Collection[int]) -> list[Target]:
    """A card that an nvcc does not know gets the PTX of the newest one before it."""
    return [Target(max(number for number in known if number <= card), card not in known) for card in cards]


def for_cmake(targets: Collection[Target]) -> str:
    names = []
    for capability, has_ptx in sorted(targets):
        # Hopper's own tensor-core instructions exist only in the target 90a, whose PTX no later card runs.
        names.append("90a-real" if capability == 90 else f"{capability}-real")
        if has_ptx:
            names.append(f"{capability}-virtual")
    return ";".join(dict.fromkeys(names))
