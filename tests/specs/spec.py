"""What the contract suite needs to know of an operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch
from hypothesis import strategies as st

import matchops
from matchops._runtime import private

from ..helpers import TOLERANCE, assert_all_close, assert_all_equal


@dataclass(frozen=True)
class Case:
    size: tuple[int, ...]  # as the spec's `shapes` reads it; the batch comes first
    options: dict = field(default_factory=dict)
    adjust: Callable = lambda *tensors: tensors  # changes its inputs from standard normal

    def larger(self):
        return replace(self, size=tuple(n + 3 for n in self.size))

    def with_size(self, dim, value):
        return replace(self, size=(*self.size[:dim], value, *self.size[dim + 1 :]))


def case(*size, **options):
    return Case(size, options)


def pair(value):
    return value if isinstance(value, tuple) else (value, value)


def pairs(*values):
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


def padding_that_fits(padding, size, kernel, dilation):
    """At least ``padding``, and enough for the kernel."""
    axes = zip(padding, size, kernel, dilation, strict=True)
    return tuple(max(p, math.ceil((d * (k - 1) + 1 - n) / 2)) for p, n, k, d in axes)


def outliers(positions):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e30, -1e30, 2.0**31, -(2.0**32), 6e4])
    chosen = values[torch.randint(len(values), positions.shape)]
    return positions.where(torch.rand_like(positions) > 0.1, chosen)


def smooth(like, y=-2, x=-1):
    """A field around 10 that varies slowly along two dimensions, and differs along the others."""
    grid = torch.meshgrid(*map(torch.arange, like.shape), indexing="ij")
    phase = sum(grid) - grid[y] - grid[x]
    return 10 + (grid[x] / 4 + phase).sin() + (grid[y] / 5 - 2 * phase).cos()


@dataclass(frozen=True)
class Route:
    """A way to reach some kernel strategies."""

    strategies: set[str]
    case: Case
    device: str = "cuda"
    layout: str = "contiguous"
    limits: dict = field(default_factory=dict)  # for native.limits
    needs_arch: int = 0
    needs_shared_memory: int = 0
    half: bool = False  # whether only the half types take it
    deferred: bool = False  # whether only a pyramid's deferred gradient takes it

    def skip_if_out_of_reach(self):
        if self.deferred and not private.backward_pass:
            pytest.skip("needs torch's private names")


@dataclass(frozen=True)
class Mistake:
    error: type[Exception]
    message: str  # a pattern for what follows the operator's name
    inputs: Callable = lambda *tensors: tensors  # spoils those of the typical case
    options: dict = field(default_factory=dict)


def option(error, message, **options):
    return Mistake(error, message, options=options)


def spoiled(index, error, message, change):
    return Mistake(error, message, lambda *t: (*t[:index], change(t[index]), *t[index + 1 :]))


@dataclass(frozen=True)
class Spec:
    name: str
    shapes: Callable  # a case to the shapes of its tensors
    typical: Case
    tiny: Case  # for gradcheck
    smooth: Case  # with a large mean, and where it can with positions that stay inside the map
    cases: dict[str, Case]
    routes: dict[str, Route]
    mistakes: dict[str, Mistake]
    random_cases: st.SearchStrategy
    many_samples: Case  # a batch over 65,535
    many_elements: dict[str, Case]  # a tensor of over 2^31 elements; the batch is a multiple of 3
    positions: tuple[int, ...] = ()  # the inputs that may be float32 beside half features
    unbatched: tuple[int, ...] = ()  # the inputs that all samples share
    any_width: tuple[str, ...] = ()  # the ops' arguments whose last size no other one fixes
    unconstrained: tuple[str, ...] = ()  # those of which only the number of dimensions is fixed
    adapt: Callable = lambda public: public  # makes a function of the tensors and the options
    also: tuple[str, ...] = ()  # other public functions that these cases cover
    oracle: Callable | None = None  # makes the reference from inputs and options, if there is none
    composite: bool = False  # whether other ops prepare its op's tensors, and round them
    channels_first: bool = True
    clouds: bool = False  # whether it takes point clouds, in which one bad point spoils its sample
    casts: bool = True  # whether autocast does
    widens: bool = False  # whether half inputs give float32
    tolerance: dict = field(default_factory=TOLERANCE.copy)
    differentiable: bool = True
    indices: bool = False  # whether its result holds indices, and -1 in place of NaN
    true_gradient: bool = True  # as against one that holds a matching constant
    twice_differentiable: bool = True
    onnx: bool = True
    always_repeatable: bool = True  # on the GPU too, and outside deterministic mode
    by_taps: bool = False  # whether the CPU runs it as many launches, with torch's bmm between
    label: str = ""  # for the second spec of a function

    def __str__(self):
        return self.label or self.name

    @property
    def function(self):
        return self.adapt(getattr(matchops, self.name))

    @property
    def reference(self):
        return self.adapt(getattr(matchops.reference, self.name))

    def plain(self, case, inputs):
        """The reference, with the options of ``case``, for these inputs or their doubles."""
        reference = self.oracle(*inputs, **case.options) if self.oracle else self.reference
        return lambda *tensors: reference(*tensors, **case.options)

    def result_dtype(self, dtype):
        return torch.promote_types(dtype, torch.float32) if self.widens else dtype

    def bound(self, case):
        """The function with the options of ``case``."""
        function = self.function
        return lambda *tensors: function(*tensors, **case.options)

    def inputs(self, case, device, dtype=torch.float32):
        tensors = case.adjust(*(torch.randn(shape) for shape in self.shapes(case)))
        return [tensor.to(device, dtype) for tensor in tensors]

    def assert_same(self, actual, expected):
        """Two runs agree: to the bit, unless the order of the sums may differ."""
        if self.always_repeatable or actual[0].is_cpu:
            assert_all_equal(actual, expected)
        else:
            assert_all_close(actual, expected, self.tolerance[actual[0].dtype])
