//! How the directives of an sbatch script are read, compared with the real sbatch.

mod generated;

use std::fs;

use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::harness::{Site, text, until};

fn write(site: &Site, directives: &str, body: &str) {
    fs::write(
        site.home().join("job"),
        format!("#!/bin/sh\n#SBATCH {}\n{body}\n", directives.replace('\n', "\n#SBATCH ")),
    )
    .unwrap();
}

/// A cluster with room for large jobs. The added nodes never start, and Slurm records what it would give.
fn roomy_cluster() -> Option<Cluster> {
    let mut cluster = Cluster::slurm(3)?;
    let partitions = ["standard", "acpu", "standard-g", "batch", "general", "big"]
        .map(|name| format!("PartitionName={name} Nodes=big[1-4]\n"));
    let nodes = "NodeName=big[1-4] NodeAddr=127.0.0.1 NodeHostname=big[1-4] Port=9 CPUs=64 RealMemory=99999 Gres=gpu:a100:8 Features=nvme State=DOWN\n";
    let conf = cluster.dir().join("slurm.conf");
    fs::write(
        &conf,
        format!(
            "{}{}{}",
            fs::read_to_string(&conf).unwrap(),
            nodes.replace("127.0.0.1", "127.0.0.[2-5]"),
            partitions.concat()
        ),
    )
    .unwrap();
    cluster.controller("restart");
    Some(cluster)
}

fn size(job: &Value) -> Value {
    json!(["cpus", "nodes", "memory_bytes", "gpus", "time_s"].map(|key| job[key].clone()))
}

#[test]
fn sizes_are_those_that_sbatch_records() {
    let Some(cluster) = roomy_cluster() else { return };
    let site = Site::new("north");
    let own = [
        "-n 3 -c 2 --mem-per-cpu=1500 -t 90",
        "-N2 -c3 --mem=1G --time=1-0",
        "--nodes 2 --tasks-per-node 3 --gres=gpu:a100:2 --time 1:30",
        "-N 3 -n 4 --ntasks-per-node=2 --mem=1500K",
        "-n2 --gpus-per-task=2 --mem-per-gpu=1G -t 2-3:04",
        "-G 4 --cpus-per-gpu=3",
        "-n 8\n--ntasks=5 # the last wins\n-J \"a # b\"",
        "-N2 -n1",
        "-n4 -O",
        "-t 5 -c 2\nhetjob\n-n 3 --gres=gpu",
    ];
    let own = own.map(|directives| {
        format!(
            "#!/bin/sh\n#SBATCH -p big {}\ntrue\n#SBATCH -n 9\n",
            directives.replace('\n', "\n#SBATCH -p big ")
        )
        .replace("-p big hetjob", "hetjob")
    });
    let public = crate::public_data("sbatch").into_iter().flat_map(|data| fs::read_dir(data).unwrap());
    for script in public.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).chain(own) {
        let path = site.home().join("job");
        fs::write(&path, &script).unwrap();
        let fields = "TimeLimit:|,tres-alloc:|,NumNodes:|,NumTasks:|,tres-per-node:|,tres-per-task:|,tres-per-job:|,mem-per-tres:|,cpus-per-tres:|";
        let records = cluster.sh(&format!(
            "sbatch --hold {} >/dev/null; squeue -h -O '{fields}'; scancel --user root",
            path.display()
        ));
        let ours = site.list("submit --parse-only job")[0].clone();
        let sum = |key: &str| -> u64 {
            let amounts = records.split([',', '|']).filter_map(|item| item.strip_prefix(key));
            amounts
                .map(|amount| {
                    if key == "mem=" {
                        amount.parse::<intertie_protocol::Size>().unwrap().0
                    } else {
                        amount.parse().unwrap()
                    }
                })
                .sum()
        };
        // Without accounting, Slurm keeps GPUs and what goes by them as they were asked for.
        let by_gpu = |row: &str| {
            let count = |field: &str| {
                field.rsplit(':').next().unwrap().parse().unwrap_or(u64::from(field.contains("gpu")))
            };
            let row: Vec<_> = row.split('|').map(count).collect();
            let gpus = row[2] * row[4] + row[3] * row[5] + row[6];
            [gpus, (gpus * row[7]) << 20, gpus * row[8]]
        };
        let [gpus, memory, cpus] =
            [0, 1, 2].map(|what| records.lines().map(|row| by_gpu(row)[what]).sum::<u64>());
        let limit = records
            .split('|')
            .next()
            .unwrap()
            .parse::<intertie_protocol::Span>()
            .ok()
            .map(|limit| limit.0 / 60_000);
        let theirs = (
            sum("cpu=").max(cpus),
            gpus,
            ours["memory_bytes"].as_u64().map(|_| if memory > 0 { memory } else { sum("mem=") }),
            limit,
        );
        let [cpus, nodes, gpus, time] = ["cpus", "nodes", "gpus", "time_s"].map(|key| ours[key].as_u64());
        assert_eq!(
            (
                cpus.or(nodes).unwrap_or(1),
                gpus.unwrap_or(0),
                ours["memory_bytes"].as_u64(),
                time.map(|time| time.div_ceil(60))
            ),
            theirs,
            "{script}\n{records}"
        );
        until(|| cluster.sh("squeue -h").is_empty());
    }
}

