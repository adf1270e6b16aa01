//! The nodes, tasks, CPUs, memory and GPUs of one part of a script.

use intertie_protocol::{Pool, Size};

use super::directives::Component;
use crate::api::part::{Model, Part};
use crate::jobfile::{Described, Fault, constraint, fault, gpu_attribute, quoted, require};

/// Keeps every product of two counts, and of those with a size, far from overflowing.
const LARGEST_COUNT: u64 = 1 << 24;

fn whole(text: &str) -> Result<u64, String> {
    let number = text.trim().parse().ok().filter(|number| *number <= LARGEST_COUNT);
    number.ok_or_else(|| format!("{} is no whole number up to {LARGEST_COUNT}", quoted(text)))
}

fn count(text: &str) -> Result<u64, String> {
    whole(text).and_then(|number| if number == 0 { Err("it must be at least 1".into()) } else { Ok(number) })
}

/// In whole mebibytes, as Slurm keeps it.
fn memory(text: &str) -> Result<u64, intertie_protocol::ParseError> {
    text.parse().map(|Size(bytes)| bytes.next_multiple_of(1 << 20))
}

fn nodes(text: &str) -> Result<(u64, u64), String> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let range = (count(least)?, count(most)?);
    let is_sound = range.0 <= range.1 && range.0 <= Pool::MOST_NODES.into();
    is_sound
        .then_some(range)
        .ok_or_else(|| "write a count up to 100000, or a rising range such as 2-4".into())
}

/// `2`, `a100:2` or `a100`, or a list of those: the sum, and the types.
fn gpus(list: &str) -> Result<(u64, Vec<String>), String> {
    list.split(',').try_fold((0, vec![]), |(sum, mut kinds), item| {
        let (kind, number) = match item.rsplit_once(':') {
            Some(both) => both,
            None if item.bytes().all(|b| b.is_ascii_digit()) && !item.is_empty() => ("", item),
            None => (item, "1"),
        };
        kinds.extend((!kind.is_empty()).then(|| kind.into()));
        Ok(((sum + whole(number)?).min(LARGEST_COUNT), kinds))
    })
}

