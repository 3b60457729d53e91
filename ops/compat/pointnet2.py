"""Replaces ``pointnet2_utils`` and ``pointnet2_modules`` of Wijmans's ``pointnet2_ops``, which
implements PointNet++ (Qi et al., 2017). Clouds are ``[B, N, 3]`` and features ``[B, C, N]``."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ._pointnet2_functions import (
    BallQuery,
    FurthestPointSampling,
    GatherOperation,
    GroupingOperation,
    ThreeInterpolate,
    ThreeNN,
)

__all__ = [
    "BallQuery",
    "FurthestPointSampling",
    "GatherOperation",
    "GroupAll",
    "GroupingOperation",
    "PointnetFPModule",
    "PointnetSAModule",
    "PointnetSAModuleMSG",
    "QueryAndGroup",
    "ThreeInterpolate",
    "ThreeNN",
    "_PointnetSAModuleBase",
    "ball_query",
    "build_shared_mlp",
    "furthest_point_sample",
    "gather_operation",
    "grouping_operation",
    "three_interpolate",
    "three_nn",
]
__version__ = "3.0.0"

ball_query = BallQuery.apply
furthest_point_sample = FurthestPointSampling.apply
gather_operation = GatherOperation.apply
grouping_operation = GroupingOperation.apply
three_interpolate = ThreeInterpolate.apply
three_nn = ThreeNN.apply


class QueryAndGroup(nn.Module):
    """``[B, 3 + C, M, nsample]``: around each of ``new_xyz``, its neighbours' offsets and then
    their features."""

    def __init__(self, radius: float, nsample: int, use_xyz: bool = True) -> None:
        super().__init__()
        self.radius, self.nsample, self.use_xyz = radius, nsample, use_xyz

    def forward(self, xyz: Tensor, new_xyz: Tensor, features: Tensor | None = None) -> Tensor:
        if features is None and not self.use_xyz:
            raise ValueError("QueryAndGroup: features must be given unless use_xyz is True")
        index = ball_query(self.radius, self.nsample, xyz, new_xyz)
        parts = [] if features is None else [grouping_operation(features, index)]
        if self.use_xyz:
            neighbours = grouping_operation(xyz.transpose(1, 2), index)
            parts.insert(0, neighbours.sub_(new_xyz.transpose(1, 2)[..., None]))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class GroupAll(nn.Module):
    """``[B, 3 + C, 1, N]``: the whole cloud as one group, which is not centred."""

    def __init__(self, use_xyz: bool = True) -> None:
        super().__init__()
        self.use_xyz = use_xyz

    def forward(
        self, xyz: Tensor, new_xyz: Tensor | None, features: Tensor | None = None
    ) -> Tensor:
        if features is None:
            return xyz.transpose(1, 2)[:, :, None]
        joined = torch.cat([xyz.transpose(1, 2), features], 1) if self.use_xyz else features
        return joined[:, :, None]


def build_shared_mlp(mlp_spec: Sequence[int], bn: bool = True) -> nn.Sequential:
    """1x1 convolutions through those widths, each with batch norm or a bias, and a ReLU."""
    layers = nn.Sequential()
    for before, after in pairwise(mlp_spec):
        norm = [nn.BatchNorm2d(after)] if bn else []
        layers.extend([nn.Conv2d(before, after, 1, bias=not bn), *norm, nn.ReLU(inplace=True)])
    return layers


class _PointnetSAModuleBase(nn.Module):
    """Set abstraction: samples ``npoint`` centres, and pools an MLP over each one's groups."""

    npoint: int | None
    groupers: nn.ModuleList
    mlps: nn.ModuleList

    def forward(self, xyz: Tensor, features: Tensor | None) -> tuple[Tensor | None, Tensor]:
        centres = None
        if self.npoint is not None:
            chosen = furthest_point_sample(xyz, self.npoint)
            centres = gather_operation(xyz.transpose(1, 2), chosen).transpose(1, 2).contiguous()
        # Not amax, which would share a gradient among equal neighbours.
        pooled = [
            mlp(grouper(xyz, centres, features)).max(3).values
            for grouper, mlp in zip(self.groupers, self.mlps, strict=True)
        ]
        return centres, torch.cat(pooled, 1)


class PointnetSAModuleMSG(_PointnetSAModuleBase):
    """With a group and an MLP for each of several radii, or the whole cloud if ``npoint`` is None.
    Each MLP's first width is that of the features, without the three of ``use_xyz``."""

    def __init__(
        self,
        npoint: int | None,
        radii: Sequence[float | None],
        nsamples: Sequence[int | None],
        mlps: Sequence[Sequence[int]],
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__()
        if not len(radii) == len(nsamples) == len(mlps):
            raise ValueError(
                f"{type(self).__name__}: radii, nsamples and mlps must be equally long, got "
                f"{len(radii)}, {len(nsamples)} and {len(mlps)}"
            )
        self.npoint = npoint
        self.groupers = nn.ModuleList(
            GroupAll(use_xyz) if npoint is None else QueryAndGroup(*ball, use_xyz)  # type: ignore[arg-type]
            for ball in zip(radii, nsamples, strict=True)
        )
        self.mlps = nn.ModuleList(
            build_shared_mlp([first + 3 * use_xyz, *later], bn) for first, *later in mlps
        )


class PointnetSAModule(PointnetSAModuleMSG):
    """With a single radius."""

    def __init__(
        self,
        mlp: Sequence[int],
        npoint: int | None = None,
        radius: float | None = None,
        nsample: int | None = None,
        bn: bool = True,
        use_xyz: bool = True,
    ) -> None:
        super().__init__(npoint, [radius], [nsample], [mlp], bn, use_xyz)


class PointnetFPModule(nn.Module):
    """Feature propagation: each unknown point takes the features of its three nearest known ones,
    weighted by inverse distance, joins its own to them, and goes through an MLP."""

    def __init__(self, mlp: Sequence[int], bn: bool = True) -> None:
        super().__init__()
        self.mlp = build_shared_mlp(mlp, bn)

    def forward(
        self,
        unknown: Tensor,
        known: Tensor | None,
        unknow_feats: Tensor | None,
        known_feats: Tensor,
    ) -> Tensor:
        if known is None:
            features = known_feats.expand(-1, -1, unknown.shape[1])
        else:
            distance, index = three_nn(unknown, known)
            closeness = (distance + 1e-8).reciprocal()
            features = three_interpolate(known_feats, index, closeness / closeness.sum(2, True))
        if unknow_feats is not None:
            features = torch.cat([features, unknow_feats], 1)
        return self.mlp(features[..., None])[..., 0]
