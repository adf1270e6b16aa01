#!/usr/bin/env bash
# Runs in namespaces of its own, where nothing else uses the loopback interface. Prints for each step the megabytes, rounded
# down, that have crossed it.
# shellcheck disable=SC2016
set -euo pipefail
program="$1" sites="$PWD"
export XDG_CACHE_HOME="$sites/hashes"
at() { "$program" --dir "$sites/$1" "${@:2}"; }
await() { for _ in {1..300}; do "$@" >/dev/null 2>&1 && return; sleep 0.1; done; "$@"; }
sent() { awk '$1 == "lo:" { print $2 }' /proc/net/dev; }
step() {
    local before
    before="$(sent)"
    "${@:2}" >"$sites/printed"
    echo "$1 $((($(sent) - before) / 1000000))"
}
ip link set lo up
port=7400
for site in home:1 south:2 east:8 far:2; do
    at "${site%:*}" init "${site%:*}" --cpus "${site#*:}" --listen "127.0.0.1:$((++port))" >&2
    sed -i 's/^\[network\]/&\nprobe_budget = 0/' "${site%:*}/site.toml"
    at "${site%:*}" serve >&2 &
    await at "${site%:*}" status
done
for pair in home:south home:east south:far; do
    at "${pair%:*}" join "$(at "${pair#*:}" invite --give unlimited --transit)" >&2
done
mkdir -p project/parts
cd project
head -c 20M /dev/urandom >large
head -c 10M /dev/urandom | split --bytes 50k - parts/
run() { at home run --portable --at "$@"; }

step first run south -- true
echo more | tee -a large >>parts/aa
step changed run south -- md5sum large parts/aa
md5sum --check --quiet "$sites/printed"
# The other partner has more room, which would decide for a job without files.
echo "placed $(at home run --portable --cpus 2 -- sh -c 'echo $INTERTIE_SITE') $(at home run --cpus 2 -- sh -c 'echo $INTERTIE_SITE')"
step returned run south -- sh -c '(echo first; cat large) >longer; cp -r parts copies; md5sum longer copies/*'
md5sum --check --quiet "$sites/printed"
rm -r longer copies

mkdir ../other
cd ../other
noise='awk "BEGIN { srand(1); for (i = 0; i < 6e6; i++) printf \"%c\", 1 + rand() * 255 }"'
step made run south -- sh -c "$noise >noise"
mv noise ..
step again run south -- sh -c "$noise >noise"
cmp noise ../noise
rm noise
step text run south -- sh -c 'yes a line | head -c 30M >text; truncate -s 100M holes; echo end >>holes'
[[ "$(stat --format '%s %b' holes)" == "104857604 "[0-9] && "$(uniq text | head -1)" == "a line" ]]
rm text holes
step followed at home run --name followed --at south -- sh -c 'head -c 10M /dev/urandom; sleep 2; head -c 10M /dev/urandom; sleep 1'
[[ "$(wc -c <"$sites/printed")" == 20971520 ]]
at home job logs "$(at home jobs | awk '/followed/ { print $1 }')" | cmp - "$sites/printed"
await at home run --transit --at far -- true
step passed run far --transit -- sh -c 'yes a line | head -c 30M >text; head -c 5M /dev/urandom >noise'
[[ "$(cat text noise | wc -c)" == 36700160 ]]
