"""Philox4x32-10 in PyTorch: the reference for `tl.philox` and csrc/philox.h."""

import torch
from torch import Tensor

WORD = 0xFFFFFFFF
# A counter's last word keeps the uses apart. SPOOF's proposals have 0, and CPPN mutations (csrc/philox.h) 2.
DIRECT_STREAM = 1
AUDIT_STREAM = 3
# Parents are drawn as SPOOF's places are, with a repeat number that no target reaches.
PARENT_STREAM = 0x7FFFFFFF


def philox_reference(seed: int, *counter: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four random 32-bit words for each counter of four words. Words are held in int64."""
    a, b, c, d = torch.broadcast_tensors(*counter)
    low_key = seed & WORD
    high_key = seed >> 32
    for _ in range(10):
        # The products wrap in int64, which keeps all 64 bits.
        first = a * 0xD2511F53
        second = c * 0xCD9E8D57
        a = (second >> 32 & WORD) ^ b ^ low_key
        b = second & WORD
        c = (first >> 32 & WORD) ^ d ^ high_key
        d = first & WORD
        low_key = (low_key + 0x9E3779B9) & WORD
        high_key = (high_key + 0xBB67AE85) & WORD
    return a, b, c, d
