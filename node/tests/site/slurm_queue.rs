//! A guest in an opportunistic pool yields to just those jobs in Slurm's queue that can use its node.

use std::os::unix::fs::PermissionsExt;

use crate::cluster::{Cluster, Layout};
use crate::harness::{Site, until};
use crate::opportunistic::make_opportunistic;

const NODE: &str = "CPUs=4 RealMemory=4096 Features=fast";

/// A cluster whose pools are opportunistic. Its guests run on the nodes that have the feature `fast`.
struct Lender {
    north: Site,
    _south: Site,
    cluster: Cluster,
}

impl Lender {
    /// Two unlike nodes, of which the larger, n2, takes guests. Unless `has_both_nodes`, n1 is in none of the site's pools.
    fn start(has_both_nodes: bool) -> Option<Self> {
        let nodes = [
            "CPUs=2 RealMemory=2048 Features=slow Gres=gpu:v100:1",
            "CPUs=4 RealMemory=4096 Features=fast Gres=gpu:a100:2,fpga:1 TmpDisk=64",
        ];
        let gres = "NodeName=n1 Name=gpu Type=v100 File=/dev/tty0\n\
            NodeName=n2 Name=gpu Type=a100 File=/dev/tty[1-2]\n\
            NodeName=n2 Name=fpga Count=1 Flags=CountOnly";
        let layout = Layout::of(&nodes, "").with(
            "GresTypes=gpu,fpga\nPartitionName=first Nodes=n1\nPartitionName=second Nodes=n2\n\
            PartitionName=brief1 Nodes=n1 MaxTime=1\nPartitionName=brief2 Nodes=n2 MaxTime=1\n\
            PartitionName=closed Nodes=n2 State=DOWN",
        );
        Self::on(Layout { gres: gres.into(), ..layout }, |south| {
            make_opportunistic(south);
            if !has_both_nodes {
                let config = std::fs::read_to_string(south.dir().join("site.toml")).unwrap();
                let pool = config.split("[[pool]]").skip(1).find(|pool| pool.contains("\"n1\"")).unwrap();
                south.edit_config(&format!("[[pool]]{}", pool.split("\n[").next().unwrap()), "");
            }
        })
    }

    /// Makes the site's first pool opportunistic, and lets `configure` do the rest.
    fn on(layout: Layout, configure: impl FnOnce(&Site)) -> Option<Self> {
        let cluster = layout.start()?;
        let (north, south) = (Site::serving("north --cpus 1"), cluster.site("south", ""));
        make_opportunistic(&south);
        configure(&south);
        south.say("policy reload").ok();
        south.lend("unlimited", &north);
        Some(Self { north, _south: south, cluster })
    }

    fn guest(&self, cpus: u32) -> String {
        self.guest_with(&format!("--cpus {cpus} --mem 100M --time 20m"))
    }

    fn guest_with(&self, flags: &str) -> String {
        let guest = self.north.submit(&format!("--rerun -C fast {flags} -- echo up; sleep 1200"));
        self.north.await_output(&guest);
        guest
    }

    /// Cancels these guests and the cluster's own jobs.
    fn clear(&self, guests: &[String]) {
        guests.iter().for_each(|guest| drop(self.north.say(&format!("job cancel {guest}"))));
        self.cluster.sh("scancel -u root");
        until(|| self.cluster.sh("squeue -h").is_empty());
    }

    fn sbatch(&self, flags: &str) -> String {
        self.cluster
            .sh(&format!("sbatch --parsable --output /dev/null --time 30 {flags} --wrap 'sleep 1800'"))
    }

    fn runs(&self, job: &str) -> bool {
        !self.cluster.sh(&format!("squeue -h -t running -j {job}")).is_empty()
    }

    fn occupy(&self, flags: &str) {
        let job = self.sbatch(flags);
        until(|| self.runs(&job));
    }

    fn guests(&self) -> String {
        self.cluster.sh("squeue -h -t running -u nobody -o %i")
    }

    /// Checks for each job that it gets the room of a guest with so many CPUs.
    fn yields(&self, cpus: u32, jobs: &[&str]) {
        self.yields_with(&format!("--cpus {cpus} --mem 100M"), jobs);
    }

