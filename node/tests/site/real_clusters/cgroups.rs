//! Control groups of version 2. These tests would rearrange a machine's own, so only `emulated.sh` runs them.

use std::path::Path;

use rustix::process::Signal;

use super::{assert_fails_with, ended, in_slurm, pair};
use crate::cluster::{Layout, NODE};
use crate::harness::{Site, until};

fn has_own_machine() -> bool {
    std::env::var_os("INTERTIE_TEST_CGROUP").is_some()
        || (
            crate::skipped(format_args!(
                "it needs a machine of its own, as node/tests/site/emulated.sh makes one"
            )),
            false,
        )
            .1
}

#[test]
fn a_child_that_runs_out_of_memory_ends_the_job_as_slurm_says() {
    if !has_own_machine() {
        return;
    }
    let cgroup = "CGROUP=CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\nConstrainDevices=yes";
    let layout = Layout::of(&[NODE], "")
        .with("ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup\nMessageTimeout=30");
    let Some(cluster) = Layout { prefix: vec!["env".into(), cgroup.into()], ..layout }.start() else {
        return;
    };
    let (north, south) = pair(&cluster, "");
    assert_eq!(south.json("status")["enforced"]["memory"], "Slurm's task/cgroup");
    // Files in memory are beyond the wrapper's sampling, so only the kernel can stop this.
    let greedy =
        "head -c 100M /dev/zero > /dev/shm/held; perl -e '$held = 1 x shift' 60000000; rm /dev/shm/held";
    let job = ended(&north, &format!("--at south --memory 128M -- {greedy}"));
    assert_fails_with(&job, "exceeded its memory");
    until(|| in_slurm(&cluster, &job, "%T") == "OUT_OF_MEMORY");
    assert_eq!(ended(&north, "--at south --memory 128M -- true")["state"], "done");
}

/// A site whose daemon starts alone in this group.
fn serving_in(group: &Path) -> Site {
    std::fs::create_dir_all(group).unwrap();
    let mut site = Site::new("north --cpus 1");
    let enter =
        format!("[ \"$1\" != serve ] || echo 0 > {}/cgroup.procs; exec \"$0\" \"$@\"", group.display());
    site.prefix = vec!["sh".into(), "-ec".into(), enter];
    site.start();
    site
}

#[test]
fn the_daemon_limits_its_jobs_and_takes_over_no_group_of_a_service() {
    if !has_own_machine() {
        return;
    }
    let site = serving_in(Path::new("/sys/fs/cgroup/own.scope"));
    assert_eq!(site.json("status")["enforced"]["memory"], "cgroup v2");
    assert_fails_with(
        &ended(
            &site,
            "--memory 32M -- head -c 30M /dev/zero > /dev/shm/a; perl -e '$a = 1 x shift' 20000000",
        ),
        "its memory",
    );

    // systemd starts a service's process in the service's own group, which the kernel forbids once that has controllers on.
    let mut site = serving_in(Path::new("/sys/fs/cgroup/intertie.service"));
    let job = site.submit("-- echo begun; sleep 600");
    site.await_output(&job);
    site.end(Signal::TERM);
    site.start();
    assert_eq!(site.json(&format!("job cancel {job}"))["state"], "cancelled");
}
