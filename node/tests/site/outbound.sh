#!/usr/bin/env bash
# Runs in namespaces of its own, which hold both sites. A second network namespace plays all other machines, with one public
# address, one in a range that the host's admin closes, and private ones. Both namespaces answer at every address that they have.
set -euo pipefail
program="$1"
cp "${0%.sh}.py" visit.py
at() { "$program" --dir "$1" "${@:2}"; }
await() { for _ in {1..300}; do "$@" >/dev/null 2>&1 && return; sleep 0.1; done; "$@"; }
mount -t tmpfs none /run
echo "nameserver 127.0.0.1" >resolv.conf
mount --bind resolv.conf /etc/resolv.conf
ip link set lo up
ip netns add world
ip link add wire up type veth peer name wire netns world
ip -n world link set wire up
ip -n world link set lo up
hosts=(127.0.0.1 192.0.0.1)
for network in 203.0.113 198.51.100 10.1.2 192.168.7 169.254.169; do
    ip address add "$network.1/24" dev wire
    ip -n world address add "$network.2/24" dev wire
    hosts+=("$network.1" "$network.2")
done
python3 visit.py serve &
nsenter --net=/run/netns/world python3 visit.py serve &
for host in "${hosts[@]:2}"; do await bash -c ": </dev/tcp/$host/7000"; done

at home init home --cpus 1 --listen 127.0.0.1:7401 >&2
at south init south --cpus 2 --listen 127.0.0.1:7402 >&2
for site in home south; do
    at "$site" serve >&2 &
    await at "$site" status
done
at home join "$(at south invite --give cpus=2)" >&2
visit() { at home run --at south --input visit.py "$@" -- /usr/bin/python3 visit.py "${hosts[@]}"; }
refusals() { { at home run --internet "$@" -- true 2>&1 || true; } | grep -c 'internet = true'; }
echo "refused $(refusals)"

sed -i 's|^\[sandbox\]|&\nclosed_networks = ["198.51.100.0/24"]|' south/site.toml
printf '[[vo]]\nname = "%s"\ninternet = true\n' other >>south/site.toml
at south policy reload >&2
echo "refused $(refusals --at south)"
printf '[[vo]]\nname = "%s"\ninternet = true\n' home >>south/site.toml
at south policy reload >&2
await at home run --internet -- true
visit
visit --internet
bash -c 'exec 3<>/dev/tcp/203.0.113.2/7002; echo -n ? >&3; cat <&3; echo'
# The host gets a further address while the job runs.
job="$(at home submit --internet -- bash -c 'echo begun; sleep 2; : </dev/tcp/203.0.113.9/7000 && echo reached')"
await sh -c "'$program' --dir home job logs $job | grep begun"
ip address add 203.0.113.9/24 dev wire
at home job wait "$job" >&2 || true
at home job logs "$job" 2>/dev/null
