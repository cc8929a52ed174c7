"""Decides whether to build the CUDA kernels, with which nvcc, and for which cards."""

import os
from typing import NamedTuple

from . import architectures, nvidia
from .architectures import Target, dotted
from .nvidia import Nvcc, Version
from .system import BuildError

CPU_SWITCH = "To build for the CPU alone, set TORCH_CDIST_SAFE_CUDA=0."

_OLDEST_NVCC = Version(12, 0)
_FIRST_BLACKWELL, _OLDEST_NVCC_FOR_BLACKWELL = 100, Version(12, 8)
# PyPI's packages for CUDA 12 lack the compiler. The extras hold all parts to one release, which nvcc alone does not.
_PYPI_MAJOR, _PYPI_TOOLKIT = 13, "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]"


class CudaBuild(NamedTuple):
    nvcc: Nvcc
    cmake_architectures: str


class Request(NamedTuple):
    """What the variables and the machine ask for."""

    is_required: bool
    cards: list[int]  # those that can run the kernels
    driver: Version | None
    listed: list[Target]
    is_for_all_cards: bool

    def targets(self, nvcc: Nvcc) -> list[Target]:
        if self.is_for_all_cards:
            return architectures.all_targets(nvcc.capabilities)
        return self.listed or architectures.card_targets(self.cards, nvcc.capabilities)

    def fault_of(self, nvcc: Nvcc) -> str | None:
        if nvcc.version < _OLDEST_NVCC:
            return f"the kernels need {_OLDEST_NVCC} or later"
        # Within a major version, a driver runs the machine code of a newer nvcc.
        if self.driver and nvcc.version.major > self.driver.major:
            return f"the driver supports only CUDA {self.driver}"
        if unknown := [dotted(number) for number, _ in self.listed if number not in nvcc.capabilities]:
            return f"it does not know {', '.join(unknown)} of TORCH_CUDA_ARCH_LIST"
        if max(self.cards, default=0) >= _FIRST_BLACKWELL and nvcc.version < _OLDEST_NVCC_FOR_BLACKWELL:
            return f"a card of capability {dotted(max(self.cards))} needs {_OLDEST_NVCC_FOR_BLACKWELL} or later"
        return None

    def can_use_pypi(self) -> bool:
        return self.driver is None or self.driver.major >= _PYPI_MAJOR


def _candidates() -> list[Nvcc]:
    named = nvidia.named_nvcc()
    return [named] if named else list(nvidia.installed_nvccs())


def _request() -> Request | None:
    """None if the build is for the CPU alone."""
    switch = os.environ.get("TORCH_CDIST_SAFE_CUDA", "")
    if switch not in ("", "0", "1"):
        raise BuildError(f"TORCH_CDIST_SAFE_CUDA must be 0 or 1, but is {switch!r}.")
    if switch == "0":
        return None
    arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    visible = nvidia.visible_cards()
    cards = [card for card in visible if card >= architectures.OLDEST]
    # Drivers before CUDA 11.6 cannot report a capability, so their cards must not pass for none.
    if not (visible or switch) and (driver := nvidia.driver_version()) and driver < _OLDEST_NVCC:
        raise BuildError(
            f"This machine has a GPU, but its driver supports only CUDA {driver}. The kernels need {_OLDEST_NVCC}.\n"
            f"Update the driver to release 580 or later.\n{CPU_SWITCH}"
        )
    if not (cards or switch) and (visible or not _candidates()):
        return None
    return Request(
        is_required=bool(cards or switch),
        cards=cards,
        driver=nvidia.driver_version() if cards else None,
        listed=[] if arch_list in ("", "All") else architectures.listed_targets(arch_list),
        is_for_all_cards=arch_list == "All" or not (arch_list or cards),
    )


def _refusal(request: Request, candidates: list[Nvcc]) -> BuildError:
    reason = "This machine has a GPU" if request.cards else "CUDA kernels were asked for"
    lines = [f"{reason}, but there is no usable nvcc."]
    lines += [f"  {nvcc.path} is CUDA {nvcc.version}, but {request.fault_of(nvcc)}." for nvcc in candidates]
    if os.environ.get("CUDACXX"):
        lines.append("Unset CUDACXX, or point it to another nvcc.")
    elif request.can_use_pypi():
        lines.append(f'Run `pip install "{_PYPI_TOOLKIT}=={_PYPI_MAJOR}.*"`, or set CUDA_HOME to a CUDA toolkit.')
    else:
        lines.append(f"PyPI has nvcc only for CUDA {_PYPI_MAJOR}, and the driver supports only CUDA {request.driver}.")
        lines.append("Update the driver to release 580 or later.")
        if request.driver and request.driver >= _OLDEST_NVCC:
            lines.append(
                "Or install a CUDA 12 toolkit, from NVIDIA or with "
                f"`conda install -c conda-forge cuda-nvcc cuda-version={request.driver}`, and put its nvcc on PATH."
            )
    if any(number not in nvcc.capabilities for nvcc in candidates for number, _ in request.listed):
        lines.append("Or leave only the cards that you need in TORCH_CUDA_ARCH_LIST.")
    return BuildError("\n".join([*lines, CPU_SWITCH]))


def cuda_requirements(fetches_torch: bool) -> list[str]:
    """What to fetch from PyPI before the build."""
    request = _request()
    if request is None or not request.is_required or not request.can_use_pypi() or os.environ.get("CUDACXX"):
        return []
    if any(request.fault_of(nvcc) is None for nvcc in nvidia.installed_nvccs()):
        return []
    # Stay within the driver's own release, unless torch comes along: it pins the same package.
    if request.driver and request.driver.major == _PYPI_MAJOR and not fetches_torch:
        return [f"{_PYPI_TOOLKIT}>={_PYPI_MAJOR},<{_PYPI_MAJOR}.{request.driver.minor + 1}"]
    return [f"{_PYPI_TOOLKIT}=={_PYPI_MAJOR}.*"]


def choose_cuda_build() -> CudaBuild | None:
    """None for a build for the CPU alone.

    Installers hide the output of a build that succeeds, so one that would leave a GPU unused fails instead.
    """
    request = _request()
    if request is None:
        return None
    candidates = _candidates()
    for nvcc in candidates:
        if request.fault_of(nvcc) is None:
            return CudaBuild(nvcc, architectures.for_cmake(request.targets(nvcc)))
    if request.is_required or request.listed:
        raise _refusal(request, candidates)
    return None
