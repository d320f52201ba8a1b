"""The functions that run on the peers' workers."""

import time


def increment(x):
    return x + 1


def spin(seconds):
    """Burns that much CPU time, and returns how much it really was."""
    start = time.thread_time()
    while (spent := time.thread_time() - start) < seconds:
        pass
    return spent


def build(rows):
    # Imported late, so that a peer's start and idle memory are not charged for them.
    import numpy as np
    import pyarrow as pa

    return pa.record_batch(
        {"id": np.arange(rows, dtype=np.int64), "value": np.arange(rows, dtype=np.float64)}
    )


def build_parts(count, rows):
    return [build(rows) for _ in range(count)]


def sum_ids(*batches):
    return sum(int(batch["id"].to_numpy().sum()) for batch in batches)


class Counter:
    def __init__(self):
        self.total = 0

    def add(self, amount):
        self.total += amount
        return self.total
