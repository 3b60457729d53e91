"""The table of operators that tests/contract holds to the contract."""

import pytest

from . import (
    approx_emd,
    attention,
    correlation,
    deform2d,
    deform_conv,
    emd,
    farthest,
    gather,
    lookup,
    nearest,
    neighbours,
    splat,
    stereo,
)

SPECS = [
    correlation.CORRELATION,
    correlation.TRANSPOSE,
    deform2d.DEFORM2D,
    deform_conv.DEFORM_CONV,
    approx_emd.APPROX_EMD,
    approx_emd.APPROX_MATCH,
    splat.SPLAT,
    lookup.LOOKUP,
    lookup.PYRAMID,
    stereo.DISPARITY,
    stereo.VOLUME_PYRAMID,
    stereo.STEREO_PYRAMID,
    attention.ATTENTION,
    emd.EMD,
    nearest.NEAREST,
    nearest.CHAMFER,
    neighbours.KNN,
    neighbours.BALL_QUERY,
    farthest.FARTHEST,
    gather.WEIGHTED,
    gather.COPYING,
]

each_spec = pytest.mark.parametrize("spec", SPECS, ids=str)


def each_spec_that(holds):
    return pytest.mark.parametrize("spec", [spec for spec in SPECS if holds(spec)], ids=str)


def each(table, argument):
    """Parametrise a test over every spec and every entry in its dict ``table``."""
    rows = [
        pytest.param(spec, entry, id=f"{spec}-{name}")
        for spec in SPECS
        for name, entry in getattr(spec, table).items()
    ]
    return pytest.mark.parametrize(("spec", argument), rows)
