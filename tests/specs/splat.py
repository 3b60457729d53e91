import torch
from hypothesis import strategies as st

from ..helpers import TOLERANCE
from .spec import Case, Mistake, Route, Spec, option, outliers, smooth, spoiled

MODES = "sum", "mean", "softmax"


def shapes(case):
    batch, _, *size = case.size
    return case.size, (batch, len(size), *size), (batch, 1, *size)


def warp(*size, flow=lambda flow: 1.5 * flow, weight=None, **options):
    """The weights of a mean are positive, as it is ill-conditioned where they cancel."""
    weight = weight or (torch.sigmoid if options.get("mode") == "mean" else torch.clone)
    return Case(size, options, lambda v, f, w: (v, flow(f), weight(w)))


def towards_the_middle(strength):
    def change(flow):
        size = flow.shape[2:]
        axes = [torch.arange(length) - length // 2 for length in size]
        pixels = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1])
        return 0.5 + 0.1 * flow - strength * pixels

    return change


def half_of_them(value):
    return lambda weight: weight.sigmoid().where(torch.rand_like(weight) < 0.5, value)


IMAGE, VOLUME = (2, 3, 19, 41), (1, 2, 7, 10, 21)
FLOWS = {
    "noisy": lambda flow: 1.5 * flow,
    "still": torch.zeros_like,
    "whole": lambda flow: (2 * flow).round(),
    "horizontal": lambda flow: 3
    * flow
    * (torch.arange(flow.shape[1]) == 0).view(-1, *[1] * (flow.ndim - 2)),
    "random": lambda flow: 12 * flow,
    "outliers": outliers,
    "shrinking": towards_the_middle(0.75),
    "colliding": towards_the_middle(1),
}
PLAIN = warp(3, 8, 13, 20, mode="softmax")

CASES = {
    **{
        f"{name}_{mode}_{len(size) - 2}d": warp(
            *size, flow=flow, mode=mode, eps=0.4 if name == "still" else 1e-7
        )
        for name, flow in FLOWS.items()
        for mode in (MODES if name in ("noisy", "still", "colliding") else MODES[1:])
        for size in (IMAGE, VOLUME)
    },
    **{f"channels{n}": warp(2, n, 9, 11, mode="mean") for n in (1, 4, 7, 12, 16, 35, 140)},
    "channels20_3d": warp(1, 20, 5, 6, 7, mode="softmax"),
    "one_pixel": warp(2, 2, 1, 1, flow=lambda flow: 0.3 * flow),
    "one_column": warp(1, 2, 300, 1),
    "one_slice": warp(1, 2, 1, 20, 23, flow=lambda flow: 0.5 * flow, mode="mean"),
    "long_row": warp(1, 1, 2, 4200, mode="softmax"),
    "all_outside": warp(*IMAGE, flow=lambda flow: flow + 100, mode="softmax"),
    "many_collide": warp(1, 20, 60, 68, flow=FLOWS["colliding"], mode="softmax"),
    "several_rounds": warp(1, 5, 70, 130, flow=towards_the_middle(0.7), mode="mean"),
    "ij": warp(*IMAGE, indexing="ij"),
    "ij_3d": warp(*VOLUME, indexing="ij", mode="mean", eps=1e-3),
    "large_eps": warp(*IMAGE, mode="mean", eps=0.5),
    "no_eps": warp(*IMAGE, mode="mean", eps=0),
    "masked": warp(*IMAGE, weight=half_of_them(0), mode="mean", eps=0.1),
    "dropped": warp(*IMAGE, weight=half_of_them(-torch.inf), mode="softmax"),
    "steep": warp(*IMAGE, weight=lambda weight: 8 * weight - 500, mode="softmax"),
    **{f"nearest_{mode}": warp(*IMAGE, mode=mode, interpolation="nearest") for mode in MODES},
    "nearest_ties": warp(
        *VOLUME, flow=lambda flow: (3 * flow).round() / 2, interpolation="nearest"
    ),
}