    fn yields_with(&self, size: &str, jobs: &[&str]) {
        for flags in jobs {
            println!("A guest with `{size}` should yield to `sbatch {flags}`.");
            let (guest, before) = (self.guest_with(&format!("{size} --time 20m")), self.guests());
            let job = self.sbatch(flags);
            until(|| self.runs(&job));
            assert!(!self.guests().contains(&before), "the job did not need the guest's room");
            self.north.say(&format!("job cancel {guest}")).ok();
            self.cluster.sh(&format!("scancel {job}"));
        }
    }

    /// Checks that one of two guests stays when only one task of an array can run.
    fn yields_one_of_two(&self, array: &str) {
        println!("One of two guests should yield to `sbatch {array}`.");
        let guests = [self.guest(2), self.guest(2)];
        self.occupy(array);
        assert_eq!(self.guests().lines().count(), 1);
        let before = self.guests();
        std::thread::sleep(std::time::Duration::from_secs(4));
        assert_eq!(self.guests(), before);
        self.clear(&guests);
    }

    /// Checks that a guest with all of n2 stays while these jobs wait. They go on waiting afterwards.
    fn stays(&self, jobs: &[&str]) {
        let (guest, before) = (self.guest(4), self.guests());
        jobs.iter().for_each(|flags| drop(self.sbatch(flags)));
        std::thread::sleep(std::time::Duration::from_secs(8));
        assert_eq!(self.guests(), before, "the guest was evicted for a job that cannot use its room");
        self.north.say(&format!("job cancel {guest}")).ok();
    }
}

#[test]
fn a_guest_yields_to_a_job_that_does_not_accept_the_idle_node() {
    let Some(lender) = Lender::start(true) else { return };
    lender.yields(4, &["-C fast", "-x n1", "-p second", "-p brief1,second", "--tmp 32M", "--gres fpga"]);
    lender.yields(4, &["--gres gpu:a100:1", "-n 1 --gpus-per-task a100:1", "-n 1 --gpus-per-task 2"]);
}

#[test]
fn a_guest_yields_to_a_job_that_needs_more_than_the_free_room_however_slurm_spreads_it() {
    let Some(lender) = Lender::start(true) else { return };
    lender.yields(4, &["-c 3", "-N 1 -n 3", "-N 2", "-n 5", "-N 2 -n 6", "--exclusive -n 6", "--gpus 3"]);
    lender.yields(2, &["-N 1 -n 4"]);
    lender.yields_with("--cpus 1 --mem 100M --gpus 1", &["-n 1 --gpus 2"]);
    lender.occupy("-w n2 -c 2");
    lender.yields(2, &["-n 4"]);
}

#[test]
fn jobs_that_wait_for_another_node_evict_no_guest_and_hide_no_later_job() {
    let Some(lender) = Lender::start(true) else { return };
    lender.occupy("-w n1 --exclusive");
    lender.yields(1, &["--mem 0"]);
    lender.stays(&[
        "-C slow",
        "-x n2",
        "-p first --array 1-900",
        "-p first,brief2",
        "-p first,closed",
        "--gres gpu:v100:1",
        "-n 1 --gpus-per-task v100:1",
        "-w n1 -N 2",
    ]);
    lender.yields(4, &["-p second --time 5"]);
    lender.clear(&[]);
    lender.occupy("-w n1 --exclusive");
    lender.sbatch("--exclusive=user -w n1");
    lender.yields(4, &["--exclusive=user -w n2"]);
}

#[test]
fn an_array_takes_the_room_of_only_as_many_guests_as_its_throttle_lets_it_use() {
    let Some(lender) = Lender::start(true) else { return };
    lender.yields_one_of_two("-p second --array 1-10%1 -c 2");
}

#[test]
fn a_free_node_outside_the_pools_counts_for_only_one_task_of_an_array() {
    let Some(lender) = Lender::start(false) else { return };
    lender.yields_one_of_two("--array 1-10 -N 2 -n 2 -c 2");
}

#[test]
fn a_node_outside_the_pools_counts_for_a_job_only_while_it_is_free() {
    let Some(lender) = Lender::start(false) else { return };
    lender.yields(4, &["-N 2", "-w n1,n2", "-n 6"]);
    lender.occupy("-w n1 --exclusive");
    lender.stays(&["-w n1,n2", "-N 2"]);
    // However many jobs wait in a partition without nodes of the pools, they hide no later job.
    (0..300).for_each(|_| drop(lender.sbatch("-p first")));
    lender.yields(4, &["-p second --time 5"]);
}

