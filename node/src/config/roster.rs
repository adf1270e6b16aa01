//! How the pools follow a batch system's nodes.
//!
//! `site.toml` lists the nodes that a pool begins with, and the most that it may use of each. The roster is what the daemon
//! has learnt since: which nodes have joined or gone, and what they really offer. It is kept in a file, so that every node
//! has the same place in its pool after a restart, even while the batch system does not answer.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use intertie_backend::Found;
use intertie_protocol::{Card, Name, Pool, Size};
use serde::{Deserialize, Serialize};

use super::{Config, Names, PoolConfig, Typed, unwritten};

const FILE: &str = "nodes.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Roster {
    /// Every node that has been in a partition. Only a node that is new there can join a pool.
    seen: BTreeSet<(Option<String>, String)>,
    /// In the order of their arrival.
    joined: Vec<Joined>,
    /// The nodes that `site.toml` lists, and that the cluster has given up.
    gone: BTreeSet<String>,
    /// By pool: the largest of its nodes.
    kinds: BTreeMap<Name, Found>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Joined {
    host: String,
    pool: Name,
    /// The pool of `site.toml` whose settings it has. A node of a new kind makes a pool of its own.
    like: Name,
}

/// A pool with its present nodes.
struct Lineup<'a> {
    name: Name,
    like: &'a PoolConfig,
    hosts: Vec<String>,
}

/// By host, what it offers in each of its partitions.
pub(crate) struct Nodes<'a>(pub(crate) BTreeMap<&'a String, Vec<&'a Found>>);

impl<'a> Nodes<'a> {
    pub(crate) fn of(found: &'a [Found]) -> Self {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        found.iter().for_each(|node| nodes.entry(&node.host).or_default().push(node));
        Self(nodes)
    }

    /// What the host offers in the pool's partition.
    pub(crate) fn find(&self, pool: &PoolConfig, host: &String) -> Option<&'a Found> {
        self.0
            .get(host)?
            .iter()
            .copied()
            .find(|node| pool.partition().is_none() || pool.partition() == node.partition)
    }
}

