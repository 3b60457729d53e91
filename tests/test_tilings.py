"""The tiling that the host chooses fits the card, for cards that are only described."""

from itertools import product
from typing import NamedTuple

import pytest
import torch

from matchops._runtime import native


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


def assert_fit(tilings, card, most_threads):
    for threads, shared_memory in filter(None, tilings):
        assert threads in range(32, most_threads + 1, 32)
        assert 0 < shared_memory <= card.shared_memory


@pytest.mark.parametrize("name", [name for name, card in CARDS.items() if card.arch >= 80])
def test_correlation(name):
    """A T4 never asks: it takes the general kernels."""
    card = CARDS[name]

    def tilings(patches):
        problems = product((1, 8), (3, 64, 500), SIZES, patches, (2, 4), (0, 1, 2), (False, True))
        return [
            native._C.correlation_tiling(*card, batch, channels, *size, *patch, *others)
            for batch, channels, size, patch, *others in problems
        ]

    usual = tilings([(3, 1), (9, 1), (9, 2)])
    assert None not in usual
    assert_fit(usual + tilings([(1, 1), (21, 2), (33, 1)]), card, 1024)


@pytest.mark.parametrize("name", CARDS)
def test_deform2d(name):
    card, dtypes = CARDS[name], (native.DTYPES[torch.float32], native.DTYPES[torch.float16])
    problems = product((1, 64), SIZES, (1, 16), (8, 32, 64), (3, 5), dtypes, *[(False, True)] * 2)
    tilings = [
        native._C.deform2d_tiling(*card, batch, *size, *others) for batch, size, *others in problems
    ]
    assert_fit(tilings, card, 256)
    internimage = native._C.deform2d_tiling(*card, 64, 56, 56, 4, 32, 3, dtypes[1], False, True)
    assert (internimage is not None) == (card.arch >= 80)
