"""The tensors of DCNv3 and its heirs, which name their groups and keep their points flat."""

from torch import Tensor

from .._runtime import checks, layout
from ..functions._deform2d_launch import count_points


def check_groups(value: Tensor, groups: int, group_channels: int) -> None:
    checks.tensor("deform2d", "value", value)
    if value.ndim != 4 or value.shape[3] != groups * group_channels:
        raise ValueError(
            f"deform2d: value must have shape [B, H, W, {groups} * {group_channels}], "
            f"got {tuple(value.shape)}"
        )


def unflatten(
    offset: Tensor, mask: Tensor, groups: int, kernel: tuple[int, int], remove_center: bool
) -> tuple[Tensor, Tensor]:
    """Views of ``[B, Ho, Wo, G * K * 2]`` and ``[B, Ho, Wo, G * K]`` as deform2d takes them."""
    points = count_points("deform2d", kernel, remove_center)
    for name, tensor, last in (
        ("offset", offset, 2 * groups * points),
        ("mask", mask, groups * points),
    ):
        checks.tensor("deform2d", name, tensor)
        if tensor.ndim != 4 or tensor.shape[3] != last:
            raise ValueError(
                f"deform2d: {name} must have shape [B, Ho, Wo, {last}], got {tuple(tensor.shape)}"
            )
    return layout.unflatten(offset, 3, (groups, points, 2)), layout.unflatten(
        mask, 3, (groups, points)
    )
