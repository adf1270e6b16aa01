//! How many tasks one part of a job has, and the fewest nodes that hold them.

use super::amounts::{LARGEST_COUNT, count};
use super::component::ComponentOptions;
use super::gpus::Gpus;
use super::nodes::{self, Counts};
use super::notes::{EVERY_WAY, Mistake, Notes};

pub(super) struct Tasks {
    pub(super) count: u64,
    /// Whether the options give or imply the count. Otherwise each node has one task.
    pub(super) is_asked: bool,
    /// The numbers of nodes that the options allow, if they name any.
    pub(super) allowed: Option<Counts>,
    /// The fewest nodes that are allowed and hold the tasks.
    pub(super) least: u64,
    /// Whether what each node has settles the number of nodes.
    pub(super) is_fixed: bool,
}

impl Tasks {
    /// With `--ntasks-per-gpu`, this also raises the GPUs to as many as the tasks need.
    pub(super) fn read(
        given: &ComponentOptions,
        gpus: &mut Gpus,
        layout: [Option<u64>; 3],
        notes: &mut Notes,
    ) -> Result<Self, Mistake> {
        let (named, on_node) = (given.value("ntasks", count)?, given.value("ntasks-per-node", count)?);
        let allowed = allowed_nodes(given, named, notes)?;
        let fewest = allowed.as_ref().map_or(1, Counts::least);
        let on_gpu = tasks_per_gpu(given)?;
        let all_gpus = gpus.in_all.max(gpus.per_node.map(|each| each * fewest));
        let by_gpu = on_gpu.zip(all_gpus).map(|(each, all)| each.saturating_mul(all));
        let by_share = gpus.in_all.zip(gpus.per_task).and_then(|(all, each)| all.checked_div(each));
        // With a fixed number of nodes, sbatch makes one task for each thread of the layout that is asked for.
        let is_exact =
            allowed.as_ref().map_or(given.has("extra-node-info"), |allowed| allowed.most() == fewest);
        let by_layout = layout.into_iter().flatten().reduce(u64::saturating_mul).filter(|_| is_exact);
        let by_node =
            on_node.or(by_layout).map(|each| each.saturating_mul(gpus.nodes().unwrap_or(1).max(fewest)));
        let asked = named.or(by_node).or(by_share).max(by_gpu).filter(|tasks| *tasks > 0);
        let count = asked.unwrap_or(gpus.nodes().unwrap_or(1).max(fewest)).min(LARGEST_COUNT);
        if let Some(each) = on_gpu {
            if !count.is_multiple_of(each) {
                return given
                    .blame(&["ntasks", "ntasks-per-gpu"], "--ntasks must be a multiple of --ntasks-per-gpu");
            }
            gpus.in_all = gpus.in_all.max(Some(count / each));
        }
        let needed = on_node.map(|each| count.div_ceil(each)).max(gpus.nodes());
        let least = match &allowed {
            Some(allowed) => allowed.within(needed.unwrap_or(1), count).next(),
            None => Some(needed.unwrap_or(1)).filter(|nodes| *nodes <= count),
        };
        let Some(least) = least else {
            let cause = match (needed, &allowed) {
                (Some(needed), Some(allowed)) if needed > allowed.most() => {
                    format!(
                        "by what each node has, {count} tasks need {needed} nodes, and --nodes allows {}",
                        allowed.most()
                    )
                }
                _ => format!("{count} tasks are too few for the nodes that the job asks for"),
            };
            return given.blame(&["nodes", "ntasks", "gpus"], cause);
        };
        Ok(Self { count, is_asked: asked.is_some(), allowed, least, is_fixed: needed.is_some() })
    }
}

fn allowed_nodes(
    given: &ComponentOptions,
    tasks: Option<u64>,
    notes: &mut Notes,
) -> Result<Option<Counts>, Mistake> {
    let listed = || given.text("nodelist").and_then(nodes::in_list).map(Counts::at_least);
    match (given.value("nodes", Counts::read)?.or_else(listed), tasks) {
        (Some(allowed), Some(tasks)) if tasks < allowed.least() && !allowed.has_gaps() => {
            let text = format!(
                "{tasks} tasks cannot fill {} nodes, so the job gets {tasks}, as from sbatch",
                allowed.least()
            );
            notes.warn(given.place("nodes"), EVERY_WAY, &text);
            Ok(Some(Counts::exactly(tasks as u32)))
        }
        (allowed, _) => Ok(allowed),
    }
}

fn tasks_per_gpu(given: &ComponentOptions) -> Result<Option<u64>, Mistake> {
    for other in ["gpus-per-task", "gpus-per-socket", "ntasks-per-node", "tres-per-task"] {
        if given.has("ntasks-per-gpu") && given.has(other) {
            return given.blame(
                &["ntasks-per-gpu", other],
                format!("--ntasks-per-gpu and --{other} exclude each other; keep one"),
            );
        }
    }
    given.value("ntasks-per-gpu", count)
}
