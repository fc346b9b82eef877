"""Shares out the cores among pytest's workers and their ranks."""

import os

CAN_PIN = hasattr(os, "sched_setaffinity")
MOST_WORKERS = 8  # Each imports everything, and keeps six ranks alive.


def worker_count():
    """One for each core, since ranks that have a core each spend a third of their time waiting."""
    return min(len(os.sched_getaffinity(0)) if CAN_PIN else os.cpu_count() // 2, MOST_WORKERS)


def take_share(worker, workers):
    """For a worker and whatever it starts, so that its ranks do not wait behind another's."""
    if CAN_PIN:
        cores = sorted(os.sched_getaffinity(0))
        _pin(cores[worker % len(cores) :: workers])


def take_one(rank):
    if CAN_PIN:
        cores = sorted(os.sched_getaffinity(0))
        _pin([cores[rank % len(cores)]])


def _pin(cores):
    os.sched_setaffinity(0, cores)
    # Keeps gloo's threads from preempting each other, which costs a time slice a collective.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
