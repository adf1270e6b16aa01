//! What a Slurm cluster consists of: its settings, partitions and nodes, and what those can really hand out.

use std::collections::BTreeMap;

use intertie_policy::Portions;
use intertie_protocol::{Amount, Name, Span};
use intertie_slurm_syntax::features::{attribute, gpu_attribute};
use intertie_slurm_syntax::hostlist;

use super::text::{Fields, Gres, number};
use crate::system::Found;

/// What a node whose memory Slurm does not know is taken to have for each CPU.
const GUESSED_MEMORY: u64 = 1 << 30;

/// A node in any other state takes no job. One that is powered down is started for its first job.
const USABLE: [&str; 13] = [
    "IDLE",
    "MIXED",
    "ALLOCATED",
    "COMPLETING",
    "PLANNED",
    "RESERVED",
    "MAINTENANCE",
    "CLOUD",
    "DYNAMIC_NORM",
    "DYNAMIC_FUTURE",
    "POWERED_DOWN",
    "POWER_UP",
    "POWERING_UP",
];

/// What `scontrol show config` prints.
#[derive(Default)]
pub(super) struct Settings(BTreeMap<String, String>);

impl Settings {
    pub(super) fn parse(text: &str) -> Self {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect())
    }

    pub(super) fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    fn items(&self, name: &str) -> impl Iterator<Item = &str> {
        self.get(name).split(',').map(str::trim)
    }

    /// Whether the setting is a list that has this item.
    pub(super) fn has(&self, name: &str, item: &str) -> bool {
        self.items(name).any(|one| one.eq_ignore_ascii_case(item))
    }

    pub(super) fn is_at_least(&self, version: (u64, u64)) -> bool {
        let mut parts = self.get("SLURM_VERSION").split('.').map(|part| number(part).unwrap_or(0));
        (parts.next().unwrap_or(0), parts.next().unwrap_or(0)) >= version
    }

    /// Whether this process is root or `SlurmUser`, from whom Slurm hides nothing and whose calls it does not count.
    pub(super) fn is_privileged(&self) -> bool {
        let uid = rustix::process::geteuid().as_raw();
        uid == 0 || self.get("SlurmUser").ends_with(&format!("({uid})"))
    }

    pub(super) fn hides_reservations(&self) -> bool {
        self.has("PrivateData", "reservations") && !self.is_privileged()
    }

    /// The time in which this user earns one call of the controller, if `rl_enable` limits them.
    pub(super) fn time_for_a_call(&self) -> Option<std::time::Duration> {
        let of = |key| self.items("SlurmctldParameters").find_map(|item| number(item.strip_prefix(key)?));
        let (period, rate) = (of("rl_refill_period=").unwrap_or(1), of("rl_refill_rate=").unwrap_or(2));
        let is_limited = self.has("SlurmctldParameters", "rl_enable") && !self.is_privileged();
        is_limited.then(|| std::time::Duration::from_millis(period.saturating_mul(1000) / rate.max(1)))
    }

    /// How far ahead Slurm's backfilling keeps nodes free for a waiting job.
    pub(super) fn backfill_window(&self) -> Span {
        let minutes =
            self.items("SchedulerParameters").find_map(|item| number(item.strip_prefix("bf_window=")?));
        minutes.map_or(Span::days(1), Span::minutes)
    }

    /// Whether `sacct` knows how much CPU time a job has used.
    pub(super) fn accounts_cpu_time(&self) -> bool {
        let gatherer = self.get("JobAcctGatherType");
        self.get("AccountingStorageType").ends_with("/slurmdbd")
            && !["(null)", "jobacct_gather/none"].contains(&gatherer)
    }
}

pub(super) struct Partition {
    pub(super) name: String,
    pub(super) is_default: bool,
    pub(super) is_up: bool,
    /// Whether the admin keeps it for some users.
    pub(super) is_restricted: bool,
    /// Slurm may preempt its jobs for those of a partition with a higher tier, in the way that the mode names.
    pub(super) tier: u64,
    pub(super) preempt_mode: String,
    /// Whether every job gets whole nodes.
    is_exclusive: bool,
    /// The QOS whose limits hold for all its jobs.
    pub(super) qos: Option<String>,
    pub(super) hosts: Vec<String>,
    pub(super) node_counts: std::ops::RangeInclusive<u64>,
    pub(super) longest: Option<Span>,
    cpus_per_node: Option<u64>,
    cpus_per_socket: Option<u64>,
    memory_per_node: Option<u64>,
    memory_per_cpu: Option<u64>,
    /// Its own `SelectTypeParameters`.
    select: Option<String>,
}

