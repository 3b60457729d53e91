from dataclasses import replace

import torch
from hypothesis import strategies as st

from ..helpers import TOLERANCE
from .spec import Case, Mistake, Route, Spec, case, option, outliers, smooth, spoiled

MAP_MISTAKES = {
    "not_a_tensor": spoiled(1, TypeError, "right must be a tensor, got NoneType", lambda _: None),
    "integers": spoiled(0, TypeError, "left must be float64, .* torch.int64", torch.Tensor.long),
    "mixed_dtypes": spoiled(1, TypeError, "right must be torch.float32 like", torch.Tensor.half),
    "mixed_devices": spoiled(1, ValueError, r"right must be on \S+ like", lambda t: t.to("meta")),
    "rows": spoiled(1, ValueError, r"right must have shape \(3, \d+, 5,", lambda t: t[:, :, 1:]),
    "tensor_scale": option(TypeError, "scale must be a number", scale=torch.tensor(1.0)),
}


def volume(batch, group_channels, height, width, disparities, groups=1, **options):
    return case(
        batch, group_channels, height, width, disparities=disparities, groups=groups, **options
    )


def maps(case):
    batch, group_channels, *size = case.size
    return [(batch, group_channels * case.options["groups"], *size)] * 2


@st.composite
def random_volumes(draw):
    return volume(
        draw(st.integers(1, 3)),
        draw(st.integers(1, 9) | st.sampled_from([4, 8, 12])),
        draw(st.integers(1, 4)),
        draw(st.integers(1, 70) | st.sampled_from([4, 16, 40])),
        draw(st.integers(1, 45)),
        draw(st.integers(1, 5)),
    )


VECTORS = volume(3, 8, 5, 20, 11, 3, scale=0.3)

DISPARITY = Spec(
    name="disparity_volume",
    shapes=maps,
    typical=VECTORS,
    tiny=volume(2, 2, 3, 4, 3, 2, scale=0.5),
    smooth=replace(
        volume(2, 12, 9, 28, 12, 2, scale=1 / 12), adjust=lambda *maps: tuple(map(smooth, maps))
    ),
    cases={
        "gwcnet": volume(1, 8, 3, 64, 48, 40),
        "igev": volume(2, 12, 4, 92, 48, 8),
        "one_group": volume(1, 256, 3, 36, 9),
        "one_channel": volume(2, 1, 3, 32, 8, 5),
        "odd": volume(2, 5, 3, 131, 13, 3),
        "many_disparities": volume(1, 19, 2, 302, 290),
        "narrow_rows": volume(2, 16, 35, 8, 17, 2),
        "one_disparity": volume(2, 4, 3, 8, 1, 2),
        "more_than_the_width": volume(2, 4, 3, 12, 30, 2),
        "one_column": volume(2, 4, 3, 1, 4, 2),
    },
    routes={
        "planar": Route({"disparity.planar"}, VECTORS),
        "banded": Route(
            {"disparity.banded"}, volume(2, 11, 3, 104, 135, 2), needs_arch=80, half=True
        ),
        "runs_across_rows": Route({"disparity.planar"}, volume(2, 7, 4, 45, 18, 2)),
        "unaligned": Route({"disparity.planar_unaligned"}, volume(1, 27, 3, 149, 140, 2)),
        "channels_last": Route(
            {"disparity.channels_last"}, VECTORS.with_size(3, 21), layout="channels_last"
        ),
        "general": Route({"disparity.general"}, VECTORS.with_size(3, 21), limits={"indices": 8}),
        **{
            f"cpu_{8 * size}bit": Route(
                {"disparity.cpu_forward", "disparity.cpu_backward"},
                volume(2, 5, 3, 131, 13, 3),
                "cpu",
                limits={"cpu_vector": size},
            )
            for size in (16, 32, 64)
        },
    },
    mistakes=MAP_MISTAKES
    | {
        "groups": option(ValueError, "groups must divide the 24 channels, got 5", groups=5),
        "too_wide": Mistake(
            ValueError,
            "left must have no side over 1073741824",
            lambda *maps: [t[..., :1].expand(-1, -1, -1, 2**30 + 1) for t in maps],
        ),
        "no_groups": option(ValueError, "groups must be from 1 to .*, got 0", groups=0),
        "no_disparities": option(ValueError, "disparities must be from 1 to", disparities=0),
        "float_disparities": option(TypeError, "disparities must be an int", disparities=4.0),
    },
    random_cases=random_volumes(),
    many_samples=volume(66_000, 2, 1, 3, 2),
    many_elements={
        "volume": volume(1368, 4, 64, 64, 48, 8),
        "maps": volume(2049, 32, 64, 64, 1, 8),
    },
)

# From noise, and the length of the rows.
FIELDS = {
    "smooth": lambda noise, length: length * torch.linspace(0, 1, noise.shape[3]) + noise,
    "whole": lambda noise, length: (length * (0.5 + 0.3 * noise)).round(),
    "random": lambda noise, length: length * (0.5 + 0.6 * noise),
    "inside": lambda noise, length: length / 2 + noise.tanh(),
    "outliers": lambda noise, length: outliers(length * (0.5 + 0.3 * noise)),
    "outside": lambda noise, length: noise - 1000,
}


def look(*size, field="random", features=lambda tensor: tensor, **options):
    """The size is (B, C, H, W, the length of the rows), for either pyramid."""

    def adjust(*tensors):
        *given, noise = tensors
        length = given[-1].shape[2 if len(given) == 1 else 3]
        return *map(features, given), FIELDS[field](noise, length)

    return Case(size, options, adjust)


