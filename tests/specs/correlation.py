import math
from dataclasses import replace

import torch
from hypothesis import strategies as st

from .spec import Case, Mistake, Route, Spec, case, option, padding_that_fits, pair, pairs, smooth

# Sizes are (B, C, H, W). These cases suit both operators.
PATCHES = {
    **{f"patch{p}": case(1, 20, 18, 24, patch_size=p) for p in (1, 2, 3, 5, 7, 9, 11, 13, 17, 21)},
    "odd_sizes": case(2, 35, 17, 33, scale=1 / 35),
    "even_width": case(1, 16, 9, 18),
    "many_tiles": case(3, 8, 40, 72, patch_size=5),
    "deep": case(1, 4096, 3, 4, patch_size=3, scale=1 / 64),
    "one_pixel": case(2, 3, 1, 1),
    "one_channel": case(2, 1, 7, 8, patch_size=3),
    "one_column": case(1, 5, 19, 1, patch_size=5),
    "oblong": case(1, 12, 14, 20, patch_size=(3, 10), patch_dilation=(3, 1), scale=-0.5),
    "dilated": case(2, 24, 15, 20, patch_size=7, patch_dilation=2),
    "flownetc": case(1, 72, 24, 32, patch_size=21, patch_dilation=2),
    "dilated_past_the_map": case(1, 4, 6, 8, patch_size=3, patch_dilation=50),
    "stereo": case(1, 25, 5, 148, patch_size=(1, 65)),
    "stereo_odd": case(1, 9, 3, 75, patch_size=(1, 130)),
    "vertical": case(1, 8, 30, 8, patch_size=(25, 1)),
    "huge_patch": case(1, 2, 5, 6, patch_size=(47, 50)),
}

WINDOWS = {
    "kernel3": case(2, 16, 19, 24, kernel_size=3, padding=1),
    "kernel_valid": case(3, 2, 20, 13, patch_size=5, kernel_size=(7, 2)),
    "kernel_dilated": case(2, 6, 14, 17, patch_size=3, kernel_size=3, dilation=(2, 3), padding=2),
    "kernel_strided": case(4, 3, 15, 16, patch_size=5, kernel_size=3, stride=2, padding=1),
    "stereo_blocks": case(1, 25, 9, 70, patch_size=(1, 65), kernel_size=5, padding=2),
    "strided": case(2, 17, 15, 20, stride=2),
    "strided_rows": case(1, 3, 16, 36, stride=(3, 1)),
    "strided_and_dilated": case(2, 16, 15, 20, patch_size=7, stride=2, patch_dilation=2),
    "strided_off_grid": case(
        1, 8, 14, 21, patch_size=3, stride=(4, 6), patch_dilation=2, padding=1
    ),
    "sparse_cells": case(1, 9, 23, 30, patch_size=5, stride=7),
    "padded": case(2, 8, 9, 12, patch_size=5, padding=(3, 4)),
    "cropped": case(2, 8, 18, 24, padding=(-3, -4)),
    "cropped_kernel": case(1, 8, 18, 21, patch_size=3, kernel_size=3, padding=(-2, 1)),
}

PLAIN = case(2, 40, 13, 20)
BLOCKS = case(2, 8, 13, 20, patch_size=5, kernel_size=3, padding=1)


def named(*strategies):
    return {name if name == "repack" else f"correlation.{name}" for name in strategies}


def banded(layout, case, *more, given=None, **limits):
    strategies = named(f"banded_forward.{layout}", f"banded_backward.{layout}", *more)
    return Route(strategies, case, layout=given or layout, limits=limits, needs_arch=80)


def planar(case, *more, **limits):
    return banded("planar", case, *more, given="contiguous", **limits)


def general(case, *more, layout="contiguous", **limits):
    strategies = named("general_forward", "general_backward", *more)
    return Route(strategies, case, layout=layout, limits=limits)


def cpu(case, *more, **limits):
    return Route(named("cpu_forward", "cpu_backward", *more), case, "cpu", limits=limits)