impl Partition {
    /// The most memory that a job may have on a node, and for each of its CPUs.
    pub(super) fn most_memory(&self, settings: &Settings) -> (Option<u64>, Option<u64>) {
        let of_cluster = |key| number(settings.get(key)).filter(|size| *size > 0).map(|size| size << 20);
        match (self.memory_per_node, self.memory_per_cpu) {
            (None, None) => (of_cluster("MaxMemPerNode"), of_cluster("MaxMemPerCPU")),
            own => own,
        }
    }

    pub(super) fn parse(line: &str) -> Option<Self> {
        let fields = Fields::of(line);
        let is = |key, value| fields.get(key) == Some(value);
        let is_limited = |key| fields.get(key).is_some_and(|list| list != "ALL");
        let mebibytes = |key| fields.number(key).filter(|size| *size > 0).map(|size| size << 20);
        Some(Self {
            name: fields.get("PartitionName")?.into(),
            is_default: is("Default", "YES"),
            is_up: is("State", "UP"),
            tier: fields.number("PriorityTier").unwrap_or(0),
            preempt_mode: fields.get("PreemptMode").unwrap_or_default().into(),
            is_restricted: ["Hidden", "RootOnly", "ReqResv"].into_iter().any(|key| is(key, "YES"))
                || ["AllowGroups", "AllowAccounts", "AllowQos"].into_iter().any(is_limited),
            is_exclusive: is("OverSubscribe", "EXCLUSIVE")
                || is("Exclusive", "NODE")
                || is("Exclusive", "TOPO"),
            hosts: hostlist::expand(fields.get("Nodes").unwrap_or_default()).unwrap_or_default(),
            qos: fields.get("QoS").filter(|name| *name != "N/A").map(Into::into),
            node_counts: fields.number("MinNodes").unwrap_or(0)
                ..=fields.number("MaxNodes").unwrap_or(u64::MAX),
            longest: fields.get("MaxTime").and_then(|time| time.parse().ok()),
            cpus_per_node: fields.number("MaxCPUsPerNode"),
            cpus_per_socket: fields.number("MaxCPUsPerSocket"),
            memory_per_node: mebibytes("MaxMemPerNode"),
            memory_per_cpu: mebibytes("MaxMemPerCPU"),
            select: fields.get("SelectTypeParameters").filter(|list| *list != "NONE").map(Into::into),
        })
    }
}

/// A node's GPUs of one type. A MIG device counts as a GPU, with its profile as the type.
#[derive(Clone)]
pub(super) struct Gpus {
    pub(super) kind: Option<String>,
    pub(super) count: u64,
    pub(super) used: u64,
}

#[derive(Clone)]
pub(super) struct Node {
    pub(super) host: String,
    pub(super) partitions: Vec<String>,
    states: Vec<String>,
    /// What jobs can have: the CPUs and the memory that are kept for the system are left out.
    pub(super) size: Amount,
    pub(super) is_memory_guessed: bool,
    /// A core has several CPUs where Slurm counts threads.
    pub(super) cpus_per_core: u64,
    sockets: u64,
    pub(super) allocated: Amount,
    pub(super) gpus: Vec<Gpus>,
    pub(super) features: Vec<Name>,
    /// The names of its generic resources, such as `gpu` or `fpga`.
    pub(super) generic: Vec<String>,
    /// The bytes of its temporary disk.
    pub(super) scratch: u64,
    /// The id of the user whose jobs keep those of others off it, as with `--exclusive=user`.
    pub(super) owner: Option<u64>,
}

