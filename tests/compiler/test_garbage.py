"""A compilation leaves Python's collector as it found it."""

import gc

import numpy as np
import pytest

import tenjit
from tenjit.compiler import progress


@pytest.mark.parametrize("threshold", [0, 700])
def test_the_threshold_is_put_back_even_after_a_failure(threshold, monkeypatch):
    def fail(_):
        seen.append(gc.get_threshold()[0])
        raise KeyError

    monkeypatch.setattr(progress, "step", fail)
    usual, seen = gc.get_threshold(), []
    gc.set_threshold(threshold)
    try:
        with pytest.raises(KeyError):
            tenjit.compile(np.exp, np.ones(2), cache=False)
        assert gc.get_threshold() == (threshold, *usual[1:])
    finally:
        gc.set_threshold(*usual)
    assert seen[0] > threshold if threshold else seen[0] == 0
