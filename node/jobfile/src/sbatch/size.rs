//! The nodes, tasks, CPUs, memory and GPUs of one part of a script.

use intertie_api_types::component::{Component, Model};
use intertie_slurm_syntax::constraint;

use super::amounts::{self, LARGEST_COUNT, count, memory};
use super::component::ComponentOptions;
use super::gpus::{self, Gpus};
use super::notes::{Mistake, Notes, Place, WITHOUT_SLURM};
use super::tasks::Tasks;
use super::treatment;
use crate::{Described, require};

/// Adds the part to the job. `flag_gpus` replaces every count of GPUs in the options.
pub(super) fn read(
    given: &ComponentOptions,
    flag_gpus: Option<u64>,
    job: &mut Described,
    notes: &mut Notes,
) -> Result<(), Mistake> {
    let layout = layout(given)?;
    let mut gpus = Gpus::read(given, layout[0], notes)?;
    if let Err(mistake) = conditions(given, &gpus, job) {
        notes.leave_to_slurm(mistake);
    }
    if let Some(all) = flag_gpus {
        gpus = Gpus { in_all: Some(all.min(LARGEST_COUNT)), ..Gpus::default() };
    }
    let Tasks { count: tasks, is_asked, allowed, least, is_fixed } =
        Tasks::read(given, &mut gpus, layout, notes)?;
    let in_all = gpus.in_all.max(gpus.per_task.map(|each| each * tasks));
    let all_gpus = in_all.max(gpus.per_node.map(|each| each * least));
    if flag_gpus.is_none()
        && let Err(mistake) = gpus.check(given, tasks, least)
    {
        notes.leave_to_slurm(mistake);
    }
    let by_gpu =
        given.value("cpus-per-gpu", count)?.zip(all_gpus).map(|(each, all)| each.saturating_mul(all));
    let by_gpu = by_gpu.map(|cpus| cpus.div_ceil(tasks).clamp(1, LARGEST_COUNT));
    let per_task = match given.prevailing(&["cpus-per-task", "cpus-per-gpu"])? {
        Some("cpus-per-gpu") if given.has("cpus-per-task") => by_gpu,
        _ => gpus::cpus_per_task(given)?.or(by_gpu),
    };
    let is_overcommitted = given.has("overcommit");
    let cpus = per_task.unwrap_or(1) * if is_overcommitted { least } else { tasks };
    let (most, even) = match &allowed {
        _ if is_fixed || is_overcommitted => (least, false),
        Some(allowed) => allowed.widest(least, tasks.min(allowed.most()), cpus),
        None => (tasks, false),
    };
    if allowed
        .as_ref()
        .is_some_and(|allowed| allowed.has_gaps() && allowed.within(most + 1, tasks).next().is_some())
    {
        let text = format!(
            "of the counts that --nodes lists, the job gets one up to {most}; list only larger ones if it needs more"
        );
        notes.warn(given.place("nodes"), WITHOUT_SLURM, &text);
    }

    let form = given.prevailing(&["mem", "mem-per-cpu", "mem-per-gpu"])?;
    let bytes = |name| if form == Some(name) { given.value(name, memory) } else { Ok(None) };
    let (node_memory, per_cpu, per_gpu) = (bytes("mem")?, bytes("mem-per-cpu")?, bytes("mem-per-gpu")?);
    job.env.extend(per_cpu.map(|bytes| ("SLURM_MEM_PER_CPU".into(), (bytes >> 20).to_string())));
    let on_node = given.value("ntasks-per-node", count)?;
    job.env.extend(on_node.map(|each| ("SLURM_NTASKS_PER_NODE".into(), each.to_string())));
    job.parts.push(Component {
        at: None,
        cpus: (is_asked || per_task.is_some()).then_some(cpus),
        cpus_per_task: Some(per_task.unwrap_or(1)),
        nodes: (allowed.is_some() || least > 1).then_some(least as u32),
        most_nodes: Some(most as u32),
        memory_bytes: per_gpu
            .zip(all_gpus)
            .map(|(each, all)| each.saturating_mul(all))
            .filter(|bytes| *bytes > 0),
        cpu_memory_bytes: per_cpu.filter(|bytes| *bytes > 0),
        node_memory_bytes: node_memory.filter(|bytes| *bytes > 0),
        all_memory: node_memory.or(per_cpu) == Some(0),
        gpus: in_all,
        node_gpus: gpus.per_node,
        node_cpus: given.value("mincpus", count)?,
        model: is_exclusive(given, notes)?.then_some(Model::Physical),
        even,
        tasks: is_overcommitted.then_some(tasks),
    });
    Ok(())
}

/// The sockets of a node, the cores of a socket and the threads of a core, as far as they are given.
fn layout(given: &ComponentOptions) -> Result<[Option<u64>; 3], Mistake> {
    let mut layout = [None; 3];
    for (at, name) in ["sockets-per-node", "cores-per-socket", "threads-per-core"].into_iter().enumerate() {
        let together = given
            .value("extra-node-info", |all| amounts::least(all.split(':').nth(at).unwrap_or_default()))?;
        let alone = given.value(name, amounts::least)?;
        layout[at] = if given.is_later(name, "extra-node-info") { alone } else { together }.flatten();
    }
    Ok(layout)
}

/// Adds what the pool must have to the job.
fn conditions(given: &ComponentOptions, gpus: &Gpus, job: &mut Described) -> Result<(), Mistake> {
    let kinds = Vec::from_iter((!gpus.kinds.is_empty()).then(|| gpus.kinds.clone()));
    let features = given.value("constraint", constraint::read)?.unwrap_or_default();
    let added =
        require(&mut job.hardware, &kinds, 0).and_then(|()| require(&mut job.constraint, &features, 0));
    added.map_err(|fault| Mistake {
        place: given.place("constraint").unwrap_or(Place::Line(1)),
        cause: fault.cause,
    })
}

fn is_exclusive(given: &ComponentOptions, notes: &mut Notes) -> Result<bool, Mistake> {
    match given.text("exclusive").map(str::to_ascii_lowercase).as_deref() {
        None | Some("oversubscribe") => Ok(false),
        Some("" | "exclusive" | "allocation") => Ok(true),
        Some(scope @ ("user" | "mcs" | "topo")) => {
            let why = "nodes are either shared or, with a plain --exclusive, taken whole";
            treatment::refuse(given.place("exclusive"), &format!("--exclusive={scope}"), why, notes);
            Ok(false)
        }
        Some(_) => given.blame(&["exclusive"], "--exclusive: give no value, or user, mcs or topo"),
    }
}
