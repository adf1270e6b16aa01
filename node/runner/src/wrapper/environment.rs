//! The variables that a job sees.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use intertie_protocol::{Extra, Member, Ranks};

use super::srun;
use crate::order::Order;

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Returns a portable job's variables. The paths are those that the job sees. `tools` holds the stand-in for `srun`,
/// unless the job has the real `srun`. A member of a bundle has further variables of its own.
pub(super) fn of(
    order: &Order,
    member: Option<&Member>,
    work: &Path,
    tmp: &Path,
    home: Option<&Path>,
    tools: Option<&Path>,
) -> BTreeMap<OsString, OsString> {
    let mut all: BTreeMap<OsString, OsString> =
        [("PATH".into(), DEFAULT_PATH.into()), ("HOME".into(), work.into())].into();
    match order.sandbox {
        true => drop(all.insert("USER".into(), "nobody".into())),
        // The daemon passed on only what a job should have.
        false => all.extend(env::vars_os()),
    }
    if order.submit_folder().is_some() {
        all.insert("HOME".into(), home.unwrap_or(tmp).into());
    }
    all.extend([("PWD".into(), work.into()), ("TMPDIR".into(), tmp.into())]);
    // The real `srun` needs what Slurm has set.
    let is_slurms = |name: &str| {
        tools.is_none()
            && name.starts_with("SLURM_")
            && name != "SLURM_JOB_NAME"
            && env::var_os(name).is_some()
    };
    let asked = order.env.iter().cloned().chain(as_slurm(order)).filter(|(name, _)| !is_slurms(name));
    all.extend(asked.map(|(name, value)| (name.into(), value.into())));
    for extra in &order.extras {
        if let Extra::Variable(name, value) = extra {
            all.insert(OsString::from_vec(name.clone()), OsString::from_vec(value.clone()));
        }
    }
    if let Some((bundle, member)) = order.bundle().zip(member) {
        let own = bundle.variables.iter().zip(&member.values).filter(|(name, _)| !is_slurms(name));
        all.extend(own.map(|(name, value)| (name.into(), value.into())));
    }
    if !order.parts.is_empty() {
        all.insert("SLURM_SUBMIT_DIR".into(), work.into());
    }
    if let Some(tools) = tools {
        add_stand_ins(&mut all, order, tools);
    }
    all
}

/// Puts the folder of the stand-ins first on the `PATH`, and tells them of the job.
pub(super) fn add_stand_ins(all: &mut BTreeMap<OsString, OsString>, order: &Order, tools: &Path) {
    let path = [tools.as_os_str(), &all[&OsString::from("PATH")]].join(":".as_ref());
    all.insert("PATH".into(), path);
    all.insert(srun::PARTS.into(), serde_json::json!((order.amount.cpus, &order.parts)).to_string().into());
}

/// What `sbatch` would tell a script of its size.
pub(super) fn as_slurm(order: &Order) -> Vec<(String, String)> {
    let all_nodes = order.parts.iter().map(|part| u64::from(part.nodes)).sum::<u64>().max(1);
    let each = order.amount.zip(order.amount, |all, _| all / if order.is_one_node { 1 } else { all_nodes });
    let of_part = |&Ranks { count, cpus, nodes }: &Ranks| {
        let (few, fuller) = (count / nodes, count % nodes);
        let runs = |runs: &[(u64, u32)]| {
            let run = |&(value, nodes): &(u64, u32)| {
                if nodes == 1 { value.to_string() } else { format!("{value}(x{nodes})") }
            };
            runs.iter().filter(|run| run.1 > 0).map(run).collect::<Vec<_>>().join(",")
        };
        [
            ("NTASKS", count.to_string()),
            ("NPROCS", count.to_string()),
            ("CPUS_PER_TASK", cpus.to_string()),
            ("JOB_NUM_NODES", nodes.to_string()),
            ("NNODES", nodes.to_string()),
            ("TASKS_PER_NODE", runs(&[(u64::from(few) + 1, fuller), (few.into(), nodes - fuller)])),
            ("JOB_CPUS_PER_NODE", runs(&[(each.cpus, nodes)])),
            ("JOB_NODELIST", "localhost".into()),
            ("NODELIST", "localhost".into()),
        ]
    };
    let Some(first) = order.parts.first() else { return vec![] };
    let mut all = Vec::from(of_part(first).map(|(name, value)| (format!("SLURM_{name}"), value)));
    let node = [("CPUS_ON_NODE", each.cpus), ("PROCID", 0), ("LOCALID", 0), ("NODEID", 0)].into_iter();
    // A script that names its memory by the CPU is told that, and `srun` refuses to see both.
    let by_cpu = order.env.iter().any(|(name, _)| name == "SLURM_MEM_PER_CPU");
    let node = node.chain((!by_cpu).then_some(("MEM_PER_NODE", each.memory >> 20)));
    let node = node.chain((each.gpus > 0).then_some(("GPUS_ON_NODE", each.gpus)));
    let node = node.chain((order.parts.len() > 1).then_some(("HET_SIZE", order.parts.len() as u64)));
    all.extend(node.map(|(name, value)| (format!("SLURM_{name}"), value.to_string())));
    all.push(("SLURMD_NODENAME".into(), "localhost".into()));
    for (group, part) in order.parts.iter().enumerate().filter(|_| order.parts.len() > 1) {
        all.extend(of_part(part).map(|(name, value)| (format!("SLURM_{name}_HET_GROUP_{group}"), value)));
    }
    all
}
