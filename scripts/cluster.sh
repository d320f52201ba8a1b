#!/usr/bin/env bash
readonly USAGE='usage: cluster.sh [-n WORKERS] [PROGRAM [ARG ...]]

Runs PROGRAM as a head, as WORKERS workers (default: 3) and as their driver, on loopback.
The output and the exit status are those of the driver.
With no PROGRAM, it builds examples/mapreduce.rs and checks the answer.'

# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

size=3
while [[ ${1-} == -* ]]; do
    case $1 in
        -n) size=$(count -n 1 "${2-}"); shift 2 ;;
        --) shift; break ;;
        *) other_option "$1" ;;
    esac
done

open_cluster mapreduce 'total 332833500' "$@"
start_workers "$size"
start_driver
while is_alive "$driver"; do
    # Otherwise the driver would wait for ever.
    ((${#workers[@]} > 0)) || fail "every worker has ended"
    for pid in "${workers[@]}"; do
        is_alive "$pid" || reap "$pid" || say "worker $pid ended with status $?"
    done
    sleep "$POLL_SECONDS"
done
finish
