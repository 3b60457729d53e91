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
    random_cases,
    shapes,
    sphere,
)
from .spec import Route, Spec

# Near such clouds float32 cannot tell which of two points is the nearer, and float64 can.
CASES = {name: case for name, case in CASES.items() if name != "far_apart"} | {
    "many_tiles": clouds(1, 1500, 2300, lambda cloud: 50 * sphere(cloud)),
    "all_at_one_point": clouds(2, 200, 300, torch.zeros_like, torch.ones_like),
    "many_collide": clouds(1, 4096, 3, lambda x: 0.1 * x + 1, lambda y: y.abs().cumsum(1) + 2),
    **{
        f"{name}_plain": replace(CASES[name], options=CASES[name].options | {"squared": False})
        for name in ("surfaces", "flat", "ragged", "identical")
    },
}

ON_GPU = {"nearest.sort", "nearest.search"}

CHAMFER = Spec(
    name="chamfer",
    shapes=shapes,
    typical=PLAIN,
    tiny=clouds(2, 6, 5, squared=False),
    smooth=SMOOTH,
    cases=CASES,
    routes={
        "tiles": Route({*ON_GPU, "match_gradient.at_once"}, LARGE),
        "few_counters": Route(
            {*ON_GPU, "match_gradient.in_steps"},
            CASES["many_tiles"],
            limits={"shared_memory": 8192},
        ),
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
    channels_first=False,
    clouds=True,
    casts=False,
    widens=True,
)

NEAREST = replace(
    CHAMFER, name="nearest", adapt=lambda public: lambda x, y, **options: public(x, y, **options)[0]
)
