"""Whatever the host chooses fits the card. The cards are only described, so no GPU is needed."""

from functools import partial
from itertools import product
from typing import NamedTuple

import pytest
import torch

import matchops
from matchops._runtime import native

from ..helpers import DTYPES, LAYOUTS, deterministic, value_and_grads
from ..specs import SPECS, each_spec

pytestmark = pytest.mark.skipif(native.CUDA_VERSION is None, reason="built without CUDA")


class Card(NamedTuple):
    arch: int
    multiprocessors: int
    shared_memory: int  # the most that a block can have


CARDS = {
    "T4": Card(75, 40, 64 * 1024),
    "RTX 3090": Card(86, 82, 99 * 1024),
    "A100": Card(80, 108, 163 * 1024),
    "H100": Card(90, 132, 227 * 1024),
    "RTX 5090": Card(120, 170, 99 * 1024),
}
SIZES = (1, 1), (7, 33), (24, 28), (96, 112), (270, 480)
ON_CLOUDS = {
    "chamfer": matchops.chamfer,
    "approx_emd": matchops.approx_emd,
    "emd": matchops.emd,
    "knn": lambda x, y: matchops.knn(x, y, 2)[0],
    "ball_query": lambda x, y: matchops.ball_query(x, y, 0.1, 2),
    "farthest_points": lambda x, _: matchops.farthest_points(x, 2),
    "gather_points": lambda x, y: y + matchops.gather_points(x.mT.contiguous().mT, x[..., 0].int()),
}


def strategies_that_fit(card, function, inputs):
    """The strategies of a training step on a card, whose launches must all be possible there."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with native.dry_run(*card) as launches:
        out = function(*leaves)
        if out.requires_grad:
            torch.autograd.grad(out, leaves, torch.empty_like(out))
    for launch in launches:
        assert 0 < launch.blocks < 2**31, launch
        assert 0 < launch.threads <= 1024, launch
        assert 0 <= launch.shared_memory <= card.shared_memory, launch
    return {launch.strategy for launch in launches}


@each_spec
def test_every_case_fits_every_card(spec):
    on_gpu = [route.case for route in spec.routes.values() if route.device == "cuda"]
    seen = set()
    for case, dtype in product([*spec.cases.values(), *on_gpu], DTYPES[:3]):
        inputs = spec.inputs(case, "cpu", dtype)
        for layout, card in product(("contiguous", "channels_last"), CARDS.values()):
            seen |= strategies_that_fit(card, spec.bound(case), map(LAYOUTS[layout], inputs))
        with deterministic():
            for card in CARDS.values():
                strategies_that_fit(card, spec.bound(case), inputs)
    assert seen


@pytest.mark.parametrize(
    ("spec", "route"),
    [
        pytest.param(spec, route, id=f"{spec}-{name}")
        for spec in SPECS
        for name, route in spec.routes.items()
        if route.device == "cuda"
    ],
)
def test_an_h100_takes_each_route(spec, route):
    """The half of test_values.py::test_strategy that the host decides."""
    route.skip_if_out_of_reach()
    dtype = torch.float16 if route.half else torch.float32
    inputs = [LAYOUTS[route.layout](t) for t in spec.inputs(route.case, "cpu", dtype)]
    with native.limits(**route.limits), native.dry_run(*CARDS["H100"]), native.strategies() as ran:
        value_and_grads(spec.bound(route.case), inputs)
        with deterministic():
            value_and_grads(spec.bound(route.case), inputs)
    # That one is for level shapes on a GPU. Here their tensor is on the host, which checks them.
    assert ran >= route.strategies - {"attention.fill_nan"}


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_correlation_tilings(card):
    patches = (1, 1), (3, 1), (9, 1), (9, 2), (21, 2), (33, 1)
    layouts = torch.contiguous_format, torch.channels_last
    for batch, channels, size, (patch, step), dtype, layout in product(
        (1, 8), (3, 64, 500), SIZES[:4], patches, DTYPES[1:3], layouts
    ):
        maps = torch.empty(batch, channels, *size, dtype=dtype, memory_format=layout)
        options = {"patch_size": patch, "patch_dilation": step}
        ran = strategies_that_fit(card, partial(matchops.correlation, **options), [maps, maps])
        if patch <= 9:
            assert any("general" in name for name in ran) == (card.arch < 80)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_deform2d_tilings(card):
    def strategies(batch, size, groups, channels, kernel, dtype, softmax):
        points = batch, *size, groups, kernel**2
        shapes = (batch, *size, groups * channels), (*points, 2), points
        options = {"kernel_size": kernel, "padding": kernel // 2, "softmax": softmax}
        inputs = [torch.empty(shape, dtype=dtype) for shape in shapes]
        return strategies_that_fit(card, partial(matchops.deform2d, **options), inputs)

    for problem in product((1, 4), SIZES, (1, 4), (8, 32, 64), (3, 5), DTYPES[1:3], (False, True)):
        strategies(*problem)
    internimage = strategies(64, (56, 56), 4, 32, 3, torch.float16, False)
    assert ("deform2d.windowed_backward" in internimage) == (card.arch >= 80)


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_lookup_tilings(card):
    for radius, channels, dtype in product(range(16), (3, 64, 256, 1000), DTYPES[1:3]):
        maps, coords = torch.empty(2, channels, 9, 20, dtype=dtype), torch.empty(2, 2, 9, 20)
        function = partial(matchops.correlation_lookup, radius=radius)
        assert strategies_that_fit(card, function, [maps, maps, coords])


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize("name", ON_CLOUDS)
def test_clouds_of_every_size(name, card):
    for size, batch, dtype in product([3 << n for n in range(13)], (1, 300), DTYPES[:2]):
        cloud = torch.empty(batch, size, 3, dtype=dtype)
        assert strategies_that_fit(card, ON_CLOUDS[name], [cloud, cloud])
