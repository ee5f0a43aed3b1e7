"""Gains in tokens, on curves whose answer is known."""

import math

import numpy as np
import pandas as pd
import pytest

from archlab.studies.gain import gain

LENGTHS = np.array([0.25, 0.25, 0.5, 0.5, 1, 1, 1, 1, 2, 2])


def law(length):
    return 0.6 * length**-0.4 + 3


def control(noise=0.0, seed=0):
    scores = law(LENGTHS) + noise * np.random.default_rng(seed).normal(size=len(LENGTHS))
    return pd.DataFrame({"length": LENGTHS, "score": scores})


@pytest.mark.parametrize("times", [0.3, 1, 1.2, 3])
def test_the_gain_is_the_length_at_which_the_control_catches_up(times):
    difference = law(times) - law(1)
    middle, low, high = gain(control(), difference, difference - 0.01, difference + 0.01, 0.95)
    assert middle == pytest.approx(times, rel=0.01)
    assert (law(low) - law(middle), law(high) - law(middle)) == pytest.approx((0.01, -0.01), abs=1e-3)


def test_a_gain_far_outside_the_trained_lengths_is_a_bound():
    assert gain(control(), -0.7, -0.8, -0.1, 0.95)[::2] == [math.inf, math.inf]
    assert gain(control(), 2.0, 1.9, 2.1, 0.95) == [0, 0, 0]


def test_a_control_that_gets_worse_with_length_gives_no_gain():
    assert np.isnan(gain(control().assign(score=LENGTHS), -0.1, -0.2, 0, 0.95)).all()


def test_the_interval_of_a_gain_covers_the_luck_of_the_curve():
    difference = law(2.5) - law(1)
    found = [gain(control(0.01, seed), *[difference] * 3, 0.95) for seed in range(30)]
    assert np.mean([low <= 2.5 <= high for _, low, high in found]) >= 0.9
