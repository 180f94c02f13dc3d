"""Each test starts with an empty compile cache, so none can pass on what another left there.

CUDA is the stand-in driver of tests/emulate, or with `--gpu` the machine's own.
"""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests import emulate
from tests.emulate import client


@contextmanager
def _empty_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENJIT_CACHE_DIR", folder)
        yield Path(folder)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use the real CUDA driver")


def pytest_configure(config):
    if not config.getoption("gpu"):
        emulate.install()
    # For what is compiled outside any test: at import, and in fixtures of a wider scope.
    stack = ExitStack()
    stack.enter_context(_empty_cache())
    config.add_cleanup(stack.close)


@pytest.fixture(autouse=True)
def cache_folder():
    with _empty_cache() as folder:
        yield folder


@pytest.fixture(autouse=True)
def _no_fault_outlives_its_test(pytestconfig):
    yield
    if not pytestconfig.getoption("gpu"):
        error = emulate.state().error
        emulate.driver().emulator_recover()
        assert not error, "a kernel faulted"


@pytest.fixture
def emulator(pytestconfig):
    """The stand-in's knobs and counters. The knobs are put back afterwards."""
    if pytestconfig.getoption("gpu"):
        pytest.skip("needs the stand-in driver")
    state = emulate.state()
    with emulate.knobs(**{name: getattr(state, name) for name in emulate.KNOBS}):
        yield state


@pytest.fixture
def driver_context(emulator):
    with client.context():
        yield
