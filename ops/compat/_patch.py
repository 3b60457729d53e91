"""Finds the layers of a built model that matchops can run, and changes them in place.

A layer is recognised by its class's names, so neither transformers nor torchvision is imported. It
becomes an instance of a subclass with other methods, and so keeps its parameters, its hooks and its
place in the model.
"""

import warnings
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from ..nn import DeformAttention
from . import _patched_layers as ours

_Methods = dict[str, Callable[..., Any]]

# The methods that replace those of a class, by its package and name.
_METHODS: dict[tuple[str, str], _Methods] = {
    ("transformers", "MultiScaleDeformableAttention"): {"forward": ours.attention_forward},
    ("torchvision", "DeformConv2d"): {"forward": ours.convolution_forward},
    ("torchvision", "CorrBlock"): {
        "build_pyramid": ours.build_pyramid,
        "index_pyramid": ours.index_pyramid,
    },
}
# transformers' other layers call one of these functions of their module, or keep it as _ATTRIBUTE.
_FUNCTIONS = "multi_scale_deformable_attention", "multi_scale_deformable_attention_v2"
_ATTRIBUTE = "ms_deformable_attn_core"


class _Unserved(Exception):
    """Why a layer of a known kind must stay as it is."""


def _package(of: Any) -> str:
    return str(getattr(of, "__module__", "")).partition(".")[0]


def _calling_ours(forward: FunctionType) -> FunctionType:
    """A copy that looks up another global name in place of _FUNCTIONS. Its module gets that name,
    which nothing else there uses; ``torch.compile`` would not see a copy of the globals."""
    name, code = "_matchops_attend", forward.__code__
    forward.__globals__[name] = ours.attend
    names = tuple(name if used in _FUNCTIONS else used for used in code.co_names)
    parts = forward.__globals__, forward.__name__, forward.__defaults__, forward.__closure__
    copy = FunctionType(code.replace(co_names=names), *parts)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _known_base(cls: type) -> type | None:
    """The class in its ancestry that matchops has methods for."""
    for base in cls.__mro__:
        code = getattr(vars(base).get("forward"), "__code__", None)
        calls = code and _package(base) == "transformers" and set(_FUNCTIONS) & set(code.co_names)
        if calls or (_package(base), base.__name__) in _METHODS:
            return base
    return None


def _restored(original: type) -> nn.Module:
    """An empty patched layer. Pickles name this function."""
    return nn.Module.__new__(_patched(original))


@cache
def _patched(original: type) -> type[nn.Module]:
    base: Any = _known_base(original)
    methods = _METHODS.get((_package(base), base.__name__))

    def __reduce_ex__(self: nn.Module, _: int) -> tuple[Any, ...]:
        state = self.__getstate__()
        if "corr_pyramid" in state:  # that of the last call, with its graph
            state["corr_pyramid"] = []
        return _restored, (original,), state

    names = methods or {"forward": _calling_ours(base.forward)}
    return type(
        original.__name__,
        (original,),
        {**names, "__module__": __name__, "__reduce_ex__": __reduce_ex__},
    )


def _check_method(layer: nn.Module) -> None:
    for name in "method", "decoder_method":
        if (method := getattr(layer, name, "default")) != "default":
            raise _Unserved(f"its sampling method is {method!r}")


def _check_unchanged(layer: nn.Module, base: type) -> None:
    """Replacing a method would drop what a subclass or a wrapper has added to it."""
    if is_parametrized(layer):
        raise _Unserved("it is parametrised; call patch before that")
    for name in "forward", "build_pyramid", "index_pyramid", "_compute_corr_volume":
        if (
            name in vars(base)
            and getattr(getattr(layer, name), "__func__", None) != vars(base)[name]
        ):
            raise _Unserved(f"its {name} has been replaced")


def _serve(layer: nn.Module) -> bool:
    """Change a layer if it is of a known kind, and return whether it is."""
    core = vars(layer).get(_ATTRIBUTE)
    if core is ours.attend or any(base.__module__ == __name__ for base in type(layer).__mro__):
        return True
    if _package(core) == "transformers":
        _check_method(layer)
        vars(layer)[_ATTRIBUTE] = ours.attend
        return True
    original: type = type(layer)
    if base := _known_base(original):
        _check_method(layer)
        _check_unchanged(layer, base)
        layer.__class__ = _patched(original)
        return True
    samples = hasattr(layer, "sampling_offsets") and not isinstance(layer, DeformAttention)
    if samples and not any(_known_base(type(child)) for child in layer.children()):
        raise _Unserved("it is a deformable attention that patch does not know; see install()")
    return False


def patch(model: nn.Module) -> list[str]:
    """Let a built model run on matchops, in place, and return the names of the submodules that do.

    It knows the deformable attention of transformers' models, and torchvision's RAFT and
    ``DeformConv2d``. Parameters and the keys of the state dict stay, and no other model changes. A
    copy or a pickle of the whole model is patched too; one that is built anew from its weights is
    not.

    It warns if it finds no such layer, and names those that it has to leave as they are.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    served: list[str] = []
    left: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        try:
            if _serve(layer):
                served.append(name)
        except _Unserved as reason:
            left.setdefault(str(reason), []).append(name or type(model).__name__)
    for why, names in left.items():
        warnings.warn(f"patch: left {', '.join(names)} unchanged, as {why}", stacklevel=2)
    if not (served or left):
        warnings.warn(f"patch: found no layer to change in {type(model).__name__}", stacklevel=2)
    return served
