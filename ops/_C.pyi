"""The compiled kernels. They trust every pointer: call them through _runtime.native alone."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

_Tensor: TypeAlias = tuple[int, int, tuple[int, ...], tuple[int, ...]] | None
_Pair: TypeAlias = tuple[int, int] | list[int]

class Call:
    def run(
        self,
        addresses: list[int],
        device: int,
        stream: int,
        threads: int,
        take: Callable[[int, int], int],
        give_back: Callable[[int], object],
        /,
    ) -> None: ...

cuda_version: int | None
cuda_architectures: str

def cuda_arch(device: int, /) -> int: ...
def cuda_shared_memory(device: int, /) -> int: ...
def cpu_vector_bytes() -> int: ...
def recorded() -> dict[str, int]: ...
def set_limits(
    shared_memory: int, multiprocessors: int, cuda_arch: int, cpu_vector: int, indices: int, /
) -> None: ...
def set_dry_run(on: bool, /) -> None: ...
def take_dry_launches() -> list[tuple[str, int, int, int]]: ...
def approx_emd(
    x: _Tensor,
    y: _Tensor,
    x_lengths: _Tensor,
    y_lengths: _Tensor,
    cost: _Tensor,
    grad_x: _Tensor,
    grad_y: _Tensor,
    plan: _Tensor,
    x_lengths_on_host: bool,
    y_lengths_on_host: bool,
    squared: bool,
    classic: bool,
    levels: int,
    /,
) -> Call: ...
def approx_emd_backward(grad: _Tensor, slopes: _Tensor, out: _Tensor, /) -> Call: ...
def attention(
    value: _Tensor,
    location: _Tensor,
    weight: _Tensor,
    shapes: _Tensor,
    out: _Tensor,
    sizes: Sequence[int],
    softmax: bool,
    counts: Sequence[int],
    /,
) -> Call: ...
def attention_backward(
    value: _Tensor,
    location: _Tensor,
    weight: _Tensor,
    shapes: _Tensor,
    grad_out: _Tensor,
    grad_value: _Tensor,
    grad_location: _Tensor,
    grad_weight: _Tensor,
    sizes: Sequence[int],
    softmax: bool,
    counts: Sequence[int],
    deterministic: bool,
    /,
) -> Call: ...
def correlation(
    first: _Tensor,
    second: _Tensor,
    out: _Tensor,
    patch_size: _Pair,
    kernel_size: _Pair,
    stride: _Pair,
    padding: _Pair,
    dilation: _Pair,
    patch_dilation: _Pair,
    scale: float,
    /,
) -> Call: ...
def correlation_backward(
    first: _Tensor,
    second: _Tensor,
    grad_out: _Tensor,
    grad_first: _Tensor,
    grad_second: _Tensor,
    patch_size: _Pair,
    kernel_size: _Pair,
    stride: _Pair,
    padding: _Pair,
    dilation: _Pair,
    patch_dilation: _Pair,
    scale: float,
    /,
) -> Call: ...
def deform2d(
    value: _Tensor,
    offset: _Tensor,
    weight: _Tensor,
    out: _Tensor,
    groups: int,
    kernel_size: _Pair,
    stride: _Pair,
    padding: _Pair,
    dilation: _Pair,
    offset_scale: float,
    softmax: bool,
    remove_center: bool,
    /,
) -> Call: ...
def deform2d_backward(
    value: _Tensor,
    offset: _Tensor,
    weight: _Tensor,
    grad_out: _Tensor,
    grad_value: _Tensor,
    grad_offset: _Tensor,
    grad_weight: _Tensor,
    groups: int,
    kernel_size: _Pair,
    stride: _Pair,
    padding: _Pair,
    dilation: _Pair,
    offset_scale: float,
    softmax: bool,
    remove_center: bool,
    deterministic: bool,
    /,
) -> Call: ...
def disparity_volume(left: _Tensor, right: _Tensor, out: _Tensor, scale: float, /) -> Call: ...
def disparity_volume_backward(
    left: _Tensor,
    right: _Tensor,
    grad_out: _Tensor,
    grad_left: _Tensor,
    grad_right: _Tensor,
    scale: float,
    /,
) -> Call: ...
def deform_conv(
    input: _Tensor,
    offset: _Tensor,
    weight: _Tensor,
    mask: _Tensor,
    bias: _Tensor,
    out: _Tensor,
    stride: _Pair,
    padding: _Pair,
    dilation: _Pair,
    /,
) -> Call: ...
def deform_conv_backward(
    input: _Tensor,
    offset: _Tensor,
    weight: _Tensor,
    mask: _Tensor,
    grad_out: _Tensor,
    grad_input: _Tensor,
    grad_offset: _Tensor,
    grad_weight: _Tensor,
    grad_mask: _Tensor,
    stride: _Pair,
    padding: _Pair,
    dilation: _Pair,
    deterministic: bool,
    /,
) -> Call: ...
def deform_conv_part_channels(dtype: int, of_weight_group: int, of_offset_group: int, /) -> int: ...
def deform_conv_shared_memory(dtype: int, outputs: int, /) -> int: ...
def row_lookup(
    rows: _Tensor, position: _Tensor, out: _Tensor, levels: int, radius: int, scale: float, /
) -> Call: ...
def row_lookup_backward(
    rows: _Tensor,
    position: _Tensor,
    grad_out: _Tensor,
    grad_rows: _Tensor,
    grad_position: _Tensor,
    levels: int,
    radius: int,
    scale: float,
    /,
) -> Call: ...
def row_lookup_sum(
    grad_rows: _Tensor, lookups: list[_Tensor], levels: int, radius: int, scale: float, add: bool, /
) -> Call: ...
def row_products(first: _Tensor, second: _Tensor, out: _Tensor, /) -> Call: ...
def emd(
    x: _Tensor,
    y: _Tensor,
    lengths: _Tensor,
    cost: _Tensor,
    match: _Tensor,
    lengths_on_host: bool,
    squared: bool,
    tolerance: float,
    /,
) -> Call: ...
def lookup(
    first: _Tensor,
    second: _Tensor,
    coords: _Tensor,
    out: _Tensor,
    size: _Pair,
    levels: int,
    radius: int,
    scale: float,
    x_major: bool,
    /,
) -> Call: ...
def lookup_backward(
    first: _Tensor,
    second: _Tensor,
    coords: _Tensor,
    grad_out: _Tensor,
    grad_first: _Tensor,
    grad_second: _Tensor,
    grad_coords: _Tensor,
    size: _Pair,
    levels: int,
    radius: int,
    scale: float,
    x_major: bool,
    /,
) -> Call: ...
def lookup_sum(
    first: _Tensor,
    second: _Tensor,
    grad_first: _Tensor,
    grad_second: _Tensor,
    lookups: list[_Tensor],
    size: _Pair,
    levels: int,
    radius: int,
    scale: float,
    x_major: bool,
    add: bool,
    /,
) -> Call: ...
def copy_channels_last(source: _Tensor, out: _Tensor, /) -> Call: ...
def lookup_pool(finest: _Tensor, cells: _Tensor, levels: int, /) -> Call: ...
def lookup_pool_backward(grad_finest: _Tensor, grad_cells: _Tensor, levels: int, /) -> Call: ...
def match_gradient(
    x: _Tensor,
    y: _Tensor,
    x_lengths: _Tensor,
    y_lengths: _Tensor,
    grad: _Tensor,
    index: _Tensor,
    grad_x: _Tensor,
    grad_y: _Tensor,
    x_lengths_on_host: bool,
    y_lengths_on_host: bool,
    squared: bool,
    both: bool,
    /,
) -> Call: ...
def nearest(
    x: _Tensor,
    y: _Tensor,
    x_lengths: _Tensor,
    y_lengths: _Tensor,
    result: _Tensor,
    index: _Tensor,
    x_lengths_on_host: bool,
    y_lengths_on_host: bool,
    squared: bool,
    both: bool,
    /,
) -> Call: ...
def knn(
    x: _Tensor,
    y: _Tensor,
    x_lengths: _Tensor,
    y_lengths: _Tensor,
    distance: _Tensor,
    index: _Tensor,
    x_lengths_on_host: bool,
    y_lengths_on_host: bool,
    k: int,
    squared: bool,
    manhattan: bool,
    /,
) -> Call: ...
def knn_backward(
    x: _Tensor,
    y: _Tensor,
    x_lengths: _Tensor,
    y_lengths: _Tensor,
    grad: _Tensor,
    index: _Tensor,
    grad_x: _Tensor,
    grad_y: _Tensor,
    x_lengths_on_host: bool,
    y_lengths_on_host: bool,
    k: int,
    squared: bool,
    manhattan: bool,
    /,
) -> Call: ...
def ball_query(
    x: _Tensor,
    y: _Tensor,
    x_lengths: _Tensor,
    y_lengths: _Tensor,
    index: _Tensor,
    x_lengths_on_host: bool,
    y_lengths_on_host: bool,
    radius: float,
    k: int,
    min_radius: float,
    /,
) -> Call: ...
def farthest_points(
    x: _Tensor,
    lengths: _Tensor,
    starts: _Tensor,
    index: _Tensor,
    lengths_on_host: bool,
    starts_on_host: bool,
    count: int,
    start: int,
    /,
) -> Call: ...
def gather_points(
    features: _Tensor,
    index: _Tensor,
    weight: _Tensor,
    out: _Tensor,
    narrow_index: bool,
    /,
) -> Call: ...
def gather_points_backward(
    grad: _Tensor,
    features: _Tensor,
    index: _Tensor,
    weight: _Tensor,
    grad_features: _Tensor,
    grad_weight: _Tensor,
    narrow_index: bool,
    deterministic: bool,
    /,
) -> Call: ...
def splat(
    value: _Tensor,
    flow: _Tensor,
    weight: _Tensor,
    out: _Tensor,
    totals: _Tensor,
    mode: int,
    nearest: bool,
    eps: float,
    xy: bool,
    deterministic: bool,
    /,
) -> Call: ...
def splat_backward(
    value: _Tensor,
    flow: _Tensor,
    weight: _Tensor,
    out: _Tensor,
    totals: _Tensor,
    grad_out: _Tensor,
    grad_value: _Tensor,
    grad_flow: _Tensor,
    grad_weight: _Tensor,
    mode: int,
    nearest: bool,
    eps: float,
    xy: bool,
    deterministic: bool,
    /,
) -> Call: ...
