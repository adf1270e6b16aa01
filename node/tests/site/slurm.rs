//! Sites beside real Slurm clusters.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::{ACCOUNTS, Cluster};
use crate::harness::{Said, Site, settled, text, until};

const FILL: &str = "sbatch --parsable --exclusive --time=30 --output=/dev/null --wrap 'sleep 600'";

fn cpus_in_use(site: &Site) -> u64 {
    site.json("status")["pools"][0]["in_use"]["cpus"].as_u64().unwrap()
}

fn reason(site: &Site, job: &str) -> String {
    site.json(&format!("job show {job}"))["reason"].to_string()
}

#[test]
fn a_job_goes_from_one_cluster_to_another_while_their_users_keep_submitting() {
    let Some((alpha, beta)) = Cluster::slurm(2).zip(Cluster::slurm(3)) else { return };
    let rule = "[[vo]]\nname = 'north'\npools = ['main', 'gpu']\nbatch = { account = 'visitors', partition = 'guests' }";
    let (north, south) = (alpha.site("north", ""), beta.site("south", rule));
    let pools = south.json("status")["pools"].clone();
    assert_eq!(
        [&pools[0]["name"], &pools[0]["nodes"], &pools[1]["gpus"]],
        [&json!("main"), &json!(2), &json!(2)]
    );
    assert_eq!(pools[1]["attributes"].as_array().unwrap()[..3], ["gpu.a100", "nvme", std::env::consts::ARCH]);
    south.lend("cpus=8,gpus=1", &north);
    alpha.sh(&format!("{FILL}; {FILL} --partition=gpu"));
    beta.sh(&format!("{FILL} --nodelist=n1"));
    until(|| cpus_in_use(&north) == 4 && cpus_in_use(&south) == 4);
    fs::write(north.home().join("in"), "data").unwrap();
    beta.sh("scontrol update NodeName=n3 State=DRAIN Reason=test");
    until(|| north.list("peers")[0]["free"]["cpus"] == 4);
    let line =
        "run --cpus 3 --input in --output out -- cp in out; echo $INTERTIE_SITE; echo warning >&2; exit 7";
    let run = north.command(line).spawn().unwrap();
    assert_eq!(beta.sh("srun echo local"), "local");
    let said = Said::from(run.wait_with_output().unwrap());
    assert_eq!(
        (said.status, said.stdout.as_str(), said.stderr.lines().last()),
        (7, "south\n", Some("warning")),
        "{said:?}"
    );
    assert_eq!(fs::read_to_string(north.home().join("out")).unwrap(), "data");
    let contract =
        settled(&north, &south).into_iter().find(|one| one["receipt"]["ending"] == "exited").unwrap();
    assert!(contract["receipt"]["peak_memory_bytes"].as_u64() > Some(0), "{contract}");
    let record = beta.sh(&format!("squeue -h -t all -o '%a %P %C %j' | grep {}", text(&contract["id"])));
    assert!(record.starts_with("visitors g") && record.contains(" 3 intertie-"), "{record}");
    beta.sh("scontrol update NodeName=n3 State=RESUME");
    assert_eq!(
        south.say("run --home --gpus 1 -- echo $SLURM_JOB_PARTITION $CUDA_VISIBLE_DEVICES").ok(),
        "gpu 0\n"
    );
    // The VO's partition lacks that node, which Slurm tells in its own words.
    let ended = north.json(&format!("job wait {}", north.submit("--at south --gpus 1 -- true")));
    assert!(text(&ended["reason"]).contains("south: Slurm refuses it: "), "{ended}");
}

#[test]
fn slurms_jobs_reservations_and_drained_nodes_enter_the_calendar() {
    let Some(cluster) = Cluster::slurm(3) else { return };
    let site = cluster.site("north", "");
    let fits =
        |flags: &str| text(&site.list(&format!("explain --constraint x86_64|aarch64 {flags}"))[0]["fits"]);
    assert_eq!(fits("--nodes 2 --cpus 8"), "now");
    cluster.sh("scontrol create reservation StartTime=now+2hours Duration=60 Nodes=n1 Users=root");
    until(|| fits("--nodes 2 --cpus 8 --time 3h") == "later");
    assert_eq!(fits("--nodes 2 --cpus 8 --time 1h"), "now");
    let name = "'a|\n1|RUNNING|'";
    cluster.sh(&format!(
        "sbatch --nodelist=n1 --ntasks=3 --time=20 --job-name={name} --output=/dev/null --wrap 'sleep 600'"
    ));
    until(|| cpus_in_use(&site) == 3);
    assert_eq!([fits("--nodes 2 --cpus 2"), fits("--nodes 2 --cpus 4")], ["now", "later"]);
    cluster.sh("scontrol update NodeName=n2 State=DRAIN Reason=test");
    until(|| fits("--nodes 2 --cpus 2") == "later");
    assert!(site.say("status").ok().contains("n2: down, drained"));
    // Its own job is counted once.
    let job = site.submit("--time 5m --constraint nvme -- echo begun; sleep 600");
    site.await_output(&job);
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert_eq!(site.json("status")["pools"][1]["in_use"]["cpus"], 1);
    assert_eq!(site.json(&format!("job cancel {job}"))["state"], "cancelled");
    assert_eq!(site.say(&format!("job logs {job}")).ok(), "begun\n");
}

