"""A real point cloud: the Middlebury motorcycle that scikit-image ships, in metres."""

from functools import cache

import torch
from skimage.data import stereo_motorcycle


@cache
def scan():
    disparity = torch.from_numpy(stereo_motorcycle()[2])
    depth = 994.978 * 0.193001 / (disparity[disparity.isfinite()][:, None] + 31.086)
    return torch.cat([disparity.isfinite().nonzero() * depth / 994.978, depth], 1)


def draw(count, device):
    """``[1, count, 3]`` of its points."""
    return scan()[torch.randperm(len(scan()))[:count]][None].to(device)