#[test]
fn a_script_saved_any_way_reads_the_same_and_flags_override_it() {
    let site = Site::new("north");
    let clean =
        "#!/bin/sh\n#SBATCH -n 2 --cpus-per-task=2\n\n#SBATCH --mem-per-cpu=1G -t 10 -p local\ntrue\n";
    let wide: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [
        clean.into(),
        format!("\u{feff}\n{}", clean.replace('\n', " \r\n")).into(),
        clean.replace("1G", "1gb").replace(' ', "\t").into(),
        wide,
    ] {
        fs::write(site.home().join("job"), saved).unwrap();
        let job = &site.list("submit --parse-only job")[0];
        assert_eq!(size(job), json!([4, null, 4u64 << 30, null, 600]));
        assert!(text(&job["warnings"][0]).contains("--partition is ignored"), "{job}");
    }
    assert_eq!(
        size(&site.list("submit --parse-only job --cpus 8 --nodes 2 --time 1h --gpus 1")[0]),
        json!([8, 2, 8u64 << 30, 1, 3600])
    );
}

#[test]
fn what_goes_by_the_gpus_follows_their_flag() {
    let site = Site::new("north");
    write(&site, "--gres=gpu:a100:1 --mem-per-gpu=1G --cpus-per-gpu=4 -C old", "true");
    let job = &site.list("submit --parse-only job --gpus 4 --constraint nvme")[0];
    assert_eq!(
        (size(job), &job["constraint"]),
        (json!([16, null, 4u64 << 30, 4, null]), &json!([["nvme", "gpu.a100"]]))
    );
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let site = Site::new("north");
    let cases = [
        ("-n two", "--ntasks: \"two\" is no whole number"),
        ("--time=soon", "is not a duration"),
        ("--nod=2", "could be --nodefile or"),
        ("-J two words", "\"words\" is no option"),
        ("-J 'open", "not closed"),
        ("--mem=1G --mem-per-cpu=1G", "exclude each other"),
        ("-C a&(b", "is no constraint"),
        ("--array=1-4000000000", "has 4000000000 tasks, and the most is 4000001"),
        ("-N1 -n4 --ntasks-per-node=2", "need 2 nodes"),
    ];
    for (directive, cause) in cases {
        write(&site, &format!("-q normal\n{directive}"), "true");
        site.say("submit --parse-only job").refused(&["job:3: ", cause]);
    }
}

#[test]
fn every_option_of_the_installed_sbatch_has_a_decision() {
    if !crate::has("sbatch") {
        return;
    }
    let site = Site::new("north");
    let help = site.shell(
        "printf 'ClusterName=c\\nSlurmctldHost=localhost\\n' > conf; SLURM_CONF=$PWD/conf sbatch --help",
    );
    let page = include_str!("../../../docs/reference/sbatch-options.md");
    let mut count = 0;
    for line in help.lines().map(str::trim_start).filter(|line| line.starts_with('-')) {
        let Some((_, rest)) = line.split_once("--") else { continue };
        let name = rest.split(|c: char| !c.is_ascii_lowercase() && c != '-').next().unwrap();
        // An abbreviation would be accepted too, so the page must have the name in full.
        assert!(page.contains(&format!("`--{name}`")), "the manual does not have --{name}");
        write(&site, &format!("--{name}=1"), "true");
        let said = site.say("submit --parse-only job");
        assert!(!said.stderr.contains("no option"), "{said:?}");
        count += 1;
    }
    assert!(count > 80, "{help}");
}

#[test]
fn a_limit_in_the_middle_of_an_array_hides_no_task() {
    let site = Site::new("north");
    write(&site, "--array=1-2%1,9", "true");
    let jobs = site.list("submit --parse-only job");
    assert_eq!((jobs.len(), &jobs[2]["refused"]), (3, &json!(false)));
}

#[test]
fn a_misspelt_option_is_refused_with_the_right_spelling() {
    let site = Site::serving("north --cpus 4");
    write(&site, "--memory=8G\n--cpu-per-task=4", "true");
    site.say("submit job --input job").refused(&[
        "job:2: ",
        "did you mean --mem?",
        "job:3: ",
        "did you mean --cpus-per-task?",
    ]);
}
