//! sbatch scripts, and the allocation models.

use std::fs;

use serde_json::json;

use crate::harness::Site;

fn write(site: &Site, directives: &str, body: &str) {
    fs::write(
        site.home().join("job"),
        format!("#!/bin/sh\n#SBATCH {}\n{body}\n", directives.replace('\n', "\n#SBATCH ")),
    )
    .unwrap();
}

#[test]
fn an_array_runs_as_guests_with_slurms_variables_and_output_names() {
    let (north, _south) = Site::pair("cpus=8");
    let body = "echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $SLURM_NTASKS $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURM_JOB_NAME $1\n\
                srun -l sh -c 'echo $SLURM_PROCID' | sort; srun -n1 sh -c 'exit 3' || echo $? >&2";
    write(&north, "-n 2 -c 2 --mem 1G -J sim\n--array=1-7:3 -o logs/%x-%2a.out", body);
    let ids = north.command("submit --input job job").args(["--", "first"]).output().unwrap().stdout;
    for id in String::from_utf8(ids).unwrap().lines() {
        assert_eq!(north.json(&format!("job wait {id}"))["site"], "south");
    }
    assert_eq!(fs::read_dir(north.home().join("logs")).unwrap().count(), 3);
    assert_eq!(
        fs::read_to_string(north.home().join("logs/sim-04.out")).unwrap(),
        "4/3 2 2 1024 sim first\n0: 0\n1: 1\n3\n"
    );
    write(&north, "-C nvme", "true");
    north.say("submit --input job job").refused(&["needs the attribute nvme"]);
}

#[test]
fn steps_take_turns_and_each_part_has_its_own_tasks() {
    let mut site = Site::serving("north --cpus 4");
    write(
        &site,
        "-n 2",
        "for step in 1 2 3; do srun -n2 sh -c 'test $SLURM_PROCID = 1 || { mkdir turn; sleep 0.2; rmdir turn; }' & done; wait; srun -n3 true",
    );
    let said = site.say("run job");
    assert_eq!(
        (said.status, said.stderr.as_str()),
        (1, "srun: error: the step needs 3 CPUs, and the job has 2\n")
    );
    let steps = "srun echo $SLURM_NTASKS '\r' | tr -d '\r'; for n in 1 2; do srun -n1 -o last echo $n; srun -n1 -o s%s true; done; cat last; ls s[0-9]\n\
                 srun -K1 sh -c 'test $SLURM_PROCID = 0 || sleep 600; exit 1' || echo ended";
    write(&site, "-n 2 --overcommit", steps);
    for way in ["--home", "--input job"] {
        assert_eq!(site.say(&format!("run {way} job")).ok(), "2 \n2 \n2\ns2\ns4\nended\n");
    }
    site.reconfigure("# nodes = 1", "nodes = 3");
    write(
        &site,
        "-n 1 -c 2\nhetjob\n-N 2 --ntasks-per-node=2",
        "echo $SLURM_HET_SIZE $INTERTIE_NODES; srun --het-group=1 echo b; srun echo a",
    );
    assert_eq!(site.say("run job").ok(), "2 3\nb\nb\nb\nb\na\n");
    // Six tasks fit no one node.
    write(&site, "-n 6", "echo $SLURM_JOB_NUM_NODES $SLURM_TASKS_PER_NODE");
    assert_eq!(site.say("run job").ok(), "2 3(x2)\n");
    assert_eq!(
        site.say("run --part cpus=2 --part nodes=2,cpus=4,memory=2G -- echo $INTERTIE_CPUS $INTERTIE_MEMORY")
            .ok(),
        format!("6 {}\n", 3u64 << 30)
    );
}

#[test]
fn a_virtual_job_sees_its_allocation_and_a_physical_one_has_its_node() {
    let site = Site::serving("north --cpus 4");
    assert_eq!(site.say("run --model virtual -- nproc").ok(), "1\n");
    if site.has_sandbox() {
        let said = site.say("run --model virtual --memory 100M -- getconf _NPROCESSORS_ONLN; grep -c ^processor /proc/cpuinfo; head -1 /proc/meminfo");
        assert_eq!(said.ok(), "1\n1\nMemTotal: 102400 kB\n");
    }
    let whole = site.submit("--model physical -- echo begun; sleep 600");
    site.await_output(&whole);
    assert_eq!(site.list("explain")[0]["rule"], "pool.busy");
    site.say(&format!("job cancel {whole}")).ok();
}

#[test]
fn a_large_array_is_submitted_whole_and_once() {
    let site = Site::serving("north --cpus 1");
    site.say("drain").ok();
    write(&site, "--array=1-600", "true");
    let ids = site.json("submit --key once job")["ids"].clone();
    assert_eq!(site.json("submit --key once job")["ids"], ids);
    assert_eq!((ids.as_array().unwrap().len(), &site.json("status")["waiting_jobs"]), (600, &json!(600)));
}
