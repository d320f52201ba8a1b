"""The workloads that Ray and Dask share.

Each takes a peer: a running cluster, behind the few calls that `ray_peer.py` and `dask_peer.py`
both provide. Where the result is a rate, the count is the peer's `tasks_per_run`.
"""

import sys
import time
from functools import partial

import psutil

import measure
import tasks
from measure import Figure

WORKERS = 2
ROW_BYTES = 16
BIG_BYTES = 256 << 20
BIG_ROWS = BIG_BYTES // ROW_BYTES
# Ray is many times slower until each of its processes has touched the store's pages.
BIG_WARM_UPS = 8
SHUFFLE_WIDTH = 32
PART_ROWS = (1 << 30) // SHUFFLE_WIDTH**2 // ROW_BYTES


def sum_below(count):
    return count * (count - 1) // 2


def start(cluster):
    def sample():
        began = time.perf_counter()
        with cluster() as peer:
            assert peer.get(peer.submit(tasks.increment, 0)) == 1
            return time.perf_counter() - began

    return [Figure(measure.median(sample) * 1e3, "ms")]


def idle_memory(peer):
    peer.get(peer.map(tasks.increment, range(WORKERS)))
    time.sleep(1)
    driver = psutil.Process()
    family = [driver, *driver.children(recursive=True)]
    processes = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
    for process in processes:
        process.cpu_percent()  # Starts the interval that the next call reports on.
    time.sleep(2)
    cpu_percent = sum(process.cpu_percent() for process in processes)
    pss_bytes = sum(process.memory_full_info().pss for process in processes)
    return [Figure(pss_bytes / 2**20, "MiB"), Figure(cpu_percent, "%", ".cpu")]


def task_sync(peer):
    return measure.round_trips(lambda x: peer.get(peer.submit(tasks.increment, x)))


def task_sync_busy(peer):
    with measure.busy_cores():
        return task_sync(peer)


def task_flood(peer):
    return measure.flood(lambda xs: peer.get(peer.map(tasks.increment, xs)), peer.tasks_per_run)


def chain(peer):
    links = peer.tasks_per_run // 4

    def run():
        last = 0
        for _ in range(links):
            last = peer.submit(tasks.increment, last)
        return peer.get(last)

    return [Figure(measure.seconds(run, links) / links * 1e6, "µs")]


def fan_in(peer):
    count = peer.tasks_per_run

    def run():
        return peer.get(peer.total(peer.map(tasks.increment, range(count))))

    return [Figure(count / measure.seconds(run, sum_below(count + 1)), "/s")]


def efficiency(length_seconds, peer):
    lengths = [length_seconds] * (peer.tasks_per_run // 2)

    def sample():
        spent, elapsed = measure.timed(lambda: peer.get(peer.map(tasks.spin, lengths)))
        assert min(spent) >= length_seconds
        return sum(spent) / (WORKERS * elapsed)

    return [Figure(measure.median(sample) * 100, "%")]


def actor_sync(peer):
    with peer.counter() as add:
        return measure.round_trips(lambda _: add([1])[0])


def actor_flood(peer):
    with peer.counter() as add:
        return measure.flood(lambda xs: add([1] * len(xs)), peer.tasks_per_run)


def put_big(peer):
    batch = tasks.build(BIG_ROWS)

    def sample():
        ref, elapsed = measure.timed(peer.put, batch)
        assert peer.get(peer.submit(tasks.sum_ids, ref)) == sum_below(BIG_ROWS)
        return BIG_BYTES / elapsed / 1e9

    return [Figure(measure.median(sample, BIG_WARM_UPS), "GB/s")]


def pass_big(peer):
    def run():
        return peer.get(peer.submit(tasks.sum_ids, peer.submit(tasks.build, BIG_ROWS)))

    return measure.duration(run, sum_below(BIG_ROWS), BIG_WARM_UPS)


def shuffle(peer):
    sums = [SHUFFLE_WIDTH * sum_below(PART_ROWS)] * SHUFFLE_WIDTH
    return measure.duration(lambda: peer.shuffle(SHUFFLE_WIDTH, PART_ROWS), sums, warm_ups=2)


SHARED = {
    "idle_memory": idle_memory,  # First, while the cluster is still fresh.
    "task_sync": task_sync,
    "task_sync_busy": task_sync_busy,
    "task_flood": task_flood,
    "chain": chain,
    "fan_in": fan_in,
    "efficiency_10us": partial(efficiency, 10e-6),
    "efficiency_100us": partial(efficiency, 100e-6),
    "efficiency_1000us": partial(efficiency, 1000e-6),
    "actor_sync": actor_sync,
    "actor_flood": actor_flood,
    "put_big": put_big,
    "pass_big": pass_big,
    "shuffle": shuffle,
}


def main(system, cluster, **own_workloads):
    """Runs those workloads named on the command line that this peer has, or all if none is."""
    workloads = SHARED | own_workloads
    wanted = sys.argv[1:] or ["start", *workloads]
    if names := [name for name in workloads if name in wanted]:
        with cluster() as peer:
            for name in names:
                for figure in workloads[name](peer):
                    figure.print(name, system)
    # Last, so that what earlier clusters leave in this process is not in `idle_memory`.
    if "start" in wanted:
        for figure in start(cluster):
            figure.print("start", system)
