//! What the daemon has last seen of its cluster. What changes seldom is asked for seldom.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Slurm;
use super::cluster::{Node, Partition, Settings};
use super::limits::Accounting;
use super::reservations::{self, Reservation};
use super::text::table;

const SETTINGS_LAST: Duration = Duration::from_secs(120);
const PARTITIONS_LAST: Duration = Duration::from_secs(15);
/// Slurm 22.05 shows a cloud node that is powered down only when it is asked for that node alone. One look at the cluster
/// asks for so many of them.
const MOST_ASKED_ALONE: usize = 16;

/// The cluster at one moment, without its jobs.
pub(super) struct View {
    pub(super) settings: Arc<Settings>,
    pub(super) partitions: Arc<Vec<Partition>>,
    pub(super) nodes: Vec<Node>,
    pub(super) reservations: Vec<Reservation>,
}

impl View {
    /// The partition of that name, or with `None` the default one.
    pub(super) fn partition(&self, name: Option<&str>) -> Option<&Partition> {
        self.partitions.iter().find(|one| name.map_or(one.is_default, |name| one.name == name))
    }

    pub(super) fn by_host(&self) -> BTreeMap<&str, &Node> {
        self.nodes.iter().map(|node| (node.host.as_str(), node)).collect()
    }

    /// Whether all of the partition's nodes could be had. Only then is a job that Slurm finds no nodes for too large for good.
    pub(super) fn is_whole(&self, partition: &Partition) -> bool {
        let mut members = self.nodes.iter().filter(|node| node.partitions.contains(&partition.name));
        let is_free = |node: &Node| {
            node.is_usable() && !self.reservations.iter().any(|one| one.hosts.contains(&node.host))
        };
        !self.settings.hides_reservations() && members.all(is_free)
    }
}

#[derive(Default)]
pub(super) struct Memory(Mutex<Remembered>);

#[derive(Default)]
struct Remembered {
    settings: Option<(Instant, Arc<Settings>)>,
    accounting: Option<(Instant, Arc<Accounting>)>,
    partitions: Option<(Instant, Arc<Vec<Partition>>)>,
    /// The nodes that Slurm leaves out of its lists, as it has described them alone. Some it does not describe at all.
    unlisted: BTreeMap<String, Option<Node>>,
    view: Option<Arc<View>>,
}

fn if_younger<T: Clone>(kept: &Option<(Instant, T)>, age: Duration) -> Option<T> {
    kept.as_ref().filter(|(since, _)| since.elapsed() < age).map(|(_, value)| value.clone())
}

impl Slurm {
    fn remembered(&self) -> MutexGuard<'_, Remembered> {
        self.memory.0.lock().expect("a panic ends the process")
    }

    pub(super) fn show(&self, what: &str) -> Result<String> {
        self.run(&["scontrol", "--local", "--all", "--details", "--oneliner", "show", what])
    }

    pub(super) fn settings(&self) -> Result<Arc<Settings>> {
        if let Some(settings) = if_younger(&self.remembered().settings, SETTINGS_LAST) {
            return Ok(settings);
        }
        let settings = Arc::new(Settings::parse(&self.run(&["scontrol", "show", "config"])?));
        self.remembered().settings = Some((Instant::now(), settings.clone()));
        Ok(settings)
    }

    /// The limits of the accounting, if Slurm enforces them.
    pub(super) fn accounting(&self, settings: &Settings) -> Arc<Accounting> {
        if !settings.has("AccountingStorageEnforce", "limits") {
            return Arc::default();
        }
        if let Some(accounting) = if_younger(&self.remembered().accounting, SETTINGS_LAST) {
            return accounting;
        }
        let accounting = Arc::new(Accounting::read(self, settings.get("ClusterName")));
        self.remembered().accounting = Some((Instant::now(), accounting.clone()));
        accounting
    }

    fn partitions(&self, nodes: &[Node]) -> Result<Arc<Vec<Partition>>> {
        let knows_all = |known: &Arc<Vec<Partition>>| {
            nodes
                .iter()
                .flat_map(|node| &node.partitions)
                .all(|name| known.iter().any(|one| one.name == *name))
        };
        if let Some(partitions) = if_younger(&self.remembered().partitions, PARTITIONS_LAST).filter(knows_all)
        {
            return Ok(partitions);
        }
        let partitions = Arc::new(self.show("partition")?.lines().filter_map(Partition::parse).collect());
        self.remembered().partitions = Some((Instant::now(), Arc::clone(&partitions)));
        Ok(partitions)
    }

    fn ask_alone(&self, host: &str) -> Result<Option<Node>> {
        let settings = self.settings()?;
        let fields = ["StateComplete", "CPUs", "Sockets", "Cores", "Memory", "Gres", "Features"];
        let rows = table(&self.manner.tools, None, &["sinfo", "--Node", &format!("--nodes={host}")], fields)?;
        Ok(rows.first().and_then(|[state, cpus, sockets, cores, memory, gres, features]| {
            let line = format!(
                "NodeName={host} State={state} CPUTot={cpus} Sockets={sockets} CoresPerSocket={cores} \
                 RealMemory={memory} Gres={gres} AvailableFeatures={features}"
            );
            Node::parse(&line, &settings)
        }))
    }

    fn unlisted(&self, listed: &[Node], partitions: &[Partition]) -> Result<Vec<Node>> {
        let listed: BTreeSet<_> = listed.iter().map(|node| &node.host).collect();
        let mut missing = BTreeMap::<_, Vec<_>>::new();
        for partition in partitions {
            for host in partition.hosts.iter().filter(|host| !listed.contains(host)) {
                missing.entry(host).or_default().push(partition.name.clone());
            }
        }
        let mut known = std::mem::take(&mut self.remembered().unlisted);
        known.retain(|host, _| missing.contains_key(host));
        let new: Vec<_> =
            missing.keys().filter(|host| !known.contains_key(**host)).take(MOST_ASKED_ALONE).collect();
        let asked = new
            .into_iter()
            .try_for_each(|host| self.ask_alone(host).map(|node| drop(known.insert((*host).clone(), node))));
        let placed = |node: &Node| {
            let mut node = node.clone();
            node.partitions = missing[&node.host].clone();
            node
        };
        let nodes = known.values().flatten().map(placed).collect();
        self.remembered().unlisted = known;
        asked.map(|()| nodes)
    }

    /// Asks the controller afresh.
    pub(super) fn look(&self) -> Result<Arc<View>> {
        let (listed, settings) = (self.show("node")?, self.settings()?);
        let mut nodes: Vec<_> = listed.lines().filter_map(|line| Node::parse(line, &settings)).collect();
        let partitions = self.partitions(&nodes)?;
        if !settings.is_at_least((23, 2)) {
            nodes.extend(self.unlisted(&nodes, &partitions)?);
        }
        let view = Arc::new(View { settings, partitions, nodes, reservations: reservations::list(self)? });
        self.remembered().view = Some(view.clone());
        Ok(view)
    }

    /// The cluster as the last survey has found it.
    pub(super) fn view(&self) -> Result<Arc<View>> {
        let last = self.remembered().view.clone();
        last.map_or_else(|| self.look(), Ok)
    }
}
