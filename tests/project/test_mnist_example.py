"""The example that trains a network: a whole step of backpropagation, in place, in one function."""

import copy

import numpy as np
import pytest
from scipy import special

import tenjit
from examples import mnist


@pytest.fixture(scope="module")
def digits():
    return mnist.load_digits()


def test_training_reaches_ninety_percent(digits):
    _, held_out = digits
    assert mnist.accuracy(mnist.initial_weights(), *held_out) < 0.3
    assert mnist.accuracy(mnist.train("cpu"), *held_out) >= 0.9  # As NumPy scores it.


def step_by_hand(weights, images, labels, rate):
    hidden = np.maximum(images @ weights["w1"] + weights["b1"], 0)
    chances = special.softmax(hidden @ weights["w2"] + weights["b2"], 1)
    by_logits = (chances - np.eye(10, dtype=np.float32)[labels]) / len(labels)
    by_hidden = by_logits @ weights["w2"].T * (hidden > 0)
    for layer, (inputs, by_outputs) in enumerate([(images, by_hidden), (hidden, by_logits)], 1):
        weights[f"w{layer}"] -= rate * (inputs.T @ by_outputs)
        weights[f"b{layer}"] -= rate * by_outputs.sum(0)
    return -np.log(chances[np.arange(len(labels)), labels]).mean()


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_steps_agree_with_numpy(digits, target):
    (images, labels), _ = digits
    step, ours = tenjit.jit(mnist.step, device=target), mnist.initial_weights()
    theirs = copy.deepcopy(ours)
    for rows in np.arange(3 * 16).reshape(3, 16):
        batch = images[rows], labels[rows], mnist.RATE
        np.testing.assert_allclose(step(ours, *batch), step_by_hand(theirs, *batch), rtol=1e-5)
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6, err_msg=name)
