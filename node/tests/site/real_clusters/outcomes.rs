//! How a job has ended, and what it has used.

use serde_json::Value;

use super::{ended, in_slurm, pair};
use crate::cluster::{ACCOUNTS, Cluster, Layout, NODE};
use crate::harness::{Site, text, until};

fn record(site: &Site, job: &Value) -> Value {
    site.list("usage --jobs").into_iter().find(|one| one["contract"] == job["contract"]).unwrap()
}

fn running(cluster: &Cluster) -> String {
    until(|| !cluster.sh("squeue -h -t running").is_empty());
    cluster.sh("squeue -h -t running -o %i")
}

#[test]
fn suspended_time_is_neither_counted_nor_charged() {
    let Some(cluster) = Layout::of(&[NODE], "").start() else { return };
    let (north, south) = pair(&cluster, "");
    let work = "for step in $(seq 50); do echo $step; sleep 0.1; done";
    let guest = north.submit(&format!("--at south --time 10s -- {work}"));
    std::fs::write(south.home().join("job"), format!("#!/bin/sh\n{work}\n")).unwrap();
    let script = south.submit("-t 1 job");
    north.await_output(&guest);
    until(|| cluster.sh("squeue -h -t running").lines().count() == 2);
    cluster.sh("ids=$(squeue -h -o %i | paste -sd,); scontrol suspend $ids; sleep 15; scontrol resume $ids");
    for (site, job) in [(&north, guest), (&south, script)] {
        let job = super::over(site, &job);
        assert!(job["state"] == "done" && text(&job["note"]).contains("it was suspended for 1"), "{job}");
        let held = record(site, &job)["held_ms"].as_u64().unwrap();
        assert!((2000..10_000).contains(&held), "{held}");
    }
}

#[test]
fn the_cpu_time_of_a_jobs_steps_is_what_sacct_says() {
    let Some(cluster) = Layout::of(&[NODE, NODE], "").accounted("nobody,games,news:visitors").start() else {
        return;
    };
    let (north, south) = pair(&cluster, ACCOUNTS);
    let script = "#!/bin/sh\n#SBATCH -N 2 -n 4\nsrun perl -e '1 while (times)[0] < 1'\n";
    std::fs::write(north.home().join("job"), script).unwrap();
    let job = ended(&north, "--at south --input job job");
    assert_eq!(job["state"], "done");
    let used = record(&south, &job)["cpu_ms"].as_u64().unwrap();
    let accounted =
        cluster.sh(&format!("sacct -nP -j {} -o state,totalcpu | head -1", in_slurm(&cluster, &job, "%i")));
    assert_eq!(format!("COMPLETED|00:{:02}.{:03}", used / 1000, used % 1000), accounted);
    assert!(
        used >= 4000
            && south
                .say("usage --format apel")
                .ok()
                .contains(&format!("CpuDuration: {}\n", (used + 500) / 1000))
    );
    let apel = south.say("usage --format apel --hepscore23 15.3 --apel-folder outgoing").ok();
    assert!(
        south.shell(&format!("cat {apel}")).contains("ServiceLevelType: HEPscore23\nServiceLevel: 15.3\n%%")
    );
}

#[test]
fn a_job_that_slurm_ends_has_slurms_outcome() {
    let urgent = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=ALL PriorityTier=9";
    let Some(cluster) = Layout::of(&[NODE], "").with(urgent).start() else { return };
    let (north, south) = pair(&cluster, "");
    let job = north.submit("--at south --rerun -- echo begun; [ $INTERTIE_ATTEMPT = 2 ] || sleep 600");
    north.await_output(&job);
    let id = running(&cluster);
    cluster.sh("srun -p urgent -c 4 true");
    let job = super::over(&north, &job);
    assert_eq!((&job["state"], &job["attempt"]), (&"done".into(), &2.into()));
    assert_eq!(cluster.sh(&format!("squeue -h -t all -j {id} -o %T")), "PREEMPTED");
    until(|| in_slurm(&cluster, &job, "%T") == "COMPLETED");

    let own = south.submit("--home -- echo begun; sleep 600");
    south.await_output(&own);
    cluster.sh(&format!("scancel {}", running(&cluster)));
    assert_eq!(super::over(&south, &own)["state"], "cancelled");
}