#[test]
fn a_guest_yields_to_a_job_that_needs_more_of_a_node_than_the_pool_has() {
    let layout = Layout::of(&[NODE], "MaxCPUsPerNode=2").with("PartitionName=big Nodes=ALL");
    let halve_memory = |south: &Site| south.edit_config("memory = \"4G\"", "memory = \"2G\"");
    let Some(lender) = Lender::on(layout, halve_memory) else { return };
    lender.yields(2, &["-p big -c 3", "-p big --exclusive", "-c 1"]);
    lender.yields_with("--cpus 1 --mem 2G", &["-p big --mem 3G"]);
    // Only one of these tasks fits on the node.
    let _guests = [lender.guest(1), lender.guest(1)];
    lender.occupy("-p big -c 3 --array 1-4");
    assert_eq!(lender.guests().lines().count(), 1);
}

#[test]
fn guests_yield_to_the_first_job_although_a_later_one_is_planned_for_their_nodes() {
    let Some(lender) = Lender::on(Layout::of(&[NODE, NODE], ""), |_| ()) else { return };
    let _guests = [lender.guest(4), lender.guest_with("--cpus 4 --mem 100M --time 5m")];
    let jobs =
        ["-N 2 --exclusive --hold", "-c 4 --time 10 --nice=10 --hold"].map(|flags| lender.sbatch(flags));
    lender.cluster.sh(&format!("scontrol release {}", jobs.join(",")));
    // Only the first job needs both nodes.
    until(|| lender.guests().is_empty());
}

#[test]
fn a_guest_yields_to_a_job_that_slurm_would_backfill() {
    let Some(lender) = Lender::start(true) else { return };
    // The wide job cannot start for two days, and Slurm does not keep nodes for it so far ahead.
    lender.occupy("-w n1 --exclusive --time 2-0");
    lender.sbatch("-N 2 --exclusive");
    lender.yields(4, &["--time 3-0"]);
    lender.clear(&[]);
    lender.occupy("-w n1 --exclusive --time 60");
    lender.sbatch("-N 2 --exclusive");
    lender.yields(4, &["--time 120 --time-min 10"]);
    lender.stays(&["--time 120"]);
}

#[test]
fn a_guest_yields_to_jobs_that_hold_whole_cores_or_keep_other_users_off_their_node() {
    let node = "CPUs=8 Sockets=1 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=4096 Features=fast";
    let Some(lender) = Lender::on(Layout::of(&[node], ""), |_| ()) else { return };
    lender.yields(4, &["-n 4 --hint nomultithread", "-c 4 --threads-per-core 1", "-n 4 --ntasks-per-core 1"]);
    lender.yields_with("--cpus 2 --mem 500M", &["--mem-per-cpu 2000M", "--exclusive=user"]);
    lender.yields(2, &["-c 8 -J 'two\nlines'", "-c 8 -J 'for UserId=7' --comment 'for UserId=7'"]);
}

#[test]
fn no_guest_yields_for_tasks_that_share_a_node_or_for_a_part_of_a_job_that_cannot_start() {
    let Some(lender) = Lender::on(Layout::of(&[NODE, NODE], ""), |_| ()) else { return };
    let guests = [lender.guest(4), lender.guest(4)];
    lender.occupy("--exclusive=user --array 1-4");
    assert_eq!(lender.guests().lines().count(), 1);
    lender.clear(&guests);

    let _guests = [lender.guest(4), lender.guest(4)];
    lender.occupy("-w n2 --exclusive --time 60");
    let (before, both) = (lender.guests(), lender.sbatch("-c 4 : --time 30 -c 4"));
    std::thread::sleep(std::time::Duration::from_secs(8));
    assert_eq!(lender.guests(), before);
    lender.cluster.sh("scancel -u root -t running");
    until(|| lender.runs(&both));
}