impl Roster {
    pub(crate) fn read(site: &Path) -> Result<Self> {
        let path = site.join(FILE);
        let read = || match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => anyhow::Ok(Self::default()),
            bytes => Ok(serde_json::from_slice(&bytes?)?),
        };
        read().with_context(|| {
            format!(
                "cannot read {}; without it the pools have the nodes that site.toml lists",
                path.display()
            )
        })
    }

    pub(crate) fn write(&self, site: &Path) -> Result<()> {
        let path = site.join(FILE);
        intertie_host::files::replace(&path, &serde_json::to_vec(self)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    fn lineups<'a>(&self, written: &'a [PoolConfig]) -> Vec<Lineup<'a>> {
        let listed = |like: &'a PoolConfig| {
            let hosts =
                like.listed_hosts().iter().filter(|host| !self.gone.contains(*host)).cloned().collect();
            Lineup { name: like.name().clone(), like, hosts }
        };
        let mut all: Vec<_> = written.iter().map(listed).collect();
        for Joined { host, pool, like } in &self.joined {
            match all.iter_mut().find(|one| one.name == *pool) {
                Some(lineup) => lineup.hosts.push(host.clone()),
                None => all.extend(written.iter().find(|one| one.name() == like).map(|like| Lineup {
                    name: pool.clone(),
                    like,
                    hosts: vec![host.clone()],
                })),
            }
        }
        all
    }

    /// Drops what an edit of `site.toml` has overtaken.
    fn obey(&mut self, written: &[PoolConfig]) {
        let listed: BTreeSet<_> = written.iter().flat_map(PoolConfig::listed_hosts).collect();
        let by_name = |name: &Name| written.iter().find(|pool| pool.name().matches(name.as_str()));
        self.joined.retain(|Joined { host, pool, like }| {
            by_name(like).is_some_and(|written| written.follows() && written.name() == like)
                && (pool == like || by_name(pool).is_none())
                && listed.contains(host) == self.gone.contains(host)
        });
        let following: BTreeSet<_> =
            written.iter().filter(|pool| pool.follows()).flat_map(PoolConfig::listed_hosts).collect();
        self.gone.retain(|host| following.contains(host));
        self.joined.retain(|one| !listed.contains(&one.host) || self.gone.contains(&one.host));
        while self.lineups(written).len() > Card::MOST_POOLS {
            self.joined.pop();
        }
        for (pool, lineup) in written.iter().zip(self.lineups(written)) {
            if lineup.hosts.is_empty() {
                self.gone.retain(|host| !pool.listed_hosts().contains(host));
            }
        }
    }

    /// The roster for these pools and the nodes that the batch system has now. Without any nodes nothing is learnt. When a
    /// node leaves a pool, those after it move up, which `may_renumber` must allow.
    pub(crate) fn following(&self, written: &[PoolConfig], found: &[Found], may_renumber: bool) -> Self {
        let (mut roster, nodes) = (self.clone(), Nodes::of(found));
        roster.obey(written);
        if may_renumber && !found.is_empty() {
            roster.let_go(written, &nodes);
        }
        roster.measure(written, &nodes);
        roster.take_in(written, found, &nodes);
        roster.measure(written, &nodes);
        roster
    }

    /// A pool keeps its nodes if all are missing, and a name that the cluster has never had. `status` then shows them.
    fn let_go(&mut self, written: &[PoolConfig], nodes: &Nodes) {
        let ever: BTreeSet<_> = self.seen.iter().map(|(_, host)| host.clone()).collect();
        for Lineup { name, like, hosts } in self.lineups(written).into_iter().filter(|one| one.like.follows())
        {
            let missing: BTreeSet<_> = hosts
                .iter()
                .filter(|host| nodes.find(like, host).is_none() && ever.contains(*host))
                .collect();
            if missing.len() < hosts.len() || name != *like.name() {
                self.joined.retain(|one| !missing.contains(&one.host));
                self.gone.extend(like.listed_hosts().iter().filter(|host| missing.contains(host)).cloned());
                self.seen.retain(|(_, host)| !missing.contains(host));
            }
        }
    }

    fn measure(&mut self, written: &[PoolConfig], nodes: &Nodes) {
        let earlier = std::mem::take(&mut self.kinds);
        for Lineup { name, like, hosts } in self.lineups(written) {
            let present = hosts.iter().filter_map(|host| nodes.find(like, host));
            let largest = present.rev().max_by_key(|node| node.size).or(earlier.get(&name));
            self.kinds.extend(largest.map(|node| (name, node.clone())));
        }
    }

    /// A new node joins only a partition of which the admin has left no node out.
    fn take_in(&mut self, written: &[PoolConfig], found: &[Found], nodes: &Nodes) {
        let mut placed: BTreeSet<_> = self.lineups(written).into_iter().flat_map(|one| one.hosts).collect();
        let is_first_look = self.seen.is_empty();
        let (old, new): (Vec<_>, Vec<_>) =
            found.iter().partition(|node| self.seen.contains(&(node.partition.clone(), node.host.clone())));
        let is_left_out = |node: &&&Found| node.size.cpus > 0 && !placed.contains(&node.host);
        let closed: BTreeSet<_> = old.iter().filter(is_left_out).map(|node| &node.partition).collect();
        for node in new {
            self.seen.insert((node.partition.clone(), node.host.clone()));
            let is_back_in = |pool: &&PoolConfig| pool.listed_hosts().contains(&node.host);
            let place = match written.iter().filter(|_| self.gone.contains(&node.host)).find(is_back_in) {
                _ if placed.contains(&node.host) || node.size.cpus == 0 || is_first_look => None,
                Some(pool) => {
                    nodes.find(pool, &node.host).map(|_| (pool.name().clone(), pool.name().clone()))
                }
                None if closed.contains(&node.partition) => None,
                None => self.place_for(node, written),
            };
            if let Some((pool, like)) = place {
                placed.insert(node.host.clone());
                self.kinds.entry(pool.clone()).or_insert_with(|| node.clone());
                self.joined.push(Joined { host: node.host.clone(), pool, like });
            }
        }
    }

    /// The pool that a new node joins, and the one whose settings that has.
    fn place_for(&self, node: &Found, written: &[PoolConfig]) -> Option<(Name, Name)> {
        let all = self.lineups(written);
        let near = all.iter().filter(|one| one.like.partition() == node.partition);
        let is_alike =
            |one: &&Lineup| self.kinds.get(&one.name).is_some_and(|kind| kind.kind() == node.kind());
        if let Some(alike) = near.clone().find(is_alike) {
            let has_room = alike.like.follows() && alike.hosts.len() < Pool::MOST_NODES as usize;
            return has_room.then(|| (alike.name.clone(), alike.like.name().clone()));
        }
        // A node of an unknown kind may be just what the admin withholds, so it takes after the strictest pool.
        let may_grow = near.clone().all(|one| one.like.follows()) && all.len() < Card::MOST_POOLS;
        let like = near.min_by_key(|one| one.like.guests != Some(false)).filter(|_| may_grow)?.like.name();
        let stem: String = like.as_str().chars().take(56).collect();
        let free = (2..)
            .map(|number| format!("{stem}-{number}"))
            .find(|name| all.iter().all(|one| !one.name.matches(name)))?;
        Some((free.parse().ok()?, like.clone()))
    }

    fn pool(&self, Lineup { name, like, hosts }: Lineup) -> PoolConfig {
        let mut pool = like.clone();
        pool.hosts = like.hosts.as_ref().map(|_| unwritten(Typed(Names(hosts))));
        let Some(kind) = self.kinds.get(&name) else { return pool };
        let mut size = like.node().zip(kind.size, u64::min);
        if name != *like.name() {
            // What the admin holds back of the other nodes stays the most for these too.
            let usual = self.kinds.get(like.name()).map_or(like.node(), |kind| kind.size);
            let most = like.node().zip(usual, |used, all| if used < all { used } else { u64::MAX });
            size = kind.size.zip(most, u64::min);
            pool.attributes = kind.attributes.iter().map(|name| unwritten(Typed(name.clone()))).collect();
        }
        if kind.is_memory_guessed {
            // Slurm's placeholder of one mebibyte may have been written into `site.toml`.
            size.memory =
                Some(like.node().memory).filter(|bytes| *bytes > 1 << 20).unwrap_or(kind.size.memory);
        }
        pool.name = unwritten(Typed(name));
        pool.cpus = unwritten(size.cpus.max(1));
        (pool.memory, pool.gpus) =
            (unwritten(Typed(Size(size.memory.max(1 << 20)))), Some(unwritten(size.gpus)));
        pool.longest = Some(Typed(kind.longest.map_or(like.longest(), |most| most.min(like.longest()))));
        (pool.portions, pool.is_restricted) = (kind.portions.clone(), kind.is_restricted);
        pool
    }

    /// The config with the pools as they are now. A rule that names a pool also covers those that have its settings.
    pub(crate) fn apply(&self, written: &Config) -> Config {
        let (mut config, lineups) = (written.clone(), self.lineups(&written.pools));
        for named in config.vos.iter_mut().filter_map(|vo| vo.pools.as_mut()) {
            let is_covered =
                |one: &&Lineup| named.iter().any(|name| name.get_ref().0.matches(one.like.name().as_str()));
            let more = lineups[written.pools.len()..]
                .iter()
                .filter(is_covered)
                .map(|one| unwritten(Typed(one.name.clone())));
            named.extend(more.collect::<Vec<_>>());
        }
        config.pools = lineups.into_iter().map(|lineup| self.pool(lineup)).collect();
        config
    }
}
