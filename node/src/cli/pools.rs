//! The pools that `init` writes: a batch system's nodes, grouped by partition and kind.

use std::collections::BTreeSet;

use intertie_backend::Found;
use intertie_protocol::{Card, Name, Size};
use intertie_slurm_syntax::hostlist;

use crate::ganglia::{self, Reading};
use crate::screen::tell;

pub(super) struct NewPool {
    pub(super) name: String,
    pub(super) kind: Found,
    /// None for this machine.
    pub(super) hosts: Vec<String>,
    pub(super) speed: Option<u64>,
}

/// A node that is in several partitions goes to the first, so that it is not counted twice.
pub(super) fn group(nodes: Vec<Found>, readings: &[Reading]) -> Vec<NewPool> {
    let (mut pools, mut seen) = (Vec::<NewPool>::new(), BTreeSet::new());
    for mut node in nodes.into_iter().filter(|node| node.size.cpus > 0 && seen.insert(node.host.clone())) {
        node.attributes.sort();
        node.attributes.dedup();
        node.attributes.truncate(63);
        let place = pools.iter().position(|pool| pool.kind.kind() == node.kind()).unwrap_or(pools.len());
        if place == pools.len() {
            let named = node.partition.as_deref().and_then(intertie_slurm_syntax::features::attribute);
            let stem: String = named.as_ref().map_or("main", Name::as_str).chars().take(56).collect();
            let mut names = [stem.clone()].into_iter().chain((2..).map(|number| format!("{stem}-{number}")));
            let name = names.find(|name| pools.iter().all(|pool| pool.name != *name)).unwrap_or_default();
            pools.push(NewPool { name, kind: node.clone(), hosts: vec![], speed: None });
        }
        pools[place].hosts.push(node.host);
    }
    if pools.len() > Card::MOST_POOLS {
        tell(&format!(
            "warning: the nodes are of {} kinds; only the 64 largest pools are written",
            pools.len()
        ));
        pools.sort_by_key(|pool| std::cmp::Reverse(pool.hosts.len() as u64 * pool.kind.size.cpus));
        pools.truncate(Card::MOST_POOLS);
    }
    for NewPool { name, kind, .. } in &pools {
        if kind.is_restricted {
            tell(&format!(
                "Slurm keeps the partition of the pool {name} for some users, so it is lent only if you set `guests = true`"
            ));
        }
        if kind.is_memory_guessed {
            let size = Size(kind.size.memory);
            tell(&format!(
                "Slurm does not know the memory of the nodes of the pool {name}, so {size} is assumed; correct its `memory`"
            ));
        }
    }
    let find = ganglia::index(readings);
    pools
        .iter_mut()
        .for_each(|pool| pool.speed = pool.hosts.iter().filter_map(|host| find(host)?.speed_mhz).min());
    pools
}

fn exact(bytes: u64) -> String {
    let units = [("G", 30), ("M", 20), ("K", 10)].into_iter();
    let (unit, shift) = { units }.find(|(_, shift)| bytes.trailing_zeros() >= *shift).unwrap_or(("B", 0));
    format!("{}{unit}", bytes >> shift)
}

/// A line of TOML: the value, or else an example as a comment.
pub(super) fn line(key: &str, value: Option<impl Into<toml::Value>>, example: &str) -> String {
    value.map_or(format!("# {key} = {example}"), |value| format!("{key} = {}", value.into()))
}

impl NewPool {
    pub(super) fn toml(&self, isolation: &str, several_nodes: &str) -> String {
        let hosts = line("hosts", Some(hostlist::compress(&self.hosts)).filter(|list| !list.is_empty()), "");
        let partition = self
            .kind
            .partition
            .as_deref()
            .map_or(String::new(), |name| format!("\n{}", line("partition", Some(name), "")));
        let attributes: Vec<_> = self.kind.attributes.iter().map(Name::as_str).collect();
        format!(
            include_str!("../config/pool.toml"),
            name = self.name,
            nodes = match self.hosts.is_empty() {
                true => "# nodes = 1".into(),
                false => format!(
                    "{hosts}{partition}\n# Whether nodes join and leave the pool as they do the cluster.\n# follow = true"
                ),
            },
            guests = match self.kind.is_restricted {
                true =>
                    "# Slurm keeps this partition for some users, so the default is not to lend it.\n# guests = false",
                false => "# guests = true",
            },
            cpus = self.kind.size.cpus,
            memory = exact(self.kind.size.memory),
            gpus = self.kind.size.gpus,
            attributes = line("attributes", Some(attributes).filter(|all| !all.is_empty()), "[]"),
            speed = line(
                "speed",
                self.speed.filter(|speed| (1..=100_000).contains(speed)).map(|speed| speed as i64),
                "1000"
            ),
            longest = line("longest", self.kind.longest.map(|longest| longest.to_string()), "\"7d\""),
            isolation = isolation,
            several_nodes = several_nodes,
        )
    }

    pub(super) fn summary(&self) -> String {
        let size = self.kind.size;
        let node = format!("cpus={},memory={},gpus={}", size.cpus, Size(size.memory), size.gpus);
        if self.hosts.is_empty() { node } else { format!("{}: {} x {node}", self.name, self.hosts.len()) }
    }
}
