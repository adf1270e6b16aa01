//! Clusters and jobs that are drawn from seeds. Whatever `sbatch` starts, the site starts with the same resources, and
//! whatever it never would, the site refuses.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::cluster::{Cluster, Layout};
use crate::harness::{Said, Site, text, until};

const SHAPES: usize = 20;
/// What a job was given: its nodes, CPUs, memory for a node, and GPUs.
const GIVEN: &str = "%D %C %m %b";

fn one_of<'a>(rng: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

struct Drawn {
    layout: Layout,
    /// For the QOS that every job has.
    limits: &'static str,
    knows_memory: bool,
    /// Whether its nodes differ, so that they make several pools.
    is_uneven: bool,
}

fn cluster(rng: &mut Rng) -> Drawn {
    let cpus = one_of(
        rng,
        &[
            "CPUs=4",
            "Sockets=1 CoresPerSocket=4 ThreadsPerCore=2",
            "CPUs=4 Sockets=1 CoresPerSocket=4 ThreadsPerCore=2",
            "Sockets=2 CoresPerSocket=3 ThreadsPerCore=1",
            "Sockets=1 CoresPerSocket=4 ThreadsPerCore=2 CoreSpecCount=1",
        ],
    );
    let memory = one_of(rng, &["RealMemory=4096", "RealMemory=4096 MemSpecLimit=512", "RealMemory=3000", ""]);
    let (gpus, gres) = [
        ("", ""),
        ("Gres=gpu:big:2", "Name=gpu Type=big File=/dev/tty[0-1]"),
        (
            "Gres=gpu:small:1,gpu:big:1",
            "Name=gpu Type=small File=/dev/tty0\nName=gpu Type=big File=/dev/tty1",
        ),
    ][rng.usize(..3)];
    let (knows_memory, mut nodes) =
        (!memory.is_empty(), vec![format!("{cpus} {memory} {gpus}"); rng.usize(1..=3)]);
    let is_uneven = knows_memory && nodes.len() > 1 && rng.u8(..3) == 0;
    if is_uneven {
        nodes[0] = format!("{cpus} RealMemory=1500 {gpus}");
    }
    let mut partition = vec![
        one_of(rng, &["", "MaxTime=60", "MaxTime=2-0"]),
        one_of(rng, &["", "", "MaxNodes=1", "MaxNodes=2"]),
        one_of(rng, &["", "", "", "MaxCPUsPerNode=4", "OverSubscribe=EXCLUSIVE"]),
    ];
    let select = match knows_memory {
        // Slurm would not start with a socket as the unit.
        true if cpus.contains("CoreSpec") => one_of(rng, &["CR_Core_Memory", "CR_Core"]),
        true => one_of(
            rng,
            &[
                "CR_Core_Memory",
                "CR_Core_Memory",
                "CR_Socket_Memory",
                "CR_Core",
                "CR_Core_Memory,CR_ONE_TASK_PER_CORE",
            ],
        ),
        false => "CR_Core\nDefMemPerCPU=0",
    };
    partition.extend(knows_memory.then(|| one_of(rng, &["", "", "MaxMemPerNode=2500", "MaxMemPerCPU=1000"])));
    let enforced = one_of(rng, &["NO", "ALL"]);
    let limits = one_of(
        rng,
        &[
            "",
            "",
            "MaxTRESPerJob=cpu=6",
            "MaxWall=60",
            "GrpTRES=cpu=8",
            "MaxTRESPerUser=node=1 Flags=DenyOnLimit",
        ],
    );
    let layout = Layout::of(&nodes.iter().map(String::as_str).collect::<Vec<_>>(), &partition.join(" "))
        .with(&format!("SelectTypeParameters={select}\nEnforcePartLimits={enforced}"))
        .accounted(if limits.is_empty() { "" } else { "nobody:visitors" });
    Drawn { layout: Layout { gres: gres.into(), ..layout }, limits, knows_memory, is_uneven }
}

