"""What the contract suite needs to know of an operator."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from hypothesis.strategies import SearchStrategy

import matchops


@dataclass(frozen=True)
class Case:
    size: tuple[int, ...]  # as the spec's `shapes` reads it; the batch comes first
    options: dict = field(default_factory=dict)

    def with_size(self, dim, value):
        return replace(self, size=(*self.size[:dim], value, *self.size[dim + 1 :]))


@dataclass(frozen=True)
class Route:
    """A way to reach some kernel strategies."""

    strategies: set[str]
    case: Case
    device: str = "cuda"
    layout: str = "contiguous"
    limits: dict = field(default_factory=dict)  # for _native.limits
    needs_arch: int = 0


@dataclass(frozen=True)
class Mistake:
    error: type[Exception]
    message: str  # a pattern for what follows the operator's name
    inputs: Callable = lambda *tensors: tensors  # spoils those of the typical case
    options: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Spec:
    name: str
    shapes: Callable  # a case to the shapes of its tensors
    typical: Case
    tiny: Case  # for gradcheck
    cases: dict[str, Case]
    routes: dict[str, Route]
    mistakes: dict[str, Mistake]
    random_cases: SearchStrategy
    many_samples: Case  # a batch over 65,535
    many_elements: dict[str, Case]  # a tensor of over 2^31 elements; the batch is a multiple of 3

    def __str__(self):
        return self.name

    @property
    def function(self):
        return getattr(matchops, self.name)

    @property
    def reference(self):
        return getattr(matchops.reference, self.name)

    def bound(self, case):
        """The function with the options of ``case``."""
        function = self.function
        return lambda *tensors: function(*tensors, **case.options)

    def inputs(self, case, device, dtype=torch.float32):
        return [torch.randn(shape).to(device, dtype) for shape in self.shapes(case)]
