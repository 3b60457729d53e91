"""A distance between every cloud of one set and every cloud of another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime import checks
from . import _clouds
from ._emd import emd
from ._nearest import chamfer

# The points of one call. A GPU needs several pairs for each multiprocessor, and between the CPU's
# calls Python answers Ctrl-C.
_GPU_POINTS, _CPU_POINTS = 2**22, 2**17


def _lengths(name: str, value: Any, cloud: Tensor) -> Tensor:
    lengths = _clouds.parse_lengths("pairwise", name, value, cloud)
    assert lengths is not None
    checks.integers("pairwise", name, lengths, name[0], cloud, cloud.shape[:1])
    _clouds.readable_lengths("pairwise", name, cloud, lengths)
    return lengths.to(cloud.device)


@torch.no_grad()
def pairwise(distance: Callable[..., Tensor], x: Tensor, y: Tensor, **options: Any) -> Tensor:
    """Compare every cloud of ``x`` with every cloud of ``y``, as generative models are scored.

    ``out[a, b]`` is ``distance(x[a, None], y[b, None], **options)``. The pairs go through it a few
    million points at a time, so memory does not grow with their number. There are no gradients.
    If ``x`` is ``y``, :func:`chamfer` and :func:`emd` compute each pair in one order only.

    Args:
        distance: :func:`chamfer`, :func:`approx_emd`, :func:`emd`, or any function from two batches
            of clouds to ``[B]``.
        x: ``[A, N, D]``.
        y: ``[B, M, D]``.
        options: Those of the distance. ``x_lengths`` and ``y_lengths`` have one entry a cloud.

    Returns:
        ``[A, B]``, in the dtype that the distance returns.

    Example:
        >>> x = torch.tensor([[[0.0, 0.0]], [[3.0, 4.0]]])
        >>> matchops.pairwise(matchops.emd, x, x)
        tensor([[0., 5.],
                [5., 0.]])
    """
    if not callable(distance):
        raise TypeError(
            f"pairwise: distance must be a function such as matchops.chamfer, got {distance!r}"
        )
    if options.get("lengths") is not None:
        raise ValueError("pairwise: lengths cannot be given, as all pairs would need equal ones")
    lengths = []
    for side, (name, cloud) in enumerate([("x", x), ("y", y)]):
        checks.tensor("pairwise", name, cloud)
        _clouds.check_cloud("pairwise", name, cloud, any_dims=True)
        if (given := options.pop(key := f"{name}_lengths", None)) is not None:
            lengths.append((side, key, _lengths(key, given, cloud)))
    checks.beside("pairwise", "y", y, "x", x)

    def of_pairs(pairs: tuple[Tensor, Tensor]) -> Tensor:
        own = {key: values[pairs[side]] for side, key, values in lengths}
        return distance(x[pairs[0]], y[pairs[1]], **options, **own)

    rows, columns = x.shape[0], y.shape[0]
    mirrored = x is y and distance in (chamfer, emd) and not lengths
    # The upper triangle, folded: row r holds the pairs of each cloud with the r-th after it.
    count = rows * (rows + 1) // 2 if mirrored else rows * columns
    step = max(1, (_CPU_POINTS if x.is_cpu else _GPU_POINTS) // max(1, x.shape[1] + y.shape[1]))
    for first in range(0, max(count, 1), step):
        index = torch.arange(first, min(first + step, count), device=x.device)
        a, b = index // max(columns, 1), index % max(columns, 1)
        if mirrored:
            a = (a + b) % max(rows, 1)
        values = of_pairs((a, b))
        if not first:
            out = values.new_empty(rows, columns)
        out[a, b] = values
        if mirrored:
            out[b, a] = values
    return out
