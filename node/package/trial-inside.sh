#!/usr/bin/env bash
# Runs as root in a fresh Debian under systemd, with the package and the manual's commands for it in /trial.
# shellcheck disable=SC2016
set -Eeuxo pipefail
export PAGER=cat TERM=dumb
await() { for _ in {1..100}; do "$@" && return; sleep 1; done; return 1; }
says() { "${@:2}" | grep "$1"; }
as_ada() { runuser -l ada -c "$*"; }
trap '((BASH_SUBSHELL)) || journalctl --no-pager -u intertie -u intertie-deputy' ERR
cd /trial
useradd --create-home ada

# Another site of the federation, which an ordinary user runs.
mkdir /tmp/other
dpkg-deb --extract intertie_*.deb /tmp/other
other="/tmp/other/usr/bin/intertie --dir /home/ada/south"
as_ada "$other init south --cpus 1 --listen 127.0.0.1:7402; $other serve 2>south.log &"
await as_ada "$other status"
INVITATION="$(as_ada "$other invite --give unlimited --take unlimited")" bash -eux install.sh

as_ada intertie-testnet demo
says '^/work$' as_ada intertie run -- pwd
says 'valid' as_ada "$other run --at north --output out -- sh -c 'echo valid >out' && cat out"

# A script runs as its user and in its folder, and a portable one's results arrive there.
as_ada "mkdir project; echo data >project/in; printf '#!/bin/sh\n{ id -un; cat in; } >\$1\n' >project/job.sh"
as_ada 'cd project; intertie job wait $(intertie submit job.sh bound) $(intertie submit --portable job.sh portable)'
[[ $(cat /home/ada/project/{bound,portable} | xargs) == "ada data nobody data" ]]
[[ $(stat -c %U /home/ada/project/* | uniq) == ada ]]
if intertie submit --wrap true; then exit 1; fi
if as_ada intertie invite --give cpus=1 || as_ada cat /var/lib/intertie/keys/working.key; then exit 1; fi
test -s /usr/share/man/man1/intertie-agreement-accept.1.gz
says reservation bash -c '. /usr/share/bash-completion/completions/intertie; COMP_WORDS=(intertie res) COMP_CWORD=1
    _intertie intertie res intertie; echo "${COMPREPLY[@]}"'

bash -eux monitoring.sh
cp prometheus.yml /etc/prometheus
systemctl restart prometheus
await says '=> 1 @' promtool query instant http://localhost:9090 intertie_ready

if [[ -e /etc/systemd/system/intertie.service.d/50-delegate.conf ]]; then
    greedy="$(as_ada intertie submit --at north --cpus 2 --memory 64M -- sh -c "'sleep 20; tail /dev/zero'")"
    await says '^200000 100000$' sh -c 'find /sys/fs/cgroup/system.slice/intertie.service -name cpu.max -exec cat {} +'
    if as_ada intertie job wait "$greedy"; then exit 1; fi
    says 'reason.*memory' as_ada intertie job show "$greedy"
fi

# A restart and an upgrade leave a guest, an admin's job and a home-bound one running.
bound="$(as_ada intertie submit --wrap "'echo up; sleep 120; echo down'")"
await says up as_ada intertie job logs "$bound"
guest="$(as_ada "$other submit --at north -- sh -c 'echo up; sleep 90; echo down'")"
own="$(intertie submit --at north -- sh -c 'echo up >/tmp/kept; echo up; sleep 90; cat /tmp/kept')"
await says up as_ada "$other job logs $guest"
await says up intertie job logs "$own"
for change in "systemctl restart intertie" "dpkg --install $(echo intertie_*.deb)"; do
    before="$(systemctl show --property MainPID intertie)"
    $change
    [[ $(systemctl show --property MainPID intertie) != "$before" ]]
done
says running as_ada "$other job show $guest"
as_ada "$other job wait $guest"
intertie job wait "$own" "$bound"
intertie restart
systemctl reload intertie
systemd-analyze security --no-pager intertie | tail -n 1

dpkg --purge intertie
test -s /var/lib/intertie/keys/root.key
if systemctl is-active intertie intertie-deputy; then exit 1; fi
echo "the package works"
