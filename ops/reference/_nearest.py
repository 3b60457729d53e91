import torch
from torch import Tensor

from .._clouds import Lengths
from ._clouds import counted, differences


def nearest(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> tuple[Tensor, Tensor]:
    """The definition of :func:`matchops.nearest`."""
    apart, pairs = differences(x, y, x_lengths, y_lengths)
    distances = apart.square().sum(3) if squared else apart.norm(dim=3)
    finite = distances.isfinite().flatten(1).all(1)[:, None]
    # With one more point, infinitely far, there is one to choose even from an empty cloud.
    nowhere = distances.new_full((*x.shape[:2], 1), torch.inf)
    least, index = torch.cat([distances.where(pairs, torch.inf), nowhere], 2).min(2)
    found = pairs.any(2)
    return least.where(finite, torch.nan).where(counted(x, x_lengths), 0), index.where(
        found & finite, -1
    )


def chamfer(
    x: Tensor,
    y: Tensor,
    *,
    squared: bool = True,
    x_lengths: Lengths = None,
    y_lengths: Lengths = None,
) -> Tensor:
    """The definition of :func:`matchops.chamfer`."""
    there, back = (
        nearest(a, b, squared=squared, x_lengths=ours, y_lengths=theirs)[0].sum(1)
        / counted(a, ours).sum(1).clamp_min(1)
        for a, b, ours, theirs in ((x, y, x_lengths, y_lengths), (y, x, y_lengths, x_lengths))
    )
    return there + back
