"""What is particular to deformable convolution: torchvision's behaviour, its layer, and memory."""

import pytest
import torch
from skimage.data import stereo_motorcycle
from torch.nn.functional import conv2d

import matchops

from .helpers import DTYPES, assert_all_close, assert_close, check, name_of, value_and_grads
from .specs.deform_conv import CASES, DEFORM_CONV, conv, with_mask_before_bias


@pytest.mark.parametrize("name", sorted(set(CASES) - {"outliers", "cropped", "far", "basicvsr"}))
def test_torchvision_agrees(name, device):
    theirs = with_mask_before_bias(pytest.importorskip("torchvision.ops").deform_conv2d)
    inputs, options = DEFORM_CONV.inputs(CASES[name], device), CASES[name].options
    expected = value_and_grads(lambda *t: theirs(*t, **options), [t.cpu().double() for t in inputs])
    assert_all_close(value_and_grads(DEFORM_CONV.bound(CASES[name]), inputs), expected, 1e-4)


@pytest.mark.parametrize("bias", [False, True])
def test_the_layer_is_torchvisions(bias):
    arguments, layers = (8, 6, (3, 2), 2, (1, 0), 2, 2, bias), []
    for module in matchops.nn, pytest.importorskip("torchvision.ops"):
        torch.manual_seed(1)
        layers.append(module.DeformConv2d(*arguments))
    ours, theirs = layers
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    inputs = torch.randn(2, 8, 9, 9), torch.randn(2, 24, 4, 4), torch.rand(2, 12, 4, 4)
    assert_close(ours(*inputs), theirs(*inputs))
    assert_close(ours(*inputs[:2]), theirs(*inputs[:2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((6, 4, 3, 1, 0, 1, 4), "groups must divide 6 and 4"), ((4, 4, 0), "kernel_size must be")],
)
def test_the_layer_checks_its_arguments(arguments, message):
    with pytest.raises(ValueError, match=f"^DeformConv2d: {message}"):
        matchops.nn.DeformConv2d(*arguments)


@pytest.mark.tracing
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit")
@pytest.mark.filterwarnings("ignore")
def test_the_layer_can_be_scripted():
    layer = matchops.nn.DeformConv2d(4, 3, 3, padding=1)
    inputs = [torch.randn(2, channels, 5, 6) for channels in (4, 18, 9)]
    assert_all_close(
        value_and_grads(torch.jit.script(layer), inputs), value_and_grads(layer, inputs)
    )


def test_without_offsets_it_is_a_convolution(device):
    case = conv(2, 32, 9, 12, 10, groups=2, stride=(2, 1), dilation=(1, 2), padding=2)
    input, offset, weight, _, bias = DEFORM_CONV.inputs(case, device)
    expected = conv2d(input.double(), weight.double(), bias.double(), groups=2, **case.options)
    actual = matchops.deform_conv2d(input, 0 * offset, weight, bias, **case.options)
    assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize(("channels", "outputs"), [(0, 4), (8, 0)])
def test_no_channels(channels, outputs, device):
    case = conv(2, channels, 4, 5, outputs)
    check(DEFORM_CONV, DEFORM_CONV.inputs(case, device), case.options)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name_of)
def test_a_real_image_along_its_real_motion(dtype, device):
    _, image, disparity = (torch.tensor(a[200:224, 300:420]) for a in stereo_motorcycle())
    case = conv(1, 24, 24, 120, 16)
    _, offset, *others = DEFORM_CONV.inputs(case, device)
    input = image.movedim(2, 0).div(255).repeat(1, 8, 1, 1)
    offset[:, 1::2] -= disparity.to(device)  # which is infinite where it is not known
    weight, mask, bias = (tensor.to(dtype) for tensor in others)
    check(DEFORM_CONV, [input.to(device, dtype), offset, weight, mask, bias], case.options)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("channels", "dtype", "copies"),
    [(64, torch.float32, 0), (60, torch.float32, 2), (64, torch.float64, 0)],
    ids=["fused", "padded", "by_taps"],
)
def test_a_step_holds_no_full_columns(channels, dtype, copies):
    """Padding to 64 channels adds copies of the input and its gradient."""
    case = conv(8, channels, 96, 96, 8, kernel=5, padding=2)
    inputs = DEFORM_CONV.inputs(case, "cuda", dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    value_and_grads(DEFORM_CONV.bound(case), inputs)
    input_bytes = inputs[0].nbytes * 64 / channels
    assert torch.cuda.max_memory_allocated() - before < (25 / 2 + copies) * input_bytes
