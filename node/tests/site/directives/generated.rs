//! Generated directives, given both to the real sbatch and to Intertie.

// `--parse-only` does not show the earliest start, so the reader of `--begin` is compiled into this test.
#[path = "../../../jobfile/src/sbatch/begin.rs"]
mod begin;

use std::fs;

use fastrand::Rng;
use intertie_protocol::{Size, Span};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::harness::Site;

const CASES: usize = 300;
const ZONE: &str = "CET-1CEST,M3.5.0,M10.5.0/3";
const FIELDS: &str = "Name:|,TimeLimit:|,tres-alloc:|,NumNodes:|,NumTasks:|,tres-per-node:|,tres-per-task:|,\
    tres-per-job:|,mem-per-tres:|,cpus-per-tres:|,EligibleTime:|,cpus-per-task:|,NTPerNode:|";

/// The chance in a hundred that a case has the option, its spellings, its valid values, and some invalid ones.
const OPTIONS: &[(u8, &str, &str, &str)] = &[
    (45, "-N --nodes", "1 2 3 2-4 1-2 2-2", "x 3-2"),
    (45, "-n --ntasks", "1 2 3 4 6 12", "0 two 1.5"),
    (35, "-c --cpus-per-task --cpus-per-t", "1 2 3", "0 -2"),
    (20, "--ntasks-per-node --tasks-per-node --ntasks-per-n", "1 2 4", "0 many"),
    (25, "--mem", "100 2G 1500K 3g 512MB 1024m", "lots 4X"),
    (15, "--mem-per-cpu --mem-per-c", "100 1G 1500", "-1"),
    (
        50,
        "-t --time",
        "5 90 1:30 2:03:04 1-0 2-3 1-2:03 1-02:03:04 0:10 100:00 36:00:00",
        "soon 1:2:3:4 1-2-3",
    ),
    (
        20,
        "-a --array --arr",
        "0-3 1,3,7 0-15:4 5 1-3,2-5 [1-4] 1-4%2 1-2%1,9 1,,2 1-9:4%2,20",
        "3-1 a 1-5:0 5:2 1-",
    ),
    (
        30,
        "-b --begin --beg",
        "now now+1hour now+600 now+90minutes now+2days NOW+1Week now-1hour 16:00 4:30pm 12:15AM 12:00pm 23:59:58 \
         midnight noon teatime fika today tomorrow tomorrowT09:00 12/31/37 123137 12.31.37 07/04 0102 \
         2037-03-01 2037-07-01T09:30 2037-07-01T09:30:15 2037-02-31 12/31/37-18:00 2037-03-29T02:30",
        "later now+1h now+5min 25:00 12:60 13/01/37 2037-13-01 13:00pm now+ 9",
    ),
    (
        10,
        "--signal --sig",
        "USR1 B:USR1@120 SIGTERM@30 10@5 R:usr2@65535 b:int",
        "NOSUCH USR1@x USR1@70000 0",
    ),
    (5, "--open-mode --open", "append truncate a", "sometimes"),
    (5, "--mincpus", "1", "x"),
    (4, "--threads-per-core", "1", "x"),
    (4, "--sockets-per-node", "1 2", "x"),
    (3, "--cores-per-socket", "1", "x"),
    (3, "-B --extra-node-info", "2 2:1 1:1:1 *:1", "x"),
    (4, "--hint", "nomultithread compute_bound", "nomultithread"),
    (4, "--ntasks-per-core", "1", "1"),
    (8, "--comment", "'a#b' \"x\" a\\#b", "'open"),
];

/// A case has at most one of these ways to ask for GPUs.
const GPUS: &[&str] = &[
    "--gres=gpu",
    "--gres=gpu:2",
    "--gres gpu:a100:2",
    "--gpus-per-node=2",
    "--gpus-per-node=a100:1",
    "-G4",
    "--gpus=a100:6",
    "--gres=gpu:1 --mem-per-gpu=1G",
    "-G 6 --cpus-per-gpu=2",
    "-n2 --gpus-per-task=2",
    "--gres=gpu:2 --ntasks-per-gpu=2",
    "--gres=none",
    "-G4 --gpus-per-node=2",
    "--mem-per-gpu=1G",
    "--gres=gpu:x:y",
    "--gpus-per-socket=1",
];

