from torch import Tensor

from .. import _checks


def channels(op: str, name: str, features: Tensor) -> int:
    """What to divide by for a mean over the channels of a ``[B, C, H, W]`` map."""
    _checks.tensor(op, name, features)
    _checks.features(op, name, features, "BCHW")
    return features.shape[1] if features.shape[1] > 0 else 1
