#!/usr/bin/env bash
# Runs what Intertie is compared with, tuned, on loopback, with all its state in DIR.
#   peers.sh slurm DIR PORT         one cluster, east
#   peers.sh small_slurm DIR PORT   the same with 2 CPUs in place of 16
#   peers.sh federation DIR PORT    east and west; only west has the cluster feature `far`
#   peers.sh flocking DIR PORT      a pool without slots that flocks to one with; not as root
# It then runs each line of standard input as a user at the first, and answers with its output and `status N`.
set -euo pipefail
PATH=$PATH:/usr/sbin
kind=$1 dir=$2 port=$3 cpus=16
daemons=()
cd "$dir"

start() {
    "$@" </dev/null >>daemons.log 2>&1 &
    daemons=($! "${daemons[@]}")
}

await() {
    local end=$((SECONDS + 300))
    while ((SECONDS < end)); do "$@" >/dev/null 2>&1 && return; sleep 0.05; done
    tail -n 20 daemons.log >&2
    return 1
}

says() { [[ -n $("$@") ]]; }
is_silent() { local said && said=$("$@") && [[ -z $said ]]; }
listens() { : <"/dev/tcp/127.0.0.1/$1"; }
is_federated() { scontrol show federation | grep 'Send/Recv:Yes/Yes.*Synced:Yes'; }

munge() {
    mkdir munge
    mungekey --create --keyfile=munge.key
    start munged --foreground --force --socket="$dir/munge/socket" --key-file="$dir/munge.key" \
        --pid-file="$dir/munge.pid" --seed-file="$dir/munge.seed"
    await test -S munge/socket
}

# cluster NAME PORT [SETTING...]
cluster() {
    mkdir "$1" "$1/state" "$1/node"
    export SLURM_CONF=$dir/$1/slurm.conf
    printf '%s\n' "ClusterName=$1" "SlurmctldHost=$(hostname -s)(127.0.0.1)" "SlurmctldPort=$2" \
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny "AuthInfo=socket=$dir/munge/socket" SlurmUser=root \
        "StateSaveLocation=$dir/$1/state" "SlurmdSpoolDir=$dir/$1/node" "SlurmctldPidFile=$dir/$1/controller.pid" \
        "SlurmdPidFile=$dir/$1/node.pid" SlurmdParameters=config_overrides ProctrackType=proctrack/linuxproc \
        SelectType=select/cons_tres SelectTypeParameters=CR_Core ReturnToService=2 MailProg=/bin/true \
        SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1,default_queue_depth=1000 \
        "NodeName=$1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$(($2 + 1)) CoresPerSocket=$cpus RealMemory=16384" \
        "PartitionName=main Nodes=$1 Default=YES" "${@:3}" >"$SLURM_CONF"
    echo CgroupPlugin=cgroup/v1 >"$1/cgroup.conf"
    start slurmctld -D
    await scontrol ping
    start slurmd -D -N "$1"
    await says sinfo --local --noheader --states=idle --Node
}

slurm() {
    munge
    cluster east "$port"
}

small_slurm() {
    cpus=2
    slurm
}

federation() {
    local password=$SRANDOM$SRANDOM database=$((port + 4)) accounts=$((port + 5))
    munge
    install -m 600 /dev/stdin grant.sql <<<"GRANT ALL ON *.* TO slurm@'127.0.0.1' IDENTIFIED BY '$password';"
    printf '%s\n' "AuthInfo=socket=$dir/munge/socket" AuthType=auth/munge DbdHost=localhost "DbdPort=$accounts" \
        CommunicationParameters=NoInAddrAny SlurmUser=root "PidFile=$dir/accounts.pid" StorageType=accounting_storage/mysql \
        StorageHost=127.0.0.1 "StoragePort=$database" StorageUser=slurm "StoragePass=$password" |
        install -m 600 /dev/stdin slurmdbd.conf
    local storage=(--no-defaults --datadir="$dir/database" --user=root --skip-name-resolve)
    mariadb-install-db "${storage[@]}" --skip-test-db >>daemons.log 2>&1
    start mariadbd "${storage[@]}" --bind-address=127.0.0.1 --port="$database" --socket="$dir/database.sock" \
        --init-file="$dir/grant.sql" --innodb-lock-wait-timeout=900
    await listens "$database"
    SLURM_CONF=$dir/slurm.conf start slurmdbd -D
    await listens "$accounts"
    local shared=(AccountingStorageType=accounting_storage/slurmdbd AccountingStorageHost=127.0.0.1
        "AccountingStoragePort=$accounts" "AccountingStoragePass=$dir/munge/socket")
    cluster west $((port + 2)) "${shared[@]}"
    cluster east "$port" "${shared[@]}"
    sacctmgr --immediate add federation both clusters=east,west
    sacctmgr --immediate modify cluster west set features=far
    # The controllers call each other for the first job.
    sbatch --output=/dev/null --wrap true
    await is_federated
    await is_silent squeue --federation --noheader
}

# pool NAME PORT SETTING...
pool() {
    mkdir -p "$1"/{log,spool,execute,run}
    export CONDOR_CONFIG=$dir/$1/condor_config
    printf '%s\n' RELEASE_DIR=/usr LIBEXEC=/usr/libexec/condor "LOCAL_DIR=$dir/$1" {RUN,LOCK,SEC_PASSWORD_DIRECTORY}"=$dir/$1/run" \
        "COLLECTOR_HOST=127.0.0.1:$2" "SHARED_PORT_PORT=$2" NETWORK_INTERFACE=127.0.0.1 \
        {BIND_ALL_INTERFACES,ENABLE_IPV6,RUNBENCHMARKS}=false CONDOR_DEVELOPERS{,_COLLECTOR}=NONE MAIL=/bin/true \
        {BASE_CGROUP,DOCKER,SINGULARITY}= {UID,FILESYSTEM}_DOMAIN=example.org TRUST_UID_DOMAIN=true \
        SEC_{DEFAULT,CLIENT}_AUTHENTICATION_METHODS=FS ALLOW_{READ,WRITE,DAEMON,NEGOTIATOR,ADMINISTRATOR}=127.0.0.1 \
        {NEGOTIATOR,SCHEDD}_INTERVAL=1 {NEGOTIATOR_MIN_INTERVAL,NEGOTIATOR_CYCLE_DELAY,SCHEDD_MIN_INTERVAL}=0 \
        "${@:3}" >"$CONDOR_CONFIG"
    start condor_master -f
}

flocking() {
    pool west $((port + 1)) "DAEMON_LIST=MASTER COLLECTOR NEGOTIATOR STARTD" FLOCK_FROM=127.0.0.1 "NUM_CPUS=$cpus" MEMORY=16384
    await says condor_status -af Name
    # Without slots of its own it rejects no job, and would never begin to flock.
    pool east "$port" "DAEMON_LIST=MASTER COLLECTOR NEGOTIATOR SCHEDD" "FLOCK_TO=127.0.0.1:$((port + 1))" MIN_FLOCK_LEVEL=1
    await says condor_status -schedd -af Name
}

finish() {
    local daemon signal=TERM
    [[ $kind != flocking ]] || signal=QUIT
    set +e
    for daemon in "${daemons[@]}"; do kill -s "$signal" "$daemon" && wait "$daemon"; done 2>/dev/null
}

trap finish EXIT
"$kind" >>daemons.log
echo "status 0"
while read -r line; do
    if eval "$line" </dev/null 2>&1; then echo "status 0"; else echo "status $?"; fi
done
