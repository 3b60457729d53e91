"""Replaces the package ``knn_cuda`` (KNN_CUDA 0.2)."""

from torch import Tensor, nn

from ..functions._knn import knn as _knn

__all__ = ["KNN"]
__version__ = "0.2"


class KNN(nn.Module):
    """The ``k`` nearest points of ``ref`` for each of ``query``, without gradients.

    Clouds are ``[B, D, N]`` and results ``[B, k, Q]``, or with ``transpose_mode`` ``[B, N, D]`` and
    ``[B, Q, k]``. The distances are float32 and not squared.
    """

    def __init__(self, k: int, transpose_mode: bool = False) -> None:
        super().__init__()
        self.k, self._t = k, transpose_mode

    def forward(self, ref: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        ref, query = ref.detach().float(), query.detach().float()
        if self._t:
            return _knn(query, ref, self.k, squared=False)
        distance, index = _knn(query.transpose(1, 2), ref.transpose(1, 2), self.k, squared=False)
        return distance.transpose(1, 2).contiguous(), index.transpose(1, 2).contiguous()
