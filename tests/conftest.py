import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from matchops._runtime import native

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("MATCHOPS_EXAMPLES", "150")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.helpers")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run the tests that need 20 GB of RAM")
    parser.addoption("--shared-memory", type=int, metavar="KB", help="as if a block had no more")


def pytest_collection_finish():
    # The collector would otherwise keep going through torch's modules and thousands of test items.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    on_cuda = item.get_closest_marker("cuda")
    if on_cuda and not torch.cuda.is_available():
        if os.environ.get("MATCHOPS_REQUIRE_CUDA") == "1":
            pytest.fail("MATCHOPS_REQUIRE_CUDA=1, but torch sees no GPU", pytrace=False)
        pytest.skip("no GPU")
    if item.get_closest_marker("large"):
        if on_cuda and torch.cuda.mem_get_info()[0] < 30e9:
            pytest.skip("needs 30 GB of free GPU memory")
        if not on_cuda and not item.config.getoption("--large"):
            pytest.skip("needs 20 GB of RAM: pass --large")


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])]
    for reason in sorted(set(reasons)):
        terminalreporter.write_line(f"{reason} ({reasons.count(reason)} tests)", yellow=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def _shared_memory(pytestconfig):
    kilobytes = pytestconfig.getoption("--shared-memory")
    with native.limits(**{"shared_memory": 1024 * kilobytes} if kilobytes else {}):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def install_is_undone():
    from .helpers import forget_installed  # once pytest rewrites its assertions

    before = forget_installed()
    yield
    forget_installed()
    sys.modules.update(before)
