"""Stand-ins for devices that have no kernels."""

import contextlib
import warnings

from torch.utils._python_dispatch import TorchDispatchMode

from torch_cdist_safe._api import devices


@contextlib.contextmanager
def device_types(*types):
    """A process in which only these types are known to have kernels, and no card has been asked or warned of."""
    before = set(devices.TYPES_WITH_KERNELS)

    def start_again(known):
        devices.TYPES_WITH_KERNELS.clear()
        devices.TYPES_WITH_KERNELS.update(known)
        devices._check_all_cards.cache_clear()
        devices._warn_once.cache_clear()

    start_again(types)
    try:
        yield
    finally:
        start_again(before)


@contextlib.contextmanager
def cpu_without_kernels():
    """Makes the CPU pass for a device such as MPS."""
    with device_types("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch_cdist_safe has no kernels")
        yield


@contextlib.contextmanager
def native_ops_called():
    """Gives the set of this package's ops that the block calls."""
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "torch_cdist_safe" in op.namespace:
                called.add(op.name())
            return op(*args, **kwargs or {})

    with Recorder():
        yield called
