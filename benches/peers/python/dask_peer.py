"""Dask's figures: `python dask_peer.py [WORKLOAD ...]`."""

import logging
from contextlib import contextmanager

import dask
from distributed import Client, wait

import measure
import tasks
import workloads


class Dask:
    """Every call is impure, or Dask would answer a repeated one without running it."""

    tasks_per_run = 500

    def __init__(self, client):
        self.client = client

    def get(self, futures):
        return self.client.gather(futures)

    def put(self, value):
        return self.client.scatter(value, direct=True, hash=False)

    def submit(self, function, *args):
        return self.client.submit(function, *args, pure=False)

    def map(self, function, inputs):
        return self.client.map(function, inputs, pure=False)

    def total(self, futures):
        return self.submit(sum, futures)

    def shuffle(self, width, rows):
        # As one graph, which the scheduler can order as a whole.
        build_parts = dask.delayed(tasks.build_parts, pure=False, nout=width)
        maps = [build_parts(width, rows) for _ in range(width)]
        sums = [dask.delayed(tasks.sum_ids)(*column) for column in zip(*maps)]
        return self.client.compute(sums, sync=True)

    @contextmanager
    def counter(self):
        actor = self.client.submit(tasks.Counter, actor=True, pure=False).result()

        def add(amounts):
            calls = [actor.add(amount) for amount in amounts]
            # Calls that overlap may run in any order.
            return sorted(call.result() for call in calls)

        yield add


@contextmanager
def cluster():
    with Client(
        n_workers=workloads.WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        direct_to_workers=True,
        silence_logs=logging.ERROR,
    ) as client:
        yield Dask(client)


def fetch_big(peer):
    def sample():
        future = peer.submit(tasks.build, workloads.BIG_ROWS)
        wait(future)
        batch, elapsed = measure.timed(peer.get, future)
        assert tasks.sum_ids(batch) == workloads.sum_below(workloads.BIG_ROWS)
        return workloads.BIG_BYTES / elapsed / 1e9

    return [measure.Figure(measure.median(sample), "GB/s")]


if __name__ == "__main__":
    workloads.main("Dask", cluster, fetch_big=fetch_big)
