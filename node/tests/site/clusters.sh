#!/usr/bin/env bash
# Runs a batch system on loopback with all its state in DIR, until standard input closes.
#   clusters.sh slurm DIR PORT NODES    nodes of 4 CPUs; the last has two pretend GPUs, and its own partition
#   clusters.sh condor DIR PORT         one slot of 4 CPUs; not as root
# With ACCOUNTING set to pairs such as "ada:physics", Slurm also gets those users and accounts,
# with slurmdbd and MariaDB on the ports PORT+6 and PORT+7.
# A line on standard input restarts Slurm's controller ("restart"), or stops or starts it.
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

all_idle() { [[ $(sinfo -h -N -t idle -o %N | sort -u | wc -l) == "$1" ]]; }
no_jobs() { [[ -z $(timeout 2 squeue -h) ]]; }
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
END
    mkdir "$dir/db"
    start mariadbd --no-defaults --datadir="$dir/db" --user=root --skip-grant-tables --bind-address=127.0.0.1 \
        --port=$((port + 7)) --socket="$dir/db.sock" --innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=8M
    daemons+=($!)
    await test -S "$dir/db.sock"
    start slurmdbd -D
    daemons+=($!)
    await sacctmgr -i add cluster "c$port"
    # The controller of Slurm 22.05 can crash if it is told of an account just after its start.
    for pair in $ACCOUNTING; do
        sacctmgr -i add account "${pair#*:}" >&2
        sacctmgr -i add user "${pair%:*}" account="${pair#*:}" >&2
    done 2>>"$dir/daemons.log"
}

slurm() {
    local nodes=$1 node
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
    for ((node = 1; node <= nodes; node++)); do
        local extra=
        ((node < nodes)) || extra="Gres=gpu:a100:2 Features=nvme"
        echo "NodeName=n$node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((port + node)) CPUs=4 RealMemory=4096 $extra"
    done >>"$SLURM_CONF"
    cat >>"$SLURM_CONF" <<END
PartitionName=main Nodes=n[1-$((nodes - 1))] Default=YES MaxTime=2-0
PartitionName=guests Nodes=n[1-$((nodes - 1))]
PartitionName=gpu Nodes=n$nodes
END
    echo "NodeName=n$nodes Name=gpu Type=a100 File=/dev/tty[0-1]" >"$dir/gres.conf"
    echo "CgroupPlugin=cgroup/v1" >"$dir/cgroup.conf"
    [[ -z ${ACCOUNTING-} ]] || accounting
    start slurmctld -D
    controller=$!
    await scontrol ping
    for ((node = 1; node <= nodes; node++)); do
        mkdir "$dir/n$node"
        start slurmd -D -N "n$node"
        daemons+=($!)
    done
    await all_idle "$nodes"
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
END
    printf 'ALLOW_%s = 127.0.0.1\n' READ WRITE DAEMON NEGOTIATOR ADMINISTRATOR >>"$CONDOR_CONFIG"
    start condor_master -f
    daemons+=($!)
    await has_slot
}

finish() {
    if [[ $kind == slurm ]]; then
        [[ -n $controller ]] || { start slurmctld -D; controller=$!; }
        if await scontrol ping; then
            squeue -h -o %A | xargs -r scancel --quiet || true
            await no_jobs || true
        fi
        kill "$controller" "${daemons[@]}"
    else
        kill -QUIT "${daemons[@]}"
    fi
    wait
}

trap finish EXIT
"$kind" "${@:4}"
echo ready
while read -r order; do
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
