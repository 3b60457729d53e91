from dataclasses import replace
from functools import cache

import torch
from hypothesis import strategies as st

from ..helpers import TOLERANCE
from .spec import Case, Mistake, Route, Spec, option, outliers, smooth, spoiled

LEVELS = (13, 20), (7, 10), (4, 5)


def shapes(case):
    batch, queries, heads, depth, points = case.size
    levels = case.options["levels"]
    counts = case.options.get("level_points")
    each = batch, queries, heads, *([sum(counts)] if counts else [len(levels), points])
    return (batch, sum(h * w for h, w in levels), heads, depth), (*each, 2), each


@cache
def as_tensor(levels, device):
    return torch.tensor(levels, device=device)


def adapt(public):
    def function(value, location, weight, levels, tensor=False, **options):
        levels = as_tensor(levels, value.device) if tensor else levels
        return public(value, levels, location, weight, **options)

    return function


def centres(levels):
    """``[S, 2]``: the location of each cell."""
    axes = [[(torch.arange(n) + 0.5) / n for n in level] for level in levels]
    return torch.cat([torch.cartesian_prod(*pair).view(-1, 2) for pair in axes]).flip(1)


def attend(*size, levels=LEVELS, place=lambda noise: 0.5 + 0.3 * noise, **options):
    return Case(size, {"levels": levels, **options}, lambda v, x, w: (v, place(x), w))


def encoder(batch, *size, levels=LEVELS, spread=2, **options):
    middles = centres(levels)[:, None, None, None]
    units = 1 / torch.tensor(levels).flip(1)[:, None].clamp_min(1)
    if counts := options.get("level_points"):
        middles, units = middles[:, 0], units[:, 0].repeat_interleave(torch.tensor(counts), 0)
    options.setdefault("place", lambda noise: middles + spread * noise * units)
    return attend(batch, len(middles), *size, levels=levels, **options)


def smooth_and_inside(value, noise, weight):
    batch, _, heads, depth = value.shape
    levels = [smooth(torch.empty(batch, *level, heads, depth), 1, 2) for level in LEVELS]
    return torch.cat([level.flatten(1, 2) for level in levels], 1), 0.5 + 0.3 * noise.tanh(), weight


PLAIN = attend(5, 37, 4, 16, 4, softmax=True)
PYRAMID = (50, 67), (25, 34), (13, 17), (7, 9)
MANY_LEVELS = tuple((1 + n % 3, 2 + n % 5) for n in range(35))

