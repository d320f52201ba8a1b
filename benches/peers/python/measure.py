"""How each kind of figure is taken: the method of `common/measure.rs`, with fewer repeats."""

import itertools
import os
import statistics
import subprocess
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

RUNS = 3


class Figure(NamedTuple):
    value: float
    unit: str
    suffix: str = ""

    def print(self, workload, system):
        print(f"{workload}{self.suffix}\t{system}\t{self.value:.3f}\t{self.unit}", flush=True)


def timed(run, *args):
    """The result of `run`, and the seconds that it took."""
    start = time.perf_counter()
    return run(*args), time.perf_counter() - start


def median(sample, warm_ups=1):
    samples = [sample() for _ in range(warm_ups + RUNS)]
    return statistics.median(samples[warm_ups:])


def seconds(run, answer, warm_ups=1):
    """The median time of `run`, which must return `answer`."""

    def sample():
        got, elapsed = timed(run)
        assert got == answer
        return elapsed

    return median(sample, warm_ups)


def duration(run, answer, warm_ups=1):
    return [Figure(seconds(run, answer, warm_ups) * 1e3, "ms")]


def flood(run, count):
    """Calls per second. `run` makes a call for each `x` of a range, answered with `x + 1`."""
    ranges = (range(first, first + count) for first in itertools.count(step=count))

    def sample():
        inputs = next(ranges)
        answers, elapsed = timed(run, inputs)
        assert answers == [x + 1 for x in inputs]
        return count / elapsed

    return [Figure(median(sample), "/s")]


def round_trips(call):
    """The median and 99th percentile of `call`, given 0, 1, 2.. and answering with one more."""
    inputs = itertools.count()

    def sample_for(span_seconds):
        end = time.perf_counter() + span_seconds
        samples_us = []
        while time.perf_counter() < end:
            x = next(inputs)
            answer, elapsed = timed(call, x)
            assert answer == x + 1
            samples_us.append(elapsed * 1e6)
        return samples_us

    sample_for(0.5)
    percentiles = statistics.quantiles(sample_for(1.5), n=100, method="inclusive")
    return [Figure(percentiles[49], "µs"), Figure(percentiles[98], "µs", ".p99")]


@contextmanager
def busy_cores():
    """Keeps one process spinning per core. Each ends by itself if this one is killed."""
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            spinner = subprocess.Popen(["sh", "-c", "while kill -0 $PPID; do :; done"])
            stack.enter_context(spinner)
            stack.callback(spinner.kill)
        yield
