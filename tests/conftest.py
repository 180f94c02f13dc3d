"""Each test starts with an empty compile cache, so none can pass on what another left there."""

import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest


@contextmanager
def _empty_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENJIT_CACHE_DIR", folder)
        yield Path(folder)


def pytest_configure(config):
    """For what is compiled outside any test: at import, and in fixtures of a wider scope."""
    stack = ExitStack()
    stack.enter_context(_empty_cache())
    config.add_cleanup(stack.close)


@pytest.fixture(autouse=True)
def cache_folder():
    with _empty_cache() as folder:
        yield folder