CASES = {
    "decoder": attend(2, 100, 8, 32, 4),
    "encoder": encoder(2, 3, 32, 4, softmax=True),
    "pyramid": encoder(1, 2, 8, 4, levels=PYRAMID, softmax=True, tensor=True),
    "encoder_far": encoder(1, 1, 24, 2, levels=((70, 120), (5, 6)), spread=40, softmax=True),
    "encoder_deep": encoder(2, 2, 72, 7),
    "encoder_colliding": encoder(1, 2, 32, 4, place=lambda noise: 0.52 + 0.002 * noise),
    "encoder_outliers": encoder(1, 2, 16, 4, place=lambda noise: outliers(0.5 + 0.3 * noise)),
    # One region gets a whole row of the second level, which is more than a block holds.
    "uneven_regions": encoder(1, 1, 8, 1, levels=((400, 4), (1, 1100)), softmax=True),
    "large_levels": attend(2, 300, 2, 8, 4, levels=((100, 167), (9, 9))),
    "wide_level": encoder(1, 1, 8, 1, levels=((5, 900), (2, 3))),
    "shapes_in_a_tensor": attend(2, 20, 2, 16, 3, tensor=True),
    "general_with_a_tensor": attend(2, 20, 2, 3, 3, tensor=True, softmax=True),
    **{f"depth{n}": attend(2, 21, 3, n, 2, softmax=True) for n in (1, 5, 8, 24, 64, 72)},
    **{f"points{n}": attend(2, 21, 2, 8, n, softmax=True) for n in (1, 7, 10, 13)},
    "deep_with_many_points": attend(2, 21, 2, 72, 10, softmax=True),
    "one_level": attend(2, 30, 1, 32, 8, levels=((9, 11),)),
    "ten_levels": attend(2, 30, 2, 8, 2, levels=MANY_LEVELS[:10], softmax=True),
    "many_levels": attend(1, 30, 2, 8, 1, levels=MANY_LEVELS),
    "thin_levels": encoder(1, 2, 8, 2, levels=((1, 40), (90, 1), (1, 1)), tensor=True),
    "empty_levels": encoder(1, 2, 8, 2, levels=((0, 5), (6, 7), (3, 0), (2, 2), (0, 0))),
    "on_cells": attend(
        2, 50, 2, 8, 2, levels=((8, 16), (4, 8)), place=lambda x: (12 * x).round() / 32
    ),
    "outliers": attend(2, 50, 2, 16, 4, place=lambda noise: outliers(0.5 + 0.3 * noise)),
    "all_outside": attend(2, 9, 2, 8, 2, place=lambda noise: noise + 100, softmax=True),
    "colliding": attend(1, 1000, 2, 32, 4, place=lambda noise: 0.52 + 0.002 * noise),
    "uneven": attend(2, 60, 2, 32, 0, level_points=(3, 6, 3), softmax=True),
    "uneven_encoder": encoder(1, 2, 16, 0, level_points=(1, 9, 2), softmax=True, tensor=True),
    "uneven_general": attend(2, 300, 2, 3, 0, level_points=(30, 1, 4)),
    "uneven_8_levels": attend(2, 9, 2, 8, 0, levels=MANY_LEVELS[:8], level_points=(1, 2, 5, 1) * 2),
    "even_in_a_list": attend(2, 9, 2, 8, 0, levels=MANY_LEVELS[:10], level_points=(2,) * 10),
    "batch154": attend(154, 3, 2, 8, 2),
}

RECORDS = {"attention.records_forward", "attention.records_backward"}
SCATTER = {"scatter.table", "scatter.fill", "scatter.record"}


def general(kind):
    return {f"attention.general_{way}.{kind}" for way in ("forward", "backward")}


ROUTES = {
    "records": Route(RECORDS | SCATTER, CASES["pyramid"], limits={"cuda_arch": 80}, needs_arch=80),
    "regions": Route(
        {"attention.regions_backward"},
        CASES["pyramid"],
        limits={"multiprocessors": 1},
        needs_arch=90,
        needs_shared_memory=75 * 1024,
    ),
    "large_blocks": Route(RECORDS, CASES["encoder"], limits={"multiprocessors": 1}, needs_arch=80),
    "records_of_32": Route(RECORDS, CASES["points10"], needs_arch=80),
    "uploaded_shapes": Route({"device.upload"}, CASES["ten_levels"]),
    "vectors": Route(
        {"attention.levels", "sampling.softmax", *general("vectors")}, CASES["points13"]
    ),
    "scalars": Route({"attention.fill_nan", *general("scalars")}, CASES["general_with_a_tensor"]),
    "colliding": Route({"scatter.dense_bands"}, CASES["colliding"]),
    "some_planes": Route({"scatter.few_points"}, PLAIN, limits={"indices": 1000}),
    "uneven_levels": Route({"scatter.few_points"}, CASES["uneven"], limits={"indices": 3000}),
    "sm75": Route({"scatter.sum.general"}, PLAIN, limits={"cuda_arch": 75}),
    **{
        f"cpu_{8 * size}bit": Route(
            {"attention.cpu_forward", "attention.cpu_backward"},
            CASES["depth24"],
            "cpu",
            limits={"cpu_vector": size},
        )
        for size in (16, 32, 64)
    },
}

