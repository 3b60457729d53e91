"""``python -m matchops``: says what is installed, and checks it on every device."""

import sys
from collections.abc import Callable

import torch

import matchops

from ._runtime import native

# For each operator, the shapes of its tensors.
_SAMPLES: dict[str, list[tuple[int, ...]]] = {
    "CorrelationPyramid": [(2, 24, 13, 20), (2, 24, 9, 11), (2, 2, 13, 20)],
    "StereoPyramid": [(2, 24, 13, 20), (2, 24, 13, 27), (2, 1, 13, 20)],
    "VolumePyramid": [(2, 3, 17, 13, 20), (2, 1, 13, 20)],
    "approx_emd": [(2, 70, 3), (2, 50, 3)],
    "approx_match": [(2, 70, 3), (2, 50, 3)],
    "ball_query": [(2, 70, 3), (2, 50, 3)],
    "chamfer": [(2, 70, 3), (2, 50, 3)],
    "correlation": [(2, 24, 13, 20), (2, 24, 13, 20)],
    "correlation_lookup": [(2, 24, 13, 20), (2, 24, 9, 11), (2, 2, 13, 20)],
    "correlation_transpose": [(2, 81, 13, 20), (2, 24, 13, 20)],
    "deform2d": [(2, 13, 20, 32), (2, 13, 20, 2, 9, 2), (2, 13, 20, 2, 9)],
    "deform_attention": [(2, 70, 2, 32), (2, 30, 2, 2, 4, 2), (2, 30, 2, 2, 4)],
    "deform_conv2d": [(2, 16, 13, 20), (2, 36, 11, 18), (8, 16, 3, 3)],
    "disparity_volume": [(2, 24, 13, 20), (2, 24, 13, 20)],
    "emd": [(2, 70, 3)],
    "emd_match": [(2, 70, 3)],
    "farthest_points": [(2, 70, 3)],
    "gather_points": [(2, 70, 8), (2, 30, 3)],
    "knn": [(2, 70, 3), (2, 1500, 3)],
    "nearest": [(2, 70, 3), (2, 50, 3)],
    "pairwise": [(3, 70, 3), (2, 50, 3)],
    "splat": [(2, 5, 13, 20), (2, 2, 13, 20), (2, 1, 13, 20)],
}
# How to call those that take more than tensors.
_CALLS: dict[str, Callable[..., torch.Tensor]] = {
    "CorrelationPyramid": lambda pyramid, first, second, coords: pyramid(first, second)(coords),
    "StereoPyramid": lambda pyramid, left, right, x: pyramid(left, right)(x),
    "VolumePyramid": lambda pyramid, volume, position: pyramid(volume)(position),
    "ball_query": lambda function, x, y: function(x, y, 1.0, 8).float(),
    "deform_attention": lambda function, value, *points: function(value, [(6, 9), (4, 4)], *points),
    "disparity_volume": lambda function, left, right: function(left, right, 12, groups=3),
    "emd": lambda function, x: function(x, x.detach().flip(1) + 0.01, squared=True, tolerance=1e-5),
    "emd_match": lambda function, x: function(x, x.flip(1)).float(),
    "farthest_points": lambda function, x: function(x, 20).float(),
    "gather_points": lambda function, features, weight: function(
        features, torch.arange(180, device=weight.device).view(2, 30, 3) % 70, weight
    ),
    "knn": lambda function, x, y: function(x, y, 8)[0],
    "nearest": lambda function, x, y: function(x, y)[0],
    "pairwise": lambda function, x, y: function(matchops.chamfer, x, y),
}
# These have no reference, but what their samples must give is known.
_KNOWN: dict[str, Callable[..., torch.Tensor]] = {
    "emd": lambda x, y, **_: (x - y.flip(1)).square().sum((1, 2)),
    "emd_match": lambda x, y: torch.arange(x.shape[1]).flip(0).expand(x.shape[:2]),
    "pairwise": lambda _, x, y: torch.stack(
        [matchops.reference.chamfer(one.expand(len(y), -1, -1), y).detach() for one in x]
    ),
}
_TOLERANCE = 1e-4
_VECTORS = {16: "128-bit vectors", 32: "AVX2", 64: "AVX-512"}


def _error(name: str, device: str) -> float:
    """The largest relative error of an operator's value and gradients against its reference."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in _SAMPLES[name]]
    results = []
    reference = _KNOWN.get(name) or getattr(matchops.reference, name)
    for function, place in (getattr(matchops, name), device), (reference, torch.float64):
        leaves = [tensor.to(place).detach().requires_grad_() for tensor in inputs]
        out = _CALLS.get(name, lambda f, *tensors: f(*tensors))(function, *leaves)
        grads = torch.autograd.grad(out.square().sum(), leaves) if out.requires_grad else ()
        results.append([out.detach(), *grads])
    errors = [(a.cpu() - b).norm() / b.norm() for a, b in zip(*results, strict=True)]
    return torch.stack(errors).max().item()


def _describe(device: str) -> str:
    if device == "cpu":
        return f"{_VECTORS[native.cpu_vector_bytes()]}, {torch.get_num_threads()} threads"
    if native.CUDA_VERSION is None:
        raise RuntimeError(native.NO_CUDA)
    index = torch.device(device).index
    major, minor = torch.cuda.get_device_capability(index)
    name, arch = torch.cuda.get_device_name(index), native.cuda_arch(index)
    return f"{name}, sm_{major}{minor}, running code for sm_{arch}"


def _check(device: str) -> bool:
    try:
        print(f"{device}: {_describe(device)}")
        errors = {name: _error(name, device) for name in _SAMPLES}
    except RuntimeError as error:
        print(f"{device}: FAILED: {error}")
        return False
    for name, distance in errors.items():
        verdict = "ok" if distance < _TOLERANCE else "WRONG: rebuild, and report it if it stays"
        print(f"  {name:24} error {distance:.0e}  {verdict}")
    return all(distance < _TOLERANCE for distance in errors.values())


def _main() -> int:
    print(f"matchops {matchops.__version__}, torch {torch.__version__}")
    if (version := native.CUDA_VERSION) is None:
        print("compiled for the CPU only")
    else:
        toolkit = f"{version // 1000}.{version % 1000 // 10}"
        print(f"compiled for the CPU, and with CUDA {toolkit} for {native.CUDA_ARCHITECTURES}")
    gpus = torch.cuda.device_count()
    passed = [_check("cpu")]
    if torch.cuda.is_available():
        passed += [_check(f"cuda:{index}") for index in range(gpus)]
    elif gpus:
        passed.append(False)
        print(
            f"cuda: FAILED: there is a GPU, but torch cannot use it. Update the NVIDIA driver, or "
            f"install a torch that was built for an older CUDA than {torch.version.cuda}"
        )
    else:
        print("cuda: no GPU found" if torch.version.cuda else "cuda: this torch is CPU-only")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(_main())
