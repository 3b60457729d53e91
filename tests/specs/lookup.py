from dataclasses import replace

import torch
from hypothesis import strategies as st

from ..helpers import TOLERANCE
from .spec import Case, Mistake, Route, Spec, option, outliers, smooth, spoiled


def shapes(case):
    batch, channels, height, width, *other = case.size
    return case.size[:4], (batch, channels, *other), (batch, 2, height, width)


def pixels(height, width):
    return torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))


# From noise, the pixels stretched over `second`, and its (width, height).
FIELDS = {
    "smooth": lambda noise, grid, size: grid + noise,
    "whole": lambda noise, grid, size: (grid + noise).round(),
    "edges": lambda noise, grid, size: grid + 0.3 * noise + 25 * (grid.sum(0) % 11 > 6) - 10,
    "random": lambda noise, grid, size: size * (0.5 + 0.4 * noise),
    "colliding": lambda noise, grid, size: size // 2 + 0.5 + 0.1 * noise,
    "outliers": lambda noise, grid, size: outliers(grid + noise),
    "outside": lambda noise, grid, size: noise - 1000,
}


def look(*size, field="smooth", **options):
    def adjust(first, second, noise):
        sizes = torch.tensor([second.shape[:1:-1], first.shape[:1:-1]])[..., None, None]
        grid = pixels(*first.shape[2:]) * sizes[0] / sizes[1]
        return first, second, FIELDS[field](noise, grid, sizes[0])

    return Case(size if len(size) == 6 else (*size, *size[2:]), options, adjust)


def smooth_and_inside(first, second, noise):
    return smooth(first), smooth(second), pixels(*first.shape[2:]) + 10 + noise.tanh()


def border(**options):
    return look(2, 8, 6, 7, 13, 10, radius=2, padding_mode="border", **options)


PLAIN = look(3, 24, 13, 20, 11, 18, radius=2, scale=0.3)

CASES = {
    **{name: look(2, 16, 18, 21, 37, 45, field=name, radius=3) for name in FIELDS},
    **{f"radius{r}": look(1, 8, 9, 10, 30, 33, radius=r) for r in (0, 1, 4, 7, 13, 17)},
    **{f"channels{n}": look(2, n, 6, 7, radius=1) for n in (1, 5, 64, 100, 136, 300, 648)},
    "widest_boxes": look(1, 8, 8, 8, 90, 90, field="random", radius=13),
    "one_pixel": look(2, 8, 1, 1, radius=1),
    "one_cell": look(2, 8, 20, 30, 1, 1, radius=1),
    "one_row": look(1, 3, 1, 700, radius=2),
    "one_column": look(1, 3, 300, 1, radius=2),
    **{f"border_{name}": border(field=name) for name in ("edges", "whole", "outliers", "outside")},
    "border_of_one_cell": look(2, 8, 5, 6, 1, 1, radius=1, padding_mode="border"),
    "many_collide": look(1, 8, 64, 64, 9, 9, field="colliding", radius=1),
}

TILED = {"lookup.tiled_forward", "lookup.tiled_first", "lookup.tiled_second", "lookup.tiled_coords"}
GENERAL = {name.replace("tiled", "general") for name in TILED}
PAIRED = {"lookup.mark_pairs", "lookup.paired"}
ROUTES = {
    "planar": Route({*TILED, "sort.label", "repack"}, PLAIN, needs_arch=80),
    "channels_last": Route(TILED, CASES["channels300"], layout="channels_last", needs_arch=80),
    "small_blocks": Route(TILED, CASES["radius7"], limits={"shared_memory": 40_000}, needs_arch=80),
    "some_samples": Route(TILED, PLAIN, limits={"indices": 800}, needs_arch=80),
    "turing": Route(GENERAL, PLAIN, limits={"cuda_arch": 75}),
    "large_radius": Route(GENERAL, CASES["radius17"]),
    # Between them, these channels leave every remainder of a block of vectors.
    **{
        f"cpu_{8 * size}bit_channels{n}": Route(
            {"lookup.cpu_forward", "lookup.cpu_backward"},
            look(2, n, 18, 21, 37, 45, field="edges", radius=3),
            "cpu",
            limits={"cpu_vector": size},
        )
        for size in (16, 32, 64)
        for n in (32, 100)
    },
}

