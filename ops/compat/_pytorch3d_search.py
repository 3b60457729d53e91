"""The search that pytorch3d's ``knn_points`` and its Chamfer distance share."""

from torch import Tensor

from ..functions._knn import knn, manhattan_knn
from ..functions._nearest import nearest


def search(
    p1: Tensor, p2: Tensor, lengths1: Tensor | None, lengths2: Tensor | None, norm: int, k: int
) -> tuple[Tensor, Tensor]:
    """Distances and indices ``[B, P1, k]``, which are 0 and -1 where there is no neighbour."""
    if norm not in (1, 2):
        raise ValueError(f"knn_points: norm must be 1 or 2, got {norm!r}")
    if norm == 2 and k == 1:
        dists, idx = (t[..., None] for t in nearest(p1, p2, x_lengths=lengths1, y_lengths=lengths2))
    else:
        function = knn if norm == 2 else manhattan_knn
        dists, idx = function(p1, p2, k, x_lengths=lengths1, y_lengths=lengths2)
    return dists.masked_fill((idx < 0) & ~dists.isnan(), 0), idx
