"""The targets, and the table that holds a run's figures against them.

table.py plan [WORKLOAD ...]   prints the workloads to run: these, and those their targets need
table.py show FILE             prints the figures in FILE as a Markdown table
"""

import math
import sys
from typing import NamedTuple


class Target(NamedTuple):
    """`amount`, or that many times the figure of `system` on `workload` in the same run."""

    bound: str
    amount: float
    system: str | None = None
    workload: str | None = None


AT_MOST, AT_LEAST = "≤", "≥"
LINEAR = Target(AT_MOST, 1.5)

TARGETS = {
    "start": Target(AT_MOST, 1 / 50, "Dask", "start"),
    "idle_memory": Target(AT_MOST, 12),
    "idle_memory.cpu": Target(AT_MOST, 0.5),
    "task_sync": Target(AT_MOST, 1 / 2, "procspawn", "task_sync"),
    "task_sync_busy": Target(AT_MOST, 3 / 2, "procspawn", "task_sync"),
    "task_flood": Target(AT_LEAST, 1.25, "tarpc", "task_flood"),
    "as_completed": Target(AT_MOST, 1.5),
    "chain": Target(AT_MOST, 1 / 50, "Ray", "chain"),
    "fan_in": Target(AT_LEAST, 0.8 * 1.25, "tarpc", "task_flood"),
    "efficiency_10us": Target(AT_LEAST, 75),
    "efficiency_100us": Target(AT_LEAST, 93),
    "efficiency_1000us": Target(AT_LEAST, 98),
    "actor_sync": Target(AT_MOST, 1 / 2, "procspawn", "task_sync"),
    "actor_flood": Target(AT_LEAST, 1.25, "tarpc", "actor_flood"),
    "put_big": Target(AT_LEAST, 0.8, "memcpy", "put_big"),
    "pass_big": Target(AT_MOST, 1 / 2, "Ray", "pass_big"),
    "shuffle": Target(AT_MOST, 1 / 3, "Ray", "shuffle"),
    "fetch_big": Target(AT_LEAST, 0.7, "TCP stream", "fetch_big"),
    "groupby": Target(AT_MOST, 1 / 2, "Ray", "groupby"),
    "groupby.threads": Target(AT_MOST, 1.3),
    "recovery": Target(AT_MOST, 50),
    "many_queued": Target(AT_MOST, 2000),
    "many_queued.growth": LINEAR,
    "many_queued.memory": Target(AT_MOST, 200),
    "many_queued.memory_growth": LINEAR,
    "many_refs": Target(AT_MOST, 20),
    "many_refs.growth": LINEAR,
    "many_results": Target(AT_MOST, 10),
    "many_results.growth": LINEAR,
    "many_parts": Target(AT_MOST, 3000),
    "many_parts.growth": LINEAR,
    "many_parts.memory": Target(AT_MOST, 500),
    "many_parts.memory_growth": LINEAR,
    "many_workers": Target(AT_LEAST, 1 / 2, "dista", "task_flood"),
    "actor_checkpoints": None,
    "floods": None,
    "nested": None,
    "graphs": None,
    "mixed_lengths": None,
    "strings": None,
    "vectors": None,
    "structs": None,
    "batches": None,
}
# Over TCP, a time may grow and a rate may shrink by half.
TARGETS |= {
    f"{name}.tcp": Target(bound, 1.5 if bound == AT_MOST else 1 / 1.5, "dista", name)
    for name, (bound, *_) in filter(lambda item: item[1], TARGETS.items())
}
WORKLOADS = [name for name in TARGETS if "." not in name]
COLUMNS = ["dista", "Ray", "Dask"]


def plan(names):
    if unknown := [name for name in names if name not in WORKLOADS]:
        sys.exit(f"no workload {', '.join(unknown)}; try {' '.join(WORKLOADS)}")
    needed = {*names, *(TARGETS[name].workload for name in names if TARGETS[name])}
    print(*(name for name in WORKLOADS if name in needed or not names))


def number(value):
    """Three significant digits, or more where the whole part has more."""
    magnitude = math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, 2 - magnitude)}f}"


def judge(target, ours, figures):
    """The cells for a target and for our figure's ratio to it, empty where a figure is missing."""
    if target is None:
        return "", ""
    basis = figures.get(target.workload, {}).get(target.system) if target.system else 1
    if basis is None:
        return "", ""
    limit = target.amount * basis
    goal = f"{target.bound} {number(limit)}"
    if ours is None:
        return goal, "no figure"
    met = ours <= limit if target.bound == AT_MOST else ours >= limit
    return goal, f"{ours / limit:.2f} {'met' if met else '**missed**'}"


def print_row(*cells):
    print("|", " | ".join(cells), "|")


def show(path):
    figures, units = {}, {}
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            name, system, value, units[name] = line.rstrip("\n").split("\t")
            figures.setdefault(name, {})[system] = float(value)

    print_row("Workload", "Unit", *COLUMNS, "Others", "Target", "dista / target")
    print_row("---", "---", *["--:"] * len(COLUMNS), "---", "--:", "---")
    for name in sorted(figures, key=lambda name: WORKLOADS.index(name.split(".")[0])):
        cells = {system: number(value) for system, value in figures[name].items()}
        columns = [cells.pop(system, "") for system in COLUMNS]
        others = ", ".join(f"{system} {cell}" for system, cell in cells.items())
        verdict = judge(TARGETS.get(name), figures[name].get("dista"), figures)
        print_row(f"`{name}`", units[name], *columns, others, *verdict)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["plan", *names]:
            plan(names)
        case ["show", path]:
            show(path)
        case _:
            sys.exit(__doc__)