MISTAKES = {
    "not_a_tensor": spoiled(1, TypeError, "location must be a tensor, got list", lambda _: []),
    "integers": spoiled(0, TypeError, "value must be float64, .* torch.int64", torch.Tensor.long),
    "narrow_weight": spoiled(2, TypeError, "weight must be torch.float32 like", torch.Tensor.half),
    "mixed_devices": spoiled(1, ValueError, r"location must be on \S+", lambda t: t.to("meta")),
    "no_heads": spoiled(
        0, ValueError, r"value must have shape \[B, S, M, D\]", lambda t: t.flatten(2)
    ),
    "flat_location": spoiled(
        1, ValueError, r"location must have shape \(5, Q, 4, L, P, 2\)", lambda t: t.flatten(3)
    ),
    "flat_weight": spoiled(
        2, ValueError, r"weight must have shape \(5, 37, 4, 3, 4\)", lambda t: t.flatten(3)
    ),
    "too_many_points": Mistake(
        ValueError,
        r"S, M \* D, Q \* L \* P .* must be at most",
        lambda v, *rest: [v, *(t[:, :1].expand(-1, 2**24, *t.shape[2:]) for t in rest)],
    ),
    "too_few_cells": option(
        ValueError, "level_shapes must add up to the 350 .* is 334", levels=(*LEVELS[:2], (2, 2))
    ),
    "too_few_levels": option(ValueError, "level_shapes must have 3 levels", levels=((35, 10),)),
    "negative": option(ValueError, "level_shapes must be from 0", levels=(*LEVELS[:2], (-4, -5))),
    "not_pairs": option(TypeError, r"level_shapes must be a list of \(H, W\)", levels=(13, 20)),
    "floats": option(TypeError, "level_shapes must be a list", levels=((13.0, 20), *LEVELS[1:])),
    "float_tensor": option(TypeError, "level_shapes must be .* integers", levels=torch.ones(3, 2)),
    "host_tensor": option(
        ValueError, "level_shapes must add up", levels=torch.ones(3, 2, dtype=torch.int32)
    ),
    "points_as_a_number": option(TypeError, "level_points must be a list", level_points=4),
    "no_points": option(ValueError, "level_points must be from 1", level_points=(4, 0, 8)),
    "points_beside_levels": option(
        ValueError, r"location must have shape \(5, Q, 4, 12, 2\)", level_points=(3, 6, 3)
    ),
    "too_many_uneven_levels": option(
        ValueError, "level_points may differ among at most 8 levels", level_points=(1,) * 8 + (4,)
    ),
    "softmax": option(TypeError, "softmax must be True or False, got 1", softmax=1),
}


@st.composite
def random_cases(draw):
    sides = st.integers(2, 24)
    levels = tuple(draw(st.lists(st.tuples(sides, sides), min_size=1, max_size=4)))
    options = {"levels": levels, "softmax": draw(st.booleans()), "tensor": draw(st.booleans())}
    depth = draw(st.integers(1, 12) | st.sampled_from([8, 16, 32, 40]))
    batch, size = draw(st.integers(1, 3)), (draw(st.integers(1, 3)), depth, draw(st.integers(2, 9)))
    if draw(st.booleans()):
        options["level_points"] = tuple(draw(st.integers(2, 9)) for _ in levels)
    if draw(st.booleans()):
        return encoder(batch, *size, **options)
    return attend(batch, draw(st.integers(5, 70)), *size, **options)


ATTENTION = Spec(
    name="deform_attention",
    adapt=adapt,
    shapes=shapes,
    typical=PLAIN,
    tiny=attend(2, 3, 2, 2, 2, levels=((3, 4), (2, 2)), softmax=True),
    smooth=replace(encoder(2, 2, 32, 4, softmax=True), adjust=smooth_and_inside),
    cases=CASES,
    routes=ROUTES,
    mistakes=MISTAKES,
    random_cases=random_cases(),
    many_samples=attend(66_000, 2, 1, 8, 1, levels=((2, 2), (1, 1))),
    many_elements={
        "value": attend(2052, 50, 8, 32, 1, levels=((64, 64),)),
        "encoder": encoder(2052, 8, 32, 1, levels=((64, 64),)),
        "location": attend(2052, 4096, 8, 8, 4, levels=PYRAMID),
    },
    positions=(1, 2),
    any_width=("value",),
    channels_first=False,
    tolerance=TOLERANCE | {torch.float32: 1e-4},
    always_repeatable=False,
)
