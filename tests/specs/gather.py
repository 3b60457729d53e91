"""gather_points with weights, and without. The index follows from the tensors' sizes."""

from dataclasses import replace

import torch
from hypothesis import strategies as st

from .spec import Case, Route, Spec, case, option, smooth, spoiled


def scattered(features, rows, k, run):
    """Indices from -1 up, in runs of equal ones."""
    numbers = torch.arange(rows * k, device=features.device) // run
    index = (numbers * 7 + numbers // 5) % (numbers.new_ones(()) + features.shape[1]) - 1
    return index.reshape(1, rows, k).repeat(features.shape[0], 1, 1)


def weighted(public):
    def function(features, weight, run=1, index=None):
        if index is None:
            shaped = [t if torch.is_tensor(t) and t.ndim == 3 else CUBE for t in (features, weight)]
            index = scattered(shaped[0], shaped[1].shape[1], shaped[1].shape[2], run)
        return public(
            features, index.to(features.device) if torch.is_tensor(features) else index, weight
        )

    return function


def copying(public):
    def function(features, rows, k=None, run=1, narrow=False):
        index = scattered(features, rows, k or 1, run)
        index = index if k else index[..., 0]
        return public(features, index.int() if narrow else index)

    return function


CUBE = torch.empty(4, 1, 1)
SORTED = {"sort.label", "sort.begins", "bin_sums.bins"}
PLAIN = case(4, 30, 24, 50, 3)

WEIGHTED = Spec(
    name="gather_points",
    # Sizes are (B, M, C, N, k).
    shapes=lambda c: [c.size[:3], (c.size[0], *c.size[3:])],
    typical=PLAIN,
    tiny=case(2, 5, 3, 4, 2),
    smooth=Case((1, 40, 16, 60, 3), {}, lambda features, weight: (smooth(features), weight.abs())),
    cases={
        **{f"{c}_channels": case(2, 20, c, 33, 3) for c in (1, 3, 8, 33, 130)},
        "many_slots": case(1, 50, 8, 7, 70),
        "runs": case(2, 40, 5, 100, 8, run=11),
        "all_collide": case(2, 6, 8, 500, 4, run=1700),
    },
    routes={
        "rows": Route({"gather.general", "gather.weight_gradient", *SORTED}, PLAIN),
        "pieces": Route({"bin_sums.pieces"}, case(1, 6, 8, 500, 4, run=700)),
        "a_sample_at_a_time": Route(SORTED, PLAIN, limits={"indices": 400}),
        "planes": Route({"gather.add_into_planes"}, PLAIN, layout="channels_last"),
        "cpu": Route({"gather.cpu", "gather.cpu_backward"}, PLAIN, "cpu"),
    },
    mistakes={
        "not_a_tensor": spoiled(0, TypeError, "features must be a tensor", torch.Tensor.tolist),
        "integers": spoiled(0, TypeError, "features must be float64, ", torch.Tensor.long),
        "no_batch": spoiled(0, ValueError, r"features must have shape \[B, M, C\]", lambda t: t[0]),
        "double_weight": spoiled(1, TypeError, "weight must be torch.float32", torch.Tensor.double),
        "mixed_devices": spoiled(1, ValueError, "weight must be on ", lambda t: t.to("meta")),
        "float_index": option(
            TypeError, "index must be torch.int64 or", index=torch.ones(4, 50, 3)
        ),
        "flat_index": option(
            ValueError, r"index must have shape \(4, N, k\)", index=torch.ones(4, 50).long()
        ),
        "other_slots": option(
            ValueError, r"weight must have shape \(4, 50, 2\)", index=torch.ones(4, 50, 2).long()
        ),
    },
    random_cases=st.builds(
        case, *(st.integers(1, n) for n in (3, 80, 40, 80, 5)), run=st.sampled_from([1, 3, 200])
    ),
    many_samples=case(66_000, 3, 2, 2, 2),
    many_elements={},
    positions=(1,),
    unconstrained=("features",),
    adapt=weighted,
    channels_first=False,
    casts=False,
    always_repeatable=False,
)

GROUPS = case(4, 30, 24, rows=20, k=6)

COPYING = replace(
    WEIGHTED,
    label="gather_points_unweighted",
    shapes=lambda c: [c.size],
    typical=GROUPS,
    tiny=case(2, 5, 3, rows=4, k=2),
    smooth=Case((1, 40, 16), {"rows": 60}, lambda features: (smooth(features),)),
    cases={
        **{f"{c}_channels": case(2, 20, c, rows=11, k=3) for c in (1, 3, 8, 33)},
        "one_each": case(2, 20, 8, rows=50),
        "one_slot": case(2, 20, 8, rows=52, k=1),
        "few_rows": case(2, 200, 8, rows=3),
        "narrow_index": case(2, 20, 8, rows=12, k=4, narrow=True),
        "runs": case(2, 40, 5, rows=100, k=8, run=11),
        "all_collide": case(2, 6, 4, rows=500, k=4, run=1700),
    },
    routes={
        "planes": Route(
            {"gather.copy_from_planes", "gather.add_into_planes"}, GROUPS, layout="channels_last"
        ),
        "several_planes": Route(
            {"gather.copy_from_planes", "gather.add_into_planes"},
            case(2, 30, 21, rows=900, k=4, run=3),
            layout="channels_last",
            limits={"multiprocessors": 1},
        ),
        "parts_of_planes": Route(
            {"gather.copy_from_planes"}, case(1, 30, 2, rows=3001, k=3), layout="channels_last"
        ),
        "large_planes": Route(
            {"gather.general", *SORTED},
            case(1, 3000, 3, rows=1000, k=4),
            layout="channels_last",
            limits={"shared_memory": 4096},
        ),
    },
    mistakes={},
    random_cases=st.builds(
        case,
        *(st.integers(1, n) for n in (3, 80, 40)),
        rows=st.integers(1, 80),
        k=st.none() | st.integers(1, 9),
        run=st.sampled_from([1, 3, 200]),
        narrow=st.booleans(),
    ),
    many_samples=case(66_000, 3, 2, rows=2),
    many_elements={"result": case(66, 1000, 128, rows=8000, k=32)},
    positions=(),
    unconstrained=("features", "index"),
    adapt=copying,
)
