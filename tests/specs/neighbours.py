"""knn and ball_query."""

from dataclasses import replace

import torch
from hypothesis import strategies as st

from .clouds import (
    FLAG,
    MANY_SAMPLES,
    PLAIN,
    SMOOTH,
    clouds,
    on_a_grid,
    random_cases,
    shapes,
    sphere,
    with_axes,
    with_options,
)
from .nearest import CASES, DEALT, IN_ROUNDS, MISTAKES, TILES, as_numbers
from .spec import Route, Spec, option

INDEXED, DENSE = {*TILES, "neighbours.indexed"}, {"index.reach", "neighbours.dense"}
SLOPES = {"neighbours.query_slopes", "sort.label", "sort.begins", "bin_sums.bins"}
WRONG_K = {
    "no_k": option(ValueError, "k must be from 1 to 4096, got 0", k=0),
    "large_k": option(ValueError, "k must be from 1 to 4096, got 4097", k=4097),
    "float_k": option(TypeError, "k must be an int, got 2.0", k=2.0),
}


def each_k(**options):
    """Lists of one row, of two, and in memory, from all pairs and from the index."""
    return {
        f"k{k}_of_{m}": clouds(1, 9, m, on_a_grid, k=k, **options)
        for m in (200, 4200)
        for k in (1, 32, 33, 64, 65, 300)
    }


def cpu_routes(dense, tree):
    return {
        f"cpu_{name}_{8 * size}bit": Route(
            {f"neighbours.cpu_{name}"}, case, "cpu", limits={"cpu_vector": size}
        )
        for name, case in (("dense", dense), ("tree", tree))
        for size in (16, 32, 64)
    }


KNN = Spec(
    name="knn",
    shapes=shapes,
    typical=with_options(PLAIN, k=5),
    tiny=clouds(2, 6, 5, k=3, squared=False),
    smooth=with_options(SMOOTH, k=8),
    cases={name: with_options(case, k=4) for name, case in CASES.items()} | each_k(),
    routes={
        "dense": Route(
            {*DENSE, *SLOPES, "neighbours.lengths"}, clouds(2, 70, 200, k=9, squared=False)
        ),
        "many_axes": Route({*DENSE, "bin_sums.pieces"}, clouds(2, 70, 700, with_axes(40), k=40)),
        "many_slots": Route({*DENSE, *SLOPES}, clouds(2, 30, 250, on_a_grid, k=99)),
        "indexed": Route(INDEXED, clouds(2, 90, 2000, sphere, k=16)),
        "in_rounds": Route({*INDEXED, *DEALT}, with_options(IN_ROUNDS, k=8)),
        "a_sample_at_a_time": Route(SLOPES, with_options(PLAIN, k=5), limits={"indices": 800}),
        "cpu_backward": Route({"neighbours.cpu_backward"}, with_options(PLAIN, k=5), "cpu"),
        **cpu_routes(with_options(PLAIN, k=5), clouds(1, 100, 700, k=16)),
    },
    mistakes=MISTAKES | FLAG | WRONG_K,
    random_cases=random_cases({"k": st.integers(1, 70), "squared": st.booleans()}, 5),
    many_samples=with_options(MANY_SAMPLES, k=2),
    many_elements={},
    adapt=lambda public: lambda x, y, **options: public(x, y, **options)[0],
    channels_first=False,
    clouds=True,
    casts=False,
    widens=True,
)

BALL = {"radius": 0.3, "k": 6}

BALL_QUERY = replace(
    KNN,
    name="ball_query",
    typical=with_options(PLAIN, **BALL),
    tiny=clouds(2, 6, 5, radius=0.5, k=3, min_radius=0.2),
    smooth=with_options(SMOOTH, **BALL),
    cases={name: with_options(c, **BALL) for name, c in CASES.items() if "plain" not in name}
    | each_k(radius=1.25)  # which is the distance between some points of the grid
    | {f"radius_{r}": clouds(1, 9, 4200, on_a_grid, radius=r, k=40) for r in (0, 1e-30, torch.inf)}
    | {
        f"hollow_{m}_of_{d}": clouds(
            1,
            40,
            m,
            lambda t, d=d: on_a_grid(2 * with_axes(d)(t)),
            radius=1.25,
            min_radius=0.5,
            k=40,
        )
        for m, d in ((300, 3), (4200, 3), (300, 5))
    },
    routes={
        "small": Route({"neighbours.ball"}, clouds(2, 70, 900, **BALL)),
        "many_axes": Route(DENSE, clouds(2, 70, 300, with_axes(5), **BALL)),
        "many_points": Route(
            {"neighbours.ball"}, clouds(1, 40, 3000, with_axes(2), radius=0.05, k=70)
        ),
        "indexed": Route({*INDEXED, *DEALT}, with_options(IN_ROUNDS, radius=8, k=16)),
        **cpu_routes(with_options(PLAIN, **BALL), clouds(1, 100, 2100, radius=0.1, k=16)),
    },
    mistakes=MISTAKES
    | WRONG_K
    | {
        "negative_radius": option(ValueError, "radius must be 0 or more, got -1", radius=-1),
        "negative_min": option(ValueError, "min_radius must be 0 or more, got -1", min_radius=-1),
        "nan_radius": option(ValueError, "radius must be 0 or more, got nan", radius=torch.nan),
        "text_radius": option(TypeError, "radius must be a number, got str", radius="1"),
    },
    random_cases=random_cases({"k": st.integers(1, 70), "radius": st.floats(0, 3)}, 5),
    many_samples=with_options(MANY_SAMPLES, radius=0.5, k=2),
    adapt=as_numbers,
    differentiable=False,
    twice_differentiable=False,
    indices=True,
)
