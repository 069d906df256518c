"""Times several functions in turns, so that a busy machine slows them all alike."""

import resource
import statistics
import threading
import time
from pathlib import Path


def median_times(functions, rounds, calls=1, between=lambda: None):
    """Seconds for one call of each named function. The first round only warms up."""
    times = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            between()
            began = time.perf_counter()
            for _ in range(calls):
                function()
            times[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def own_memory():
    """Resident bytes of this process, without the files that it has mapped. Linux only."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * resource.getpagesize()


def extra_memory(function):
    """By how many MB `own_memory` rises, at most, during the call."""
    before = peak = own_memory()
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, own_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        function()
    finally:
        done.set()
        watcher.join()
    return (max(peak, own_memory()) - before) / 1e6
