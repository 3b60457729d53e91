"""What users stored with each release loads, and gives the results that it gave then.

data/released/<version>/ was written by that version. Add a folder for each release, and never
change one.
"""

import pytest
import torch

import matchops

from .helpers import ROOT, assert_all_close

RELEASES = sorted((ROOT / "tests/data/released").iterdir())
PROGRAMS = [path for release in RELEASES for path in sorted(release.glob("*.pt2"))]
WRITTEN_BY = "2.14"  # torch reads the programs of older versions of itself, but not of newer ones


def assert_same(actual, expected):
    actual, expected = ([t] if torch.is_tensor(t) else t for t in (actual, expected))
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    assert_all_close(actual, expected, 1e-5)


@pytest.mark.tracing
@pytest.mark.skipif(torch.__version__ < WRITTEN_BY, reason=f"needs torch {WRITTEN_BY}")
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_exported_program(path):
    inputs, expected = torch.load(path.parent / "programs.pt")[path.stem]
    program = torch.export.load(path).module()
    assert_same(program(*inputs), expected)
    if path.stem != "approx_match":
        leaves = [tensor.requires_grad_() for tensor in inputs]
        assert torch.autograd.grad(program(*leaves).square().sum(), leaves)[0].any()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_pickled_modules_and_state_dicts(release):
    layers = torch.load(release / "layers.pt", weights_only=False)
    assert layers
    for constructor, stored in layers.items():
        built = eval(constructor, vars(matchops) | vars(matchops.compat) | {"nn": matchops.nn})
        built.load_state_dict(stored["state"])
        for module in stored["module"], built.train(stored["module"].training):
            assert_same(module(*stored["inputs"]), stored["result"])


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
def test_a_pickled_layer_that_was_patched(release):
    pytest.importorskip("torchvision")
    layer, inputs, result = torch.load(release / "patched.pt", weights_only=False)
    assert type(layer).__module__.startswith("matchops")
    assert_same(layer(*inputs), result)
