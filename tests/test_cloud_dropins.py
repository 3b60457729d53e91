"""The numbers and quirks of the point-cloud drop-ins, against their definitions."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cosine_similarity

import matchops
from matchops.compat import chamfer, knn_cuda, pointnet2, pytorch3d, simple_knn

from .helpers import assert_all_close, assert_close, value_and_grads


def squares(x, y):
    return (x[:, :, None] - y[:, None]).square().sum(3)


def picked(features, index):
    """``[B, C, ...]`` from ``[B, C, N]``."""
    return torch.stack([sample[:, at.long()] for sample, at in zip(features, index, strict=True)])


def test_pointnet2_never_samples_the_origin(device):
    line = torch.tensor([0.01, 0.02, 5, 1, -0.03, 3], device=device)
    cloud = torch.stack([line, 0 * line, 0 * line], 1)[None]
    taken = pointnet2.furthest_point_sample(cloud, 8)
    assert taken.dtype == torch.int32
    assert taken.tolist() == [[0, 2, 5, 3, 0, 0, 0, 0]]
    assert not pointnet2.furthest_point_sample(cloud / 1000, 3).any()


def test_pointnet2_pads_a_ball_with_its_first_point(device):
    cloud = torch.tensor([[[9.0, 0, 0], [0.5, 0, 0], [1, 0, 0], [0.1, 0, 0]]], device=device)
    centres = torch.tensor([[[0.0, 0, 0], [5, 5, 5]]], device=device)
    index = pointnet2.ball_query(1.0, 4, cloud, centres)
    assert index.dtype == torch.int32
    assert index.tolist() == [[[1, 3, 1, 1], [0, 0, 0, 0]]]


def test_pointnet2_interpolation(device):
    unknown, known = (torch.rand(2, n, 3, device=device, requires_grad=True) for n in (20, 9))
    distance, index = pointnet2.three_nn(unknown, known)
    expected = squares(unknown, known).sqrt().topk(3, largest=False)
    assert_close(distance, expected.values)
    assert torch.equal(index, expected.indices.int()) and not distance.requires_grad
    distance, few = pointnet2.three_nn(unknown, known[:, :2])
    assert distance[..., 2].isposinf().all() and not few[..., 2].any()

    inputs = torch.randn(2, 5, 9, device=device), torch.rand(2, 20, 3, device=device)
    *actual, grad_weight = value_and_grads(
        lambda f, w: pointnet2.three_interpolate(f, index, w), inputs
    )
    expected = value_and_grads(lambda f, w: (picked(f, index) * w[:, None]).sum(3), inputs)
    assert_all_close(actual, expected[:2])
    assert not grad_weight.any()


@pytest.mark.parametrize("use_xyz", [False, True])
def test_pointnet2_set_abstraction_and_propagation(use_xyz, device):
    widths = [[4, 8], [4, 6, 5]]
    down = pointnet2.PointnetSAModuleMSG(6, [0.3, 0.6], [3, 7], widths, use_xyz=use_xyz).to(device)
    up = pointnet2.PointnetFPModule([13 + 4, 2], bn=False).to(device)
    assert [name for name, _ in up.named_parameters()] == ["mlp.0.weight", "mlp.0.bias"]
    assert down.state_dict()["mlps.1.3.weight"].shape == (5, 6, 1, 1)
    assert down.state_dict()["mlps.0.1.running_mean"].shape == (8,)

    def ours(xyz, features):
        centres, pooled = down(xyz, features)
        return up(xyz, centres, features, pooled)

    def plain(xyz, features):
        centres, pooled = picked(xyz.mT, matchops.reference.farthest_points(xyz, 6)), []
        for radius, k, mlp in zip([0.3, 0.6], [3, 7], down.mlps, strict=True):
            index = matchops.reference.ball_query(centres.mT, xyz, radius, k)
            index = index.where(index >= 0, index[..., :1])
            offsets = [picked(xyz.mT, index) - centres[..., None]] * use_xyz
            pooled.append(mlp(torch.cat([*offsets, picked(features, index)], 1)).max(3).values)
        distance, index = squares(xyz, centres.mT).detach().sqrt().topk(3, largest=False)
        weight = torch.nn.functional.normalize(1 / (distance + 1e-8), 1, 2)
        spread = (picked(torch.cat(pooled, 1), index) * weight[:, None]).sum(3)
        return up.mlp(torch.cat([spread, features], 1)[..., None])[..., 0]

    down.double(), up.double()
    inputs = (
        torch.rand(2, 40, 3, device=device).double() + 1,
        torch.randn(2, 4, 40, device=device).double(),
    )
    results = [value_and_grads(lambda f, m=m: m(inputs[0], f), inputs[1:]) for m in (ours, plain)]
    assert_all_close(*results)


def test_pointnet2_groups_a_whole_cloud(device):
    xyz, features = torch.rand(2, 9, 3, device=device), torch.rand(2, 4, 9, device=device)
    assert torch.equal(pointnet2.GroupAll()(xyz, None, features)[:, :3, 0], xyz.mT)
    centres, pooled = pointnet2.PointnetSAModule([4, 8]).to(device)(xyz, features)
    assert centres is None and pooled.shape == (2, 8, 1)
    spread = pointnet2.PointnetFPModule([8, 3]).to(device)(xyz, None, None, pooled)
    assert spread.shape == (2, 3, 9)


@pytest.mark.parametrize("transposed", [False, True])
def test_knn_cuda(transposed, device):
    ref, query = (
        torch.rand(2, 30, 5, device=device, requires_grad=True),
        torch.rand(2, 7, 5, device=device),
    )
    expected = squares(query, ref).sqrt().topk(4, largest=False)
    arrange = (lambda t: t) if transposed else (lambda t: t.mT)
    distance, index = knn_cuda.KNN(4, transposed)(arrange(ref), arrange(query))
    assert_close(distance, arrange(expected.values))
    assert torch.equal(index, arrange(expected.indices))
    assert distance.is_contiguous() and not distance.requires_grad


def test_simple_knn(device):
    points = torch.rand(50, 3, device=device)
    points[7] = points[3]
    table = squares(points[None], points[None])[0].fill_diagonal_(torch.inf)
    assert_close(simple_knn.distCUDA2(points), table.topk(3, largest=False).values.mean(1))
    assert (simple_knn.distCUDA2(points[:3]) > 1e38).all()


@pytest.mark.parametrize("ignore_zeros", [False, True])
def test_pointrs_chamfer_distances(ignore_zeros, device):
    x, y = torch.rand(1, 20, 3, device=device), torch.rand(1, 30, 3, device=device)
    y[0, 4] = torch.tensor([1.0, -1, 0])
    table = squares(x, y[:, torch.arange(30) != 4] if ignore_zeros else y)
    there, back = table.amin(2), table.amin(1)
    assert_close(chamfer.ChamferDistanceL2(ignore_zeros)(x, y), there.mean() + back.mean())
    assert_all_close(
        chamfer.ChamferDistanceL2_split(ignore_zeros)(x, y), [there.mean(), back.mean()]
    )
    assert_close(chamfer.ChamferDistanceL1_PM(ignore_zeros)(x, y), there.sqrt().mean())
    expected = (there.sqrt().mean() + back.sqrt().mean()) / 2
    assert_close(chamfer.ChamferDistanceL1(ignore_zeros)(x, y), expected)


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("k", [1, 4])
def test_pytorch3d_knn_points(k, norm, device):
    x, y = torch.rand(2, 9, 4, device=device), torch.rand(2, 300, 4, device=device)
    lengths = torch.tensor([[9, 5], [300, 2]], device=device)
    valid = torch.ones(2, 9, k, dtype=torch.bool, device=device)
    valid[1, 5:] = valid[1, :, 2:] = False

    def plain(x, y):
        table = (x[:, :, None] - y[:, None]).abs().pow(norm).sum(3)
        table = table.masked_fill(torch.arange(300, device=device) >= lengths[1, :, None, None], 9)
        return [found.where(valid, 0) for found in table.topk(k, largest=False)]

    def ours(x, y):
        return pytorch3d.knn_points(x, y, *lengths, norm, k, return_nn=True)

    assert_all_close(*(value_and_grads(lambda *t, f=f: f(*t)[0], [x, y]) for f in (ours, plain)))
    _, idx, knn = ours(x, y)
    assert torch.equal(idx, plain(x, y)[1])
    assert torch.equal(knn[0], y[0, idx[0]]) and not knn[1, :, 2:].any()
    assert torch.equal(pytorch3d.knn_gather((9 * y).long(), idx, lengths[1]), (9 * knn).long())


def test_pytorch3d_ball_query(device):
    x, y = torch.rand(2, 9, 3, device=device), torch.rand(2, 40, 3, device=device)
    dists, idx, knn = pytorch3d.ball_query(x, y, K=8, radius=0.4)
    assert torch.equal(idx, matchops.reference.ball_query(x, y, 0.4, 8))
    assert_close(dists, squares(x, y).gather(2, idx.clamp_min(0)).where(idx >= 0, 0))
    assert (idx < 0).any() and not knn[idx < 0].any()


def test_pytorch3d_samples_a_count_for_each_cloud(device):
    cloud, lengths = (
        torch.rand(3, 20, 3, device=device).double(),
        torch.tensor([20, 3, 20], device=device),
    )
    points, idx = pytorch3d.sample_farthest_points(cloud, lengths, [5, 5, 2], True)
    assert (idx >= 0).sum(1).tolist() == [5, 3, 2] and points.dtype == torch.float32
    expected = matchops.farthest_points(cloud, 5, start=idx[:, 0], lengths=lengths)
    assert torch.equal(idx[idx >= 0], expected[idx >= 0])
    assert torch.equal(points, matchops.reference.gather_points(cloud.float(), idx))


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("points", ["mean", "sum"])
def test_pytorch3d_chamfer_distance(points, norm, device):
    lengths, weights = (
        torch.tensor([[9, 4], [7, 12]], device=device),
        torch.tensor([1.0, 3], device=device),
    )

    def plain(x, y, x_normals, y_normals):
        total = 0
        for i, (n, m) in enumerate(lengths.T.tolist()):
            table = (x[i, :n, None] - y[i, :m]).abs().pow(norm).sum(2)
            turn = 1 - cosine_similarity(x_normals[i, :n, None], y_normals[i, None, :m], 2).abs()
            for axis in 0, 1:
                nearest = table.argmin(axis, keepdim=True)
                terms = [getattr(t.gather(axis, nearest), points)() for t in (table, turn)]
                total = total + weights[i] * torch.stack(terms)
        return total / weights.sum()

    def ours(x, y, *normals):
        losses = pytorch3d.chamfer_distance(x, y, *lengths, *normals, weights, "mean", points, norm)
        return torch.stack(losses)

    inputs = [torch.randn(2, n, 3, device=device) for n in (9, 12, 9, 12)]
    assert_all_close(value_and_grads(ours, inputs), value_and_grads(plain, inputs))


def test_pytorch3d_chamfer_distances_other_forms(device):
    x, y = torch.rand(2, 9, 3, device=device), torch.rand(2, 12, 3, device=device)
    there, back = squares(x, y).amin(2), squares(x, y).amin(1)
    each, normals = pytorch3d.chamfer_distance(x, y, batch_reduction=None, point_reduction=None)
    assert_all_close(each, [there, back])
    assert normals is None
    farthest = pytorch3d.chamfer_distance(x, y, batch_reduction="sum", point_reduction="max")[0]
    assert_close(farthest, torch.maximum(there.amax(1), back.amax(1)).sum())
    clouds = SimpleNamespace(
        points_padded=lambda: y, num_points_per_cloud=lambda: None, normals_padded=lambda: None
    )
    assert_close(pytorch3d.chamfer_distance(x, clouds, single_directional=True)[0], there.mean())
    assert pytorch3d.chamfer_distance(x, y, weights=x.new_zeros(2))[0] == 0
    for options, message in [
        ({"point_reduction": None}, "batch_reduction must be None"),
        ({"point_reduction": "max", "x_normals": x}, "normals must be None"),
        ({"weights": -x[:, 0, 0]}, "weights must not be negative"),
        ({"norm": 3}, "norm must be 1 or 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            pytorch3d.chamfer_distance(x, y, **options)


@pytest.mark.usefixtures("install_is_undone")
class TestInstalled:
    @staticmethod
    def module(name):
        matchops.compat.install()
        return importlib.import_module(name)

    @pytest.mark.parametrize(
        ("path", "name", "source"),
        [
            ("pointnet2_ops.pointnet2_utils", "furthest_point_sample", pointnet2),
            ("pointnet2_ops.pointnet2_modules", "PointnetSAModule", pointnet2),
            ("knn_cuda", "KNN", knn_cuda),
            ("simple_knn._C", "distCUDA2", simple_knn),
            ("pytorch3d.ops", "ball_query", pytorch3d),
            ("pytorch3d.ops.ball_query", "ball_query", pytorch3d),
            ("pytorch3d.ops.knn", "knn_points", pytorch3d),
            ("pytorch3d.loss", "chamfer_distance", pytorch3d),
        ],
    )
    def test_imports_resolve(self, path, name, source):
        assert getattr(self.module(path), name) == getattr(source, name)

    def test_a_users_own_module_is_never_hidden(self, tmp_path, monkeypatch):
        matchops.compat.install()
        (tmp_path / "chamfer.py").write_text("own = True")
        for package in "pytorch3d", "pointnet2":
            (tmp_path / package).mkdir()
            (tmp_path / package / "__init__.py").write_text("own = True")
        monkeypatch.syspath_prepend(tmp_path)
        assert all(self.module(name).own for name in ("chamfer", "pytorch3d", "pointnet2"))
        with pytest.raises(ModuleNotFoundError):
            self.module("pytorch3d.ops")
        assert self.module("pointnet2._ext") is sys.modules["pointnet2"]._ext

    def test_what_pytorch3d_lacks_imports_and_then_says_so(self):
        matchops.compat.install()
        scope = {}
        exec("from pytorch3d.structures import Meshes\nfrom pytorch3d import ops, io", scope)
        assert scope["ops"].knn_points is pytorch3d.knn_points
        for lacking in scope["Meshes"], scope["ops"].box3d_overlap, scope["io"].load_obj:
            with pytest.raises(NotImplementedError, match=r"pytorch3d\.\w+\.\w+ is not among"):
                lacking()

    @pytest.mark.parametrize("name", ["chamfer", "chamfer_3D"])
    def test_the_compiled_chamfer_modules(self, name, device):
        module = self.module(name)
        clouds = [torch.rand(2, n, 3, device=device, requires_grad=True) for n in (9, 12)]
        expected = chamfer.chamfer_3DFunction.apply(*clouds)
        upstream = [torch.randn_like(distance) for distance in expected[:2]]
        if name == "chamfer":
            results = module.forward(*clouds)
            grads = module.backward(*clouds, *results[2:], *upstream)
        else:
            results, grads = ([*map(torch.zeros_like, like)] for like in (expected, clouds))
            module.forward(*clouds, *results)
            module.backward(*clouds, *grads, *upstream, *results[2:])
        assert all(map(torch.equal, results, expected))
        assert_all_close(grads, torch.autograd.grad(expected[:2], clouds, upstream))

    @pytest.mark.parametrize("operation", ["gather_points", "group_points", "three_interpolate"])
    def test_the_compiled_pointnet2_module(self, operation, device):
        """In a Function as VoteNet has them, whose result it changes in place."""
        module = self.module("pointnet2._ext")
        cloud = torch.rand(2, 30, 3, device=device) + 1
        taken = module.furthest_point_sampling(cloud, 8)
        centres = picked(cloud.mT, taken).mT
        weight, index = module.three_nn(centres, cloud)
        assert_close(weight, squares(centres, cloud).topk(3, largest=False).values)
        rest, drop_in = {
            "gather_points": ([taken], pointnet2.gather_operation),
            "group_points": (
                [module.ball_query(centres, cloud, 0.4, 5)],
                pointnet2.grouping_operation,
            ),
            "three_interpolate": ([index, weight], pointnet2.three_interpolate),
        }[operation]

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, features):
                return getattr(module, operation)(features, *rest)

            @staticmethod
            def backward(ctx, grad):
                return getattr(module, f"{operation}_grad")(grad.contiguous(), *rest, 30)

        features = [torch.randn(2, 4, 30, device=device)]
        actual = value_and_grads(lambda f: Function.apply(f).mul_(2), features)
        assert_all_close(actual, value_and_grads(lambda f: 2 * drop_in(f, *rest), features))
