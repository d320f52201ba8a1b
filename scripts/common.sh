# shellcheck shell=bash
# What cluster.sh, drain.sh and autoscale.sh share: a private cluster of one program, on loopback.
#
# Each sets USAGE, reads its options, and calls `open_cluster`. However the script then ends, no
# process or file is left. Only the driver writes to stdout.

set -euo pipefail

readonly PATIENCE_SECONDS=60
readonly POLL_SECONDS=0.05
# What examples/soak.rs prints.
# shellcheck disable=SC2034
readonly SOAK_ANSWER='total 2879998800000 of 48 blocks in 48 runs'

program=() # the command that plays every role
answer=''  # what a bundled job must print; empty for a user's program
workers=() # process ids, oldest first
dista='' scratch='' driver='' address=''

say() { echo "${0##*/}: $*" >&2; }
fail() { say "$@"; exit 1; }
misuse() { say "$@"; echo "${USAGE%%$'\n'*}" >&2; exit 2; }

# count OPTION LEAST [VALUE]: prints VALUE, which must be a number of at least LEAST.
count() {
    if [[ ! ${3-} =~ ^[0-9]{1,6}$ ]] || ((10#$3 < $2)); then
        misuse "$1 needs a number, $2 or more"
    fi
    echo $((10#$3))
}

# An option that the script itself does not know.
other_option() {
    [[ $1 == -h || $1 == --help ]] || misuse "unknown option $1"
    echo "$USAGE"
    echo "DISTA_BIN names the dista command. Without it, that is on the PATH or is built."
    exit 0
}

is_bundled() { [[ -n $answer ]]; }
is_alive() { kill -0 "$1" 2>/dev/null; }

# await WHAT COMMAND...: repeats COMMAND until it succeeds.
await() {
    local deadline=$((SECONDS + PATIENCE_SECONDS))
    until "${@:2}"; do
        ((SECONDS < deadline)) || fail "waited $PATIENCE_SECONDS s in vain until $1"
        sleep "$POLL_SECONDS"
    done
}

# build CARGO_OPTION...: prints the paths of the executables.
build() {
    cargo build --manifest-path "$(dirname "${BASH_SOURCE[0]}")/../Cargo.toml" \
        --message-format json-render-diagnostics "$@" |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

# open_cluster EXAMPLE ANSWER [PROGRAM [ARG ...]]: starts the head of PROGRAM, or else of EXAMPLE.
open_cluster() {
    local built
    program=("${@:3}")
    dista=${DISTA_BIN:-$(type -P dista || true)}
    if ((${#program[@]} == 0)); then
        built=$(build --bin dista --example "$1")
        program=("$(grep "/$1\$" <<<"$built")")
        dista=${DISTA_BIN:-$(grep '/dista$' <<<"$built")}
        answer=$2
    elif [[ -z $dista ]]; then
        dista=$(build --bin dista) || fail "set DISTA_BIN to the dista command"
    fi
    type -P "${program[0]}" >/dev/null || misuse "cannot run ${program[0]}"
    type -P "$dista" >/dev/null || misuse "cannot run DISTA_BIN, $dista"

    trap close_cluster EXIT
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 141' PIPE
    trap 'exit 143' TERM
    scratch=$(mktemp -d "${DISTA_STORE_DIR:-/dev/shm}/dista-script.XXXXXX")
    DISTA_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export DISTA_TOKEN DISTA_STORE_DIR=$scratch DISTA_BIND=127.0.0.1
    unset DISTA_ROLE DISTA_HEAD DISTA_ADVERTISE

    # The head and each worker lead a process group, so that what they start ends with them.
    DISTA_ROLE=head DISTA_PORT=0 setsid "${program[@]}" >"$scratch/head.out" &
    await "the head listens" find_address $!
    export DISTA_HEAD=$address
}

find_address() {
    local port status=0
    port=$(sed -n 's/.*dista head listening on port //p' "$scratch/head.out" 2>/dev/null)
    if [[ -n $port ]]; then
        address=127.0.0.1:$port
    elif is_alive "$1"; then
        return 1
    else
        # Such as after --help, or a wrong argument.
        wait "$1" || status=$?
        cat "$scratch/head.out"
        say "${program[0]} ended before it started a dista runtime"
        exit $((status == 0 ? 1 : status))
    fi
}

close_cluster() {
    local pid tries
    trap '' HUP INT PIPE TERM
    set +e
    exec 2>/dev/null # Bash would announce each process that is killed.
    [[ -n $driver ]] && kill "$driver"
    # A worker that is stopped flushes its output and deletes its checkpoints.
    [[ -n $address ]] && timeout 2 "$dista" stop
    for ((tries = 0; tries < 40 && ${#address} > 0; tries++)); do
        [[ -n $(jobs -pr) ]] || break
        sleep "$POLL_SECONDS"
    done
    for pid in $(jobs -pr); do kill -KILL -- "$pid" "-$pid"; done
    for pid in "${workers[@]}"; do kill -KILL -- "-$pid"; done
    wait
    rm -rf "$scratch"
}

start_worker() {
    DISTA_ROLE=worker setsid "${program[@]}" </dev/null >&2 &
    workers+=($!)
}

# reap PID: waits for a worker to exit, ends what it left running, and returns its status.
reap() {
    local index status=0
    wait "$1" || status=$?
    kill -KILL -- "-$1" 2>/dev/null || true
    for index in "${!workers[@]}"; do
        [[ ${workers[index]} != "$1" ]] || unset 'workers[index]'
    done
    workers=("${workers[@]}")
    return "$status"
}

# start_workers N: returns once they have joined.
start_workers() {
    local pid started
    for ((started = 0; started < $1; started++)); do start_worker; done
    for pid in "${workers[@]: -$1}"; do await "worker $pid joins" has_joined "$pid"; done
}

has_joined() {
    is_alive "$1" || fail "worker $1 ended as it started"
    [[ -n $(worker_status "$1") ]]
}

# worker_status PID: prints the worker's fields of `dista status --json`, if it has joined.
worker_status() {
    local fields stat group
    while read -r fields; do
        # By its group, because PROGRAM may be a wrapper that runs the real worker as a child.
        read -r stat 2>/dev/null <"/proc/$(field pid "$fields")/stat" || continue
        read -r _ _ group _ <<<"${stat##*) }"
        if [[ $group == "$1" ]]; then echo "$fields"; fi
    done < <("$dista" status --json | grep -o '"pid":[0-9]*,"slots":[^}]*')
}

# field NAME JSON: prints a number.
field() { [[ $2 =~ \"$1\":([0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }

start_driver() {
    # A job in the background would otherwise lose its stdin, and ignore Ctrl-C.
    (
        trap - INT
        if is_bundled; then exec >"$scratch/answer"; fi
        exec "${program[@]}"
    ) <&0 &
    driver=$!
}

check_nothing_failed_or_ran_twice() {
    local status failed retried
    status=$("$dista" status --json)
    failed=$(field tasks_failed "$status") retried=$(field tasks_retried "$status")
    ((failed + retried == 0)) || fail "tasks failed: $failed; tasks that ran twice: $retried"
}

# Exits as the driver did, unless a bundled job's answer is wrong.
finish() {
    local status=0
    wait "$driver" || status=$?
    driver=''
    if is_bundled; then
        cat "$scratch/answer"
        [[ $status != 0 || $(<"$scratch/answer") == "$answer" ]] || fail "expected: $answer"
    fi
    exit "$status"
}