SORTS = {"sort.count", "sort.scan", "sort.fill", "sort.label", "sort.begins"}
ROUTES = {
    "volume": Route({"splat.gather.4"}, warp(*VOLUME)),
    "channels3": Route({"splat.gather.3", "splat.backward.scalars", *SORTS}, warp(*IMAGE)),
    "channels8": Route({"splat.gather.8", "splat.grad_dot_out"}, PLAIN),
    "channels_last": Route(
        {"splat.gather.16", "splat.backward.vectors"}, CASES["channels140"], layout="channels_last"
    ),
    "colliding": Route({"splat.large_bins"}, CASES["many_collide"]),
    "some_samples": Route(
        {"splat.large_bins"},
        warp(5, 3, 12, 14, flow=FLOWS["shrinking"], mode="mean"),
        limits={"indices": 400},
    ),
    **{
        f"cpu_{8 * size}bit_{name}": Route(
            {"splat.cpu_forward", "splat.cpu_backward"}, case, "cpu", limits={"cpu_vector": size}
        )
        for size in (16, 32, 64)
        for name, case in {"plain": PLAIN, "dropped": CASES["dropped"]}.items()
    },
}

MISTAKES = {
    "not_a_tensor": spoiled(2, TypeError, "weight must be a tensor, got float", lambda _: 1.0),
    "integers": spoiled(0, TypeError, "value must be float64, .* torch.int64", torch.Tensor.long),
    "narrow_flow": spoiled(
        1, TypeError, "flow must be torch.float32 like value", torch.Tensor.half
    ),
    "mixed_devices": spoiled(2, ValueError, r"weight must be on \S+ like", lambda t: t.to("meta")),
    "no_batch": spoiled(0, ValueError, r"value must have shape \[B, C, H, W\]", lambda t: t[0]),
    "flow_last": spoiled(
        1,
        ValueError,
        r"flow must have shape \(3, 2, 13, 20\), got \(3, 13, 20, 2\)",
        lambda t: t.movedim(1, 3),
    ),
    "flat_weight": spoiled(
        2, ValueError, r"weight must have shape \(3, 1, 13, 20\)", lambda t: t[:, 0]
    ),
    "too_many_cells": Mistake(
        ValueError,
        "value must have at most .* cells, got 3, 8 and 536870912",
        lambda *tensors: [t[..., :1, :1].expand(-1, -1, 2**14, 2**15) for t in tensors],
    ),
    "mode": option(ValueError, "mode must be 'sum', 'mean' or 'softmax', got 'avg'", mode="avg"),
    "interpolation": option(ValueError, "interpolation must be .* got None", interpolation=None),
    "indexing": option(ValueError, "indexing must be 'xy' or 'ij', got 'yx'", indexing="yx"),
    "negative_eps": option(ValueError, "eps must be finite and not negative, got -1", eps=-1),
    "infinite_eps": option(ValueError, "eps must be finite .* got inf", eps=torch.inf),
    "tensor_eps": option(TypeError, "eps must be a number", eps=torch.tensor(1.0)),
}


@st.composite
def random_cases(draw):
    size = draw(st.tuples(*[st.integers(4, 40)] * 2) | st.tuples(*[st.integers(3, 14)] * 3))
    return warp(
        draw(st.integers(1, 3)),
        draw(st.integers(1, 20) | st.sampled_from([4, 8, 32])),
        *size,
        flow=FLOWS[draw(st.sampled_from(["noisy", "shrinking", "colliding"]))],
        mode=draw(st.sampled_from(MODES)),
        eps=0.05,
        indexing=draw(st.sampled_from(["xy", "xy", "ij"])),
    )


SPLAT = Spec(
    name="splat",
    shapes=shapes,
    typical=PLAIN,
    tiny=warp(2, 2, 4, 5, mode="mean", eps=0.1),
    smooth=Case(
        (2, 4, 30, 40),
        {"mode": "softmax"},
        lambda value, flow, weight: (smooth(value), smooth(flow) - 10.3, smooth(weight).flip(3)),
    ),
    cases=CASES,
    routes=ROUTES,
    mistakes=MISTAKES,
    random_cases=random_cases(),
    many_samples=warp(66_000, 2, 2, 3, mode="softmax"),
    many_elements={"value": warp(2052, 64, 128, 128, flow=lambda flow: 0.2 * flow)},
    positions=(1, 2),
    casts=False,
    tolerance=TOLERANCE | {torch.float32: 1e-4},
    always_repeatable=False,
)
