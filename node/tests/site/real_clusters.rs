//! Slurm as sites really set it up. What `sbatch` and `sacct` say is the right answer.

mod cgroups;
mod drawn;
mod limits;
mod nodes;
mod outcomes;
mod reservations;
mod sizes;

use serde_json::Value;

use crate::cluster::Cluster;
use crate::harness::{Site, text, until};

/// A node of four cores with two threads each, whose CPUs are its threads.
const THREADED: &str = "Sockets=1 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=4096";

/// A site of one CPU, and its partner beside this cluster that lends it all.
fn pair(cluster: &Cluster, flags: &str) -> (Site, Site) {
    let (north, south) = (Site::serving("north --cpus 1"), cluster.site(&format!("south {flags}"), ""));
    south.lend("unlimited", &north);
    (north, south)
}

/// The job once it is over. Unlike `job wait`, this does not wait for ever.
#[track_caller]
fn over(site: &Site, id: &str) -> Value {
    let (show, since) = (|| site.json(&format!("job show {id}")), std::time::Instant::now());
    until(|| {
        let job = show();
        assert!(since.elapsed().as_secs() < 80, "it does not end: {job}");
        !job["ended"].is_null()
    });
    show()
}

#[track_caller]
fn ended(site: &Site, line: &str) -> Value {
    over(site, &site.submit(line))
}

#[track_caller]
fn assert_fails_with(job: &Value, words: &str) {
    assert!(job["state"] == "failed" && text(&job["reason"]).contains(words), "no {words:?} in {job}");
}

/// These fields of Slurm's own record of the job's last attempt.
fn in_slurm(cluster: &Cluster, job: &Value, format: &str) -> String {
    let which = match job["slurm_id"].as_str() {
        Some(id) => format!("--jobs {id}"),
        None => format!("--name $(squeue -ah -t all -o %j | grep -m1 {})", text(&job["contract"])),
    };
    cluster.sh(&format!("squeue -ah -t all {which} -S i -o '{format}' | tail -1"))
}

/// The size of each pool, as `NAME NODES CPUS MEBIBYTES GPUS`.
fn pools(site: &Site) -> Vec<String> {
    let words = |pool: &Value| {
        let memory = pool["memory_bytes"].as_u64().unwrap() >> 20;
        format!("{} {} {} {memory} {}", text(&pool["name"]), pool["nodes"], pool["cpus"], pool["gpus"])
    };
    site.json("status")["pools"].as_array().unwrap().iter().map(words).collect()
}

/// The findings of `doctor` that have this state, as one text.
fn findings(site: &Site, state: &str) -> String {
    let all = site.list("doctor").into_iter().filter(|one| one["state"] == state);
    all.map(|one| format!("{}\n", text(&one["finding"]))).collect()
}
