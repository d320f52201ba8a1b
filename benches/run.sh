#!/usr/bin/env bash
# Measures dista and its peers, one after another, and prints a Markdown table.
set -euo pipefail
cd "$(dirname "$0")/.."

usage="usage: benches/run.sh [--no-peers] [--install] [WORKLOAD ...]
  --no-peers  measure dista alone
  --install   only install and build; later runs then need no network"

out=target/peers
venv=$out/venv
python_peers=benches/peers/python
figures=$out/figures.tsv
bench=(cargo bench --quiet --bench workloads --features arrow)
export PYTHONDONTWRITEBYTECODE=1

# limit DURATION COMMAND [ARG ...]
# timeout moves to a process group that Ctrl-C does not reach, so the trap ends it instead.
limit() {
    timeout --verbose --kill-after=10s "$@" &
    wait $!
}
trap 'jobs -pr | xargs -r kill; wait' EXIT

install_peers() {
    limit 20m cargo build --quiet --release --locked \
        --manifest-path benches/peers/rust/Cargo.toml --target-dir "$out/rust"
    # The copy is made last, so it marks a finished install of these very versions.
    cmp -s "$python_peers/requirements.txt" "$venv/requirements.txt" && return
    limit 2m python3 -m venv --clear "$venv"
    limit 20m "$venv/bin/pip" install --quiet --requirement "$python_peers/requirements.txt"
    limit 10m "$venv/bin/tpchgen-cli" parquet --scale-factor 1 --tables lineitem --output-dir "$out/tpch"
    cp "$python_peers/requirements.txt" "$venv"
}

# measure SYSTEM COMMAND [ARG ...]
# A failure is reported at the end, so that it does not cost the other systems' figures.
measure() {
    echo "measuring $1" >&2
    limit 10m "${@:2}" "${workloads[@]}" >>"$figures" || failed+=("$1")
}

peers=true install_only=false named=() failed=()
for argument; do
    case $argument in
    --no-peers) peers=false ;;
    --install) install_only=true ;;
    -h | --help) echo "$usage" && exit ;;
    -*) echo "$usage" >&2 && exit 2 ;;
    *) named+=("$argument") ;;
    esac
done
plan=$(limit 1m python3 benches/table.py plan "${named[@]}") || exit 2
read -ra workloads <<<"$plan"

echo "installing and building" >&2
mkdir -p "$out"
if $peers; then install_peers >&2; fi
limit 20m "${bench[@]}" --no-run
if $install_only; then exit; fi

: >"$figures"
measure dista "${bench[@]}" --
measure "dista over TCP" benches/over-tcp.sh
if $peers; then
    measure "the Rust peers" "$out/rust/release/peers"
    measure Ray "$python_peers/isolate.sh" "$venv/bin/python" "$python_peers/ray_peer.py"
    measure Dask "$venv/bin/python" "$python_peers/dask_peer.py"
fi
limit 1m python3 benches/table.py show "$figures"

for system in "${failed[@]}"; do echo "run.sh: $system failed" >&2; done
((${#failed[@]} == 0))
