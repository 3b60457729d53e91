"""The cases and mistakes that the point-cloud operators share."""

from dataclasses import replace

import torch
from hypothesis import strategies as st
from torch.nn.functional import normalize

from .spec import Case, Mistake, option, spoiled


def shapes(case):
    """Sizes are (B, N, M)."""
    batch, n, m = case.size
    return (batch, n, 3), (batch, m, 3)


def blob(cloud):
    return 0.2 * cloud


def sphere(cloud):
    return 0.4 * normalize(cloud, dim=2)


def flat(cloud):
    return 0.2 * cloud[..., :2]


def on_a_grid(cloud):
    """Full of ties and duplicates, and exact in every dtype."""
    return (4 * cloud).round() / 4


def with_axes(dims):
    """Rounded so that float32 sums their squares exactly, as many axes make many near ties."""
    return lambda cloud: (25 * torch.randn(*cloud.shape[:2], dims)).round() / 128


def clouds(batch, n, m, change=blob, other=None, **options):
    return Case((batch, n, m), options, lambda x, y: (change(x), (other or change)(y)))


def with_options(case, **options):
    return replace(case, options=case.options | options)


def both(case, change):
    return replace(case, adjust=lambda *tensors: change(*case.adjust(*tensors)))


def padded_with_nan(case):
    def change(*tensors):
        for name, cloud in zip("xy", tensors, strict=True):
            for sample, length in enumerate(case.options[f"{name}_lengths"]):
                cloud[sample, length:] = torch.nan
        return tensors

    return both(case, change)


def two_blobs(cloud):
    """Dense enough for approx_emd to confuse neighbours, and too wide for it to scale up."""
    return 0.02 * cloud + 0.3 * (cloud[..., :1] > 0)


def hills(cloud):
    """A smooth surface that is not near the origin."""
    x, y = 0.3 * cloud[..., :2].movedim(2, 0)
    return torch.stack([x, y, 0.2 * (3 * x).sin() * (2 * y).cos()], 2) + 3


SMOOTH = clouds(1, 300, 300, hills)
PLAIN = clouds(4, 70, 45)
LARGE = clouds(1, 700, 650, sphere)
MANY_SAMPLES = clouds(66_000, 3, 2)

CASES = {
    **{f"{n}x{m}": clouds(2, n, m) for n, m in [(1, 1), (4, 5), (32, 32), (33, 31), (96, 32)]},
    "one_against_many": clouds(2, 1, 300),
    "many_against_one": clouds(2, 300, 1),
    "surfaces": LARGE,
    "flat": clouds(2, 130, 150, flat),
    "small_scale": clouds(1, 120, 120, lambda cloud: 0.003 * cloud),
    "large_scale": clouds(1, 120, 120, lambda cloud: 30 * cloud),
    "far_from_the_origin": clouds(1, 200, 200, lambda cloud: 0.3 * cloud + 1000),
    "far_apart": clouds(1, 90, 100, blob, lambda cloud: 0.2 * cloud + 50),
    "clusters": clouds(1, 200, 200, lambda cloud: 0.1 * cloud + 100 * cloud[..., :1].sign()),
    "collapsed": clouds(2, 100, 100, torch.zeros_like, blob),
    "lattice": clouds(1, 150, 150, lambda cloud: cloud.round() / 4),
    "identical": both(clouds(2, 80, 80, two_blobs), lambda x, _: (x, x.clone())),
    "ragged": padded_with_nan(
        clouds(5, 70, 90, x_lengths=[70, 0, 33, 1, 20], y_lengths=[64, 5, 90, 7, 0])
    ),
    "x_ragged": clouds(2, 40, 30, x_lengths=torch.tensor([9, 40], dtype=torch.int32)),
}

MISTAKES = {
    "not_a_tensor": spoiled(1, TypeError, "y must be a tensor, got list", torch.Tensor.tolist),
    "integers": spoiled(0, TypeError, "x must be float64, .* got torch.int64", torch.Tensor.long),
    "one_double": spoiled(1, TypeError, "y must be torch.float32 like x", torch.Tensor.double),
    "mixed_devices": spoiled(1, ValueError, r"y must be on \S+ like x", lambda t: t.to("meta")),
    "no_batch": spoiled(0, ValueError, r"x must have shape \[B, N, D\]", lambda t: t[0]),
    "channels_first": Mistake(
        ValueError, r"x must have shape .* \(4, 3, 70\). Transpose it", lambda x, y: (x.mT, y.mT)
    ),
    "other_batch": spoiled(1, ValueError, r"y must have shape \(4, M, 3\)", lambda t: t[1:]),
    "other_dims": spoiled(1, ValueError, r"y must have shape \(4, M, 3\)", lambda t: t[..., 1:]),
    "too_many_points": spoiled(
        0, ValueError, "x must have at most", lambda t: t[:, :1].expand(4, 2**27 + 1, 3)
    ),
    "long_length": option(
        ValueError, "y_lengths must be from 0 to 45, got 46", y_lengths=[1, 46, 2, 3]
    ),
    "negative_length": option(
        ValueError, "x_lengths must be from 0 .* -1", x_lengths=[1, -1, 2, 3]
    ),
    "negative_tensor": option(
        ValueError, "x_lengths must be from 0 to 70, got -1", x_lengths=torch.tensor([1, -1, 2, 3])
    ),
    "few_lengths": option(ValueError, r"x_lengths must have shape \(4,\)", x_lengths=[1, 2]),
    "one_length": option(TypeError, "x_lengths must be a list .* got int", x_lengths=5),
    "float_lengths": option(
        TypeError, "x_lengths must hold ints, got 2.0", x_lengths=[1, 2.0, 3, 4]
    ),
    "float_tensor": option(TypeError, "y_lengths must be .* integers", y_lengths=torch.ones(4)),
}

FLAG = {"text_flag": option(TypeError, "squared must be True", squared="yes")}


@st.composite
def random_cases(draw, options, scale):
    batch, n, m = draw(st.integers(1, 3)), draw(st.integers(1, 150)), draw(st.integers(1, 150))
    chosen = draw(st.fixed_dictionaries(options))
    for name, size in ("x_lengths", n), ("y_lengths", m):
        chosen[name] = draw(st.none() | st.tuples(*[st.integers(0, size)] * batch))
    change = draw(st.sampled_from([blob, sphere, flat]))
    return clouds(batch, n, m, lambda cloud: scale * change(cloud), **chosen)