#[test]
fn an_array_takes_the_room_of_only_as_many_guests_as_slurms_limits_let_it_use() {
    let layout = Layout::of(&[NODE], "").with("Licenses=matlab:3");
    let Some(lender) = Lender::on(layout.accounted("nobody:visitors root:one"), |_| ()) else { return };
    lender.cluster.sh("sacctmgr -i add account all GrpTRES=cpu=3; sacctmgr -i add account below parent=all
        sacctmgr -i add user root account=below; sacctmgr -i modify user root where account=one set MaxJobs=1
        sacctmgr -i add qos few MaxTRESPU=cpu=2; sacctmgr -i add qos many MaxJobsPU=2
        sacctmgr -i modify user root set qos+=few,many");
    for limit in ["-L matlab:2", "-A one", "-A below", "-q few"] {
        lender.yields_one_of_two(&format!("{limit} --array 1-4 -c 2"));
    }
    // The limit of a QOS takes the place of the association's.
    let _guests = [lender.guest(2), lender.guest(2)];
    lender.sbatch("-A one -q many --array 1-4 -c 2");
    until(|| lender.guests().is_empty());
}

#[test]
fn a_guest_yields_to_a_job_that_slurms_limits_only_seem_to_hold_back() {
    let layout = Layout::of(&["CPUs=8 RealMemory=4096 Features=fast"], "");
    let Some(lender) = Lender::on(layout.accounted("nobody:visitors root:lab root:capped"), |_| ()) else {
        return;
    };
    lender.cluster.sh("sacctmgr -i add account below parent=lab; sacctmgr -i add user root account=below
        sacctmgr -i modify user root where account=lab set MaxJobs=1
        sacctmgr -i modify account capped set GrpTRES=cpu=3
        sacctmgr -i add qos single MaxJobsPA=1; sacctmgr -i add qos twice LimitFactor=2
        sacctmgr -i modify user root set qos+=single,twice");
    lender.occupy("-A below -q single");
    lender.yields(4, &["-c 5 -A lab", "-c 5 -A lab -q single", "-c 5 -A capped -q twice"]);
}

#[test]
fn no_guest_overtakes_a_job_that_waits_for_all_of_a_partly_lent_node() {
    let make_ordinary = |south: &Site| {
        south.edit_config("opportunistic = true\nnotice = \"10s\"", "");
        south.edit_config("\ncpus = 4", "\ncpus = 3");
    };
    let Some(lender) = Lender::on(Layout::of(&[NODE], ""), make_ordinary) else { return };
    lender.occupy("-c 1 --time 10");
    let fits = |time: &str| {
        lender.north.list(&format!("explain --mem 100M --time {time} --at south"))[0]["fits"].clone()
    };
    for flags in ["--exclusive", "-c 4 --mem 0"] {
        until(|| fits("20m") == "now");
        let job = lender.sbatch(flags);
        until(|| fits("20m") == "later");
        assert_eq!(fits("5m"), "now");
        lender.cluster.sh(&format!("scancel {job}"));
    }
}

#[test]
fn a_task_that_starts_while_slurm_is_being_asked_makes_no_further_guest_yield() {
    // The daemon asks for the nodes first. This `scontrol` can go on showing them as they were before the task started.
    let (folder, path) = (tempfile::tempdir().unwrap(), std::env::var("PATH").unwrap());
    let dir = folder.path().display();
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in *'show node') cat {dir}/nodes 2>/dev/null && exit;; esac\nPATH='{path}' exec scontrol \"$@\""
    );
    std::fs::write(folder.path().join("text"), script).unwrap();
    std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o755)).unwrap();
    let mut install = std::process::Command::new("install");
    assert!(install.args(["text", "scontrol"]).current_dir(folder.path()).status().unwrap().success());
    let prefix = vec!["env".into(), format!("PATH={dir}:{path}")];
    let Some(lender) = Lender::on(Layout { prefix, ..Layout::of(&[NODE], "") }, |_| ()) else { return };
    let _guests = [lender.guest(1), lender.guest(1)];
    lender
        .cluster
        .sh(&format!("scontrol --details --oneliner show node > {dir}/new; mv {dir}/new {dir}/nodes"));
    lender.occupy("-c 3 --array 1-4");
    std::thread::sleep(std::time::Duration::from_secs(6));
    assert_eq!(lender.guests().lines().count(), 1);
}
