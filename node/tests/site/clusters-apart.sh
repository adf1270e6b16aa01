#!/usr/bin/env bash
# Runs as root in namespaces of its own. Two sites each book a cluster at a third, for one start. Prints the clusters,
# when each opened, what the provisioning service saw, what jobs could reach, and what is left afterwards.
# shellcheck disable=SC2016
set -euo pipefail
program="$1"
at() { "$program" --dir "$1" "${@:2}"; }
await() { until "$@" >/dev/null 2>&1; do sleep 0.1; done; }
field() { sed -n "s/^ *\"$1\": \"\(.*\)\",\?$/\1/p" | sed -n 1p; }
mount -t tmpfs none /run
ip link set lo up
ip link add wire up type veth

at host init host --cpus 8 --listen 127.0.0.1:7400 >&2
cat >>host/site.toml <<TOML
[[resource]]
name = "provisioner"
count = 1
[[resource]]
name = "vlan"
ids = "100-101"
[[resource]]
name = "addresses"
addresses = "10.77.0.0/24"
[[profile]]
name = "private"
start_pad = "5s"
needs = [{ resource = "provisioner", during = "setup" }, { resource = "vlan" }, { resource = "addresses", count = 4 }]
setup = [["sh", "-c", "echo begin >>seen; sleep 1; echo end >>seen"], ["profiles/private-network", "up", "wire"]]
teardown = [["profiles/private-network", "down"]]
netns = true
scratch = "$PWD/scratch"
TOML
at host serve >&2 &
await at host status
for site in north south; do
    at "$site" init "$site" --cpus 0 --listen 127.0.0.1:0 >&2
    at "$site" serve >&2 &
    await at "$site" status
    at "$site" join "$(at host invite --give cpus=4)" >&2
done

start="$(date --utc --date '20 seconds' +%FT%TZ)"
north="$(at north --json reserve --cpus 4 --profile private --start "$start" | field id)"
south="$(at south --json reserve --cpus 4 --profile private --start "$start" | field id)"
at host --json cluster list
echo --

listen='$s = IO::Socket::INET->new(LocalPort => 9000, Listen => 9) or die; system "echo $ARGV[0]"; $s->accept while 1'
server="$(at north submit --reservation "$north" -- \
    sh -c 'touch "$INTERTIE_SCRATCH/note"; perl -MIO::Socket::INET -e "$0" "${INTERTIE_RESOURCE_ADDRESSES%% *}"' "$listen")"
until address="$(at north job logs "$server" 2>/dev/null)" && [ -n "$address" ]; do sleep 0.1; done
at south run --reservation "$south" -- true >&2
at north --json reservation show "$north" | field started
at south --json reservation show "$south" | field started
cat host/seen

call='timeout 3 bash -c "</dev/tcp/$0/9000" 2>/dev/null || printf "not "; echo reached, and sees: $(ls "$INTERTIE_SCRATCH")'
at north run --reservation "$north" -- bash -c "$call" "$address"
at south run --reservation "$south" -- bash -c "$call" "$address"

at north reservation cancel "$north" >&2
at south reservation cancel "$south" >&2
until [ "$(at host --json cluster list)" = "[]" ]; do sleep 0.1; done
echo "left: $(find /run/netns scratch -mindepth 1 | wc -l)"
