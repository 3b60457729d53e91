"""The benchmarks run and report what they measured. Nothing here asserts a speed."""

import sys

import pytest
import torch

import matchops
from benchmarks import __main__ as command
from benchmarks import attention, clouds, correlation, deform, lookup, models, report, splat, stereo
from benchmarks.race import Peer, Workload, normal

from .helpers import assert_close


def missing():
    raise ImportError("not installed")


def tables():
    return report.RESULTS / "correlation.md"


@pytest.fixture
def _elsewhere(monkeypatch, tmp_path):
    for name, path in ("RESULTS", "results"), ("PAGE", "page.md"), ("CHART", "chart.png"):
        monkeypatch.setattr(report, name, tmp_path / path)


@pytest.fixture
def run(_elsewhere, device, monkeypatch):
    """Benchmarks a tiny workload with these peers, and returns its saved row."""
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    report.PAGE.write_text("")
    report.RESULTS.mkdir()
    tables().write_text(f"before\n<!-- correlation {device} -->\nstale\n<!-- end -->\nafter\n")

    def run(peers, *options):
        inputs = normal((1, 2, 4, 4), (1, 2, 4, 4))
        tiny = Workload("tiny", inputs, torch.float32, matchops.correlation, peers, "Tiny", True)
        monkeypatch.setattr(command, "GROUPS", {"correlation": lambda: [tiny]})
        monkeypatch.setattr(sys, "argv", ["benchmarks", "--device", device, "--write", *options])
        command.main()
        ((row,),) = (saved["rows"] for saved in report.saved())
        return row

    return run


RIGHT, WRONG = (
    Peer(lambda: matchops.correlation),
    Peer(lambda: lambda a, b: matchops.correlation(b, a)),
)


def test_a_run_is_saved_and_replaces_its_tables(run, device):
    row = run({"right": RIGHT, "swapped": WRONG, "compile": RIGHT}, "--compile")
    assert row["peers"]["right"]["error"] < 1e-5
    page = tables().read_text()
    assert page.startswith("before\n")
    assert page.endswith("<!-- end -->\nafter\n")
    assert "| workload | matchops | right | swapped | compile | times faster |" in page
    assert page.count("(wrong)") == 1
    assert "stale" not in page
    assert not report.CHART.exists()


def test_the_headline_run_makes_the_manuals_table_and_the_chart(run, device):
    run({"right": RIGHT, "compile": RIGHT}, "--compile", "headline")
    assert "| tiny | " in (report.RESULTS / "headline.md").read_text()
    assert report.CHART.exists() == (device == "cuda")
    assert ("| Tiny | " in report.PAGE.read_text()) == (device == "cuda")


def test_no_lead_is_claimed_until_every_peer_has_been_timed(run, capsys):
    assert run({"package": RIGHT, "compile": RIGHT})["untimed"] == ["compile"]
    assert "compile" not in capsys.readouterr().out
    assert "times faster" not in tables().read_text()
    assert not report.CHART.exists()

    row = run({"package": Peer(missing), "compile": RIGHT}, "--compile")
    assert "ImportError: not installed" in capsys.readouterr().out
    assert (list(row["peers"]), row["untimed"]) == (["package", "compile"], [])
    assert "times faster" in tables().read_text()

    run({"package": RIGHT, "compile": RIGHT, "new": Peer(missing)}, "--compile")
    assert "times faster" not in tables().read_text()


@pytest.mark.usefixtures("_elsewhere")
def test_models_are_timed_before_and_after(device, monkeypatch, capsys):
    def build(ours):
        conv, functions = torch.nn.Conv2d(3, 4, 1), matchops if ours else matchops.reference
        return conv, lambda *images: [functions.correlation(*map(conv, images), 3)]

    tiny = models.Model("tiny", build, 1, (5, 6))
    monkeypatch.setattr(
        models, "MODELS", [models.Model("absent", lambda _: missing(), 1, (5, 6)), tiny]
    )
    monkeypatch.setattr(sys, "argv", ["benchmarks", "models", "--device", device, "--write"])
    report.PAGE.write_text("")

    command.main()

    assert "ImportError: not installed" in capsys.readouterr().out
    (run,) = report.saved()
    assert len(run["rows"]) == (2 if device == "cuda" else 1)
    assert run["rows"][0]["peers"]["before"]["error"] < 1e-5
    page = report.PAGE.read_text()
    assert "| tiny 1x5x6 f32 | " in page
    assert ("| GPU busy, ms | peak MiB |" in page) == (device == "cuda")
    assert device == "cpu" or run["rows"][0]["ours"]["matchops"]["busy"] > 0


