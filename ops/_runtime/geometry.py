"""The size of a convolution's output, for the operators that slide a kernel as it does."""

from collections.abc import Sequence

from . import checks
from .checks import MAX_SIZE


def output_size(
    op: str,
    height: int,
    width: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[int, int]:
    """``(Ho, Wo)``, if the arguments are valid for the map. An empty map takes any kernel."""
    try:
        (kh, kw), (sh, sw), (pad_h, pad_w), (dh, dw) = kernel_size, stride, padding, dilation
        # As MAX_SIZE is a power of two, an OR is in [0, MAX_SIZE) only if each of its terms is.
        vertical = (kh - 1) | (sh - 1) | (dh - 1) | abs(pad_h)
        horizontal = (kw - 1) | (sw - 1) | (dw - 1) | abs(pad_w)
        valid = 0 <= (vertical | horizontal) < MAX_SIZE
    except ValueError:
        valid = False
    if not valid:  # find the culprit, which is too slow for every call
        checks.size(op, "kernel_size", kernel_size)
        checks.size(op, "stride", stride)
        checks.size(op, "dilation", dilation)
        checks.size(op, "padding", padding, least=-MAX_SIZE)
    rows, columns = height + 2 * pad_h - dh * (kh - 1), width + 2 * pad_w - dw * (kw - 1)
    if rows < 1 or columns < 1:
        if (rows < 1 and height > 0) or (columns < 1 and width > 0):
            raise ValueError(
                f"{op}: kernel_size {(kh, kw)} with dilation {(dh, dw)} must fit the map, which is "
                f"{(height + 2 * pad_h, width + 2 * pad_w)} with padding {(pad_h, pad_w)}"
            )
        rows, columns = max(rows, 0), max(columns, 0)
    return (rows + sh - 1) // sh, (columns + sw - 1) // sw