#[test]
fn a_home_job_in_slurms_queue_moves_to_a_partner_and_runs_once() {
    let Some(cluster) = Cluster::slurm(2) else { return };
    let (north, south) = (cluster.site("north", ""), Site::serving("south --cpus 4"));
    south.lend("cpus=4", &north);
    let (local, blocker) = (
        cluster.sh(&format!("{FILL} --partition=gpu >/dev/null; {FILL}")),
        south.submit("--cpus 4 -- sleep 600"),
    );
    until(|| cpus_in_use(&north) == 4);
    let jobs =
        ["", "--at north"].map(|flags| north.submit(&format!("{flags} --cpus 4 -- echo $INTERTIE_SITE")));
    until(|| cluster.sh("squeue -h -t pending -o %j").lines().count() == 2);
    assert!(reason(&north, &jobs[0]).contains("in the queue of the batch system"));
    south.say(&format!("job cancel {blocker}")).ok();
    assert_eq!(north.json(&format!("job wait {}", jobs[0]))["site"], "south");
    cluster.sh(&format!("scancel {local}"));
    assert_eq!(north.json(&format!("job wait {}", jobs[1]))["site"], "north");
    let ran = |contract: &&serde_json::Value| contract["receipt"]["ending"] == "exited";
    assert_eq!(north.list("contract list").iter().filter(ran).count(), 2);
    until(|| !cluster.sh("squeue -h -o %j").contains("intertie"));
}

#[test]
fn a_kill_right_after_sbatch_and_a_controller_that_is_down_lose_and_repeat_nothing() {
    let Some(mut cluster) = Cluster::slurm(2) else { return };
    // The real command, after which the daemon is killed before it can read the answer.
    let (shim, trace) = (cluster.dir().join("sbatch"), cluster.dir().join("trace"));
    fs::write(
        &shim,
        "#!/bin/sh\n/usr/bin/sbatch \"$@\"\n[ $1 != --test-only ] || exit\nrm \"$0\"\nkill -9 $PPID\n",
    )
    .unwrap();
    fs::set_permissions(&shim, fs::Permissions::from_mode(0o755)).unwrap();
    let mut site = cluster.site("north", "");
    site.end(Signal::TERM);
    site.prefix.extend(["env".into(), format!("PATH={}:/usr/bin:/bin", cluster.dir().display())]);
    site.start();
    let wait = format!("until test -e {0}.go; do sleep 0.1; done", trace.display());
    let mut submit = site
        .command(&format!("submit --home --key once -- echo ran | tee -a {}; {wait}", trace.display()))
        .spawn()
        .unwrap();
    until(|| !shim.exists() && site.say("status").status != 0);
    site.end(Signal::KILL);
    let name = cluster.sh("squeue -h -o %j");
    let orphan = format!("{}{}", &name[..name.len() - 64], "0".repeat(64));
    cluster.sh(&format!("sbatch --hold --job-name={orphan} --wrap true"));
    site.edit_config("[backend]", "[backend]\nspool = 'other'");
    site.say("serve").refused(&["jobs are still with the backend slurm"]);
    site.edit_config("spool = 'other'", "");
    site.start();
    submit.wait().unwrap();
    let job = text(&site.list("jobs")[0]["id"]);
    site.await_output(&job);
    site.edit_config("[backend]", "[backend]\nspool = 'other'");
    site.say("restart").refused(&["the daemon goes on", "jobs are still with the backend slurm"]);
    site.edit_config("spool = 'other'", "");
    until(|| cluster.sh("squeue -h -o %j") == name);
    cluster.controller("restart");
    cluster.controller("stop");
    until(|| !site.json("status")["backend_problem"].is_null());
    let later = site.submit("-- true");
    assert!(reason(&site, &later).contains("backend.down"));
    fs::write(trace.with_extension("go"), "").unwrap();
    assert_eq!(site.json(&format!("job wait {job}"))["state"], "done");
    cluster.controller("start");
    assert_eq!(site.json(&format!("job wait {later}"))["state"], "done");

    let spool = fs::read_dir(site.dir().join("spool")).unwrap().next().unwrap().unwrap().path();
    until(|| fs::read_dir(&spool).unwrap().count() == 1);

    // A spool that is not mounted must not make a job that runs look unstarted.
    let job = site.submit(&format!("--home -- echo again | tee -a {}; sleep 600", trace.display()));
    site.await_output(&job);
    site.end(Signal::KILL);
    fs::rename(&spool, spool.with_extension("away")).unwrap();
    site.start();
    site.say(&format!("job cancel {job}")).ok();
    assert_eq!(site.json(&format!("job wait {job}"))["state"], "lost");
    assert_eq!(fs::read_to_string(trace).unwrap(), "ran\nagain\n");
}

