import math

import torch
from torch import Tensor, nn

from .._runtime import checks
from .._runtime.checks import LevelShapes
from .._runtime.dtypes import promoted
from .._runtime.layout import unflatten
from ..functions._attention import deform_attention, parse_levels
from ._initialise import reset_linear


class DeformAttention(nn.Module):
    """Deformable DETR's attention layer: :func:`matchops.deform_attention` with locations and
    weights predicted from the queries.

    It loads the checkpoints of ``MSDeformAttn`` and is initialised as that is. Locations are worked
    out in float32 or better, under autocast too.

    Args:
        d_model: ``C``, the channels of the queries, the input and the output.
        n_levels: ``L``.
        n_heads: How many groups of channels have points of their own.
        n_points: Of each head in each level.

    Example:
        >>> layer = matchops.nn.DeformAttention(32, n_levels=2, n_heads=4)
        >>> query, input = torch.randn(1, 5, 32), torch.randn(1, 30, 32)
        >>> layer(query, torch.rand(1, 5, 2, 2), input, [(4, 6), (2, 3)]).shape
        torch.Size([1, 5, 32])
    """

    def __init__(
        self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4
    ) -> None:
        super().__init__()
        op = type(self).__name__
        self.d_model = checks.count(op, "d_model", d_model)
        self.n_levels = checks.count(op, "n_levels", n_levels)
        self.n_heads = checks.count(op, "n_heads", n_heads)
        self.n_points = checks.count(op, "n_points", n_points)
        if d_model % n_heads:
            raise ValueError(f"{op}: d_model must divide into {n_heads} heads, got {d_model}")
        # In the original's order, so that the same seed gives the same parameters.
        self.sampling_offsets = nn.Linear(d_model, n_heads * n_levels * n_points * 2)
        self.attention_weights = nn.Linear(d_model, n_heads * n_levels * n_points)
        self.value_proj = nn.Linear(d_model, d_model)
        self.output_proj = nn.Linear(d_model, d_model)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each head first looks one way, with point ``p`` on a square of radius ``p + 1``."""
        for predictor in self.sampling_offsets, self.attention_weights:
            reset_linear(predictor, nn.init.zeros_)
        for projection in self.value_proj, self.output_proj:
            reset_linear(projection, nn.init.xavier_uniform_)
        bias = self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2)
        angles = torch.arange(self.n_heads, device=bias.device) * (math.tau / self.n_heads)
        ways = torch.stack([angles.cos(), angles.sin()], 1)[:, None, None]
        radii = torch.arange(1, self.n_points + 1, device=bias.device)[:, None]
        bias.copy_(ways / ways.abs().amax(3, keepdim=True) * radii)

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: LevelShapes,
        input_level_start_index: Tensor | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """``[B, Q, C]``.

        Args:
            query: ``[B, Q, C]``.
            reference_points: ``[B, Q, L, 2]`` points ``(x, y)`` or ``[B, Q, L, 4]`` boxes
                ``(x, y, width, height)``, from 0 to 1. Any of the first three sizes may be 1.
            input_flatten: ``[B, S, C]``, the levels flattened one after another.
            input_spatial_shapes: Their ``(H, W)``, as a list or a tensor.
            input_level_start_index: Ignored, as it follows from the shapes.
            input_padding_mask: ``[B, S]``, true where the input is padding.
        """
        op = type(self).__name__
        for name, tensor, length in ("query", query, "Q"), ("input_flatten", input_flatten, "S"):
            if tensor.ndim != 3 or tensor.shape[2] != self.d_model:
                raise ValueError(
                    f"{op}: {name} must have shape [B, {length}, {self.d_model}], "
                    f"got {tuple(tensor.shape)}"
                )
        if reference_points.ndim != 4 or reference_points.shape[3] not in (2, 4):
            raise ValueError(
                f"{op}: reference_points must have shape [B, Q, {self.n_levels}, 2 or 4], "
                f"got {tuple(reference_points.shape)}"
            )
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask[..., None], 0)
        each = self.n_heads, self.n_levels, self.n_points
        offsets = unflatten(self.sampling_offsets(query), 2, (*each, 2))
        references = reference_points.unsqueeze(2).unsqueeze(4).to(promoted(offsets.dtype))
        if references.shape[5] == 4:
            units = references[..., 2:] / (2 * self.n_points)
        else:
            units = 1 / self._sizes(input_spatial_shapes, references).flip(1)[:, None]
        out = deform_attention(
            unflatten(value, 2, (self.n_heads, value.shape[2] // self.n_heads)),
            input_spatial_shapes,
            torch.addcmul(references[..., :2], offsets, units),
            unflatten(self.attention_weights(query), 2, each),
            softmax=True,
        )
        return self.output_proj(out)

    def _sizes(self, level_shapes: LevelShapes, like: Tensor) -> Tensor:
        """``[L, 2]``. A list is filled in by kernels, as a copy from the host would wait for it."""
        op = type(self).__name__
        tensor, sizes = parse_levels(op, level_shapes)
        if tensor is None:
            tensor = torch.stack([like.new_full((), size) for size in sizes]).view(-1, 2)
        checks.shape(op, "input_spatial_shapes", tensor, (self.n_levels, 2))
        return tensor.to(like)

    def extra_repr(self) -> str:
        names = "d_model", "n_levels", "n_heads", "n_points"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
