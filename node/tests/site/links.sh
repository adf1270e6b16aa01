#!/usr/bin/env bash
# Runs in namespaces of its own, as home. Two partners lie behind shaped links: south at 8 Mbit/s and east
# at 80, and then the other way round. Prints where a split job runs each time, and the forecasts.
# shellcheck disable=SC2016
set -euo pipefail
program="$1"
at() { "$program" --dir "$1" "${@:2}"; }
await() { until "$@" >/dev/null 2>&1; do sleep 0.1; done; }
mount -t tmpfs none /run
ip link set lo up
ip address add 10.9.0.1/32 dev lo
at home init home --cpus 4 --listen 0.0.0.0:7401 --advertise 10.9.0.1:7401 >&2
at home serve >&2 &
await at home status

partner() {
    local site="$1" number="$2" rate="$3"
    ip netns add "$site"
    ip link add "to-$site" up type veth peer name wire netns "$site"
    ip address add "10.9.$number.1/24" dev "to-$site"
    ip -n "$site" address add "10.9.$number.2/24" dev wire
    ip -n "$site" link set wire up
    ip -n "$site" link set lo up
    ip -n "$site" route add 10.9.0.1/32 via "10.9.$number.1"
    tc qdisc add dev "to-$site" root tbf rate "$rate" burst 64k latency 100ms
    tc -n "$site" qdisc add dev wire root tbf rate "$rate" burst 64k latency 100ms
    at "$site" init "$site" --cpus 4 --isolation none --listen "10.9.$number.2:7401" >&2
    nsenter "--net=/run/netns/$site" "$program" --dir "$site" serve >&2 &
    await at "$site" status
    at "$site" join "$(at home invite --give cpus=0 --take unlimited)" >&2
}
partner south 1 8mbit
partner east 2 80mbit

sites() { at home run --split --cpus 8 --time 10m "$@" -- sh -c 'echo $INTERTIE_SITE' | sort | paste -sd+; }
for _ in 1 2 3 4 5; do at home network --probe >&2; done
# Either partner could be home's other half, and only the links tell them apart.
sites --exchange 1G
at home --json network >before
# The other way round.
for link in "south 80mbit" "east 8mbit"; do
    read -r site rate <<<"$link"
    tc qdisc change dev "to-$site" root tbf rate "$rate" burst 64k latency 100ms
    tc -n "$site" qdisc change dev wire root tbf rate "$rate" burst 64k latency 100ms
done
for _ in 1 2 3 4 5; do for site in home south; do at "$site" network --probe >&2; done; done
sites --exchange 1G
echo "[$(cat before), $(at home --json network)]"