#[test]
fn a_guest_reaches_neither_the_keys_nor_the_api_and_its_words_stay_text() {
    let Some(cluster) = Cluster::slurm(3) else { return };
    let (north, south) = (Site::serving("north --cpus 1"), cluster.site(&format!("south {ACCOUNTS}"), ""));
    south.lend("cpus=8", &north);
    let (key, conf) = (south.dir().join("keys/working.key"), cluster.dir().join("slurm.conf"));
    let secret = fs::read_to_string(&key).unwrap();
    let (read, site) = (format!("cat {}", key.display()), south.dir().display().to_string());
    let attempts = format!(
        "export SLURM_CONF={}; {read}; srun {read}; /usr/bin/srun {read}; timeout 5 sbatch --output=copy --wrap '{read}; sleep 600'; \
         curl -s --unix-socket {site}/api.sock http://localhost/v1/status; sleep 3; cat copy; echo tried",
        conf.display()
    );
    for nodes in [1, 2] {
        let said = north.say(&format!("run --at south --nodes {nodes} -- {attempts}"));
        assert!(said.stdout.ends_with("tried\n") && !said.stdout.contains("\"pools\""), "{said:?}");
        assert!(!format!("{said:?}").contains(secret.trim()));
    }
    // Its log is replaced by a link to the key.
    let said = north.say(&format!("run --at south --nodes 2 -- ln -sf {} ../../stdout", key.display()));
    assert!(!format!("{said:?}").contains(secret.trim()));
    until(|| cluster.sh("squeue -h").is_empty());
    let words = "a'\"\n#SBATCH --nodes=2\n$(touch escaped) `id` %j";
    let mut command = north.command("run --at south --name");
    let said = Said::from(command.args([words, "--", "printf", "%s", words]).output().unwrap());
    assert_eq!(said.ok(), words);
    assert!(!cluster.sh("scontrol show jobs").contains("SBATCH"));
}

#[test]
fn scripts_of_several_nodes_run_as_guests_with_the_real_srun() {
    let Some(cluster) = Cluster::slurm(3) else { return };
    let (north, mut south) =
        (Site::serving("north --cpus 1"), cluster.site(&format!("south {ACCOUNTS}"), ""));
    south.lend("cpus=8", &north);
    let report = "sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME $(id -un)' | sort";
    let scripts = [
        (
            format!("#SBATCH -N 2 --ntasks-per-node=2\necho $SLURM_NTASKS; srun {report}"),
            "4\n0 n1 U\n1 n1 U\n2 n2 U\n3 n2 U\n",
        ),
        (
            format!("#SBATCH -n 1\n#SBATCH hetjob\n#SBATCH -n 2\nsrun --het-group=1 {report}"),
            "0 n2 U\n1 n2 U\n",
        ),
    ];
    for (script, printed) in scripts {
        fs::write(north.home().join("job"), format!("#!/bin/sh\n{script}")).unwrap();
        assert_eq!(north.say("run --input job job").ok().replace("games", "U").replace("news", "U"), printed);
    }
    let config = south.dir().join("site.toml");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("\nseveral_nodes", "\n# several_nodes"))
        .unwrap();
    south.reconfigure("accounts = ", "# accounts = ");
    until(|| north.list("explain --nodes 2")[1]["rule"] == "pool.accounts");
}

#[test]
fn a_firm_job_has_a_reservation_and_a_physical_one_its_node() {
    let Some(cluster) = Cluster::slurm(2) else { return };
    let (north, south) = (Site::serving("north --cpus 1"), cluster.site("south", ""));
    south.lend("cpus=8", &north);
    let job = north.submit("--firm --cpus 2 --time 5m -- echo begun; sleep 600");
    north.await_output(&job);
    let reservation = cluster.sh("squeue -h -o %v");
    assert!(cluster.sh(&format!("scontrol show reservation {reservation}")).contains("CoreCnt=2 "));
    assert_eq!(north.json(&format!("job cancel {job}"))["state"], "cancelled");
    until(|| cluster.sh("scontrol show reservation").starts_with("No reservations"));
    let job = north.submit("--at south --model physical -- echo begun; sleep 600");
    north.await_output(&job);
    assert_eq!(cluster.sh("squeue -h -o '%C %h'"), "4 NO");
    // Whoever ends it behind the site's back, it is accounted for.
    cluster.sh("scancel $(squeue -h -o %i)");
    assert_eq!(north.json(&format!("job wait {job}"))["state"], "failed");
    assert_eq!(north.say("run --at south --model virtual -- nproc").ok(), "1\n");
}
