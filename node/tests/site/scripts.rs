//! sbatch scripts, and the allocation models.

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

fn size(job: &Value) -> Value {
    json!(["cpus", "nodes", "memory_bytes", "gpus", "time_s"].map(|key| job[key].clone()))
}

#[test]
fn sizes_are_those_that_sbatch_records() {
    let Some(cluster) = Cluster::slurm(3) else { return };
    let site = Site::new("north");
    // Room for the public scripts. These nodes never start, and Slurm records what it would give.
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
    let mut cluster = cluster;
    cluster.controller("restart");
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
        ("--array=1-4000000000", "has 4000000000 jobs, and the most is 250000"),
        ("-N1 -n4 --ntasks-per-node=2", "need 2 nodes"),
    ];
    for (directive, cause) in cases {
        write(&site, &format!("-q normal\n{directive}"), "true");
        site.say("submit --parse-only job").refused(&["job:3: ", cause]);
    }
}

#[test]
fn an_array_runs_as_guests_with_slurms_variables_and_output_names() {
    let (north, _south) = Site::pair("cpus=8");
    let body = "echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT $SLURM_NTASKS $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $SLURM_JOB_NAME $1\n\
                srun -l sh -c 'echo $SLURM_PROCID' | sort; srun -n1 sh -c 'exit 3' || echo $? >&2";
    write(&north, "-n 2 -c 2 --mem 1G -J sim\n--array=1-7:3 -o logs/%x-%2a.out", body);
    let ids = north.command("submit job").args(["--", "first"]).output().unwrap().stdout;
    for id in String::from_utf8(ids).unwrap().lines() {
        assert_eq!(north.json(&format!("job wait {id}"))["site"], "south");
        north.say(&format!("job fetch {id}")).ok();
    }
    assert_eq!(fs::read_dir(north.home().join("logs")).unwrap().count(), 3);
    assert_eq!(
        fs::read_to_string(north.home().join("logs/sim-04.out")).unwrap(),
        "4/3 2 2 1024 sim first\n0: 0\n1: 1\n3\n"
    );
    write(&north, "-C nvme", "true");
    north.say("submit job").refused(&["needs the attribute nvme"]);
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
    let steps = "srun echo $SLURM_NTASKS '\r' | tr -d '\r'; for n in 1 2; do srun -n1 -o last echo $n; srun -n1 -o s%s true; done; cat last; ls s*\n\
                 srun -K1 sh -c 'test $SLURM_PROCID = 0 || sleep 600; exit 1' || echo ended";
    write(&site, "-n 2 --overcommit", steps);
    assert_eq!(site.say("run job").ok(), "2 \n2 \n2\ns2\ns4\nended\n");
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
