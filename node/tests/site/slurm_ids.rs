//! Arrays and dependencies of home-bound scripts, whose ids are Slurm's own.

use rustix::process::Signal;

use crate::cluster::Cluster;
use crate::harness::{text, until};
use crate::people::{Daemon, People};

#[test]
fn a_dependency_on_an_array_waits_for_all_its_tasks() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let north = people.site(Some(&cluster), Daemon::Root);
    let ada = |script: &str| north.sh("ada", script);
    // The first task passes the array's id to Slurm's own `sbatch`, by a way that no reading of the script would find.
    let array = "intertie submit --parsable -a 1-2 --wrap 'all=$SLURM_ARRAY_JOB_ID; \
                 if [ $SLURM_ARRAY_TASK_ID = 1 ]; then sbatch -o next.txt -d afterany:$all --wrap \"ls go\"; \
                 else until [ -e go ]; do sleep 0.1; done; exit 1; fi'";
    let array = ada(array).ok().trim().to_owned();
    ada(&format!("intertie job wait {array}_1")).ok();
    assert!(
        ada(&format!("intertie job logs {array}_1; ls slurm-{array}_1.out")).ok().starts_with("Submitted")
    );
    let after = |condition: &str| ada(&format!("intertie submit -d {condition} --wrap 'ls go'"));
    let [if_ok, if_not, if_over, untyped] =
        ["afterok:", "afternotok:", "afterany:", ""].map(|kind| after(&format!("{kind}{array}")).ok());
    let pairs = after(&format!("aftercorr:{array} -a 1-2 --parsable")).ok().trim().to_owned();
    let early = after(&format!("afterany:{array}_1")).ok();
    for job in [early, format!("{pairs}_1")] {
        assert_eq!(north.site.json(&format!("job wait {job}"))["exit_code"], 2);
    }
    ada("test ! -e next.txt; touch go").ok();
    for job in [if_ok, format!("{pairs}_2")] {
        assert!(north.site.json(&format!("job wait {job}"))["started"].is_null());
    }
    north.site.say(&format!("job wait {if_not} {if_over} {untyped}")).ok();
    until(|| ada("cat next.txt").stdout == "go\n");

    // Slurm judges a job that it still has, and the site one that it has forgotten.
    let late = after(&format!("aftercorr:{array} -a 1-2 --parsable")).ok();
    assert_eq!(north.site.final_states(&late), ["done", "cancelled"]);
    let repeatable = format!("afterok:{array} --key again");
    let first = after(&repeatable).ok();
    cluster.sh("echo MinJobAge=2 >> $SLURM_CONF; scontrol reconfigure");
    until(|| cluster.try_sh(&format!("squeue -h -t all -j {array}")).stdout.is_empty());
    cluster.sh("sed -i /MinJobAge/d $SLURM_CONF; scontrol reconfigure");
    assert_eq!(after(&repeatable).ok(), first);
    let failed = text(&north.site.json(&format!("job show {array}_2"))["id"]);
    for condition in
        [format!("afterok:{array}"), format!("afterok:{failed}"), format!("afternotok:{array}_1")]
    {
        after(&condition).refused(&["can never be met", "has ended as"]);
    }
    north
        .site
        .say(&format!("job wait {}", after(&format!("'afterok:{array}_2?afterok:{array}_1'")).ok()))
        .ok();
    // Slurm refuses an id of Intertie's, and so never takes it for a job that is long over.
    for _ in 0..8 {
        let said = ada("sbatch -d afterok:$(intertie submit --wrap true) --wrap true");
        assert!(said.stderr.contains("dependency problem"), "{said:?}");
    }
    // The pool's longest job is that of the partition `main`.
    ada("intertie submit --wait -p guests -t 10-0 --requeue --wrap true").ok();
    assert!(north.site.list("jobs").iter().all(|job| job["rerun"] == false));
}

#[test]
fn an_array_keeps_its_limit_and_is_submitted_once() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let north = people.site(Some(&cluster), Daemon::WithDeputy);
    let ada = |script: &str| north.sh("ada", script);
    let submit = "intertie submit --key once --parsable -a 1-4%1 -o %j.txt --wrap \
                  'mkdir alone && sleep 1 && rmdir alone && echo $SLURM_ARRAY_TASK_ID | tee -a ran'";
    let array = ada(submit).ok().trim().to_owned();
    assert_eq!(ada(submit).ok().trim(), array);
    assert_eq!(ada(&format!("intertie job wait {array} >&2; sort ran")).ok(), "1\n2\n3\n4\n");
    assert_eq!(ada(&format!("intertie job logs {array}_3")).ok(), "3\n");
    // Neither the repetition nor a job that the site refuses leaves anything in the queue.
    north.site.say("quota set /north cpus=1").ok();
    ada("intertie submit -c 2 --wrap true").refused(&["quota"]);
    until(|| cluster.sh("squeue -h").is_empty());

    // `scancel` leaves no record of a task that has never been released.
    north.site.say("quota set /north cpus=4").ok();
    let array = ada("intertie submit --parsable --hold -a 1-2 --wrap true").ok().trim().to_owned();
    ada(&format!("scancel {array}_1; scontrol release {array}")).ok();
    assert_eq!(north.site.final_states(&array), ["cancelled", "done"]);
}

