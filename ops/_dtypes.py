"""Promotion of floating-point dtypes.

Not by ``torch.promote_types``: torch 2.6 exports that call, and then cannot load the program.
"""

import torch


def promoted(one: torch.dtype, other: torch.dtype = torch.float32) -> torch.dtype:
    """The least dtype that holds both."""
    if one == other:
        return one
    return torch.float64 if torch.float64 in (one, other) else torch.float32
