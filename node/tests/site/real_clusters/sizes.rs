//! What a node can really hand out.

use super::{THREADED, assert_fails_with, ended, findings, in_slurm, pair, pools};
use crate::cluster::{Cluster, Layout, NODE};
use crate::harness::{Site, text, until};

#[test]
fn what_slurm_keeps_for_the_system_is_not_offered() {
    let node = format!("{THREADED} MemSpecLimit=512 CoreSpecCount=1");
    let Some(cluster) = Layout::of(&[&node, &node], "MaxNodes=1").start() else { return };
    let (north, mut south) = pair(&cluster, "");
    assert_eq!(pools(&south), ["main 2 12 7168 0"]);
    let whole = ended(&north, "--at south --model physical -- true");
    assert_eq!((text(&whole["state"]), in_slurm(&cluster, &whole, "%m")), ("done".into(), "3.50G".into()));
    south.say("submit --portable --nodes 2 -- true").refused(&["MaxNodes=1", "batch.refused"]);
    assert_eq!(south.list("explain --nodes 2")[0]["fits"], "never");

    // A config that claims the whole node is held to what there is, and `doctor` says so.
    south.edit_config("memory = \"3584M\"", "memory = \"4G\"");
    south.reconfigure("cpus = 6", "cpus = 8");
    assert_eq!(pools(&south), ["main 2 12 7168 0"]);
    assert!(findings(&south, "warning").contains("jobs can have only cpus=6,memory=3.5G"));
}

#[test]
fn a_job_is_booked_and_charged_for_whole_cores() {
    let Some(cluster) = Layout::of(&[THREADED], "").start() else { return };
    let (north, south) = pair(&cluster, "");
    let by_sbatch = cluster.sh("srun -c3 printenv SLURM_JOB_CPUS_PER_NODE");
    assert_eq!(north.say("run --at south --cpus 3 -- echo $INTERTIE_CPUS").ok().trim(), by_sbatch);
    // Only four of these fit, and the others must not wait out their start windows in Slurm's queue.
    let jobs: Vec<_> = (0..6).map(|_| north.submit("--at south -- echo begun; sleep 600")).collect();
    until(|| cluster.sh("squeue -h -t running -o %C") == "2\n2\n2\n2");
    assert_eq!(cluster.sh("squeue -h -t pending"), "");
    assert_eq!(south.json("status")["pools"][0]["in_use"]["cpus"], 8);
    north.say(&format!("job cancel {}", jobs.join(" "))).ok();
}

#[test]
fn a_node_without_real_memory_runs_jobs() {
    let Some(cluster) =
        Layout::of(&["CPUs=4"], "").with("SelectTypeParameters=CR_Core\nDefMemPerCPU=0").start()
    else {
        return;
    };
    let (north, mut south) = pair(&cluster, "");
    assert_eq!(north.say("run --at south --memory 2G -- echo ran").ok(), "ran\n");
    // Release 0.1 wrote Slurm's placeholder into the config.
    south.reconfigure("memory = \"4G\"", "memory = \"1M\"");
    assert_eq!(pools(&south), ["main 1 4 4096 0"]);
    assert!(findings(&south, "warning").contains("does not know the memory of n1"));
}

fn mixed_gpus() -> Layout {
    let gres =
        "Name=gpu Type=small File=/dev/tty0\nName=gpu Type=big File=/dev/tty1\nName=shard Count=8".into();
    Layout {
        gres,
        ..Layout::of(&[&format!("{NODE} Gres=gpu:small:1,gpu:big:1,shard:8")], "").with("GresTypes=gpu,shard")
    }
}

#[test]
fn gpus_of_each_kind_are_counted_and_asked_for_by_name() {
    let Some(cluster) = mixed_gpus().start() else { return };
    let (north, south) = pair(&cluster, "");
    let script =
        "#!/bin/sh\n#SBATCH --gres=gpu:big:1\n#INTERTIE --portable\necho $CUDA_VISIBLE_DEVICES; sleep $1\n";
    north.shell(&format!("mkdir project; printf '{script}' > project/big.sh"));
    let submit = |seconds: u32| {
        north.in_project(&format!("intertie submit --at south big.sh {seconds}")).ok().trim().to_owned()
    };
    let by_slurm = cluster.sh("srun --gres=gpu:big:1 printenv CUDA_VISIBLE_DEVICES");
    let first = submit(600);
    north.await_output(&first);
    assert_eq!(north.say(&format!("job logs {first}")).ok().trim(), by_slurm);

    // The small one is free, and a second job for the big one is not granted on its account.
    let second = submit(0);
    until(|| text(&north.json(&format!("job show {second}"))["reason"]).contains("south"));
    assert_eq!(ended(&north, "--at south --gpus 1 -- true")["state"], "done");
    assert_eq!(cluster.sh("squeue -h -t pending"), "");
    north.say(&format!("job cancel {first}")).ok();
    let second = super::over(&north, &second);
    assert_eq!((&second["state"], &second["attempt"]), (&"done".into(), &1.into()));
    north.say("submit --at south --gpus 2 --constraint gpu.big -- true").refused(&["pool.size"]);

    until(|| south.json("status")["pools"][0]["in_use"]["gpus"] == 0);
    cluster.sh("sbatch --gres=shard:1 --output=/dev/null --wrap 'sleep 600'");
    until(|| south.json("status")["pools"][0]["in_use"]["gpus"] == 1);
}