/// Directives without a value, and some that sbatch refuses whatever else is given.
const OTHERS: &[&str] = &[
    "--requeue",
    "--no-req",
    "-Q",
    "-k",
    "--nice",
    "--exclusive=never",
    "--requeue --hold=yes",
    "--memory=8G",
    "--cpu-per-task 4",
    "--nt=2",
    "-Y",
    "stray",
];

struct Case {
    script: String,
    begin: Option<&'static str>,
}

fn generate(random: &mut Rng) -> Case {
    let pick =
        |random: &mut Rng, words: &'static str| random.choice(words.split(' ').collect::<Vec<_>>()).unwrap();
    let (mut options, mut begin) = (Vec::new(), None);
    for (chance, spellings, valid, invalid) in OPTIONS {
        if random.u8(..100) >= *chance {
            continue;
        }
        let values = if random.u8(..100) < 5 { invalid } else { valid };
        let (name, value) = (pick(random, spellings), pick(random, values));
        let attached = if name.starts_with("--") { "=" } else { "" };
        options
            .push([name, value].join(random.choice([attached, attached, " ", "\t", "\n#SBATCH "]).unwrap()));
        begin = begin.or(spellings.contains("--begin").then_some(value));
    }
    for (chance, list) in [(30, GPUS), (15, OTHERS)] {
        if random.u8(..100) < chance {
            options.push(random.choice(list).unwrap().to_string());
        }
    }
    random.shuffle(&mut options);
    let mut script = "#!/bin/sh\n#SBATCH -p big".to_owned();
    for option in options {
        script +=
            random.choice([" ", "\n#SBATCH ", "  # -n 7\n\n#SBATCH\t", "\n##SBATCH -N 4\n#SBATCH "]).unwrap();
        script += &option;
    }
    Case { script: script + "\ntrue\n#SBATCH -n 9\n", begin }
}

/// The totals of a job on its fewest nodes.
#[derive(Debug, PartialEq)]
struct Reading {
    jobs: usize,
    cpus: u64,
    nodes: u64,
    gpus: u64,
    memory: Option<u64>,
    minutes: Option<u64>,
}

/// Gives what was said if the script cannot be read, or has an option that sbatch lacks.
fn ours(site: &Site, file: &str) -> Result<Reading, String> {
    let said = site.say(&format!("--json submit --parse-only {file}"));
    if said.status != 0 || said.stdout.contains("sbatch has no option") {
        return Err(said.stdout + &said.stderr);
    }
    let jobs: Vec<serde_json::Value> = serde_json::from_str(&said.stdout).unwrap();
    let [cpus, nodes, gpus, memory, time] =
        ["cpus", "nodes", "gpus", "memory_bytes", "time_s"].map(|key| jobs[0][key].as_u64());
    Ok(Reading {
        jobs: jobs.len(),
        cpus: cpus.or(nodes).unwrap_or(1),
        nodes: nodes.unwrap_or(1),
        gpus: gpus.unwrap_or(0),
        memory,
        minutes: time.map(|time| time.div_ceil(60)),
    })
}

