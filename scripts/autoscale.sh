#!/usr/bin/env bash
readonly USAGE='usage: autoscale.sh [--min N] [--max N] [PROGRAM [ARG ...]]

Runs PROGRAM with as many workers as "dista scale" advises, from --min (default: 0) to --max
(default: 6), and waits until they are back at --min. For real machines, copy the loop and
replace start_worker. The output and the exit status are those of the driver.
With no PROGRAM, it builds examples/soak.rs, and checks that nothing failed or ran twice.'

# shellcheck source-path=SCRIPTDIR source=common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

# Far shorter than suits real machines, because a process starts at once.
readonly PACE=(--up-after 300ms --idle 1s) PAUSE_SECONDS=0.1

min=0 max=6
while [[ ${1-} == -* ]]; do
    case $1 in
        --min) min=$(count --min 0 "${2-}"); shift 2 ;;
        --max) max=$(count --max 1 "${2-}"); shift 2 ;;
        --) shift; break ;;
        *) other_option "$1" ;;
    esac
done
((min <= max)) || misuse "--min is above --max"
(($# > 0 || max > 1)) || misuse "the bundled job needs 2 workers, because its actor takes one"

pending=() # workers that have started and not yet joined
short_since=0 size=0 peak=0

take_stock() {
    local pid unjoined=()
    for pid in "${pending[@]}"; do
        if ! is_alive "$pid"; then
            reap "$pid" || fail "worker $pid ended with status $? as it started"
        elif [[ -z $(worker_status "$pid") ]]; then
            unjoined+=("$pid")
        fi
    done
    pending=("${unjoined[@]}")
    for pid in "${workers[@]}"; do
        is_alive "$pid" || reap "$pid" || say "worker $pid ended with status $?"
    done
    if ((size != ${#workers[@]} - ${#pending[@]})); then
        size=$((${#workers[@]} - ${#pending[@]}))
        peak=$((size > peak ? size : peak))
        say "workers: $size"
    fi
}

follow_advice() {
    local advice verb value
    advice=$("$dista" scale --once --min "$min" --max "$max" "${PACE[@]}" \
        --pending ${#pending[@]} --short-since "$short_since")
    while read -r verb value; do
        case $verb in
            start) for (( ; value > 0; value--)); do start_worker; pending+=($!); done ;;
            # The head refuses if work has come since, and the next advice allows for that.
            drain) "$dista" drain "$value" >/dev/null || true ;;
            short_since) short_since=$value ;;
        esac
    done <<<"$advice"
}

open_cluster soak "$SOAK_ANSWER" "$@"
say "workers: 0"
start_driver
while is_alive "$driver" || ((${#workers[@]} > min)); do
    follow_advice
    sleep "$PAUSE_SECONDS"
    take_stock
done

if is_bundled; then
    check_nothing_failed_or_ran_twice
    ((peak >= (max < 6 ? max : 6))) || fail "the job only grew to $peak workers"
fi
finish