def preset(name, size, multiprocessors, patch_size=9):
    layout = "contiguous" if "planar" in name else "channels_last"
    limits = {"multiprocessors": multiprocessors}
    return Route(
        named(f"preset.{name}"), case(*size, patch_size=patch_size), "cuda", layout, limits, 80
    )


ROUTES = {
    "9_planar": preset("9_planar", (1, 72, 15, 16), 1),
    "9_planar_odd": preset("9_planar", (2, 70, 15, 29), 1),
    "9_planar_wide": preset("9_planar_wide", (1, 136, 14, 60), 1),
    "9_planar_small": preset("9_planar_small", (1, 136, 15, 28), 8),
    "9_last": preset("9_last", (1, 24, 23, 24), 2),
    "9_last_wide": preset("9_last_wide", (1, 136, 15, 28), 1),
    "9_last_odd": preset("9_last_wide", (1, 136, 15, 29), 1),
    "9_last_small": preset("9_last_small", (1, 136, 15, 28), 8),
    "21_last": replace(preset("21_last", (1, 104, 15, 28), 1, 21), needs_shared_memory=122 * 1024),
    "7_planar_deep": planar(case(1, 136, 14, 60, patch_size=7), multiprocessors=1),
    "7_last_deep": banded("channels_last", case(1, 136, 14, 28, patch_size=7), multiprocessors=1),
    "planar": planar(PLAIN),
    "planar_odd": planar(PATCHES["odd_sizes"]),
    "planar_stereo": planar(PATCHES["stereo"]),
    "channels_last": banded("channels_last", PLAIN),
    "channels_last_odd": banded("channels_last", PATCHES["odd_sizes"], "repack"),
    "flownetc": banded("channels_last", PATCHES["flownetc"], "repack", given="contiguous"),
    "flownetc_99KB": banded("channels_last", PATCHES["flownetc"], shared_memory=99 * 1024),
    "planar_64KB": planar(case(4, 100, 40, 64), shared_memory=64 * 1024),
    "huge_patch": general(PATCHES["huge_patch"]),
    "sm75": general(PLAIN, cuda_arch=75),
    "sm75_channels_last": general(PLAIN, layout="channels_last", cuda_arch=75),
    **{f"cpu_{8 * size}bit": cpu(PLAIN, cpu_vector=size) for size in (16, 32, 64)},
}

WINDOW_ROUTES = {
    "strided": planar(WINDOWS["strided"]),
    "box": planar(BLOCKS, "box_sliding"),
    "box_channels_last": banded("channels_last", BLOCKS, "box_sliding"),
    "box_general": planar(WINDOWS["kernel_strided"], "box_general"),
    "box_sm75": general(BLOCKS, "box_sliding", cuda_arch=75),
    "cpu_box": cpu(BLOCKS, "cpu_box"),
}


MISTAKES = {
    "not_a_tensor": Mistake(TypeError, "second must be a tensor, got list", lambda a, b: (a, [])),
    "integers": Mistake(
        TypeError, r"\w+ must be float64, .* got torch.int64", lambda a, b: (a.long(), b.long())
    ),
    "mixed_dtypes": Mistake(
        TypeError, r"\w+ must be torch.float\d+ like \w+, got torch", lambda a, b: (a, b.half())
    ),
    "mixed_devices": Mistake(
        ValueError, r"\w+ must be on \S+ like \w+, got \S+", lambda a, b: (a, b.to("meta"))
    ),
    "sparse": Mistake(TypeError, "second must be a dense tensor", lambda a, b: (a, b.to_sparse())),
    "no_batch": Mistake(
        ValueError, r"\w+ must have shape \[B, C, H, W\], got \(40, ", lambda a, b: (a[0], b[0])
    ),
    "mixed_sizes": Mistake(
        ValueError, r"\w+ must have shape \(2, .*, got \(2, ", lambda a, b: (a, b[..., 1:])
    ),
    "zero_patch": option(ValueError, r"patch_size must be from 1 .* \(0, 3\)", patch_size=(0, 3)),
    "float_patch": option(TypeError, "patch_size must be an int or .* 3.0", patch_size=3.0),
    "bool_patch": option(TypeError, "patch_size must be an int or .* True", patch_size=True),
    "three_sizes": option(TypeError, r"patch_size must .* \(3, 3, 3\)", patch_size=(3, 3, 3)),
    "negative_dilation": option(ValueError, "patch_dilation must be from 1", patch_dilation=-1),
    "huge_dilation": option(ValueError, "patch_dilation must be within", patch_dilation=2**70),
    "tensor_scale": option(TypeError, "scale must be a number, got Tensor", scale=torch.ones(())),
}