/// Without accounting, Slurm keeps GPUs, and what goes by them, as they were asked for.
fn theirs(row: &[&str], jobs: usize, script: &str) -> Reading {
    let resource = |key| row[2].split(',').find_map(|item| item.strip_prefix(key)).unwrap_or("0");
    let count =
        |field: &str| field.rsplit(':').next().unwrap().parse().unwrap_or(u64::from(field.contains("gpu")));
    // For a range of nodes, a waiting job's CPUs and nodes are only estimates, which may be too low for its tasks.
    let (tasks, estimate) = (count(row[4]), count(resource("cpu=")));
    let nodes = count(resource("node=")).max(if row[12] == "0" { 1 } else { tasks.div_ceil(count(row[12])) });
    // Where the GPUs decide the number of nodes, Slurm keeps it apart from that estimate.
    let is_by_gpu = script.contains("--ntasks-per-gpu") && estimate > tasks * count(row[11]);
    let nodes = if is_by_gpu { count(row[3]) } else { nodes };
    let gpus = (nodes * count(row[5])).max(tasks * count(row[6])).max(count(row[7]));
    let cpus = estimate.max(tasks.max(nodes) * count(row[11])).max(gpus * count(row[9]));
    let memory = || match resource("mem=").parse::<Size>().unwrap().0 {
        _ if script.contains("--mem-per-gpu") => (gpus * count(row[8])) << 20,
        bytes if script.contains("--mem-per-c") => bytes / estimate * cpus,
        bytes => bytes / count(resource("node=")) * nodes,
    };
    Reading {
        jobs,
        cpus,
        nodes,
        gpus,
        memory: script.contains("--mem").then(memory),
        minutes: row[1].parse::<Span>().ok().map(|limit| limit.0 / 60_000),
    }
}

#[test]
fn generated_directives_are_read_as_sbatch_reads_them() {
    let Some(cluster) = super::roomy_cluster() else { return };
    let seed = std::env::var("INTERTIE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (site, mut random) = (Site::new("north"), Rng::with_seed(seed));
    let cases: Vec<_> = (0..CASES).map(|_| generate(&mut random)).collect();
    for (number, case) in cases.iter().enumerate() {
        fs::write(site.home().join(number.to_string()), &case.script).unwrap();
    }
    let (home, last) = (site.home().display(), CASES - 1);
    let records = cluster.sh(&format!(
        "cd {home}; export TZ={ZONE} SLURM_TIME_FORMAT=%s
         for case in $(seq 0 {last}); do date +%s; sbatch $case >$case.said 2>&1 || true; done >times; date +%s >>times
         squeue -hr -O '{FIELDS}'; scancel --user root"
    ));
    let read = |name: &str| fs::read_to_string(site.home().join(name)).unwrap();
    let times: Vec<i64> = read("times").lines().map(|time| time.parse().unwrap()).collect();
    let rows: Vec<Vec<_>> = records.lines().map(|row| row.split('|').collect()).collect();
    let (mut differences, mut accepted) = (Vec::new(), 0);
    for (number, case) in cases.iter().enumerate() {
        let (name, mut differ) =
            (number.to_string(), |text| differences.push(format!("{}{text}\n", case.script)));
        let own: Vec<_> = rows.iter().filter(|row| row[0] == name).collect();
        match (ours(&site, &name), own.first()) {
            (Err(_), None) => {}
            // The partition has four nodes, so Slurm refuses a larger job however it reads it.
            (Ok(ours), None) if ours.nodes > 4 => {}
            (Ok(ours), Some(row)) => {
                accepted += 1;
                let theirs = theirs(row, own.len(), &case.script);
                if ours != theirs {
                    differ(format!("ours {ours:?}\ntheirs {theirs:?}\n{row:?}"));
                }
                // sbatch read the clock at some time between these two, and a time in the past means at once.
                let starts = [times[number], times[number + 1]].map(|time| {
                    let now = Timestamp::from_second(time).unwrap().to_zoned(TimeZone::posix(ZONE).unwrap());
                    case.begin.map_or(0, |text| begin::read(text, &now).unwrap().as_second())
                });
                let is_right = row[10].parse().is_ok_and(|start| (starts[0]..=starts[1]).contains(&start));
                if starts[0] > times[number + 1] && !is_right {
                    differ(format!("we begin at {starts:?}, and Slurm at {}", row[10]));
                }
            }
            (ours, _) => differ(format!("ours {ours:?}\ntheirs {}", read(&format!("{name}.said")))),
        }
    }
    assert!(
        differences.is_empty(),
        "with seed {seed}, {} differ:\n{}",
        differences.len(),
        differences.join("\n")
    );
    assert!((CASES / 2..CASES * 9 / 10).contains(&accepted), "sbatch accepted {accepted}");
}
