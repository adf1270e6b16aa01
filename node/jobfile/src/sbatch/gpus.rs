//! The GPUs of one part of a job, and the lists in `--gres` and `--tres-per-task` that may name them.

use intertie_protocol::Name;
use intertie_slurm_syntax::features::gpu_attribute;
use intertie_slurm_syntax::text::quoted;

use super::amounts::{LARGEST_COUNT, count, whole};
use super::component::ComponentOptions;
use super::notes::{Mistake, Notes};
use super::treatment;

#[derive(Default)]
pub(super) struct Gpus {
    pub(super) in_all: Option<u64>,
    pub(super) per_node: Option<u64>,
    pub(super) per_task: Option<u64>,
    /// The attributes of the types that are named.
    pub(super) kinds: Vec<Name>,
}

/// Reads `2`, `a100:2` or `a100`, or a list of those, and gives the sum.
fn sum(list: &str, kinds: &mut Vec<Name>) -> Result<u64, String> {
    list.split(',').try_fold(0, |sum, item| {
        let (kind, number) = match item.rsplit_once([':', '=']) {
            Some(both) => both,
            None if !item.is_empty() && item.bytes().all(|b| b.is_ascii_digit() || b == b'-') => ("", item),
            None => (item, "1"),
        };
        kinds.extend(Some(kind).filter(|kind| !kind.is_empty()).and_then(gpu_attribute));
        Ok((sum + whole(number)?).min(LARGEST_COUNT))
    })
}

/// Each item of a list of resources, as its name and what follows that.
fn resources(given: &ComponentOptions, option: &str) -> Vec<(String, String)> {
    let list = given.text(option).unwrap_or_default().to_ascii_lowercase();
    let items = list.split(',').map(|item| item.trim_start_matches("gres:").trim_start_matches("gres/"));
    let items = items.filter(|item| !["", "none"].contains(item));
    items
        .map(|item| item.split_once([':', '=']).unwrap_or((item, "")))
        .map(|(name, rest)| (name.into(), rest.into()))
        .collect()
}

/// Returns what a list of resources says of `resource`, if the list names it.
fn named(given: &ComponentOptions, option: &str, resource: &str) -> Option<String> {
    let items: Vec<_> = resources(given, option)
        .into_iter()
        .filter(|(name, _)| name == resource)
        .map(|(_, rest)| rest)
        .collect();
    (!items.is_empty()).then(|| items.join(","))
}

/// A task's CPUs or GPUs may be given by an option of their own or within `--tres-per-task`, but not by both.
fn for_each_task(
    given: &ComponentOptions,
    option: &str,
    resource: &str,
    read: impl FnOnce(&str) -> Result<u64, String>,
) -> Result<Option<u64>, Mistake> {
    match named(given, "tres-per-task", resource) {
        Some(amount) if given.prevailing(&[option, "tres-per-task"])? != Some(option) => {
            given.value("tres-per-task", |_| read(&amount))
        }
        _ => given.value(option, read),
    }
}

pub(super) fn cpus_per_task(given: &ComponentOptions) -> Result<Option<u64>, Mistake> {
    for_each_task(given, "cpus-per-task", "cpu", count)
}

impl Gpus {
    pub(super) fn read(
        given: &ComponentOptions,
        sockets: Option<u64>,
        notes: &mut Notes,
    ) -> Result<Self, Mistake> {
        for (option, known) in [("gres", &["gpu"][..]), ("tres-per-task", &["gpu", "cpu"])] {
            for (name, _) in
                resources(given, option).iter().filter(|(name, _)| !known.contains(&name.as_str()))
            {
                let what = format!("{} in --{option}", quoted(name));
                treatment::refuse(given.place(option), &what, "only one cluster counts that resource", notes);
            }
        }
        let mut kinds = Vec::new();
        let by_gres = match named(given, "gres", "gpu") {
            Some(list) => given.value("gres", |_| sum(&list, &mut kinds))?,
            None => None,
        };
        let in_all = given.value("gpus", |list| sum(list, &mut kinds))?;
        let per_node = given.value("gpus-per-node", |list| sum(list, &mut kinds))?;
        let per_socket = given.value("gpus-per-socket", |list| sum(list, &mut kinds))?;
        let per_task = for_each_task(given, "gpus-per-task", "gpu", |list| sum(list, &mut kinds))?;
        if per_socket.is_some() && sockets.is_none() {
            return given.blame(&["gpus-per-socket"], "--gpus-per-socket needs --sockets-per-node");
        }
        let by_socket = per_socket.zip(sockets).map(|(each, sockets)| (each * sockets).min(LARGEST_COUNT));
        Ok(Self { in_all, per_node: per_node.or(by_gres).max(by_socket), per_task, kinds })
    }

    /// The number of nodes that follows if GPUs are counted both in all and for each node.
    pub(super) fn nodes(&self) -> Option<u64> {
        self.in_all
            .zip(self.per_node)
            .filter(|(all, each)| *all > 0 && *each > 0)
            .map(|(all, each)| all.div_ceil(each))
    }

    /// Finds the combinations that contradict each other. Slurm refuses these too.
    pub(super) fn check(&self, given: &ComponentOptions, tasks: u64, nodes: u64) -> Result<(), Mistake> {
        let in_all = self.in_all.filter(|all| *all > 0 && given.has("gpus"));
        let differs =
            |each: Option<u64>, times: u64| in_all.zip(each).is_some_and(|(all, each)| all != each * times);
        if given.has("mem-per-gpu") && self.in_all.or(self.per_node).or(self.per_task).is_none() {
            given.blame(&["mem-per-gpu"], "--mem-per-gpu is given, but the job asks for no GPU")
        } else if in_all.is_some_and(|all| all < nodes) {
            given.blame(&["gpus"], format!("--gpus must give each of the job's {nodes} nodes a GPU"))
        } else if differs(self.per_node, nodes) || differs(self.per_task, tasks) {
            given.blame(&["gpus"], "--gpus is not the sum of the GPUs that the nodes or the tasks ask for")
        } else {
            Ok(())
        }
    }
}