/// The options of `sbatch` for one job, and whether the site gets it as a portable one.
fn shape(rng: &mut Rng, drawn: &Drawn) -> (String, bool) {
    let nodes = [1, 1, 1, 2, 2, 3][rng.usize(..6)];
    let tasks = rng.u8(1..=2);
    let options = [
        &*format!("-N{nodes} --ntasks-per-node={tasks}"),
        one_of(rng, &["-c1", "-c1", "-c2", "-c2", "-c3", "-c4", "-c7"]),
        if drawn.knows_memory {
            one_of(rng, &["--mem=200M", "--mem=200M", "--mem=1000M", "--mem=2800M", "--mem=4000M"])
        } else {
            ""
        },
        one_of(rng, &["-t5", "-t5", "-t60", "-t90"]),
        one_of(rng, &["", "", "", "", "", "--gres=gpu:1", "--gres=gpu:big:1", "--gres=gpu:big:2"]),
    ];
    // A portable job stays within one pool. Slurm's versions differ in how many CPUs they add for the memory of several tasks.
    let may_travel =
        (nodes == 1 || !drawn.is_uneven) && (tasks == 1 || !drawn.layout.settings.contains("MaxMemPerCPU"));
    (options.join(" "), rng.bool() && may_travel)
}

/// Where Slurm hands out whole sockets, it spreads a job's tasks over those that happen to be free. The same job then gets
/// more CPUs or fewer from one run to the next, unless it asks for its tasks to be packed.
fn packed(options: &str, drawn: &Drawn) -> String {
    match drawn.layout.settings.contains("CR_Socket") {
        true => options.replace("-N1 --ntasks-per-node=", "-N1 -n") + " -m block:block --ntasks-per-socket=2",
        false => options.into(),
    }
}

/// By the name of each job that has completed, what it was given. A type is left out where a node has only one.
fn completed(cluster: &Cluster, drawn: &Drawn) -> BTreeMap<String, String> {
    let all = cluster.sh(&format!("squeue -h -t completed -o '%j {GIVEN}'"));
    let all = if drawn.layout.gres.contains("small") { all } else { all.replace("big:", "") };
    all.lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(name, given)| (name.into(), given.into()))
        .collect()
}

/// Once nothing has run for three rounds of the scheduler, it cancels the jobs that do not merely wait behind others.
fn let_slurm_finish(cluster: &Cluster) {
    let (mut last, mut since, begun) = (String::new(), Instant::now(), Instant::now());
    until(|| {
        let queue = cluster.sh("sleep 0.2; squeue -h -o '%i %T %r'");
        if queue != last || queue.lines().any(|job| !job.contains("PENDING")) {
            (last, since) = (queue, Instant::now());
        } else if since.elapsed() > Duration::from_secs(3) {
            cluster.sh("squeue -h -o '%i %r' | awk '$2 != \"Priority\" { print $1 }' | xargs -r scancel");
        }
        assert!(
            begun.elapsed() < Duration::from_secs(40),
            "Slurm does not finish: {last}\n{}",
            cluster.sh("tail -30 daemons.log")
        );
        last.is_empty()
    });
}

/// The name in Slurm of the job once it has run, or the words with which it was refused.
fn fate(site: &Site, cluster: &Cluster, submitted: Said, name: &str) -> Result<String, String> {
    let refused = |words: String| {
        let causes = [
            "[pool.size]",
            "[pool.longest]",
            "[pool.attributes]",
            "Slurm refuses",
            "Slurm would never",
            "Slurm did not take",
        ];
        assert!(
            causes.iter().any(|cause| words.contains(cause)),
            "{name} is refused for another cause: {words}"
        );
        Err(words)
    };
    if submitted.status != 0 {
        return refused(submitted.stderr);
    }
    let job = super::over(site, submitted.stdout.trim());
    match text(&job["state"]).as_str() {
        "done" if job["slurm_id"].is_null() => {
            let booked = site.json(&format!("contract show {}", text(&job["contract"])))["cpus"].to_string();
            assert_eq!(booked, super::in_slurm(cluster, &job, "%C"), "{name} is not booked as it has run");
            Ok(text(&job["contract"]))
        }
        "done" => Ok(name.into()),
        "failed" if job["started"].is_null() => refused(text(&job["reason"])),
        _ => panic!("{job}"),
    }
}