#[test]
fn a_script_that_waits_for_its_quota_is_on_hold_in_slurm() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let mut north = people.site(Some(&cluster), Daemon::WithDeputy);
    north.site.say("quota set /north jobs=1").ok();
    let submit =
        |flags: &str| north.sh("ada", &format!("intertie submit --parsable {flags}")).ok().trim().to_owned();
    let array = submit("-a 1-3 --wrap 'touch $SLURM_ARRAY_TASK_ID; until [ -e go ]; do sleep 0.1; done'");
    let [if_third, if_all, dropped] =
        [format!("-d afterok:{array}_3"), format!("-d afterany:{array}"), String::new()]
            .map(|flags| submit(&format!("{flags} --wrap 'ls 2 go'")));
    until(|| north.site.json(&format!("job show {array}_1"))["state"] == "running");
    assert_eq!(cluster.sh(&format!("squeue -rh -t PD -j {array} -o %r")), "JobHeldUser\nJobHeldUser");
    north.sh("ada", &format!("scancel {dropped}")).ok();
    assert_eq!(north.site.json(&format!("job wait {dropped}"))["state"], "cancelled");

    // The cancel reaches Slurm although the site cannot pass it on at first, and then crashes.
    north.stop_deputy();
    assert_eq!(north.site.json(&format!("job cancel {array}_3"))["state"], "cancelled");
    north.site.end(Signal::KILL);
    north.start_deputy();
    north.site.start();
    north.sh("ada", "touch go").ok();
    north.site.say(&format!("job wait {if_all}")).ok();
    assert!(north.site.json(&format!("job wait {if_third}"))["started"].is_null());
    assert!(!north.home("ada").join("3").exists());
    until(|| cluster.sh("squeue -h").is_empty());
}

#[test]
fn a_script_runs_in_a_reservation_of_the_site() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let north = people.site(Some(&cluster), Daemon::Root);
    let script = "held=$(intertie reserve --cpus 4 --time 20m --json | grep -o '[0-9a-f]\\{64\\}' | head -1); \
                  intertie submit --wait --reservation $held -t 1 -a 1-2 -o in%a --wrap 'echo $SLURM_JOB_RESERVATION' >&2; \
                  cut -c-9 in1 in2";
    assert_eq!(north.sh("ada", script).ok(), "intertie-\nintertie-\n");
}

#[test]
fn tasks_start_in_order_and_a_cancel_starts_none() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let north = people.site(Some(&cluster), Daemon::Root);
    let ada = |script: &str| north.sh("ada", script).ok();
    let wrap = "'echo $SLURM_ARRAY_TASK_ID >> ran; [ $SLURM_ARRAY_TASK_ID -le 8 ] || sleep 600'";
    let array = ada(&format!("intertie submit --parsable -a 1-60%1 --wrap {wrap}"));
    until(|| ada("touch ran; wc -l < ran") == "9\n");
    ada(&format!("intertie job cancel {array}"));
    until(|| cluster.sh("squeue -h").is_empty());
    assert_eq!(ada("cat ran"), ada("seq 9"));
}

#[test]
fn a_script_that_cannot_start_takes_no_quota_from_one_that_can() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let north = people.site(Some(&cluster), Daemon::Root);
    for line in ["quota set north jobs=1", "vo group add north/a", "vo group add north/b"] {
        north.site.say(line).ok();
    }
    for group in ["a", "b"] {
        north.site.say(&format!("vo member add north/{group} ada")).ok();
    }
    let script = "s() { intertie submit --parsable \"$@\"; }; s --hold --wrap true; s --begin now+1hour --wrap true; \
                  s --vo north/a --wrap 'sleep 2'; first=$(s --vo north/a -J chain --wrap true); \
                  intertie job wait $(s --vo north/b -d afterok:$first --wrap true) \
                  $(s --vo north/b -J chain -d singleton --wrap true)";
    north.sh("ada", &format!("timeout 80 bash -c '{}'", script.replace('\'', "'\\''"))).ok();
}
