#!/usr/bin/env bash
# Runs a command where the only network is loopback, or not at all: isolate.sh COMMAND [ARG ...]
#
# Left alone, Ray opens unauthenticated ports, reports its usage and probes for a cloud provider.
# The namespace makes all of that harmless; the settings keep Ray from trying.
set -euo pipefail

namespace=(unshare --net)
((EUID == 0)) || namespace+=(--user --map-root-user)
if ! "${namespace[@]}" ip link set lo up; then
    echo "isolate.sh: not starting Ray: cannot make a network namespace." \
        "That takes unshare and ip, and either root or unprivileged user namespaces." >&2
    exit 1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export HOME=$scratch RAY_TMPDIR=$scratch
export RAY_USAGE_STATS_ENABLED=0
# Ray skips its queries to cloud metadata services when it finds this file.
echo '{}' >"$HOME/ray_bootstrap_config.yaml"
export AWS_EC2_METADATA_DISABLED=true
# Despite the name, this holds on Linux too: Ray takes loopback as its address and seeks no route.
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0

"${namespace[@]}" bash -ec 'ip link set lo up; exec "$@"' isolate.sh "$@"