/// Gives how many of the cluster's jobs have run, and how many were refused.
fn compare(seed: u64) -> Option<[usize; 2]> {
    let mut rng = Rng::with_seed(seed);
    let drawn = cluster(&mut rng);
    let shapes: Vec<_> = (0..SHAPES).map(|_| shape(&mut rng, &drawn)).collect();
    eprintln!("seed {seed}: {:?} {} {shapes:?}", drawn.layout, drawn.limits);
    let cluster = drawn.layout.clone().start()?;
    if !drawn.limits.is_empty() {
        cluster.sh(&format!("sacctmgr -i modify qos normal set {}", drawn.limits));
    }
    let site = cluster.site("north", "");
    for (index, (options, _)) in shapes.iter().enumerate() {
        let options = packed(options, &drawn);
        cluster.try_sh(&format!("sbatch -J plain{index}. -o /dev/null {options} --wrap true"));
    }
    let_slurm_finish(&cluster);

    site.shell("mkdir project; printf '#!/bin/sh\n' > project/job");
    let submit = |(index, (options, is_portable)): (usize, &(String, bool))| {
        // The site packs a portable job by itself, since it books the fewest sockets that the job needs.
        let options = if *is_portable { format!("--portable {options}") } else { packed(options, &drawn) };
        let mut command = site.command(&format!("submit -J ours{index}. {options} job"));
        command.current_dir(site.home().join("project")).output().unwrap().into()
    };
    let submitted: Vec<_> = shapes.iter().enumerate().map(submit).collect();
    let fates: Vec<_> = submitted
        .into_iter()
        .enumerate()
        .map(|(index, said)| fate(&site, &cluster, said, &format!("ours{index}.")))
        .collect();
    until(|| cluster.sh("squeue -h").is_empty());
    let given = completed(&cluster, &drawn);
    let given_to = |name: &str| given.iter().find(|(known, _)| known.ends_with(name)).map(|(_, given)| given);
    let differs = |(index, (shape, fate)): (usize, (_, &Result<String, String>))| {
        let (plain, ours) = (given_to(&format!("plain{index}.")), fate.as_ref().map(|name| given_to(name)));
        (plain.map(Some) != ours.ok())
            .then(|| format!("{shape:?}: sbatch gave {plain:?}, and the site {ours:?}\n"))
    };
    let differences: String = shapes.iter().zip(&fates).enumerate().filter_map(differs).collect();
    assert!(differences.is_empty(), "{differences}");
    let ran = fates.iter().flatten().count();
    Some([ran, SHAPES - ran])
}

/// `INTERTIE_TEST_FIRST_SEED` moves all the seeds.
fn compare_five(from: u64) {
    let first =
        from + std::env::var("INTERTIE_TEST_FIRST_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap());
    let Some(counts) = (first..first + 5).map(compare).collect::<Option<Vec<_>>>() else { return };
    let [ran, refused] = [0, 1].map(|kind| counts.iter().map(|count| count[kind]).sum::<usize>());
    assert!(ran >= 10 && refused >= 10, "the seeds try too little of one kind: {counts:?}");
}

#[test]
fn the_first_five_clusters_agree_with_sbatch() {
    compare_five(0);
}

#[test]
fn the_second_five_clusters_agree_with_sbatch() {
    compare_five(5);
}

#[test]
fn the_third_five_clusters_agree_with_sbatch() {
    compare_five(10);
}

#[test]
fn the_fourth_five_clusters_agree_with_sbatch() {
    compare_five(15);
}
