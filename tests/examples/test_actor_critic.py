"""Runs the actor-critic example as a user would, on two ranks."""

import re

from tests.examples.test_gan import torchrun


def test_a_short_run_learns_to_balance():
    output = torchrun("actor_critic.py", "--rounds=20")

    # A random player manages about 22 moves.
    (moves,) = re.findall(r"stays up for (\d+) moves", output)
    assert int(moves) > 70, output
