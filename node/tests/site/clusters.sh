#!/usr/bin/env bash
# Runs a batch system on loopback with all its state in DIR, until standard input closes.
#   clusters.sh slurm DIR PORT
#   clusters.sh condor DIR PORT    one slot of 4 CPUs; not as root
# SETTINGS holds lines of the batch system's config, which replace the usual ones. For Slurm, NODES has a line for each of
# up to five nodes, which are named n1 and so on, and GRES holds the lines of gres.conf.
# With ACCOUNTING set to pairs such as "ada:physics", Slurm gets those users and accounts and enforces their limits,
# with slurmdbd and MariaDB on the ports PORT+6 and PORT+7.
# A line on standard input restarts Slurm's controller ("restart"), or stops or starts it. "boot n3" starts that node,
# which is not done at first if its line names a state.
set -euo pipefail
ulimit -c 0
PATH=$PATH:/usr/sbin
kind=$1 dir=$2 port=$3
daemons=() controller=

start() {
    "$@" </dev/null >>"$dir/daemons.log" 2>&1 &
}

await() {
    local end=$((SECONDS + 60))
    while ((SECONDS < end)); do "$@" >/dev/null 2>&1 && return; sleep 0.1; done
    tail -n 20 "$dir"/*.log >&2
    return 1
}

is_idle() { scontrol --all show node "$1" | grep -E ' State=IDLE(\+CLOUD)? '; }
no_jobs() { [[ -z $(timeout 2 squeue -a -h) ]]; }
has_slot() { [[ -n $(condor_status -af Name) ]] && condor_q; }

accounting() {
    cat >"$dir/slurmdbd.conf" <<END
AuthType=auth/munge
AuthInfo=socket=$dir/munge/socket
DbdHost=localhost
DbdPort=$((port + 6))
CommunicationParameters=NoInAddrAny
SlurmUser=root
PidFile=$dir/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=$((port + 7))
StorageUser=root
END
    chmod 600 "$dir/slurmdbd.conf"
    cat >>"$SLURM_CONF" <<END
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=$((port + 6))
AccountingStoragePass=$dir/munge/socket
AccountingStorageEnforce=associations,limits,qos
JobAcctGatherType=jobacct_gather/linux
END
    local database=(--no-defaults --datadir="$dir/db" --user=root --innodb-flush-log-at-trx-commit=0
        --innodb-log-file-size=8M --debug-no-sync --tmpdir="$dir")
    mariadb-install-db "${database[@]}" --skip-test-db --skip-name-resolve >>"$dir/daemons.log" 2>&1
    start mariadbd "${database[@]}" --skip-grant-tables --bind-address=127.0.0.1 --port=$((port + 7)) --socket="$dir/db.sock"
    daemons+=($!)
    await test -S "$dir/db.sock"
    start env MARIADB_TLS_DISABLE_PEER_VERIFICATION=1 slurmdbd -D
    daemons+=($!)
    await sacctmgr -i add cluster "c$port"
    # The controller of Slurm 22.05 can crash if it is told of an account just after its start.
    for pair in $ACCOUNTING; do
        sacctmgr -i add account "${pair#*:}" >&2 || true
        sacctmgr -i add user "${pair%:*}" account="${pair#*:}" >&2
    done 2>>"$dir/daemons.log"
}

slurm() {
    local nodes node key
    mapfile -t nodes <<<"${NODES:?}"
    export SLURM_CONF=$dir/slurm.conf
    mungekey --create --keyfile="$dir/munge.key"
    mkdir "$dir/state" "$dir/munge"
    start munged --foreground --force --socket="$dir/munge/socket" --key-file="$dir/munge.key" \
        --pid-file="$dir/munge.pid" --seed-file="$dir/munge.seed"
    daemons+=($!)
    await test -S "$dir/munge/socket"
    cat >"$SLURM_CONF" <<END
ClusterName=c$port
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$dir/munge/socket
SlurmUser=root
StateSaveLocation=$dir/state
SlurmctldPidFile=$dir/controller.pid
SlurmdPidFile=$dir/%n.pid
SlurmdSpoolDir=$dir/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
MessageTimeout=3
ReturnToService=2
MailProg=/bin/true
GresTypes=gpu
END
    for node in "${!nodes[@]}"; do
        echo "NodeName=n$((node + 1)) NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((port + node + 1)) ${nodes[node]}"
    done >>"$SLURM_CONF"
    echo "${GRES-}" >"$dir/gres.conf"
    # Slurm 22.05 cannot do without a cgroup plugin.
    if [[ $(sinfo -V) == *" 22."* ]]; then key=cgroup/v1; else key=disabled; fi
    echo "${CGROUP-CgroupPlugin=$key}" >"$dir/cgroup.conf"
    [[ -z ${ACCOUNTING-} ]] || accounting
    while IFS='=' read -r key _; do
        [[ -z $key || $key == *Name ]] || sed -i "/^$key=/d" "$SLURM_CONF"
    done <<<"$SETTINGS"
    echo "${SETTINGS//'{}'/$dir}" >>"$SLURM_CONF"
    start slurmctld -D
    controller=$!
    await scontrol ping
    for node in "${!nodes[@]}"; do
        [[ ${nodes[node]} == *State=* ]] || start_node "n$((node + 1))"
    done
    for node in "${!nodes[@]}"; do
        [[ ${nodes[node]} == *State=* ]] || await is_idle "n$((node + 1))"
    done
}

# A node whose name is in BLIND finds the folder HIDDEN empty.
start_node() {
    local hide=()
    # shellcheck disable=SC2016
    [[ " ${BLIND-} " != *" $1 "* ]] || hide=(unshare -m sh -c 'mount -t tmpfs none "$0" && exec "$@"' "$HIDDEN")
    mkdir -p "$dir/$1"
    start "${hide[@]}" slurmd -D -N "$@"
    daemons+=($!)
}

condor() {
    export CONDOR_CONFIG=$dir/condor_config
    mkdir "$dir"/{log,spool,execute,run,lock}
    cat >"$CONDOR_CONFIG" <<END
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_DIR = $dir
RUN = $dir/run
LOCK = $dir/lock
SEC_PASSWORD_DIRECTORY = $dir/run
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
COLLECTOR_HOST = 127.0.0.1:$port
SHARED_PORT_PORT = $port
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
MAIL = /bin/true
BASE_CGROUP =
DOCKER =
SINGULARITY =
RUNBENCHMARKS = false
UID_DOMAIN = example.org
TRUST_UID_DOMAIN = true
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
NUM_CPUS = 4
MEMORY = 4096
NEGOTIATOR_INTERVAL = 1
NEGOTIATOR_MIN_INTERVAL = 0
NEGOTIATOR_CYCLE_DELAY = 0
SCHEDD_INTERVAL = 1
SCHEDD_MIN_INTERVAL = 0
UPDATE_INTERVAL = 2
${SETTINGS-}
END
    printf 'ALLOW_%s = 127.0.0.1\n' READ WRITE DAEMON NEGOTIATOR ADMINISTRATOR >>"$CONDOR_CONFIG"
    start condor_master -f
    daemons+=($!)
    await has_slot
}

finish() {
    if [[ $kind == slurm && ! -e $dir/state/clustername ]]; then
        kill ${controller:+"$controller"} "${daemons[@]}"
    elif [[ $kind == slurm ]]; then
        [[ -n $controller ]] || { start slurmctld -D; controller=$!; }
        if await scontrol ping; then
            squeue -a -h -o %A | xargs -r scancel --quiet || true
            await no_jobs || true
        fi
        kill "$controller" "${daemons[@]}"
    else
        kill -QUIT "${daemons[@]}"
    fi
    wait
}

trap finish EXIT
"$kind"
echo ready
while read -r order node; do
    if [[ $order == boot ]]; then
        start_node "$node" -b
        echo ready
        continue
    fi
    if [[ $order != start ]]; then
        kill "$controller"
        wait "$controller" || true
        controller=
    fi
    if [[ $order != stop ]]; then
        start slurmctld -D
        controller=$!
        await scontrol ping
    fi
    echo ready
done