MISTAKES = {
    "not_a_tensor": spoiled(2, TypeError, "coords must be a tensor, got NoneType", lambda _: None),
    "integers": spoiled(0, TypeError, "first must be float64, .* torch.int64", torch.Tensor.long),
    "mixed_dtypes": spoiled(1, TypeError, "second must be torch.float32 like", torch.Tensor.half),
    "narrow_coords": spoiled(2, TypeError, "coords must be torch.float32 like", torch.Tensor.half),
    "mixed_devices": spoiled(1, ValueError, r"second must be on \S+ like", lambda t: t.to("meta")),
    "channels": spoiled(
        1, ValueError, r"second must have shape \(3, 24, 11, 18\), got \(3, 23,", lambda t: t[:, 1:]
    ),
    "coords_last": spoiled(
        2,
        ValueError,
        r"coords must have shape \(3, 2, 13, 20\), got \(3, 13, 20, 2\)",
        lambda t: t.movedim(1, 3),
    ),
    "too_many_cells": spoiled(
        1,
        ValueError,
        r"C, H \* W and the cells .* must be at most 67108864, got 24, 260 and",
        lambda t: t[..., :1, :1].expand(-1, -1, 2**13, 2**13),
    ),
    "negative_radius": option(ValueError, "radius must be from 0 to .*, got -1", radius=-1),
    "huge_radius": option(ValueError, "radius must be from 0 to 1024, got 2000", radius=2000),
    "reflection": option(ValueError, "padding_mode must be .*'border'", padding_mode="reflection"),
    "float_radius": option(TypeError, "radius must be an int, got 2.0", radius=2.0),
    "tensor_scale": option(TypeError, "scale must be a number", scale=torch.tensor(1.0)),
}


@st.composite
def random_cases(draw, **more):
    return look(
        draw(st.integers(1, 3)),
        draw(st.integers(2, 20) | st.sampled_from([8, 32, 72, 144])),
        *draw(st.tuples(*[st.integers(3, 14)] * 2)),
        *draw(st.tuples(*[st.integers(2, 40)] * 2)),
        field=draw(st.sampled_from(["smooth", "random", "colliding"])),
        radius=draw(st.integers(0, 4)),
        **{name: draw(values) for name, values in more.items()},
    )


LOOKUP = Spec(
    name="correlation_lookup",
    shapes=shapes,
    typical=PLAIN,
    tiny=look(2, 2, 3, 4, 5, 3, radius=1, scale=0.5),
    smooth=Case((2, 24, 9, 10, 30, 33), {"radius": 2, "scale": 1 / 24}, smooth_and_inside),
    cases=CASES,
    routes=ROUTES,
    mistakes=MISTAKES,
    random_cases=random_cases(),
    many_samples=look(66_000, 2, 2, 3, radius=0),
    many_elements={
        "maps": look(1026, 512, 64, 64, radius=1),
        "volume": look(2334, 8, 64, 64, radius=7),
    },
    positions=(2,),
    any_width=("second",),
    tolerance=TOLERANCE | {torch.float32: 1e-4},
)

PYRAMID = replace(
    LOOKUP,
    name="CorrelationPyramid",
    adapt=lambda cls: lambda a, b, coords, **options: cls(a, b, **options)(coords),
    typical=replace(PLAIN, options=PLAIN.options | {"levels": 3}),
    tiny=look(2, 8, 3, 2, 5, 4, levels=2, radius=1),
    # The windows of its coarse levels reach outside.
    smooth=replace(LOOKUP.smooth, options=LOOKUP.smooth.options | {"levels": 3}),
    cases={
        **{name: CASES[name] for name in ("smooth", "edges", "random", "outliers", "channels5")},
        **{name: CASES[name] for name in ("many_collide", "radius17", "one_cell")},
        "border": border(field="random", levels=5),
        "raft": look(1, 32, 46, 62),
        "one_pixel_high": look(2, 8, 9, 33, radius=1),
        "empty_levels": look(2, 8, 5, 7, levels=16, radius=1),
    },
    routes={
        "tiled": Route({*TILED, "lookup.pool"}, look(1, 7, 40, 44, radius=2), needs_arch=80),
        "paired": Route(PAIRED, CASES["channels300"], needs_arch=80, deferred=True),
        "shared_tiles": Route(
            PAIRED, look(2, 8, 45, 52, field="random", radius=2), needs_arch=80, deferred=True
        ),
        **{
            f"cpu_{8 * size}bit": Route(
                {"lookup.cpu_pool"},
                look(1, 20, 19, 21, radius=1),
                "cpu",
                limits={"cpu_vector": size},
            )
            for size in (16, 32, 64)
        },
        "turing": Route(GENERAL, look(2, 8, 7, 12, radius=1), limits={"cuda_arch": 75}),
    },
    mistakes=MISTAKES
    | {
        "no_levels": option(ValueError, "levels must be from 1 to .*, got 0", levels=0),
        "many_levels": option(ValueError, "levels must be from 1 to 16, got 17", levels=17),
        "not_a_map": Mistake(TypeError, "first must be a tensor", lambda a, b, c: ([], b, c)),
    },
    random_cases=random_cases(levels=st.integers(1, 4)),
    many_samples=look(66_000, 2, 2, 3, levels=2, radius=0),
    many_elements={"volume": look(1620, 8, 64, 64)},
    any_width=(),
    composite=True,
)
