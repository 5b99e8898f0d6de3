"""Each rule of the limiter, against values worked out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest

from cgd_jax.control import limits


def check(rule, *cases):
    """Each case is the arguments, and then the right value."""
    for *arguments, wanted in cases:
        found = rule(*(jnp.asarray(float(argument)) for argument in arguments))
        np.testing.assert_allclose(found, wanted, rtol=1e-5, equal_nan=False)


@pytest.fixture(autouse=True)
def in_both_precisions(dtype):
    pass


def test_a_long_mean_starts_at_the_first_value_and_then_moves_ever_less():
    check(limits.long_mean, (7, 3, 0, 3), (0, 1, 96, 0.04))


def test_a_record_fades_with_the_length_of_the_run():
    check(limits.long_record, (10, 1, 96, 9.6), (10, 11, 96, 11))


def test_half_the_target_applies_after_the_warm_up():
    check(limits.warmed, (39, 40, 0.5), (0, 40, 1 / 41))


def test_a_batch_with_a_small_gradient_counts_as_part_of_a_step():
    check(limits.evidence, (0.5, 1, 1), (0.001, 1, 0.003))


def test_new_gain_makes_a_run_younger_by_its_share():
    check(limits.rejuvenate, (100, 0, 5, 100), (100, 1, 6, 100 / np.e))


def test_growth_counts_little_unless_the_weights_started_near_zero():
    check(limits.weight_size, (4, 14, 4, 1, 0, 5.5), (0, 14, 0, 1, 0, 19), (0, 14, 0, 1, 40, 16.5))


def test_travel_that_gradients_agree_with_counts_less_but_never_nothing():
    check(limits.counted_path, (10, -3, 10), (10, 5, 7), (10, 1000, 4))


def test_trust_follows_the_agreement_within_bounds():
    check(limits.trust, (0, 1), (0.01, 1.3), (-1, 0.5), (1, 4))


def test_the_first_losses_are_at_stake_unless_the_loss_has_another_floor_than_zero():
    check(limits.loss_at_stake, (0, 2, 0, 0, 2), (2, 1, 0, 5, 2), (2, 3, 0, 5, 3), (2, 50, 0, 100, 2))
    check(limits.loss_at_stake, (2, -1, 0, 100, np.inf), (2, 1, 3, 100, np.inf), (np.inf, 1, 0, 100, np.inf))


def test_the_loss_limits_the_travel_of_large_weights_and_more_so_after_a_setback():
    check(limits.loss_limit, (2, 300, 1, 3, 0.02), (np.inf, 300, -1, 3, np.inf), (3, 300, -1, 3, 0.03 / np.e))
    assert limits.loss_limit(jnp.zeros(()), jnp.ones(()), -jnp.ones(()), 3) > 0


def test_the_opening_ceiling_ramps_up_only_for_a_base_that_starts_gently():
    check(limits.opening_ceiling, (0.4, 1, 0, 0.1, 0, 0.7), (0.4, 1, 0, 0, 3, 0.07), (0.4, 1, 1, 0, 99, 0.4))


def test_the_scale_is_1_at_the_ceiling_and_meets_the_target_far_above_it():
    check(limits.wanted_scale, (0.3, 0.1, 0.3, 1), (0.4, 0.1, 0.3, 27 / 64), (10, 0.1, 0.3, 0.01))


def test_the_held_scale_rises_as_the_root_of_the_age_and_falls_under_oscillation():
    ages = jnp.arange(80.0, 380.0)
    np.testing.assert_allclose(limits.release(ages, 1, 1, 0).prod(), 2, rtol=1e-4)
    assert limits.release(ages, 1, 1, 1).max() < 1


def test_steps_oscillate_if_one_is_longer_than_their_sum():
    check(limits.oscillation, (1, 20, 0), (3, 2, 0.5), (9, 1, 1))


def test_a_brief_excess_hardly_lowers_the_held_scale_of_an_old_run():
    check(limits.hold, (1, 0.01, 0, 0.01), (1, 0.01, 594, 0.01**0.01))


def test_a_spike_is_cut_to_the_usual_length_and_hardly_raises_it():
    check(limits.cut_spike, (10, 0.1, 1, 1, 100, 100, (0.01, 0.104)), (0.4, 0.1, 1, 1, 100, 100, (1, 0.4)))
    check(limits.cut_spike, (0.05, 1e-9, 1, 1, 100, 100, (1, 0.05)))  # a step that is short for the weights is no spike
    check(limits.cut_spike, (0.4, 0.1, 0.01, 1, 100, 100, (0.25, 0.104)))  # a dip does not end one