/// How many GPUs of a kind are shared out through `shard` or `mps`, and so cannot go to a job as a whole.
fn shared_gpus(gpus: &Gres, all: &[Gres], used: &[Gres]) -> u64 {
    let is_share = |one: &&Gres| ["shard", "mps"].contains(&one.name.as_str()) && one.kind == gpus.kind;
    let busy = |share: &Gres| match share.detail.strip_prefix("IDX:") {
        Some("N/A") => 0,
        Some(list) => hostlist::expand(&format!("g[{list}]")).map_or(1, |indices| indices.len() as u64),
        // Newer versions say for each device how many of its shares are in use.
        None if share.detail.contains('/') => {
            share.detail.split(',').filter(|one| number(one) > Some(0)).count() as u64
        }
        None => {
            let in_all: u64 = all.iter().filter(is_share).map(|one| one.count).sum();
            share.count.saturating_mul(gpus.count).div_ceil(in_all.max(1))
        }
    };
    used.iter().filter(is_share).map(busy).sum()
}

impl Node {
    /// From a line of `scontrol --details --oneliner show node`.
    pub(super) fn parse(line: &str, settings: &Settings) -> Option<Self> {
        let fields = Fields::of(line);
        let list =
            |key| fields.get(key).into_iter().flat_map(|list| list.split(',')).filter(|one| !one.is_empty());
        let count = |key| fields.number(key).unwrap_or(0);
        let [all, used] = ["Gres", "GresUsed"].map(|key| Gres::list(fields.get(key).unwrap_or_default()));
        let mut gpus = Vec::<Gpus>::new();
        for one in all.iter().filter(|one| one.name == "gpu") {
            if let Some(earlier) = gpus.iter_mut().find(|earlier| earlier.kind == one.kind) {
                earlier.count += one.count;
                continue;
            }
            let whole = used.iter().filter(|other| other.name == "gpu" && other.kind == one.kind);
            let used = whole.map(|other| other.count).sum::<u64>() + shared_gpus(one, &all, &used);
            gpus.push(Gpus { kind: one.kind.clone(), count: one.count, used });
        }
        let (sockets, cpus) = (count("Sockets").max(1), fields.number("CPUEfctv").unwrap_or(count("CPUTot")));
        // A node that has no `RealMemory` in slurm.conf is shown with one mebibyte.
        let is_memory_guessed = count("RealMemory") <= 1;
        // Slurm keeps memory for the system only where it counts memory.
        let counts_memory = settings.get("SelectTypeParameters").to_ascii_uppercase().contains("MEMORY");
        let memory =
            count("RealMemory").saturating_sub(if counts_memory { count("MemSpecLimit") } else { 0 }) << 20;
        let sum = |of: fn(&Gpus) -> u64| gpus.iter().map(of).sum();
        Some(Self {
            host: fields.get("NodeName")?.into(),
            partitions: list("Partitions").map(Into::into).collect(),
            states: fields.get("State")?.to_ascii_uppercase().split('+').map(Into::into).collect(),
            size: Amount {
                cpus,
                memory: if is_memory_guessed { cpus.saturating_mul(GUESSED_MEMORY) } else { memory },
                gpus: sum(|one| one.count),
            },
            is_memory_guessed,
            cpus_per_core: (count("CPUTot") / (sockets * count("CoresPerSocket")).max(1)).max(1),
            sockets,
            allocated: Amount {
                cpus: count("CPUAlloc"),
                memory: if is_memory_guessed { 0 } else { count("AllocMem") << 20 },
                gpus: sum(|one| one.used.min(one.count)),
            },
            features: list("AvailableFeatures").filter_map(attribute).collect(),
            generic: all.iter().map(|one| one.name.clone()).collect(),
            scratch: count("TmpDisk").saturating_mul(1 << 20),
            owner: fields.get("Owner").and_then(|user| number(user.rsplit_once('(')?.1)),
            gpus,
        })
    }

    fn is(&self, state: &str) -> bool {
        self.states.iter().any(|own| own == state)
    }

    /// Without a partition's name, any will do.
    pub(super) fn is_in(&self, partition: Option<&str>) -> bool {
        partition.is_none_or(|name| self.partitions.iter().any(|own| own == name))
    }

    pub(super) fn is_usable(&self) -> bool {
        let is_booting = |state: &str| state == "NOT_RESPONDING" && self.is("POWERING_UP");
        self.states.iter().all(|state| USABLE.contains(&state.as_str()) || is_booting(state))
    }

    pub(super) fn is_asleep(&self) -> bool {
        self.is("POWERED_DOWN") || self.is("POWERING_UP")
    }

    pub(super) fn is_reserved(&self) -> bool {
        self.is("RESERVED") || self.is("MAINTENANCE")
    }

