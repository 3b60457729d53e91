from dataclasses import replace

import torch
from hypothesis import strategies as st

from ..helpers import TOLERANCE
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

DENSE = 0.05  # float32 is off by over 1e-3 for a few in a thousand sparse clouds

SQUARED = {
    f"{name}_squared": replace(CASES[name], options=CASES[name].options | {"squared": True})
    for name in ("surfaces", "flat", "ragged", "small_scale")
}

ROUTES = {
    "split_tiles": Route({"approx_emd.sort.shared", "approx_emd.sweeps"}, LARGE),
    "few_blocks": Route(
        {"approx_emd.sweeps", "approx_emd.backward"},
        clouds(7, 300, 260),
        limits={"multiprocessors": 1},
    ),
    "keys_in_global_memory": Route(
        {"approx_emd.sort.global"}, clouds(1, 2500, 60), limits={"shared_memory": 16 * 1024}
    ),
    "host_lengths": Route(
        {"device.upload"}, clouds(1000, 4, 3, x_lengths=[i % 5 for i in range(1000)])
    ),
    **{
        f"cpu_{8 * size}bit": Route({"approx_emd.cpu"}, PLAIN, "cpu", limits={"cpu_vector": size})
        for size in (16, 32, 64)
    },
}

APPROX_EMD = Spec(
    name="approx_emd",
    shapes=shapes,
    typical=PLAIN,
    tiny=clouds(2, 6, 5),
    smooth=SMOOTH,
    cases=CASES | SQUARED,
    routes=ROUTES,
    mistakes=MISTAKES | FLAG,
    random_cases=random_cases({"squared": st.booleans()}, DENSE),
    many_samples=MANY_SAMPLES,
    many_elements={},
    channels_first=False,
    clouds=True,
    casts=False,
    widens=True,
    tolerance=TOLERANCE | {torch.float32: 1e-3},
    true_gradient=False,
    twice_differentiable=False,
    onnx=False,
)

APPROX_MATCH = replace(
    APPROX_EMD,
    name="approx_match",
    cases=CASES,
    routes={
        "plan": Route({"approx_emd.plan"}, LARGE),
        **{name: route for name, route in ROUTES.items() if route.device == "cpu"},
    },
    mistakes=MISTAKES,
    random_cases=random_cases({}, DENSE),
    many_elements={"plan": clouds(2100, 1024, 1000, sphere)},
    differentiable=False,
)