pub(super) fn read(
    given: &Component,
    flag_gpus: Option<u64>,
    job: &mut Described,
    warnings: &mut Vec<(usize, String)>,
) -> Result<(), Fault> {
    let mut warn = |name: &str, text: String| warnings.extend(given.line(name).map(|line| (line, text)));
    let mut forms: Vec<_> =
        ["mem", "mem-per-cpu", "mem-per-gpu"].into_iter().filter_map(|name| given.line(name)).collect();
    forms.sort();
    if let [_, second, ..] = forms[..] {
        return fault(second, "--mem, --mem-per-cpu and --mem-per-gpu exclude each other; keep one");
    }
    let gres = given.text("gres").unwrap_or_default().to_ascii_lowercase();
    let items = gres.split(',').map(|item| item.trim_start_matches("gres:").trim_start_matches("gres/"));
    let (of_gpus, others): (Vec<_>, Vec<_>) = items
        .filter(|item| !["", "none"].contains(item))
        .partition(|item| item.split(':').next() == Some("gpu"));
    others.iter().for_each(|item| {
        warn("gres", format!("--gres {} is ignored: it means something at one site only", quoted(item)))
    });
    let listed: Vec<_> = of_gpus.iter().map(|item| item["gpu".len()..].trim_start_matches(':')).collect();
    let by_gres = given.value("gres", |_| gpus(&listed.join(",")))?.filter(|_| !listed.is_empty());
    let [in_all, per_node, per_task, per_socket] =
        ["gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"].map(|name| given.value(name, gpus));
    let forms = [in_all?, per_node?.or(by_gres), per_task?, per_socket?];
    let kinds = forms
        .iter()
        .flatten()
        .flat_map(|form| &form.1)
        .filter_map(|kind| gpu_attribute(kind))
        .collect::<Vec<_>>();
    require(&mut job.hardware, &Vec::from_iter((!kinds.is_empty()).then_some(kinds)), 1)?;
    require(
        &mut job.constraint,
        &given.value("constraint", constraint::read)?.unwrap_or_default(),
        given.line("constraint").unwrap_or(1),
    )?;
    let [in_all, per_node, per_task, per_socket] = flag_gpus
        .map_or(forms.map(|form| form.map(|form| form.0)), |all| {
            [Some(all.min(LARGEST_COUNT)), None, None, None]
        });
    let sockets = given.value("sockets-per-node", count)?.unwrap_or(1);
    let node_gpus = per_node.or(per_socket.map(|each| (each * sockets).min(LARGEST_COUNT)));

    let (range, on_node) = (given.value("nodes", nodes)?, given.value("ntasks-per-node", count)?);
    let gpus_on = |nodes: u64| in_all.max(node_gpus.map(|each| each * nodes));
    let least = range.map_or(1, |range| range.0);
    let by_gpu =
        given.value("ntasks-per-gpu", count)?.zip(gpus_on(least)).map(|(each, all)| each.saturating_mul(all));
    let by_gpu = by_gpu
        .or(in_all.zip(per_task).and_then(|(all, each)| all.checked_div(each)))
        .filter(|tasks| *tasks > 0);
    let asked = given.value("ntasks", count)?.or(on_node.map(|each| each * least)).or(by_gpu);
    let tasks = asked.unwrap_or(least).min(LARGEST_COUNT);
    if tasks < least {
        warn(
            "nodes",
            format!("{tasks} tasks cannot fill {least} nodes, so the job gets {tasks}, as from sbatch"),
        );
    }
    let needed = on_node.map_or(1, |each| tasks.div_ceil(each));
    if let Some((line, (_, most))) = given.line("nodes").zip(range).filter(|(_, range)| range.1 < needed) {
        return fault(
            line,
            format!("{tasks} tasks need {needed} nodes by --ntasks-per-node, and --nodes allows {most}"),
        );
    }
    let least = least.min(tasks).max(needed);
    let all_gpus = gpus_on(least).max(per_task.map(|each| each * tasks));
    let for_gpus = given
        .value("cpus-per-gpu", count)?
        .zip(all_gpus)
        .map(|(each, all)| each.saturating_mul(all).div_ceil(tasks));
    let per_task_cpus =
        given.value("cpus-per-task", count)?.or(for_gpus).map(|cpus| cpus.clamp(1, LARGEST_COUNT));
    let is_overcommitted = given.line("overcommit").is_some();
    let (node_memory, per_cpu) = (given.value("mem", memory)?, given.value("mem-per-cpu", memory)?);
    job.env.extend(per_cpu.map(|bytes| ("SLURM_MEM_PER_CPU".into(), (bytes >> 20).to_string())));
    job.env.extend(on_node.map(|each| ("SLURM_NTASKS_PER_NODE".into(), each.to_string())));
    let is_exclusive = given.text("exclusive").is_some_and(|scope| scope.is_empty());
    if !is_exclusive {
        warn("exclusive", "--exclusive with a value is ignored: it means something at one site only".into());
    }
    let cpus = per_task_cpus.unwrap_or(1) * if is_overcommitted { least } else { tasks };
    let is_per_node = on_node.is_some() || is_overcommitted;
    job.parts.push(Part {
        at: None,
        cpus: (asked.is_some() || per_task_cpus.is_some()).then_some(cpus),
        cpus_per_task: Some(per_task_cpus.unwrap_or(1)),
        nodes: (range.is_some() || least > 1).then_some(least as u32),
        most_nodes: Some(
            if is_per_node { least } else { range.map_or(tasks, |range| range.1.min(tasks)) } as u32
        ),
        memory_bytes: given
            .value("mem-per-gpu", memory)?
            .zip(all_gpus)
            .map(|(each, all)| each.saturating_mul(all))
            .filter(|bytes| *bytes > 0),
        cpu_memory_bytes: per_cpu.filter(|bytes| *bytes > 0),
        node_memory_bytes: node_memory.filter(|bytes| *bytes > 0),
        all_memory: node_memory.or(per_cpu) == Some(0),
        gpus: in_all.max(per_task.map(|each| each * tasks)),
        node_gpus,
        node_cpus: given.value("mincpus", count)?,
        model: is_exclusive.then_some(Model::Physical),
        even: false,
        tasks: is_overcommitted.then_some(tasks),
    });
    Ok(())
}
