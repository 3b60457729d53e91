import torch
from hypothesis import strategies as st

from .clouds import blob, flat, hills, on_a_grid, sphere, with_axes
from .nearest import DEALT, TILES, as_numbers
from .spec import Case, Route, Spec, option, spoiled


def cloud(batch, size, count, change=blob, **options):
    return Case((batch, size), {"count": count, **options}, lambda x: (change(x),))


def fine_grid(x):
    """Every dtype holds these points and their squared distances, so all agree on each step."""
    return (32 * x).round().clamp(-128, 128) / 32


def ragged(size, count, change=fine_grid):
    lengths = [size, 0, 1, size // 2, 33]

    def padded(x):
        x = change(x)
        for sample, length in enumerate(lengths):
            x[sample, length:] = torch.nan
        return x

    return cloud(5, size, count, padded, lengths=lengths, start=[size - 1, 3, 0, 7, 32])


@st.composite
def random_cases(draw):
    batch, size = draw(st.integers(1, 3)), draw(st.integers(1, 700))
    lengths = draw(st.none() | st.tuples(*[st.integers(0, size)] * batch))
    start = draw(st.integers(0, max(min(lengths or [size]) - 1, 0)))
    change = draw(st.sampled_from([blob, flat, on_a_grid, with_axes(5)]))
    return cloud(batch, size, draw(st.integers(0, 60)), change, lengths=lengths, start=start)


PLAIN, LARGE = cloud(4, 70, 20), cloud(2, 9000, 600, fine_grid)

FARTHEST = Spec(
    name="farthest_points",
    shapes=lambda case: [(*case.size, 3)],
    typical=PLAIN,
    tiny=cloud(2, 6, 4, start=1),
    smooth=cloud(1, 300, 50, hills),
    cases={
        **{f"{n}_points": cloud(2, n, 40, fine_grid) for n in (1, 33, 513, 1025, 2049, 4097, 8193)},
        "all_of_them": cloud(2, 150, 150, sphere),
        "none": cloud(2, 9, 0),
        "flat": cloud(2, 130, 30, flat),
        "line": cloud(2, 130, 30, with_axes(1)),
        "many_axes": cloud(2, 1100, 30, with_axes(7)),
        "far_from_the_origin": cloud(1, 200, 50, lambda x: 0.3 * x + 1000),
        "lattice": cloud(1, 400, 400, on_a_grid),
        "large_lattice": cloud(1, 8300, 700, lambda x: x.round()),
        "collapsed": cloud(1, 8300, 40, torch.ones_like),
        "ragged": ragged(90, 50),
        "large_ragged": ragged(8300, 50),
        "ragged_axes": ragged(90, 50, with_axes(4)),
        "tensor_start": cloud(2, 50, 9, start=torch.tensor([49, 3], dtype=torch.int32)),
    },
    routes={
        "registers": Route({"farthest.registers"}, cloud(2, 2000, 500, fine_grid)),
        "indexed": Route({*TILES, *DEALT, "farthest.indexed"}, LARGE),
        "many_groups": Route({"farthest.indexed"}, cloud(1, 50_000, 100, fine_grid)),
        "little_shared_memory": Route(
            {"farthest.indexed"}, cloud(1, 50_000, 100, fine_grid), limits={"shared_memory": 36_000}
        ),
        "general": Route({"farthest.general"}, cloud(2, 300, 50, with_axes(4))),
        **{
            f"cpu_{name}_{8 * size}bit": Route(
                {f"farthest.cpu_{name}"}, case, "cpu", limits={"cpu_vector": size}
            )
            for name, case in (("dense", PLAIN), ("tree", cloud(1, 4200, 520, fine_grid)))
            for size in (16, 32, 64)
        },
    },
    mistakes={
        "not_a_tensor": spoiled(0, TypeError, "x must be a tensor, got list", torch.Tensor.tolist),
        "integers": spoiled(0, TypeError, "x must be float64, .* torch.int64", torch.Tensor.long),
        "no_batch": spoiled(0, ValueError, r"x must have shape \[B, N, D\]", lambda t: t[0]),
        "no_axes": spoiled(0, ValueError, "x must have at least one axis", lambda t: t[..., :0]),
        "negative_count": option(ValueError, "count must be from 0 to .* -1", count=-1),
        "float_count": option(TypeError, "count must be an int, got 2.0", count=2.0),
        "late_start": option(ValueError, "start must be from 0 to 69, got 70", start=70),
        "negative_start": option(ValueError, "start must be from 0 .* -1", start=-1),
        "few_starts": option(ValueError, r"start must have shape \(4,\)", start=[1, 2]),
        "long_length": option(ValueError, "lengths must be from 0 to 70", lengths=[1, 71, 2, 3]),
    },
    random_cases=random_cases(),
    many_samples=cloud(66_000, 3, 2, fine_grid),
    many_elements={},
    unconstrained=("x",),
    adapt=as_numbers,
    channels_first=False,
    clouds=True,
    casts=False,
    widens=True,
    differentiable=False,
    twice_differentiable=False,
    indices=True,
)
