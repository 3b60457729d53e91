from dataclasses import replace

import torch
from hypothesis import strategies as st

from .spec import (
    Case,
    Mistake,
    Route,
    Spec,
    case,
    option,
    outliers,
    padding_that_fits,
    pair,
    pairs,
    smooth,
    spoiled,
)


def shapes(case):
    """Sizes are (B, G, channels of a group, H, W)."""
    batch, groups, channels, *size = case.size
    get = case.options.get
    kernel, stride, dilation = (
        pair(get("kernel_size", 3)),
        pair(get("stride", 1)),
        pair(get("dilation", 1)),
    )
    cells = []
    for axis, length in enumerate(size):
        extent = dilation[axis] * (kernel[axis] - 1)
        padding = pair(get("padding", extent // 2))[axis]
        cells.append(max(0, (length + 2 * padding - extent - 1) // stride[axis] + 1))
    each = batch, *cells, groups, kernel[0] * kernel[1] - get("remove_center", False)
    return (batch, *size, groups * channels), (*each, 2), each


def moved(case, change):
    return replace(case, adjust=lambda value, offset, weight: (value, change(offset), weight))


def spread(case, pixels):
    return moved(case, lambda offset: pixels * offset)


def colliding(offset):
    """Every point of a 3x3 kernel lands between the same four cells."""
    y, x = torch.meshgrid(*map(torch.arange, offset.shape[1:3]), indexing="ij")
    taps = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
    return (
        0.03 * offset + torch.tensor([7.5, 4.5]) - torch.stack([x, y], -1)[:, :, None, None] - taps
    )


PLAIN = case(3, 4, 16, 13, 20)
WIDE = case(1, 2, 32, 37, 43)
WHOLE = case(3, 3, 8, 39, 45)  # has whole images in shared memory, with one multiprocessor

CASES = {
    **{f"channels{n}": case(2, 3, n, 9, 11) for n in (1, 3, 4, 8, 10, 16, 24, 32, 40, 64, 72)},
    "deep": case(1, 1, 600, 5, 6),
    "batch8_7x7": case(8, 4, 16, 7, 7),
    "groups80": case(1, 80, 16, 6, 5),
    "many_tiles": spread(WIDE, 1.5),
    "one_pixel": case(2, 2, 8, 1, 1),
    "one_column": case(1, 2, 8, 19, 1),
    "long_row": case(1, 1, 8, 2, 4200),
    "kernel1": case(2, 2, 16, 9, 12, kernel_size=1),
    "kernel2": case(1, 2, 16, 9, 12, kernel_size=2),
    "kernel5": case(1, 2, 16, 18, 21, kernel_size=5),
    "kernel7": case(1, 2, 8, 9, 10, kernel_size=7, softmax=True),
    "oblong": case(1, 2, 8, 14, 17, kernel_size=(2, 5), dilation=(3, 1)),
    "strided": case(2, 2, 16, 21, 34, stride=2),
    "sparse_cells": case(1, 2, 8, 30, 41, stride=(7, 9)),
    "dilated": case(1, 2, 32, 20, 24, dilation=2),
    "dilated_past_the_map": case(1, 1, 8, 6, 8, dilation=50),
    "uneven_padding": case(2, 2, 8, 9, 12, padding=(0, 2)),
    "padded": case(1, 2, 8, 5, 6, padding=(9, 12)),
    "cropped": case(1, 2, 8, 18, 24, padding=(-3, -4)),
    "scale2": case(1, 2, 16, 18, 24, offset_scale=2.0),
    "scale_fraction": case(1, 2, 16, 18, 24, offset_scale=0.7),
    "scale_negative": case(1, 2, 8, 9, 12, offset_scale=-1.5, kernel_size=(3, 2)),
    "softmax": spread(case(2, 2, 32, 22, 26, softmax=True), 4),
    "no_center": case(2, 2, 16, 9, 12, remove_center=True),
    "no_center_softmax": case(1, 2, 3, 9, 12, kernel_size=(5, 3), remove_center=True, softmax=True),
    "zero_offsets": spread(PLAIN, 0),
    "whole_offsets": moved(PLAIN, lambda offset: (3 * offset).round()),
    "tiny_offsets": spread(PLAIN, 1e-9),
    "far_offsets": spread(WIDE, 8),
    "random_positions": spread(case(1, 2, 8, 70, 150), 50),
    "following_a_flow": moved(WIDE, lambda offset: offset + torch.tensor([-11.0, 6.0])),
    "all_outside": moved(PLAIN, lambda offset: offset + 100),
    "colliding": moved(case(2, 2, 32, 20, 22), colliding),
    "colliding_deep": moved(case(1, 1, 64, 20, 22), colliding),
    "outliers": moved(PLAIN, outliers),
    "outliers_scaled": moved(case(1, 2, 3, 9, 12, offset_scale=0.3), outliers),
}

SORTS = {
    "scatter.count",
    "sort.scan",
    "scatter.fill",
    "sort.label",
    "sort.begins",
    "scatter.record",
}


def windowed(case, *more, **limits):
    names = {"deform2d.windowed_forward", "deform2d.windowed_backward", *SORTS, *more}
    return Route(names, case, limits=limits, needs_arch=80)


def whole(case, *ways, pixels=15, multiprocessors=1, **more):
    names = {f"deform2d.whole_{way}" for way in ways}
    limits = {"multiprocessors": multiprocessors}
    return Route(names, spread(case, pixels), limits=limits, needs_arch=80, **more)


def general(case, loads, *more, **limits):
    names = {f"deform2d.general_{way}.{loads}" for way in ("forward", "backward")}
    return Route(names | set(more), case, limits=limits)


ROUTES = {
    "channels8": windowed(spread(case(1, 2, 8, 30, 35), 3), "scatter.sum.8"),
    "channels16": windowed(spread(case(1, 2, 16, 30, 35), 3), "scatter.sum.16"),
    "channels32": windowed(spread(WIDE, 3), "scatter.sum.32"),
    "large_tiles": windowed(spread(WIDE, 3), multiprocessors=1),
    "64KB": windowed(spread(WIDE, 3), multiprocessors=1, shared_memory=64 * 1024),
    "softmax": windowed(CASES["softmax"], "sampling.softmax"),
    "colliding": windowed(CASES["colliding"], "scatter.dense_bands"),
    "following": windowed(CASES["following_a_flow"]),
    "whole32": whole(WHOLE, "forward", "backward"),
    "whole_passed_over": whole(WHOLE, "forward", "backward", pixels=2),
    "whole64": whole(
        case(3, 2, 24, 37, 43, softmax=True, offset_scale=0.7, remove_center=True),
        "forward",
        "backward",
        half=True,
        needs_shared_memory=163 * 1024,
    ),
    "whole_in_pieces": whole(
        case(7, 1, 16, 51, 53),
        "forward",
        "backward",
        multiprocessors=3,
        needs_shared_memory=163 * 1024,
    ),
    "whole_in_parts": whole(case(3, 1, 40, 41, 45, padding=(3, 0)), "forward"),
    "whole_in_small_parts": whole(
        case(3, 1, 24, 63, 70, kernel_size=2), "forward", needs_shared_memory=163 * 1024
    ),
    "small_planes": Route({"scatter.sort_planes"}, case(3, 2, 16, 14, 14)),
    "vectors": general(CASES["kernel7"], "vectors"),
    "deep_groups": Route(
        {"deform2d.windowed_forward"}, spread(case(1, 2, 72, 20, 25), 3), needs_arch=80
    ),
    "bunches": Route(
        {"deform2d.windowed_forward"},
        spread(case(2, 4, 64, 128, 130, kernel_size=2), 3),
        needs_arch=80,
    ),
    "channels64": Route(
        {"scatter.sum.64"}, spread(case(1, 2, 64, 20, 25), 3), needs_arch=80, half=True
    ),
    "scalars": general(CASES["channels3"], "scalars"),
    "sm75": general(PLAIN, "vectors", "scatter.sum.general", cuda_arch=75),
    "sm75_colliding": general(CASES["colliding"], "vectors", "scatter.sum.general", cuda_arch=75),
    # With one channel a group the scatter's scratch memory holds only some of the planes at a time.
    "some_samples": general(case(5, 2, 1, 30, 33), "scalars"),
    "some_groups": general(case(1, 5, 1, 44, 45), "scalars"),
    **{
        f"cpu_{8 * size}bit": Route(
            {"deform2d.cpu_forward", "deform2d.cpu_backward"},
            case(2, 2, 31, 9, 11),
            "cpu",
            limits={"cpu_vector": size},
        )
        for size in (16, 32, 64)
    },
}


MISTAKES = {
    "not_a_tensor": spoiled(2, TypeError, "weight must be a tensor, got NoneType", lambda _: None),
    "integers": spoiled(
        0, TypeError, "value must be float64, .* got torch.int64", torch.Tensor.long
    ),
    "narrow_offsets": spoiled(
        1,
        TypeError,
        "offset must be torch.float32 like value, got torch.float16",
        torch.Tensor.half,
    ),
    "double_weights": Mistake(
        TypeError,
        "weight must be torch.float16 like value or torch.float32, got torch.float64",
        lambda value, offset, weight: (value.half(), offset, weight.double()),
    ),
    "mixed_devices": spoiled(
        1, ValueError, r"offset must be on \S+ like value, got meta", lambda t: t.to("meta")
    ),
    "sparse": spoiled(2, TypeError, "weight must be a dense tensor", torch.Tensor.to_sparse),
    "no_batch": spoiled(0, ValueError, r"value must have shape \[B, H, W, C\]", lambda t: t[0]),
    "channels_first": spoiled(
        0,
        ValueError,
        r"offset must have shape \(3, 64, 13, 4, 9, 2\)",
        lambda t: t.permute(0, 3, 1, 2),
    ),
    "flat_offsets": spoiled(
        1,
        ValueError,
        r"offset must have shape \(3, 13, 20, G, 9, 2\), got \(3, 13, 20, 72\)",
        lambda t: t.flatten(3),
    ),
    "fewer_weights": spoiled(
        2, ValueError, r"weight must have shape \(3, 13, 20, 4, 9\)", lambda t: t[..., 1:]
    ),
    "uneven_groups": spoiled(0, ValueError, "value must .* 4 groups, got 63", lambda t: t[..., 1:]),
    "other_stride": option(ValueError, r"offset must have shape \(3, 7, 10, 4, 9, 2\)", stride=2),
    "zero_kernel": option(
        ValueError, r"kernel_size must be from 1 .* \(0, 3\)", kernel_size=(0, 3)
    ),
    "zero_stride": option(ValueError, "stride must be from 1", stride=0),
    "float_dilation": option(TypeError, "dilation must be an int or .* 1.0", dilation=1.0),
    "large_kernel": option(
        ValueError, r"kernel_size \(15, 15\) .* must fit", kernel_size=15, padding=0
    ),
    "huge_dilation": option(
        ValueError, "H, W, C, padding and the dilated kernel must be at most", dilation=2**27
    ),
    "huge_kernel": option(
        ValueError, r"H \* W and Ho \* Wo \* K must be at most", kernel_size=2001
    ),
    "even_no_center": option(
        ValueError, r"kernel_size must be odd .* \(3, 2\)", kernel_size=(3, 2), remove_center=True
    ),
    "only_center": option(
        ValueError, r"kernel_size must be odd .* \(1, 1\)", kernel_size=1, remove_center=True
    ),
    "nan_scale": option(ValueError, "offset_scale must be finite, got nan", offset_scale=torch.nan),
    "text_flag": option(TypeError, "softmax must be True or False, got 'no'", softmax="no"),
}


@st.composite
def random_cases(draw):
    channels = draw(st.integers(1, 40) | st.sampled_from([4, 8, 16, 24, 32, 64]))
    size = draw(st.integers(1, 3)), draw(st.integers(1, 4)), channels
    size += draw(st.integers(2, 26)), draw(st.integers(2, 30))
    kernel, dilation = draw(pairs(1, 2, 3, 3, 3, 5)), draw(pairs(1, 1, 1, 2, 3))
    taps = kernel[0] * kernel[1]
    options = {
        "kernel_size": kernel,
        "dilation": dilation,
        "stride": draw(pairs(1, 1, 1, 2, 3)),
        "padding": padding_that_fits(draw(pairs(0, 1, 1, 4, -2)), size[3:], kernel, dilation),
        "offset_scale": draw(st.sampled_from([1, 1.0, 2.0, 0.5, -1.3])),
        "softmax": taps > 1 and draw(st.booleans()),
        "remove_center": taps > 1 and taps % 2 == 1 and draw(st.booleans()),
    }
    return spread(Case(size, options), draw(st.sampled_from([0, 1, 2, 8])))


DEFORM2D = Spec(
    name="deform2d",
    shapes=shapes,
    typical=PLAIN,
    tiny=case(2, 2, 2, 4, 5, kernel_size=(2, 3), stride=(1, 2), offset_scale=0.7, softmax=True),
    smooth=replace(
        case(2, 2, 16, 24, 28, padding=-2, softmax=True),
        adjust=lambda value, offset, weight: (smooth(value, 1, 2), offset.tanh(), weight),
    ),
    cases=CASES,
    routes=ROUTES,
    mistakes=MISTAKES,
    random_cases=random_cases(),
    many_samples=case(66_000, 1, 8, 2, 3, kernel_size=(1, 3)),
    many_elements={
        "value": case(2100, 8, 32, 64, 64, kernel_size=1),
        "offsets": case(7290, 4, 8, 64, 64),
    },
    positions=(1, 2),
    channels_first=False,
    always_repeatable=False,
)