/// The node pretends to have two of NVIDIA's GPUs, in a mount namespace of its own.
#[test]
fn a_guest_sees_only_its_own_gpu_and_what_its_driver_needs() {
    let pretend = "d=$(mktemp -d); mount -t tmpfs -o mode=755 none $d; cp -a /dev/null /dev/zero /dev/full /dev/*random /dev/tty $d; \
        for name in nvidia0 nvidia1 nvidiactl; do mknod -m 666 $d/$name c 1 3; done; ln -s /proc/self/fd $d/fd; \
        mount --move $d /dev; rmdir $d; mount -t tmpfs none /sys/module; mkdir /sys/module/nvidia /sys/module/other; \
        echo live > /sys/module/nvidia/initstate; exec \"$@\"";
    let prefix = ["unshare", "-m", "sh", "-ec", pretend, "sh"].map(String::from).into();
    let layout = Layout::of(&[&format!("{NODE} Gres=gpu:2")], "");
    let Some(cluster) = Layout { prefix, gres: "Name=gpu File=/dev/nvidia[0-1]".into(), ..layout }.start()
    else {
        return;
    };
    let (north, _south) = pair(&cluster, "");
    cluster.sh("sbatch --gres=gpu:1 --output=/dev/null --wrap 'sleep 600'");
    until(|| cluster.sh("scontrol -d show jobs").contains("IDX:0"));
    let look = "echo /dev/nvidia* $CUDA_VISIBLE_DEVICES /sys/module/*; cat /sys/module/nvidia/initstate; ls /sys/class";
    let seen = north.say(&format!("run --at south --gpus 1 -- {look}")).ok();
    assert!(
        seen.starts_with("/dev/nvidia1 /dev/nvidiactl 0 /sys/module/nvidia\nlive\n")
            && seen.contains("net\n"),
        "{seen}"
    );
    assert_eq!(north.say("run --at south -- echo /dev/nvidia*").ok(), "/dev/nvidia*\n");
}

#[test]
fn a_partition_for_some_users_is_lent_only_if_the_admin_says_so() {
    let Some(cluster) = Layout::of(&[NODE], "Hidden=YES AllowGroups=games").start() else { return };
    let (north, mut south) = pair(&cluster, "");
    north.say("submit --at south -- true").refused(&["sets `guests = true`"]);
    south.reconfigure("# guests = false", "guests = true");
    // Slurm still has the last word, and the site's user is not in that group.
    until(|| north.list("peers")[0]["pools"][0]["no_guests"].is_null());
    assert_fails_with(&ended(&north, "--at south -- true"), "permitted to use this partition");
    cluster.sh("scontrol update PartitionName=main AllowGroups=ALL");
    until(|| north.list("explain --at south")[0]["fits"] == "now");
    assert_eq!(north.say("run --at south -- echo ran").ok(), "ran\n");
}

#[test]
fn htcondor_fills_a_slot_that_has_an_odd_size_and_its_own_name() {
    let slot = "MEMORY = 4000\nNUM_SLOTS_TYPE_1 = 1\nSLOT_TYPE_1 = 100%\nSLOT_TYPE_1_PARTITIONABLE = true\nSLOT_TYPE_1_NAME_PREFIX = batch";
    let Some(pool) = Cluster::condor_with(slot) else { return };
    assert!(pool.sh("condor_status -af Name").starts_with("batch1@"));
    let (north, south) = (Site::serving("north --cpus 1"), pool.site("south", ""));
    south.lend("unlimited", &north);
    let jobs: Vec<_> = (0..4).map(|_| north.submit("--at south -- sleep 600")).collect();
    until(|| pool.sh("condor_q -allusers -af JobStatus") == "2\n2\n2\n2");
    north.say(&format!("job cancel {}", jobs.join(" "))).ok();
}

#[test]
fn the_cpus_that_come_with_memory_are_booked() {
    let Some(cluster) = Layout::of(&[NODE], "MaxMemPerCPU=1000").start() else { return };
    let (north, _south) = pair(&cluster, "");
    north.shell("printf '#!/bin/sh\\n#SBATCH -n 2 --mem=2800M\\n' > job");
    for (line, cpus) in [("--memory 2800M -- true", 3), ("--input job job", 4)] {
        let job = ended(&north, &format!("--at south {line}"));
        assert_eq!(north.json(&format!("contract show {}", text(&job["contract"])))["cpus"], cpus);
        assert_eq!(in_slurm(&cluster, &job, "%C"), cpus.to_string());
    }
}

#[test]
fn a_guest_gets_no_more_sockets_than_it_has_booked() {
    let layout = Layout::of(&["Sockets=2 CoresPerSocket=3 ThreadsPerCore=1 RealMemory=4096 Gres=gpu:2"], "")
        .with("SelectTypeParameters=CR_Socket_Memory");
    let layout = Layout { gres: "Name=gpu File=/dev/tty[0-1]".into(), ..layout };
    let Some(cluster) = layout.start() else { return };
    let (north, _south) = pair(&cluster, "");
    for (options, cpus) in [
        ("-n 2", 3),
        ("-n 2 --gres=gpu:1", 3),
        ("-c 2 --gres=gpu:1", 3),
        ("-c 3 --gres=gpu:2", 3),
        ("-c 4 --gres=gpu:1", 6),
        ("-n 2 -c 2", 6),
    ] {
        north.shell(&format!("printf '#!/bin/sh\\n#SBATCH {options}\\n' > job"));
        let job = ended(&north, "--at south --input job job");
        assert_eq!(north.json(&format!("contract show {}", text(&job["contract"])))["cpus"], cpus, "{job}");
        assert_eq!(in_slurm(&cluster, &job, "%C"), cpus.to_string(), "{options}");
    }
}
