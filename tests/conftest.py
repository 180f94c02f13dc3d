"""Each test starts with an empty compile cache, so none can pass on what another left there.

CUDA is the stand-in driver of tests/emulate, or with `--gpu` the machine's own.
"""

import gc
import itertools
import signal
import tempfile
import zlib
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import pytest

import tenjit
from tenjit.compiler.cache import keys
from tenjit.target import Gpu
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
    config.addinivalue_line("markers", "every_device: never left out of the sample for auto")
    config.addinivalue_line("markers", "crossed: all but a few combinations of parameters are slow")
    # A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not config.getoption("gpu"):
        emulate.install()
    # For what is compiled outside any test: at import, and in fixtures of a wider scope.
    stack = ExitStack()
    stack.enter_context(_empty_cache())
    config.add_cleanup(stack.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    crossed = defaultdict(list)
    for item in items:
        if item.get_closest_marker("crossed") and not item.get_closest_marker("slow"):
            crossed[item.function].append(item)
    for cases in crossed.values():
        for case in _beyond_a_cover(cases):
            case.add_marker(pytest.mark.slow)
    gc.freeze()  # Or else each collection walks through all of PyTorch.


def _beyond_a_cover(cases):
    """What is left when cases are taken until each value of each parameter has been in one."""
    values = {case: [(k, id(v)) for k, v in case.callspec.params.items()] for case in cases}
    uses = Counter()

    def staleness(case):
        counts = [uses[value] for value in values[case]]
        return sum(map(bool, counts)), sum(counts)

    while fresh := [case for case in values if not all(map(uses.get, values[case]))]:
        uses.update(values.pop(min(fresh, key=staleness)))
    return list(values)


@pytest.fixture(autouse=True, scope="session")
def _source_read_once():
    """Each compilation would hash all of it again. Tests that change it work on a copy."""
    package, read = keys._PACKAGE, keys.of_compiler
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            keys, "of_compiler", lambda: keys.COMPILER if package == keys._PACKAGE else read()
        )
        yield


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
def driver_context():
    """Makes the primary context current, in the stand-in or the real driver."""
    with client.context():
        yield


@pytest.fixture
def gpu(request):
    """A GPU so small that modest sizes reach the large tiles. The stand-in is then an sm_86, which
    has the least shared memory."""
    with nullcontext() if request.config.getoption("gpu") else emulate.knobs(capability=86):
        yield Gpu("sm_80", multiprocessors=4)


def pytest_generate_tests(metafunc):
    """`auto` only chooses between the other two, so in emulation a fixed fifth of the tests take
    it, and most of those are slow."""
    test = metafunc.definition
    marked = [mark.args[0] for mark in test.iter_markers("parametrize")]
    if "device" in metafunc.fixturenames and not any("device" in names for names in marked):
        every = metafunc.config.getoption("gpu") or test.get_closest_marker("every_device")
        lot = 0 if every else zlib.crc32(test.name.encode()) % 20
        auto = [pytest.param("auto", marks=[pytest.mark.slow] * (lot > 0))] * (lot % 5 == 0)
        metafunc.parametrize("device", ["cpu", "cuda", *auto], indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """Each device in turn, as the default of `tenjit.compile` and `tenjit.jit`."""
    original, default = tenjit.Options.from_keywords, {"device": request.param}
    monkeypatch.setattr(tenjit.Options, "from_keywords", lambda given: original(default | given))
    if request.param == "auto":
        # Work as small as a test's would never leave the CPU.
        turns = itertools.cycle(["cpu", "cuda"])
        monkeypatch.setattr("tenjit.compiler.auto.faster_device", lambda *_: next(turns))
    return request.param
