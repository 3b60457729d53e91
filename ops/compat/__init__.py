"""Drop-in replacements: each module has the names and conventions of the package it replaces.

Results are contiguous, as the originals' are, whatever the layout of the inputs.
"""

from . import (
    chamfer,
    dcnv4,
    deformops,
    dkm,
    dsr,
    emd,
    flownet2,
    igev,
    knn_cuda,
    mmcv,
    msda,
    pointnet2,
    pytorch3d,
    raft,
    raft_stereo,
    roma,
    simple_knn,
    softsplat,
    spatial_correlation_sampler,
)
from ._install import install
from ._patch import patch

__all__ = [
    "chamfer",
    "dcnv4",
    "deformops",
    "dkm",
    "dsr",
    "emd",
    "flownet2",
    "igev",
    "install",
    "knn_cuda",
    "mmcv",
    "msda",
    "patch",
    "pointnet2",
    "pytorch3d",
    "raft",
    "raft_stereo",
    "roma",
    "simple_knn",
    "softsplat",
    "spatial_correlation_sampler",
]
