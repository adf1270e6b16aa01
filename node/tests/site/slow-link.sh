#!/usr/bin/env bash
# Runs in namespaces of its own. Sixteen large results and then a small one come home over 800 kbit/s.
# Prints the small one, and a word once a mebibyte of the large ones has arrived.
set -euo pipefail
program="$1"
at() { "$program" --dir "$1" "${@:2}"; }
await() { until "$@" >/dev/null 2>&1; do sleep 0.1; done; }
mount -t tmpfs none /run
ip link set lo up
ip netns add south
ip link add to-south up type veth peer name wire netns south
ip address add 10.9.1.1/24 dev to-south
ip -n south address add 10.9.1.2/24 dev wire
ip -n south link set wire up
ip -n south link set lo up
tc -n south qdisc add dev wire root tbf rate 800kbit burst 16k latency 100ms
at home init home --cpus 1 --listen 10.9.1.1:7401 >&2
at south init south --cpus 16 --isolation none --listen 10.9.1.2:7401 >&2
at home serve >&2 &
nsenter --net=/run/netns/south "$program" --dir south serve >&2 &
await at home status
await at south status
at home join "$(at south invite --give cpus=16)" >&2

for _ in {1..16}; do at home submit --at south -- head -c 8M /dev/urandom >&2; done
parts() { find home/results -name '*.part' "$@"; }
all_wait() { [[ $(parts | wc -l) == 16 ]]; }
await all_wait
at home run --at south -- echo small
has_moved() { (($(parts -exec cat {} + | wc -c) > 1 << 20)); }
await has_moved
echo moving
