//! The limits of Slurm's accounting, and its limit on calls.

use super::{assert_fails_with, ended, findings, in_slurm, pair};
use crate::cluster::{Layout, NODE};
use crate::harness::{text, until};
use crate::people::{Daemon, People};

#[test]
fn what_a_limit_rules_out_ends_at_once_and_does_not_count_against_the_site() {
    let Some(cluster) = Layout::of(&[NODE], "").accounted("nobody:visitors").start() else { return };
    let (north, south) = pair(&cluster, "");
    cluster.sh("sacctmgr -i modify qos normal set MaxTRESPerJob=cpu=3 MaxTRESPerUser=mem=2G MaxWall=10");
    // `sbatch` takes all of these, and Slurm would keep them waiting for ever.
    let cases = [
        ("--cpus 4 --memory 1G --time 5m", "QOSMaxCpuPerJobLimit"),
        ("--time 11m", "QOSMaxWallDurationPerJobLimit"),
        ("--memory 3G --time 5m", "QOSMaxMemoryPerUser"),
    ];
    for (flags, words) in cases {
        assert_fails_with(&ended(&north, &format!("--at south {flags} -- true")), words);
        assert_fails_with(&ended(&south, &format!("--home {flags} -- true")), words);
    }
    assert_fails_with(&ended(&south, "-c 4 -t 5 --wrap true"), "QOSMaxCpuPerJobLimit");
    assert!(north.list("peers")[0]["backed_off_until"].is_null());
    until(|| cluster.sh("squeue -h").is_empty());

    // The longest time that Slurm allows is to be had, though it leaves the wrapper no margin.
    for flags in ["", "Flags=DenyOnLimit"] {
        cluster.sh(&format!("sacctmgr -i modify qos normal set MaxWall=10 {flags} || true"));
        let longest = ended(&north, "--at south --time 10m -- true");
        assert_eq!(
            (text(&longest["state"]), in_slurm(&cluster, &longest, "%l")),
            ("done".into(), "10:00".into())
        );
    }
    south.say("submit --home --cpus 4 --time 2m -- true").refused(&["Slurm refuses it: QOSMax"]);
    assert_eq!(north.list("explain --at south --cpus 4 --time 2m")[0]["fits"], "never");
}

#[test]
fn a_job_that_a_limit_only_holds_back_waits_with_slurms_reason() {
    let Some(cluster) = Layout::of(&[NODE], "").accounted("nobody:visitors").start() else { return };
    let site = cluster.site("north", "");
    cluster.sh("sacctmgr -i modify qos normal set MaxTRESPerUser=cpu=2");
    let first = site.submit("--home --cpus 2 -- echo begun; sleep 600");
    site.await_output(&first);
    let second = site.submit("--home -- true");
    let show = || site.json(&format!("job show {second}"));
    until(|| text(&show()["reason"]).contains("QOSMaxCpuPerUserLimit"));
    // Once its start window is over, it waits in Slurm's queue for as long as it takes.
    std::thread::sleep(std::time::Duration::from_secs(60));
    until(|| show()["attempt"] == 2 && text(&show()["reason"]).contains("in the queue"));
    let contract = site.json(&format!("contract show {}", text(&show()["contract"])));
    let days = |time: &serde_json::Value| text(time).parse::<jiff::Timestamp>().unwrap().as_second() / 86_400;
    assert!(days(&contract["start_by"]) > days(&show()["submitted"]) + 7, "{contract}");
    site.say(&format!("job cancel {first}")).ok();
    assert_eq!(super::over(&site, &second)["state"], "done");
}

#[test]
fn a_missing_association_is_found_and_stops_only_its_own_jobs() {
    let Some(cluster) = Layout::of(&[NODE, NODE], "").accounted("news:visitors").start() else { return };
    let (north, south) = pair(&cluster, crate::cluster::ACCOUNTS);
    assert_fails_with(&ended(&north, "--at south -- true"), "Invalid account");
    assert!(
        findings(&south, "failed").contains("cannot run in the pool main: Slurm refuses it: Invalid account")
    );
    assert!(south.say("status").ok().contains("`intertie doctor` tries it in the pool main"));
    cluster.sh("sacctmgr -i add user nobody account=visitors");
    let failed = findings(&south, "failed");
    assert!(
        failed.starts_with("in the pool main, no job of the account games") && failed.lines().count() == 1,
        "{failed}"
    );
    assert!(south.say("status").ok().contains("and on a node of each pool"));
    assert_eq!(north.say("run --at south --firm --nodes 2 --time 5m -- id -un").ok(), "news\n");
}

#[test]
fn a_daemon_that_is_not_root_stays_within_the_limit_on_calls() {
    let Some(people) = People::new() else { return };
    let layout = Layout { prefix: people.prefix(), ..Layout::of(&[NODE], "") };
    let Some(cluster) = layout.with("SlurmctldParameters=rl_enable").start() else { return };
    let north = people.site(Some(&cluster), Daemon::WithDeputy);
    let calls = || -> u64 {
        let users = "sdiag | sed -n '/statistics by user/,$p' | grep -v '( *0)'";
        cluster
            .sh(&format!("{users} | grep -o 'count:[0-9]*' | awk -F: '{{ n += $2 }} END {{ print n + 0 }}'"))
            .parse()
            .unwrap()
    };
    let rate_during = |work: &dyn Fn()| {
        let (before, since) = (calls(), std::time::Instant::now());
        work();
        (calls() - before) as f64 / since.elapsed().as_secs_f64()
    };
    let pause = || std::thread::sleep(std::time::Duration::from_secs(30));
    pause();
    let idle = rate_during(&pause);
    assert!(idle > 0.0 && idle < 0.5, "{idle} calls a second");
    let job = north.sh("ada", "intertie submit --home -- sh -c 'echo begun; sleep 600'").ok();
    north.site.await_output(job.trim());
    let busy = rate_during(&pause);
    assert!(busy > idle && busy < 1.5, "{busy} calls a second");
}

#[test]
fn a_job_that_can_start_later_is_not_taken_for_hopeless() {
    let Some(cluster) = Layout::of(&["CPUs=8 RealMemory=4096"], "").accounted("nobody:visitors").start()
    else {
        return;
    };
    // The limit of the partition's QOS comes before that of the job's.
    cluster.sh("sacctmgr -i add qos wide MaxTRESPerUser=cpu=4; sacctmgr -i modify qos normal set MaxTRESPerUser=cpu=2");
    until(|| cluster.try_sh("scontrol update PartitionName=main QoS=wide").status == 0);
    let site = cluster.site("north", "");
    let waits_and_runs = |reason: &str, release: &str| {
        let job = site.submit("-c 4 --wrap true");
        until(|| text(&site.json(&format!("job show {job}"))["reason"]).contains(reason));
        cluster.sh(release);
        assert_eq!(super::over(&site, &job)["state"], "done");
    };
    let blocker = cluster.sh("sbatch --parsable -c 4 -o /dev/null --wrap 'sleep 600'");
    waits_and_runs("holds it back: QOSMaxCpuPerUserLimit", &format!("scancel {blocker}"));
    cluster.sh("sacctmgr -i modify user root set GrpTRES=cpu=0");
    waits_and_runs("holds it back: AssocGrpCpuLimit", "sacctmgr -i modify user root set GrpTRES=cpu=-1");
}
