"""The dtypes of the drop-ins.

Most originals are compiled code that autocast does not see, and their users rely on that when they
call ``.float()`` first. So a drop-in runs its operator with autocast switched off.
"""

from typing import Any

from torch import Tensor

from .._runtime.dtypes import under_autocast, widened


def alike(first: Any, second: Any) -> tuple[Any, Any]:
    """Two feature maps, in float32 where autocast has given them different dtypes."""
    if not (under_autocast(first) and isinstance(second, Tensor)) or first.dtype == second.dtype:
        return first, second
    return widened(first), widened(second)


def beside(features: Any, positions: Any) -> Any:
    """Positions or weights in a dtype that the operators take beside those features."""
    same = getattr(features, "dtype", None) == getattr(positions, "dtype", None)
    return positions if same else widened(positions)
