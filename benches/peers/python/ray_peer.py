"""Ray's figures: `isolate.sh python ray_peer.py [WORKLOAD ...]`."""

import os
import sys
from contextlib import contextmanager
from functools import cache

import psutil
import ray

import measure
import tasks
import workloads

# Wrapping a function anew would export it to the cluster anew.
remote = cache(ray.remote)


def total(refs):
    return sum(ray.get(refs))


def count_to(count):
    return list(range(count))


class Ray:
    tasks_per_run = 2000

    get = staticmethod(ray.get)
    put = staticmethod(ray.put)

    def submit(self, function, *args):
        return remote(function).remote(*args)

    def map(self, function, inputs):
        return [self.submit(function, x) for x in inputs]

    def total(self, refs):
        return self.submit(total, refs)

    def split(self, count, function, *args):
        return remote(function).options(num_returns=count).remote(*args)

    def shuffle(self, width, rows):
        maps = [self.split(width, tasks.build_parts, width, rows) for _ in range(width)]
        return ray.get([self.submit(tasks.sum_ids, *column) for column in zip(*maps)])

    @contextmanager
    def counter(self):
        actor = remote(tasks.Counter).remote()
        ray.get(actor.add.remote(0))
        yield lambda amounts: ray.get([actor.add.remote(amount) for amount in amounts])
        ray.kill(actor)


@contextmanager
def cluster():
    # "local" never joins a cluster that the user already runs.
    with ray.init(
        address="local",
        num_cpus=workloads.WORKERS,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="error",
    ):
        yield Ray()


def many_refs(peer, count=10_000):
    refs = peer.map(tasks.increment, range(count))
    ray.get(refs)
    return measure.duration(lambda: ray.get(peer.total(refs)), workloads.sum_below(count + 1))


def many_results(peer, count=3_000):
    return measure.duration(lambda: ray.get(peer.split(count, count_to, count)), count_to(count))


def groupby(peer, reducers=8):
    import pyarrow.parquet as pq

    path = os.path.abspath("target/peers/tpch/lineitem.parquet")

    def run():
        row_groups = range(pq.ParquetFile(path).num_row_groups)
        maps = [peer.split(reducers, tasks.groupby_map, path, n, reducers) for n in row_groups]
        totals = ray.get([peer.submit(tasks.groupby_reduce, *column) for column in zip(*maps)])
        return sum(map(len, totals)), sum(table["rows"].to_numpy().sum() for table in totals)

    return measure.duration(run, (200_000, 6_001_215), warm_ups=2)


if __name__ == "__main__":
    if any(link.isup for name, link in psutil.net_if_stats().items() if name != "lo"):
        sys.exit("ray_peer.py: Ray could reach the network from here; start it through isolate.sh")
    workloads.main("Ray", cluster, many_refs=many_refs, many_results=many_results, groupby=groupby)
