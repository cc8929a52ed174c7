"""The properties of some cards, as the planner sees them."""

from typing import NamedTuple

import torch

from torch_cdist_safe._native import C


class Card(NamedTuple):
    capability: int
    num_sms: int
    threads_per_sm: int
    shared_bytes_per_sm: int
    float64_slowdown: int
    clock_ghz: float
    bytes_per_ns: float

    def instructions_per_ms(self, dtype):
        lanes = 64 if self.capability <= 80 else 128
        slowdown = self.float64_slowdown if dtype == torch.float64 else 1
        return self.num_sms * lanes * self.clock_ghz * 1e6 / slowdown

    def pretend(self):
        """Plans for the GPU at hand get this card's kernels, tiles and stages."""
        C.pretend_card(self.capability, self.threads_per_sm, self.shared_bytes_per_sm, self.float64_slowdown)


H100 = Card(90, 132, 2048, 228 * 1024, 2, 1.98, 3352)
A100 = Card(80, 108, 2048, 164 * 1024, 2, 1.41, 1555)
B200 = Card(100, 148, 2048, 228 * 1024, 2, 1.97, 7672)
RTX_5090 = Card(120, 170, 1536, 100 * 1024, 64, 2.41, 1792)
RTX_4090 = Card(89, 128, 1536, 100 * 1024, 64, 2.52, 1008)
RTX_3050 = Card(86, 16, 1536, 100 * 1024, 64, 1.2, 176)
GTX_1650 = Card(75, 14, 1024, 64 * 1024, 32, 1.4, 128)
CARDS = {f"{card.capability / 10}": card for card in (GTX_1650, A100, RTX_3050, RTX_4090, H100, B200, RTX_5090)}


def _planned():
    return C.device_properties(torch.cuda.current_device())


def is_hopper():
    return _planned().capability == _planned().compiled_capability == 90


def has_gemm(dtype=torch.float32):
    """A float64 tile of distances does not fit in the shared memory of a consumer card."""
    fits = dtype != torch.float64 or _planned().shared_bytes_per_sm >= A100.shared_bytes_per_sm
    return fits and min(_planned().capability, _planned().compiled_capability) >= 80
