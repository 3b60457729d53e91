from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

from ..helpers import TOLERANCE
from .spec import (
    Case,
    Route,
    Spec,
    option,
    outliers,
    padding_that_fits,
    pair,
    pairs,
    smooth,
    spoiled,
)


@dataclass(frozen=True)
class Conv(Case):
    """The size is (B, H, W). The tensors are input, offset, weight, mask and bias."""

    channels: int = 0
    outputs: int = 0
    offset_groups: int = 1
    groups: int = 1
    kernel: tuple[int, int] = (3, 3)
    tensors: int = 5  # 4 leaves out the bias, and 3 the mask too


def conv(*size, offset_groups=1, groups=1, kernel=3, tensors=5, move=None, **options):
    """The size is (B, C, H, W, O)."""
    batch, channels, height, width, outputs = size

    def adjust(input, offset, weight, *others):
        return input, move(offset) if move else offset, weight / 4, *others

    layer = channels, outputs, offset_groups, groups, pair(kernel), tensors
    return Conv((batch, height, width), {"padding": 1} | options, adjust, *layer)


def shapes(case):
    batch, *size = case.size
    stride, dilation = (pair(case.options.get(name, 1)) for name in ("stride", "dilation"))
    axes = zip(size, pair(case.options["padding"]), case.kernel, stride, dilation, strict=True)
    cells = [max(0, (n + 2 * p - d * (k - 1) - 1) // s + 1) for n, p, k, s, d in axes]
    points = case.offset_groups * case.kernel[0] * case.kernel[1]
    return [
        (batch, case.channels, *size),
        (batch, 2 * points, *cells),
        (case.outputs, case.channels // case.groups, *case.kernel),
        (batch, points, *cells),
        (case.outputs,),
    ][: case.tensors]


def with_mask_before_bias(function):
    def call(input, offset, weight, mask=None, bias=None, **options):
        return function(input, offset, weight, bias, mask=mask, **options)

    return call


def colliding(offset):
    """Every point of a 3x3 kernel lands between the same four cells."""
    pixels = torch.stack(torch.meshgrid(*map(torch.arange, offset.shape[2:]), indexing="ij"))
    taps = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))[..., None, None]
    moves = (4.5 - pixels - taps).flatten(0, 1)
    return 0.03 * offset + moves.repeat(offset.shape[1] // 18, 1, 1)


def smooth_and_inside(input, offset, weight, mask, bias):
    return smooth(input), 0.9 * offset.tanh(), 0.1 + weight / 20, mask.sigmoid(), bias


PLAIN = conv(4, 32, 9, 11, 20, offset_groups=2)
CASES = {
    "basicvsr": conv(1, 128, 17, 21, 64, offset_groups=16),
    "resnet": conv(2, 256, 7, 10, 256),
    "resnext": conv(1, 64, 6, 9, 24, groups=4, offset_groups=2),
    "groups_across_groups": conv(2, 96, 5, 6, 140, groups=2, offset_groups=3),
    "depthwise": conv(2, 6, 5, 6, 12, groups=6, offset_groups=2),
    "odd_channels": conv(2, 5, 7, 6, 3),
    "parts_of_8": conv(2, 40, 6, 7, 1),
    "many_outputs": conv(1, 16, 5, 6, 300),
    "no_mask": conv(2, 16, 8, 8, 9, tensors=3),
    "no_bias": conv(2, 16, 8, 8, 9, tensors=4),
    "kernel1": conv(2, 48, 7, 9, 10, kernel=1, padding=0),
    "kernel5x2": conv(1, 16, 9, 8, 10, kernel=(5, 2), padding=(2, 0), offset_groups=2),
    "strided": conv(2, 16, 17, 12, 8, stride=(3, 2), dilation=(2, 1), padding=(1, 3)),
    "cropped": conv(1, 8, 9, 10, 8, padding=-1),
    "one_pixel": conv(2, 8, 1, 1, 8),
    "one_column": conv(1, 8, 70, 1, 8),
    "zero_offsets": conv(2, 16, 7, 9, 8, move=torch.zeros_like),
    "far": conv(1, 16, 70, 90, 8, move=lambda offset: 30 * offset),
    "outliers": conv(2, 16, 7, 9, 8, move=outliers),
    "colliding": conv(1, 16, 30, 40, 8, offset_groups=2, move=colliding),
}
STEPS = "pack_input", "pack_fragments", "forward", "weight_total", "unpack_input"
COMBINED, SEPARATE = (
    {f"deform_conv.{step}" for step in (*STEPS, *own)}
    for own in (("copy_tiles", "combined_gradient"), ("weight_gradient", "column_gradient"))
)
SLICED = {
    "whole": (PLAIN, "contiguous", {}),
    "wide": (CASES["groups_across_groups"], "channels_last", {}),
    "some_samples": (conv(9, 16, 9, 11, 8), "contiguous", {"indices": 9000}),
    "fewer_samples_last": (conv(5, 16, 9, 11, 8), "contiguous", {"indices": 60_000}),
    "some_parts": (conv(1, 72, 9, 11, 8), "contiguous", {"indices": 9000, "multiprocessors": 1}),
}
ROOMY = {"needs_arch": 80, "needs_shared_memory": 200 * 1024}
ROUTES = {
    **{
        f"combined_{name}": Route(COMBINED, case, layout=layout, limits=limits, **ROOMY)
        for name, (case, layout, limits) in SLICED.items()
    },
    "combined_many_tiles": Route(
        COMBINED, conv(3, 64, 20, 27, 100), limits={"multiprocessors": 10}, **ROOMY
    ),
    "combined_256_outputs": Route(
        COMBINED, conv(2, 128, 17, 18, 200), limits={"multiprocessors": 40}, half=True, **ROOMY
    ),
    **{
        f"separate_{name}": Route(
            SEPARATE,
            case,
            layout=layout,
            limits=limits | {"shared_memory": 64 * 1024},
            needs_arch=80,
        )
        for name, (case, layout, limits) in SLICED.items()
    },
    "padded": Route(
        {"deform_conv.forward"}, conv(2, 30, 7, 9, 10, groups=2, offset_groups=3), needs_arch=80
    ),
    "patches": Route(
        {"deform_conv.patches"},
        conv(2, 16, 21, 37, 8, offset_groups=2, move=lambda offset: 9 * offset),
        needs_arch=90,
        needs_shared_memory=104 * 1024,
    ),
    "last_wave": Route(
        {"deform_conv.join"},
        conv(1, 192, 22, 24, 40),
        limits={"multiprocessors": 2, "indices": 9000},
        needs_arch=80,
    ),
    "last_wave_over_half": Route(
        {"deform_conv.join"}, conv(1, 96, 8, 40, 40), limits={"multiprocessors": 2}, needs_arch=80
    ),
    "backward_by_taps": Route(
        {"deform_conv.forward", "scatter.dense_bands"},
        CASES["many_outputs"],
        limits={"shared_memory": 64 * 1024},
        needs_arch=80,
    ),
    "turing": Route({"deform2d.general_forward.vectors"}, PLAIN, limits={"cuda_arch": 75}),
    "cpu": Route({"deform2d.cpu_forward", "deform2d.cpu_backward"}, PLAIN, "cpu"),
}

MISTAKES = {
    "not_a_tensor": spoiled(2, TypeError, "weight must be a tensor, got NoneType", lambda _: None),
    "a_number_as_bias": spoiled(4, TypeError, "bias must be a tensor, got float", lambda _: 1.0),
    "integers": spoiled(0, TypeError, "input must be float64, .* torch.int64", torch.Tensor.long),
    "mixed_dtypes": spoiled(2, TypeError, "weight must be torch.float32 like", torch.Tensor.half),
    "narrow_offset": spoiled(1, TypeError, "offset must be torch.float32 like", torch.Tensor.half),
    "mixed_devices": spoiled(3, ValueError, r"mask must be on \S+ like", lambda t: t.to("meta")),
    "weight_channels": spoiled(
        2,
        ValueError,
        r"weight must have shape \[O, 32 / groups, .* got \(20, 31,",
        lambda t: t[:, 1:],
    ),
    "groups_of_outputs": spoiled(2, ValueError, "weight .* divides O too", lambda t: t[:, :4]),
    "offset_channels": spoiled(
        1, ValueError, r"offset must have shape \(4, G \* 18, 9, 11\)", lambda t: t[:, 2:]
    ),
    "offset_groups": spoiled(
        1, ValueError, "offset .* divides the 32 channels", lambda t: t[:, :18].repeat(1, 3, 1, 1)
    ),
    "mask_groups": spoiled(
        3, ValueError, r"mask must have shape \(4, 18, 9, 11\), got \(4, 9,", lambda t: t[:, :9]
    ),
    "bias_length": spoiled(4, ValueError, r"bias must have shape \(20,\), got", lambda t: t[1:]),
    "padding": option(ValueError, r"offset must have shape \(4, 36, 7, 9\), got", padding=0),
    "same": option(TypeError, "padding must be an int or a pair of ints", padding="same"),
    "no_stride": option(ValueError, "stride must be from 1 to", stride=0),
    "too_large": option(ValueError, r"kernel_size \(3, 3\) with dilation .* must fit", dilation=9),
}


@st.composite
def random_cases(draw):
    groups, offset_groups = draw(pairs(1, 1, 2, 3))
    channels = groups * offset_groups * draw(st.sampled_from([1, 3, 8, 8, 16, 24, 64]))
    size = draw(st.tuples(*[st.integers(2, 20)] * 2))
    kernel, dilation = draw(pairs(1, 2, 3)), draw(pairs(1, 2))
    return conv(
        draw(st.integers(1, 3)),
        channels,
        *size,
        groups * draw(st.integers(2, 20) | st.sampled_from([64, 65, 130])),
        offset_groups=offset_groups,
        groups=groups,
        kernel=kernel,
        tensors=draw(st.integers(3, 5)),
        stride=draw(pairs(1, 2)),
        padding=padding_that_fits(draw(pairs(0, 1, 2)), size, kernel, dilation),
        dilation=dilation,
    )


DEFORM_CONV = Spec(
    name="deform_conv2d",
    adapt=with_mask_before_bias,
    shapes=shapes,
    typical=PLAIN,
    tiny=conv(2, 4, 3, 4, 4, offset_groups=2, groups=2, kernel=(2, 1), padding=0),
    smooth=replace(conv(2, 32, 14, 15, 16, padding=-1), adjust=smooth_and_inside),
    cases=CASES,
    routes=ROUTES,
    mistakes=MISTAKES,
    random_cases=random_cases(),
    many_samples=conv(66_000, 8, 1, 2, 2, kernel=1, padding=0),
    many_elements={"input": conv(2049, 64, 128, 128, 8, stride=4, padding=0)},
    positions=(1, 3),
    unbatched=(2, 4),
    tolerance=TOLERANCE | {torch.float32: 1e-4},
    always_repeatable=False,
    by_taps=True,
)
