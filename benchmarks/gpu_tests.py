"""A pytest plugin for `python -m benchmarks.gpu`, which prints a row as each test starts and ends.

So a run that is killed has lost no traceback, and it shows which tests were under way.
"""

import json
import os

import pytest

from tenjit.errors import Error
from tenjit.runtime import cuda_driver


def _emit(case: str, **fields: object) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:  # A worker's reports reach the controller too.
        print("\n" + json.dumps({"case": case, **fields}), flush=True)


def pytest_runtest_logstart(nodeid: str) -> None:
    _emit(nodeid, outcome="started")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _emit(report.nodeid, failed=report.longreprtext)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        _emit(report.nodeid, failed=report.longreprtext)
        if "PYTEST_XDIST_WORKER" in os.environ and _has_lost_the_context():
            os._exit(1)  # Every later test would fail too. xdist starts a new worker.
    elif report.when == "call" or report.skipped:
        _emit(report.nodeid, outcome=report.outcome, duration=round(report.duration, 2))


def _has_lost_the_context() -> bool:
    try:
        cuda_driver.synchronize(0, cuda_driver.LEGACY_STREAM)
    except Error:
        return True
    return False
