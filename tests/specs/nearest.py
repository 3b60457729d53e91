from dataclasses import replace

import torch
from hypothesis import strategies as st

from .clouds import (
    CASES,
    FLAG,
    LARGE,
    MANY_SAMPLES,
    MISTAKES,
    PLAIN,
    SMOOTH,
    clouds,
    on_a_grid,
    padded_with_nan,
    random_cases,
    shapes,
    sphere,
    with_axes,
    with_options,
)
from .spec import Mistake, Route, Spec, spoiled

# Near such clouds float32 cannot tell which of two points is the nearer, and float64 can.
CASES = {name: case for name, case in CASES.items() if name != "far_apart"} | {
    "many_tiles": clouds(1, 1500, 2300, lambda cloud: 50 * sphere(cloud)),
    "all_at_one_point": clouds(2, 200, 300, torch.zeros_like, torch.ones_like),
    "many_collide": clouds(1, 4096, 3, lambda x: 0.1 * x + 1, lambda y: y.abs().cumsum(1) + 2),
    "large_lattice": clouds(1, 90, 5000, on_a_grid),
    "large_and_collapsed": clouds(1, 70, 5000, sphere, torch.ones_like),
    "large_and_ragged": padded_with_nan(
        clouds(4, 70, 4200, x_lengths=[70, 3, 40, 9], y_lengths=[4200, 2, 0, 2100])
    ),
    **{f"{dims}_axes": clouds(2, 70, 150, with_axes(dims)) for dims in (1, 4, 35)},
    "ragged_axes": padded_with_nan(
        clouds(4, 20, 30, with_axes(5), x_lengths=[20, 0, 7, 0], y_lengths=[9, 5, 0, 0])
    ),
}
CASES |= {
    f"{name}_plain": with_options(CASES[name], squared=False)
    for name in ("surfaces", "flat", "ragged", "identical", "4_axes")
}

# Any number of axes will do, so it takes the other cloud to tell that these are transposed.
MISTAKES = MISTAKES | {
    "channels_first": Mistake(
        ValueError, r"y must have shape .* \(4, 3, 45\). Transpose it", lambda x, y: (x.mT, y.mT)
    ),
    "no_axes": spoiled(0, ValueError, "x must have at least one axis", lambda t: t[..., :0]),
}

TILES, DEALT = {"index.tiles"}, {"index.plan", "index.count", "index.move"}
ON_GPU = {*TILES, "nearest.packets"}
# Wide, as the gradients of so large a cloud's mean are otherwise below float16's normal numbers.
IN_ROUNDS = clouds(1, 70, 170_000, lambda cloud: 500 * (sphere(cloud) + 0.01 * cloud))


def as_numbers(public):
    """Indices in the dtype that distances would have, for the tests that compare results."""

    def function(x, *others, **options):
        index = public(x, *others, **options)
        return index.double() if x.dtype == torch.float64 else index.float()

    return function


NEAREST = Spec(
    name="nearest",
    shapes=shapes,
    typical=PLAIN,
    tiny=clouds(2, 6, 5, squared=False),
    smooth=SMOOTH,
    cases=CASES,
    routes={
        "tiles": Route({*ON_GPU, "match_gradient.at_once"}, LARGE),
        "buckets": Route({*ON_GPU, *DEALT, "match_gradient.in_steps"}, CASES["many_tiles"]),
        "in_rounds": Route({*ON_GPU, *DEALT, "index.upper"}, IN_ROUNDS),
        **{
            f"cpu_{8 * size}bit": Route(
                {"nearest.cpu", "match_gradient.cpu"}, PLAIN, "cpu", limits={"cpu_vector": size}
            )
            for size in (16, 32, 64)
        },
        **{
            f"cpu_tree_{8 * size}bit": Route(
                {"clouds.kd_tree"}, clouds(1, 2100, 2300), "cpu", limits={"cpu_vector": size}
            )
            for size in (16, 32, 64)
        },
    },
    mistakes=MISTAKES | FLAG,
    # Large, as the gradients of a small cloud's mean are below float16's normal numbers.
    random_cases=random_cases({"squared": st.booleans()}, 50),
    many_samples=MANY_SAMPLES,
    many_elements={},
    adapt=lambda public: lambda x, y, **options: public(x, y, **options)[0],
    channels_first=False,
    clouds=True,
    casts=False,
    widens=True,
)

CHAMFER = replace(
    NEAREST,
    name="chamfer",
    routes=NEAREST.routes | {"average": Route({"nearest.average"}, clouds(2, 300, 4200))},
    adapt=lambda public: public,
)
