from collections.abc import Callable

from torch import Tensor, nn


def reset_linear(layer: nn.Linear, initialise_weight: Callable[[Tensor], object]) -> None:
    """Its bias, if it has one, becomes zero."""
    initialise_weight(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
