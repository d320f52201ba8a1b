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


def total_by_key(table, sums):
    """One row for each `key`, with `rows` and `sum`. `sums` says how to get those two."""
    totals = table.group_by("key", use_threads=False).aggregate(sums)
    others = [name for name in totals.column_names if name != "key"]
    return totals.select(["key", *others]).rename_columns(["key", "rows", "sum"])


def groupby_map(path, row_group, reducers):
    import pyarrow.parquet as pq

    columns = ["l_partkey", "l_quantity"]
    table = pq.ParquetFile(path).read_row_group(row_group, columns, use_threads=False)
    table = table.rename_columns(["key", "value"])
    totals = total_by_key(table, [([], "count_all"), ("value", "sum")])
    owners = totals["key"].to_numpy() % reducers
    return [totals.filter(owners == reducer) for reducer in range(reducers)]


def groupby_reduce(*parts):
    import pyarrow as pa

    return total_by_key(pa.concat_tables(parts), [("rows", "sum"), ("sum", "sum")])


class Counter:
    def __init__(self):
        self.total = 0

    def add(self, amount):
        self.total += amount
        return self.total