WINDOW_MISTAKES = {
    "zero_kernel": option(ValueError, r"kernel_size must be from 1 .* \(0, 0\)", kernel_size=0),
    "zero_stride": option(ValueError, r"stride must be from 1 .* \(1, 0\)", stride=(1, 0)),
    "zero_dilation": option(ValueError, r"dilation must be from 1 .* \(0, 0\)", dilation=0),
    "large_kernel": option(ValueError, r"kernel_size \(14, 14\) .* \(13, 20\)", kernel_size=14),
    "cropped_away": option(ValueError, r"kernel_size .* with padding \(-7, -7\)", padding=-7),
}


@st.composite
def random_cases(draw, windows):
    width = draw(st.integers(1, 40) | st.sampled_from([4, 8, 20, 36]))
    size = draw(st.integers(1, 3)), draw(st.integers(1, 70)), draw(st.integers(3, 22)), width
    options = {
        "patch_size": draw(pairs(1, 2, 3, 4, 5, 9, 12)),
        "patch_dilation": draw(pairs(1, 1, 1, 2, 3)),
        "scale": draw(st.sampled_from([1, 0.25, -3.0])),
    }
    if windows and draw(st.booleans()):
        kernel, dilation = draw(pairs(1, 1, 2, 3, 6)), draw(pairs(1, 1, 2))
        padding = padding_that_fits(draw(pairs(0, 1, 4, -1, -4)), size[2:], kernel, dilation)
        options |= {"kernel_size": kernel, "dilation": dilation, "padding": padding}
        options["stride"] = draw(pairs(1, 1, 2, 3, 4))
    return Case(size, options)


def transpose_shapes(case):
    batch, _, height, width = case.size
    return (batch, math.prod(pair(case.options.get("patch_size", 9))), height, width), case.size


MANY_SAMPLES = case(66_000, 2, 2, 3, patch_size=(1, 3))
MANY_ELEMENTS = {
    "features": case(2100, 256, 64, 64, patch_size=(1, 3)),
    "volume": case(6600, 2, 64, 64),
}

CORRELATION = Spec(
    name="correlation",
    shapes=lambda case: (case.size, case.size),
    typical=PLAIN,
    tiny=case(2, 2, 4, 5, patch_size=(2, 3), kernel_size=2, stride=(1, 2), padding=1, scale=0.5),
    smooth=replace(BLOCKS, adjust=lambda a, b: (smooth(a), smooth(b).flip(3))),
    cases=PATCHES | WINDOWS,
    routes=ROUTES | WINDOW_ROUTES,
    mistakes=MISTAKES | WINDOW_MISTAKES,
    random_cases=random_cases(windows=True),
    many_samples=MANY_SAMPLES,
    many_elements=MANY_ELEMENTS,
)

TRANSPOSE = Spec(
    name="correlation_transpose",
    shapes=transpose_shapes,
    typical=PLAIN,
    tiny=case(2, 2, 3, 4, patch_size=(2, 3), patch_dilation=(2, 1), scale=0.5),
    smooth=replace(PLAIN, adjust=lambda weight, b: (smooth(weight) / 81, smooth(b))),
    cases=PATCHES,
    routes=ROUTES,
    mistakes=MISTAKES,
    random_cases=random_cases(windows=False),
    many_samples=MANY_SAMPLES,
    many_elements=MANY_ELEMENTS,
)
