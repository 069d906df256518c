"""Paired ratios, and how far they can be trusted."""

import numpy as np

_RESAMPLES = 1000


def paired_ratio(lives):
    """From each life's list of (time, baseline's time): the typical ratio and its 95% interval.

    Typical is the mean of the middle half, since a busy machine spoils single turns badly. The interval comes from
    drawing lives, and then rounds within them, with replacement.
    """
    logs = [np.log([time / baseline for time, baseline in pairs]) for pairs in lives]
    draw = np.random.default_rng(0)
    resampled = [
        _middle_mean([draw.choice(logs[life], len(logs[life])) for life in draw.integers(len(logs), size=len(logs))])
        for _ in range(_RESAMPLES)
    ]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return tuple(float(np.exp(value)) for value in (_middle_mean(logs), low, high))


def _middle_mean(groups):
    values = np.sort(np.concatenate(groups))
    cut = len(values) // 4
    return values[cut : len(values) - cut].mean()
