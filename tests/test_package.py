"""The installation: what is linked, what is public, and the self-check."""

import re
import subprocess
import sys

import pytest
import torch

import matchops
from matchops import __main__ as self_check
from matchops._runtime import native


def python(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs ldd")
def test_links_neither_torch_nor_a_shared_cuda_runtime():
    libraries = subprocess.check_output(["ldd", native._C.__file__], text=True)
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libc.so.6" in names
    assert not [name for name in names if name.startswith(("libtorch", "libc10", "libcud"))]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_shares_torchs_openmp_runtime():
    code = "import matchops; print(open('/proc/self/maps').read())"
    # In conda's builds libgomp is a link to LLVM's runtime, libomp.
    runtime = re.compile(r"/lib(gomp|omp)\b")
    mapped = {word for word in python("-c", code).stdout.split() if runtime.search(word)}
    assert len(mapped) == 1


def test_limits_nest():
    widest = native.cpu_vector_bytes()
    with native.limits(cpu_vector=16):
        with native.limits(cpu_vector=32):
            assert native.cpu_vector_bytes() == 16
        assert native.cpu_vector_bytes() == 16
    assert native.cpu_vector_bytes() == widest


def test_import_leaves_the_gpu_and_the_compiler_alone():
    code = """if True:
        import sys, torch, matchops
        assert not torch.cuda.is_initialized()
        assert "torch.utils.cpp_extension" not in sys.modules
    """
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_schemas_never_change():
    """Exported programs store them. A schema may only gain arguments with defaults at its end."""
    options = (
        "int[2] patch_size, int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, "
        "int[2] patch_dilation, Scalar scale"
    )
    deform = (
        "int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation, Scalar offset_scale, "
        "bool softmax, bool remove_center"
    )
    convolved = "Tensor input, Tensor offset, Tensor weight, Tensor? mask"
    sliding = "int[2] stride, int[2] padding, int[2] dilation"
    apart = f"Tensor value, Tensor offset, Tensor weight, {deform}"
    packed = f"Tensor value, Tensor offset_mask, int groups, {deform}"
    schemas = {str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("matchops::")}
    clouds = "Tensor x, Tensor y, Tensor? x_lengths, Tensor? y_lengths"
    splat = (
        "Tensor value, Tensor flow, Tensor? weight, str mode, str interpolation, Scalar eps, "
        "str indexing"
    )
    lookup = "Tensor first, Tensor second, Tensor coords, int radius, Scalar scale"
    pyramid = (
        "Tensor first, Tensor second, Tensor coords, SymInt[2] size, int levels, int radius, "
        "Scalar scale, bool x_major, bool channels_last"
    )
    three = "bool[3] output_mask) -> (Tensor, Tensor, Tensor)"
    attention = (
        "Tensor value, Tensor location, Tensor weight, Tensor? level_shapes, SymInt[] level_sizes, "
        "bool softmax"
    )
    disparity = "Tensor left, Tensor right, int disparities, int groups, Scalar scale"
    rows = "Tensor rows, Tensor position, int levels, int radius, Scalar scale, bool channels_last"
    emd = "Tensor x, Tensor y, Tensor? lengths, bool squared, Scalar tolerance"
    knn = f"{clouds}, int k, bool squared, bool manhattan"
    gather, two = "Tensor features, Tensor? weight, Tensor index", "bool[2] output_mask"
    assert schemas == {
        f"matchops::knn({knn}) -> (Tensor, Tensor)",
        f"matchops::knn_backward(Tensor grad, Tensor index, {knn}, {two}) -> (Tensor, Tensor)",
        f"matchops::ball_query({clouds}, Scalar radius, int k, Scalar min_radius=0) -> Tensor",
        "matchops::farthest_points(Tensor x, Tensor? lengths, Tensor? starts, int count, "
        "int start) -> Tensor",
        f"matchops::gather_points({gather}) -> Tensor",
        f"matchops::gather_points_backward(Tensor grad, {gather}, {two}) -> (Tensor, Tensor)",
        f"matchops::emd({emd}) -> (Tensor, Tensor)",
        f"matchops::emd_match({emd}) -> Tensor",
        f"matchops::nearest({clouds}, bool squared) -> (Tensor, Tensor)",
        f"matchops::chamfer({clouds}, bool squared) -> (Tensor, Tensor)",
        f"matchops::match_gradient(Tensor grad, Tensor index, {clouds}, bool squared, bool both, "
        "bool[2] output_mask) -> (Tensor, Tensor)",
        f"matchops::deform_attention({attention}, int[] level_points=[]) -> Tensor",
        f"matchops::deform_attention_backward(Tensor grad, {attention}, bool[3] output_mask, "
        "int[] level_points=[]) -> (Tensor, Tensor, Tensor)",
        f"matchops::correlation_lookup({lookup}) -> Tensor",
        f"matchops::correlation_lookup_backward(Tensor grad, {lookup}, {three}",
        f"matchops::correlation_pyramid({pyramid}) -> Tensor",
        f"matchops::correlation_pyramid_backward(Tensor grad, {pyramid}, {three}",
        "matchops::pyramid_levels(Tensor second, int levels) -> Tensor",
        "matchops::pyramid_levels_backward(Tensor grad, SymInt[2] size, int levels) -> Tensor",
        f"matchops::splat({splat}) -> (Tensor, Tensor)",
        f"matchops::splat_backward(Tensor grad, Tensor? out, Tensor? totals, {splat}, "
        "bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
        f"matchops::approx_emd({clouds}, bool squared, bool[2] output_mask, "
        "bool classic=False, int levels=10) -> (Tensor, Tensor, Tensor)",
        f"matchops::approx_match({clouds}, bool classic=False) -> Tensor",
        f"matchops::disparity_volume({disparity}) -> Tensor",
        f"matchops::disparity_volume_backward(Tensor grad, {disparity}, bool[2] output_mask) "
        "-> (Tensor, Tensor)",
        "matchops::pyramid_products(Tensor first, Tensor second) -> Tensor",
        f"matchops::row_lookup({rows}) -> Tensor",
        f"matchops::row_lookup_backward(Tensor grad, {rows}, bool[2] output_mask) "
        "-> (Tensor, Tensor)",
        "matchops::cloud_gradient(Tensor grad, Tensor cloud, Tensor slopes) -> Tensor",
        f"matchops::correlation(Tensor first, Tensor second, {options}) -> Tensor",
        f"matchops::correlation_backward(Tensor grad, Tensor first, Tensor second, {options}, "
        "bool[2] output_mask) -> (Tensor, Tensor)",
        "matchops::correlation_transpose(Tensor weight, Tensor second, int[2] patch_size, "
        "int[2] patch_dilation, Scalar scale) -> Tensor",
        f"matchops::deform_conv2d({convolved}, Tensor? bias, {sliding}) -> Tensor",
        f"matchops::deform_conv2d_backward(Tensor grad, {convolved}, {sliding}, "
        "bool[4] output_mask) -> (Tensor, Tensor, Tensor, Tensor)",
        f"matchops::deform2d({apart}) -> Tensor",
        f"matchops::deform2d_backward(Tensor grad, {apart}, bool[3] output_mask) "
        "-> (Tensor, Tensor, Tensor)",
        f"matchops::deform2d_packed({packed}) -> Tensor",
        f"matchops::deform2d_packed_backward(Tensor grad, {packed}, bool[2] output_mask) "
        "-> (Tensor, Tensor)",
    }


def test_self_check_covers_every_operator(capsys):
    assert self_check._main() == 0
    printed = capsys.readouterr().out
    assert matchops.__version__ in printed
    for name in matchops.__all__:
        assert not callable(getattr(matchops, name)) or f"  {name} " in printed


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_self_check_fails_on_a_wrong_result(factor, monkeypatch, capsys):
    right = matchops.correlation
    monkeypatch.setattr(matchops, "correlation", lambda *tensors: factor * right(*tensors))
    assert self_check._main() == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("usable", "advice"), [(True, "MATCHOPS_CUDA=1"), (False, "Update the NVIDIA driver")]
)
def test_self_check_advises_on_a_gpu_that_cannot_be_used(usable, advice, monkeypatch, capsys):
    monkeypatch.setattr(native, "CUDA_VERSION", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
    assert self_check._main() == 1
    assert advice in capsys.readouterr().out


@pytest.mark.skipif(native.CUDA_VERSION is None, reason="built without CUDA")
def test_a_device_that_is_not_there_is_an_error():
    with pytest.raises(RuntimeError, match="matchops: CUDA error: "):
        native.cuda_arch(torch.cuda.device_count() + 64)


@pytest.mark.cuda
def test_a_cpu_only_build_says_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(native, "CUDA_VERSION", None)
    with pytest.raises(RuntimeError, match=r"built without CUDA.*MATCHOPS_CUDA=1"):
        matchops.correlation(*torch.ones(2, 1, 1, 1, 1, device="cuda"))
