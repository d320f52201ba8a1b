#!/usr/bin/env bash
readonly USAGE='usage: drain.sh [-n WORKERS] [PROGRAM [ARG ...]]

Runs PROGRAM on WORKERS workers (default: 3), and for as long as it runs, replaces the oldest
worker by SIGTERM, as a rolling update would. Fails if a drain or a task failed, or a task ran twice.
Otherwise the output and the exit status are those of the driver.
With no PROGRAM, it builds examples/soak.rs, which has stored results and an actor.'

# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

readonly PAUSE_SECONDS=0.3

size=3
while [[ ${1-} == -* ]]; do
    case $1 in
        -n) size=$(count -n 1 "${2-}"); shift 2 ;;
        --) shift; break ;;
        *) other_option "$1" ;;
    esac
done
(($# > 0 || size > 1)) || misuse "the bundled job needs 2 workers, because its actor takes one"

has_begun() {
    local status
    status=$("$dista" status --json)
    ! is_alive "$driver" || (($(field tasks_running "$status") + $(field tasks_done "$status") > 0))
}

open_cluster soak "$SOAK_ANSWER" "$@"
start_workers "$size"
start_driver
until has_begun; do sleep "$POLL_SECONDS"; done

replaced=0 bytes=0 actors=0
while is_alive "$driver"; do
    oldest=${workers[0]}
    start_workers 1
    status=$(worker_status "$oldest")
    [[ -n $status ]] || fail "worker $oldest ended before its drain"
    kill -TERM "$(field pid "$status")"
    reap "$oldest" || fail "worker $oldest ended its drain with status $?"
    replaced=$((replaced + 1))
    bytes=$((bytes + $(field held_bytes "$status")))
    [[ $(field actor "$status") == 0 ]] || actors=$((actors + 1))
    ((replaced < size)) || sleep "$PAUSE_SECONDS"
done

say "workers replaced: $replaced; bytes of results moved: $bytes; actors moved: $actors"
((replaced >= size)) || say "the job ended before all $size workers were replaced"
check_nothing_failed_or_ran_twice
if is_bundled && ((bytes == 0 || actors == 0)); then
    fail "the drains should have moved results and an actor"
fi
finish
