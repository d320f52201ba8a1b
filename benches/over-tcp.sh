#!/usr/bin/env bash
# Runs those of the named workloads that cross the head on a cluster over loopback TCP. Their
# figures get the suffix `.tcp`.
set -euo pipefail
cd "$(dirname "$0")/.."

program=$(cargo bench --bench workloads --features arrow --no-run 2>&1 | sed -n 's/.*Executable.*(\(.*\))$/\1/p')
for workload; do
    case $workload in
    task_sync | task_flood | chain | fan_in | actor_sync | actor_flood | pass_big | shuffle)
        scripts/cluster.sh -n 2 "$program" "$workload" | sed "/^$workload\./d; s/\t/.tcp\t/"
        ;;
    esac
done
