#!/usr/bin/env bash
# Runs in namespaces of its own, as the hub. Prints an input's hash, where the job ran, the hash there, and the peers.
set -euo pipefail
program="$1"
at() { "$program" --dir "$1" "${@:2}"; }
await() { until "$@" >/dev/null 2>&1; do sleep 0.1; done; }
mount -t tmpfs none /run
ip link set lo up

at hub init hub --cpus 0 --listen 0.0.0.0:7401 --advertise 10.9.0.1:7401 >&2
at hub serve >&2 &
ip address add 10.9.0.1/32 dev lo
await at hub status

number=1
for site in north south; do
    ip netns add "$site"
    ip link add "to-$site" type veth peer name wire netns "$site"
    ip address add "10.9.$number.1/24" dev "to-$site"
    ip link set "to-$site" up
    ip -n "$site" address add "10.9.$number.2/24" dev wire
    ip -n "$site" link set wire up
    ip -n "$site" link set lo up
    ip -n "$site" route add 10.9.0.1/32 via "10.9.$number.1"
    # It listens where nobody can call, so the address on its card refuses every connection.
    at "$site" init "$site" --cpus "$number" --isolation none --listen 127.0.0.1:7401 --advertise "10.9.$number.2:7401" >&2
    printf '[[standing]]\nsites = ["north", "south"]\ngive = "unlimited"\ntake = "unlimited"\n' >>"$site/site.toml"
    nsenter "--net=/run/netns/$site" "$program" --dir "$site" serve >&2 &
    await at "$site" status
    at "$site" join "$(at hub invite --give cpus=0)" >&2
    number=$((number + 1))
done

await at north run --at south -- true
head --bytes 100M /dev/urandom >input
sha256sum input
# shellcheck disable=SC2016
at north run --cpus 2 --input input -- sh -c 'echo "$INTERTIE_SITE"; sha256sum input'
at north --json peers