def volume_shapes(case):
    batch, channels, height, width, length = case.size
    return (batch, channels, length, height, width), (batch, 1, height, width)


def pair_shapes(case):
    batch, channels, height, width, length = case.size
    return case.size[:4], (batch, channels, height, length), (batch, 1, height, width)


@st.composite
def random_lookups(draw):
    return look(
        draw(st.integers(1, 3)),
        draw(st.integers(1, 11)),
        draw(st.integers(2, 5)),
        draw(st.integers(3, 40)),
        draw(st.integers(2, 100)),
        field=draw(st.sampled_from(["smooth", "random", "whole"])),
        levels=draw(st.integers(1, 5)),
        radius=draw(st.integers(0, 5)),
    )


LOOKUP_MISTAKES = {
    "no_levels": option(ValueError, "levels must be from 1 to .*, got 0", levels=0),
    "many_levels": option(ValueError, "levels must be from 1 to 16, got 17", levels=17),
    "negative_radius": option(ValueError, "radius must be from 0 to .*, got -1", radius=-1),
    "huge_radius": option(ValueError, "radius must be from 0 to 1024, got 2000", radius=2000),
    "two_coordinates": Mistake(
        ValueError,
        r"\w+ must have shape \(3, 1, 5, 13\), got \(3, 2, 5, 13\)",
        lambda *t: (*t[:-1], t[-1].repeat(1, 2, 1, 1)),
    ),
    "narrow_position": Mistake(
        TypeError, r"\w+ must be torch.float32 like", lambda *t: (*t[:-1], t[-1].half())
    ),
}
ROWS = look(3, 6, 5, 13, 37, levels=3, radius=2)
GRADIENTS = {"row_lookup.rows", "row_lookup.position"}

VOLUME_PYRAMID = Spec(
    name="VolumePyramid",
    adapt=lambda cls: lambda volume, position, **options: cls(volume, **options)(position),
    shapes=volume_shapes,
    typical=ROWS,
    tiny=look(2, 2, 3, 4, 7, field="inside", levels=2, radius=1),
    smooth=look(2, 4, 6, 9, 48, field="inside", features=lambda t: smooth(t, 3, 2), levels=2),
    cases={
        **{name: look(2, 3, 5, 21, 45, field=name, levels=3, radius=3) for name in FIELDS},
        "igev": look(1, 8, 6, 46, 48, field="smooth", levels=2),
        "raft_stereo": look(1, 1, 4, 90, 90, field="smooth"),
        "radius0": look(2, 3, 4, 5, 20, radius=0),
        "wider_than_the_rows": look(2, 3, 4, 5, 9, radius=20),
        "empty_levels": look(2, 2, 4, 5, 9, levels=16, radius=1),
        "many_channels": look(1, 45, 3, 11, 12, levels=2, radius=1),
        "one_entry": look(2, 3, 4, 5, 1, radius=1),
    },
    routes={
        "general": Route(
            {"row_lookup.general_forward", *GRADIENTS}, look(2, 2, 3, 5, 1500, levels=9)
        ),
        "cpu": Route({"row_lookup.cpu_forward", "row_lookup.cpu_backward"}, ROWS, "cpu"),
    },
    mistakes=LOOKUP_MISTAKES
    | {
        "a_map": spoiled(0, ValueError, r"volume must have shape \[B, C, D,", lambda t: t[:, 0]),
        "not_a_tensor": spoiled(1, TypeError, "position must be a tensor", lambda _: None),
        "long_rows": spoiled(
            0,
            ValueError,
            "a row must have at most 67108864 entries, got 67108865",
            lambda t: t[:, :, :1].expand(-1, -1, 2**26 + 1, -1, -1),
        ),
    },
    random_cases=random_lookups(),
    many_samples=look(66_000, 1, 1, 2, 4, levels=2, radius=0),
    many_elements={"volume": look(1368, 8, 64, 64, 48, levels=2, radius=1)},
    positions=(1,),
    any_width=("rows",),
    composite=True,
    tolerance=TOLERANCE | {torch.float32: 1e-4},
)

STEREO_PYRAMID = replace(
    VOLUME_PYRAMID,
    name="StereoPyramid",
    adapt=lambda cls: lambda left, right, x, **options: cls(left, right, **options)(x),
    shapes=pair_shapes,
    typical=replace(ROWS, options=ROWS.options | {"scale": 0.3}),
    tiny=look(2, 2, 3, 4, 7, field="inside", levels=2, radius=1, scale=0.5),
    smooth=look(2, 16, 6, 9, 48, field="inside", features=smooth, levels=2, scale=1 / 16),
    cases={
        "raft_stereo": look(1, 64, 4, 90, 90, field="smooth", scale=1 / 8),
        **{name: VOLUME_PYRAMID.cases[name] for name in ("outliers", "empty_levels", "one_entry")},
    },
    routes={
        "staged": Route({"row_lookup.staged_forward", *GRADIENTS}, look(2, 6, 3, 37, 290)),
        "products": Route({"products.tiled"}, look(2, 68, 2, 132, 140), needs_arch=80),
    },
    mistakes=LOOKUP_MISTAKES | MAP_MISTAKES,
    many_elements={"maps": look(2049, 256, 64, 64, 8, levels=1, radius=1)},
    positions=(2,),
)