    pub(super) fn cores(&self) -> u64 {
        self.size.cpus / self.cpus_per_core
    }

    /// Its GPUs that have this attribute.
    pub(super) fn gpus_of(&self, kind: &Name) -> Option<&Gpus> {
        self.gpus.iter().find(|gpus| {
            gpus.kind.as_deref().and_then(gpu_attribute).is_some_and(|own| kind.matches(own.as_str()))
        })
    }

    /// Whether it has several sockets, and a job of this partition gets whole ones.
    pub(super) fn goes_by_socket(&self, partition: &Partition, settings: &Settings) -> bool {
        let select = partition.select.as_deref().unwrap_or(settings.get("SelectTypeParameters"));
        self.sockets > 1 && select.to_ascii_uppercase().contains("CR_SOCKET")
    }

    /// A job of this partition gets a multiple of so many of its CPUs.
    pub(super) fn step_in(&self, partition: &Partition, settings: &Settings) -> u64 {
        let select = partition.select.as_deref().unwrap_or(settings.get("SelectTypeParameters"));
        if partition.is_exclusive || settings.get("SelectType") == "select/linear" {
            self.size.cpus
        } else if select.to_ascii_uppercase().contains("CR_SOCKET") {
            self.size.cpus.div_ceil(self.sockets)
        } else {
            self.cpus_per_core
        }
    }

    /// Each task gets a multiple of so many of its CPUs.
    pub(super) fn task_step(&self, settings: &Settings) -> u64 {
        if settings.has("SelectTypeParameters", "CR_ONE_TASK_PER_CORE") { self.cpus_per_core } else { 1 }
    }

    /// How many of its CPUs the jobs of one partition can have together.
    pub(super) fn cpus_in(&self, partition: &Partition) -> u64 {
        let by_socket = partition.cpus_per_socket.map(|cpus| cpus.saturating_mul(self.sockets));
        let cpus = [partition.cpus_per_node, by_socket].into_iter().flatten().fold(self.size.cpus, u64::min);
        (cpus - cpus % self.cpus_per_core).max(cpus.min(self.cpus_per_core))
    }

    /// What the jobs of one partition can have of it.
    pub(super) fn offered_in(&self, partition: &Partition, settings: &Settings) -> Found {
        let cpus = self.cpus_in(partition);
        let (per_node, per_cpu) = partition.most_memory(settings);
        let limits = [per_node, per_cpu.map(|bytes| bytes.saturating_mul(cpus))];
        let step = self.step_in(partition, settings).min(cpus);
        let named = |gpus: &Gpus| Some((gpu_attribute(gpus.kind.as_ref()?)?, gpus.count));
        let kinds: Vec<_> = self.gpus.iter().filter_map(named).collect();
        let mut attributes: Vec<_> =
            self.features.iter().chain(kinds.iter().map(|kind| &kind.0)).cloned().collect();
        attributes.sort();
        attributes.dedup();
        Found {
            host: self.host.clone(),
            partition: Some(partition.name.clone()),
            size: Amount {
                cpus,
                memory: limits.into_iter().flatten().fold(self.size.memory, u64::min),
                ..self.size
            },
            attributes,
            portions: Portions {
                cpus: step,
                task_cpus: self.task_step(settings),
                mebibytes: 0,
                mebibytes_per_cpu: per_cpu.unwrap_or(0) >> 20,
                gpu_kinds: if self.gpus.len() > 1 { kinds } else { vec![] },
            }
            .attributes(),
            longest: partition.longest,
            is_restricted: partition.is_restricted,
            is_memory_guessed: self.is_memory_guessed,
        }
    }
}

/// Every node in each of its partitions. Those partitions come first that are open to all, and among them the default one.
pub(super) fn offered(nodes: &[Node], partitions: &[Partition], settings: &Settings) -> Vec<Found> {
    let mut partitions: Vec<_> = partitions.iter().collect();
    partitions.sort_by_key(|partition| (partition.is_restricted, !partition.is_default));
    let of = |partition: &Partition| {
        let members = nodes.iter().filter(|node| node.partitions.contains(&partition.name));
        members.map(|node| node.offered_in(partition, settings)).collect::<Vec<_>>()
    };
    partitions.into_iter().flat_map(of).collect()
}