@pytest.mark.parametrize("options", [(9, 1, 1), (5, 2, 1), (3, 1, 3)])
@pytest.mark.parametrize("form", [correlation._unfolded, correlation._sliced])
def test_the_compiled_peers_compute_the_same(form, options):
    case = correlation._Case((1, 3, 6, 7), *options)
    a, b = torch.randn(2, *case.shape)
    assert_close(correlation._formula(form, case)(a, b), case.bind(matchops.correlation)(a, b))


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (5, 2)])
def test_the_grid_sample_peer_computes_the_same(kernel, stride):
    case = deform._Case((2, 9, 12, 6), 3, kernel=kernel, stride=stride)
    workload = case.workload("f32")
    inputs = workload.inputs()
    assert_close(workload.peers["PyTorch"].load()(*inputs), workload.function(*inputs))


def test_colliding_points_collide():
    workload = deform._Case((1, 9, 12, 2), 1, "colliding").workload("f32")
    value, packed = workload.inputs()
    workload.function(value.requires_grad_(), packed).sum().backward()
    assert value.grad[..., 0].count_nonzero() == 4


def test_the_plain_emd_peer_computes_the_same():
    x, y = torch.rand(2, 90, 3, dtype=torch.float64), torch.rand(2, 40, 3, dtype=torch.float64)
    for peer in clouds._plain, clouds._fusable:
        assert_close(peer(x, y), matchops.approx_emd(x, y))


@pytest.mark.parametrize(("shape", "mode"), [((2, 3, 5, 6, 7), "mean"), ((2, 3, 9, 8), "softmax")])
def test_the_plain_splat_peer_computes_the_same(shape, mode):
    workload = splat._Case(shape, mode).workload()
    inputs = [tensor.double() for tensor in workload.inputs()]
    assert_close(workload.peers["PyTorch"].load()(*inputs), workload.function(*inputs), 1e-6)


@pytest.mark.parametrize("flow", ["smooth", "edges", "random"])
@pytest.mark.parametrize(("radius", "peer"), [(2, "PyTorch"), (None, "all-pairs")])
def test_the_plain_lookup_peers_compute_the_same(radius, peer, flow):
    if peer == "all-pairs":
        pytest.importorskip("torchvision")
    workload = lookup._Case((2, 4, 16, 19), radius, flow=flow).workload()
    inputs = workload.inputs()
    expected = workload.function(*inputs)
    assert_close(workload.peers[peer].load()(*inputs).view_as(expected), expected, 1e-4)


@pytest.mark.parametrize("queries", [None, 7])
def test_the_plain_attention_peer_computes_the_same(queries):
    workload = attention._Case(2, ((5, 7), (3, 4)), queries, 2, 3).workload("f32")
    inputs = workload.inputs()
    assert_close(workload.peers["PyTorch"].load()(*inputs), workload.function(*inputs))


def test_the_stereo_peers_compute_the_same():
    volume = stereo._volume((2, 6, 3, 9), 2, 5, "f32")
    for workload in volume, stereo._rows((2, 4, 3, 40)), stereo._geometry((2, 3, 30, 4, 5)):
        inputs, plain = workload.inputs(), next(iter(workload.peers.values()))
        assert_close(plain.load()(*inputs), workload.function(*inputs), 1e-4)
    inputs = volume.inputs()
    assert_close(stereo._unfolded(*inputs, 5, 2), volume.function(*inputs))


def test_the_matching_peers_compute_the_same():
    x, y = torch.rand(2, 2, 60, 3, dtype=torch.float64)
    for peer in clouds._cdist, clouds._all_pairs:
        assert_close(peer(x, y[:, :40]), matchops.chamfer(x, y[:, :40]))
    assert_close(clouds._scipy()(x, y), matchops.emd(x, y, tolerance=1e-9), 1e-8)
