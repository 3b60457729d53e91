from typing import Any, ClassVar

from torch import nn


class OptionsModule(nn.Module):
    """A module that holds a function's options, as attributes which may be changed later.

    Their names belong to the class and not to the instance, so that a drop-in works with the
    attributes of a module that was pickled with its original.
    """

    _option_names: ClassVar[tuple[str, ...]]

    def __init__(self, *values: Any) -> None:
        super().__init__()
        for name, value in zip(self._option_names, values, strict=True):
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())
