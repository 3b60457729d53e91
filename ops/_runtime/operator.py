"""Registers an op with torch, and chooses the way that each call of it takes."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling, is_dynamo_compiling

from . import dtypes, plain_form, private, tracing
from .function import ConstantFunction, OpFunction, Tensors, apply_as_torch_does, recorder, subclass
from .native import Launch
from .replay import replaying

_LIBRARY = torch.library.Library("matchops", "DEF")
# The rest of the dispatch that the autograd kernel is recording. A Function's inputs have no place
# for it, and calling the op anew would show it to the profiler twice.
_below_autograd: ContextVar[Callable[[], Any]] = ContextVar("below_autograd")


class NoOptions(NamedTuple):
    pass


class Op:
    """``torch.ops.matchops.<name>``. Call it with its tensors and one NamedTuple of its options.

    Args:
        schema: Its tensors come first, and all but ``unbatched`` have the batch first.
        options: The NamedTuple of the schema's other arguments.
        allocate: Checks the arguments and returns uninitialised outputs. It is also the fake
            implementation, so it must work on symbolic sizes.
        compute: Takes those outputs before the arguments, and fills them. If one ``native.run`` is
            all that it did to them and it read no tensor's values, it returns that launch, which
            later calls with like arguments replay.
        plain: The op in plain PyTorch. It may leave out the outputs that only backward reads.
            Without one, ``compute`` must serve every device.
        function: Its derivatives. Without one, its result is a constant.
        autocast: The positions of the tensors that autocast casts.
        linear: Given the options, the positions of the tensors in each of which it is linear.
        unbatched: The names of the tensors that have no batch, by position.
        no_onnx: The reason, if it cannot be exported to ONNX.
    """

    def __init__(
        self,
        schema: str,
        options: Callable[..., tuple[Any, ...]],
        allocate: Callable[..., Any],
        compute: Callable[..., Launch | None],
        plain: Callable[..., Any] | None,
        function: type[OpFunction] | None = None,
        *,
        autocast: tuple[int, ...] = (),
        linear: Callable[[Any], Sequence[int]] = lambda _: (),
        unbatched: Mapping[int, str] | None = None,
        no_onnx: str = "",
    ) -> None:
        self.name = _LIBRARY.define(schema, tags=[torch.Tag.needs_fixed_stride_order])
        self.overload = getattr(torch.ops.matchops, self.name).default
        self.count = schema.partition("->")[0].count("Tensor")  # of its tensor arguments
        self.options, self.allocate, self.plain = options, allocate, plain
        self.autocast, self.linear = autocast, linear
        self.unbatched, self.no_onnx = unbatched or {}, no_onnx

        self.function = function or subclass(ConstantFunction, self.name)
        self.function.op, self.function.run = self, staticmethod(self.__call__)
        self._replay = replaying(allocate, compute, self.count)
        self._replay_in_full = replaying(allocate, compute, self.count, every_output=True)
        self._record_replay = function and recorder(function, self._replay)
        self._record_below = function and recorder(function, lambda *_: _below_autograd.get()())

        torch.library.register_fake(self.overload, self._fake_kernel, lib=_LIBRARY)
        _LIBRARY.impl(self.name, self._device_kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._autograd_kernel, "Autograd", with_keyset=True)
        if autocast:
            for key in "AutocastCPU", "AutocastCUDA":
                _LIBRARY.impl(self.name, self._autocast_kernel, key, with_keyset=True)
        if private.TRANSFORMS_KEY:
            _LIBRARY.impl(self.name, self._transforms_kernel, private.TRANSFORMS_KEY)

    def __call__(self, *args: Any) -> Any:
        """Each trip from Python through the dispatcher and back costs more than a kernel launch. So
        where only autograd and autocast are active, this does their work itself. An output that
        the options do not ask for may then be None, in place of an empty tensor."""
        tensors = args[: self.count]
        if is_dynamo_compiling() or not private.is_plain(tensors):
            return self._dispatch(args)
        if self.autocast and private.any_autocast():
            args = dtypes.autocast(args, self.autocast)
        if self._record_replay and _needs_grad(tensors):
            return self._record_replay(*args)
        return self._replay(*args)

    def forward(self, *args: Any) -> Any:
        """The call for a Function's ``forward``, where autograd is off."""
        if is_dynamo_compiling() or not private.is_plain(args[: self.count]):
            return self.overload(*self._flat(args))
        return self._replay(*args)

    def _dispatch(self, args: tuple[Any, ...]) -> Any:
        flat = self._flat(args)
        if not is_dynamo_compiling():
            tensors = args[: self.count]
            if tracing.exporting_to_onnx():
                return plain_form.run(self, args)
            if tracing.jit_tracing():
                return tracing.call_traced(self.name, tensors, flat[self.count :])
            symbolic = is_compiling() or any(isinstance(t, torch.fx.Proxy) for t in flat)
            if not (private.TRANSFORMS_KEY or symbolic or torch.is_inference_mode_enabled()):
                return self._transform(args)
        return self.overload(*flat)

    def _transform(self, args: tuple[Any, ...]) -> Any:
        """The way that ``torch.func`` understands."""
        if plain_form.stands_in(self, args[0]):
            return plain_form.run(self, args)
        return apply_as_torch_does(self.function, *args)

    def _flat(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments as the schema has them."""
        return *args[: self.count], *args[self.count], *args[self.count + 1 :]

    def _grouped(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        """The reverse. Lists become tuples, which can be hashed."""
        values = [
            tuple(value) if isinstance(value, list) else value for value in flat[self.count :]
        ]
        return *flat[: self.count], self.options(*values)

    # The dispatcher's kernels, in the order in which a call meets them.

    def _transforms_kernel(self, *flat: Any) -> Any:
        if private.is_functionalizing():
            return private.pass_functionalize(self.overload, flat)
        return self._transform(self._grouped(flat))

    def _autocast_kernel(self, keys: Any, *flat: Any) -> Any:
        return self._redispatch(keys, dtypes.autocast(flat, self.autocast))

    def _autograd_kernel(self, keys: Any, *flat: Any) -> Any:
        if plain_form.stands_in(self, flat[0]):
            return plain_form.run(self, self._grouped(flat))
        tensors = flat[: self.count]
        if not (self._record_below and (_needs_grad(tensors) or _has_tangent(tensors))):
            return self._redispatch(keys, flat)
        token = _below_autograd.set(lambda: self._redispatch(keys, flat))
        try:
            return self._record_below(*self._grouped(flat))
        finally:
            _below_autograd.reset(token)

    def _fake_kernel(self, *flat: Any) -> Any:
        return self.allocate(*self._grouped(flat))

    def _device_kernel(self, *flat: Any) -> Any:
        if plain_form.has_kernels(flat[0]) or not self.plain:
            return self._replay_in_full(*self._grouped(flat))
        return plain_form.run(self, self._grouped(flat))  # inference mode has skipped autograd

    def _redispatch(self, keys: Any, flat: tuple[Any, ...]) -> Any:
        return self.overload.redispatch(keys.remove(keys.highestPriorityTypeId()), *flat)


def _needs_grad(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return not torch.is_inference_mode_enabled()
    return False


def _has_tangent(tensors: Tensors) -> bool:
    return any(isinstance(t, Tensor) and unpack_dual(t).tangent is not None for t in tensors)
