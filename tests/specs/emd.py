from dataclasses import replace

import torch
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import matchops

from .clouds import CASES, FLAG, MISTAKES, blob, both, clouds, flat, hills, shapes, sphere
from .spec import Mistake, Route, Spec, option, spoiled


def costs(x, y, squared):
    apart = x - y
    return apart.square().sum(-1) if squared else apart.norm(dim=-1)


def optimum(x, y, squared):
    """Of one sample, from SciPy."""
    table = costs(x.double()[:, None], y.double(), squared).cpu()
    return table[linear_sum_assignment(table)].sum().item()


def certified(x, y, squared=False, tolerance=0.01, lengths=None):
    """``emd`` with the matching of these clouds, once SciPy has found it good enough."""
    match = matchops.emd_match(x, y, squared=squared, tolerance=tolerance, lengths=lengths)
    counts = [x.shape[1]] * len(x) if lengths is None else lengths
    for a, b, pairs, n in list(zip(x.detach(), y.detach(), match, counts, strict=True))[:20]:
        assert sorted(pairs[:n].tolist()) == list(range(n))
        assert pairs[n:].eq(-1).all()
        total = costs(a[:n].double(), b[pairs[:n]].double(), squared).sum().item()
        assert total <= (1 + tolerance + 1e-6) * optimum(a[:n], b[:n], squared)

    def total(x, y, **_):
        there, index = match[..., None] >= 0, match.clamp_min(0)[..., None].expand_as(y)
        return costs(x.where(there, 0), y.gather(1, index).where(there, 0), squared).sum(1)

    return total


def pairs(batch, n, *changes, **options):
    return replace(clouds(batch, n, n, *changes, **options), size=(batch, n))


def derived(case, change):
    """y is made from x, in another order."""
    return both(case, lambda x, y: (x, change(x[:, torch.randperm(x.shape[1])], y)))


def nan_padded(x, y):
    for sample, length in enumerate(LENGTHS):
        x[sample, length:] = y[sample, length:] = torch.nan
    return x, y


def copies(count):
    return lambda cloud: cloud[:, torch.arange(cloud.shape[1]) % count]


def on_a_line(cloud):
    return cloud[..., :1].expand_as(cloud).contiguous()


def clusters(gap):
    return lambda cloud: 0.1 * cloud + gap * (torch.arange(cloud.shape[1]) % 3)[:, None]


PLAIN, LENGTHS = pairs(4, 70), [70, 0, 33, 1, 2]

SHAPES = {
    **{f"{n}_points": pairs(2, n) for n in (1, 2, 33)},
    "surfaces": pairs(1, 600, sphere),
    "flat": pairs(2, 130, flat),
    **{
        name: replace(CASES[name], size=CASES[name].size[:2])
        for name in ("far_from_the_origin", "far_apart", "clusters", "collapsed", "lattice")
    },
    "even_clusters": pairs(1, 150, clusters(3000)),
    "nearly_collapsed": pairs(1, 200, lambda cloud: 0.01 * cloud, blob),
    "collapsed_target": pairs(1, 100, blob, torch.zeros_like),
    "duplicates": pairs(1, 300, copies(7), copies(5)),
    "identical": derived(pairs(2, 200), lambda x, _: x),
    "nearly_identical": derived(pairs(2, 200), lambda x, noise: x + 0.01 * noise),
    "ragged": both(pairs(5, 70, lengths=LENGTHS), nan_padded),
    "tight": pairs(2, 100, tolerance=1e-5),
    "loose": pairs(2, 100, tolerance=3),
}
EMD_CASES = SHAPES | {
    f"{name}_squared": replace(SHAPES[name], options=SHAPES[name].options | {"squared": True})
    for name in ("surfaces", "clusters", "lattice", "duplicates", "identical", "ragged")
}

EMD_MISTAKES = {
    **{name: mistake for name, mistake in MISTAKES.items() if not mistake.options},
    **FLAG,
    "other_size": spoiled(
        1, ValueError, "y must have 70 points like x, got 69", lambda t: t[:, 1:]
    ),
    "past_the_limit": Mistake(
        ValueError,
        "x must have at most 262144 points, got 262145",
        lambda *tensors: [t[:, :1].expand(4, 2**18 + 1, 3) for t in tensors],
    ),
    "long_length": option(
        ValueError, "lengths must be from 0 to 70, got 71", lengths=[1, 71, 2, 3]
    ),
    "few_lengths": option(ValueError, r"lengths must have shape \(4,\)", lengths=[1, 2]),
    "no_tolerance": option(ValueError, "tolerance must be positive .* got 0", tolerance=0),
    "infinite_tolerance": option(ValueError, "tolerance must be .* got inf", tolerance=torch.inf),
    "nan_tolerance": option(ValueError, "tolerance must be .* got nan", tolerance=torch.nan),
}


@st.composite
def random_cases(draw):
    batch, n = draw(st.integers(1, 3)), draw(st.integers(1, 150))
    kinds = st.sampled_from([blob, sphere, flat, copies(9), clusters(100)])
    kind = draw(kinds)
    return pairs(
        batch,
        n,
        kind,
        squared=draw(st.booleans()),
        tolerance=draw(st.sampled_from([0.1, 0.01, 1e-4])),
        lengths=draw(st.none() | st.tuples(*[st.integers(0, n)] * batch)),
    )


EMD = Spec(
    name="emd",
    also=("emd_match",),
    oracle=certified,
    shapes=lambda case: shapes(replace(case, size=(*case.size, case.size[1]))),
    typical=PLAIN,
    tiny=pairs(2, 6, tolerance=1e-5),
    smooth=pairs(1, 300, hills),
    cases=EMD_CASES,
    routes={
        "curve": Route(
            {"emd.auction.team"}, pairs(1, 1100, on_a_line), limits={"shared_memory": 4096}
        ),
        "shared": Route({"emd.auction.shared"}, SHAPES["flat"], limits={"multiprocessors": 1}),
        "copies": Route({"emd.auction.copies"}, pairs(2, 520)),
        "global": Route({"emd.auction.global"}, SHAPES["flat"], limits={"shared_memory": 4096}),
        "team": Route({"emd.auction.team"}, pairs(1, 1100), limits={"shared_memory": 4096}),
        "team_squared": Route(
            {"emd.auction.team"}, pairs(2, 520, squared=True), limits={"shared_memory": 4096}
        ),
        "few_warps": Route(
            {"emd.auction.shared"}, pairs(3, 260, tolerance=0.5), limits={"multiprocessors": 1}
        ),
        **{
            f"cpu_{8 * size}bit": Route({"emd.cpu"}, PLAIN, "cpu", limits={"cpu_vector": size})
            for size in (16, 32, 64)
        },
    },
    mistakes=EMD_MISTAKES,
    random_cases=random_cases(),
    many_samples=pairs(66_000, 3),
    many_elements={},
    channels_first=False,
    clouds=True,
    casts=False,
    widens=True,
    onnx=False,
)
