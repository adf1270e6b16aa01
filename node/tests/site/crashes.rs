//! What survives `kill -9`.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Said, Site, settled, text, until};

fn kill_and_start(sites: [&mut Site; 2]) {
    let killed = sites.map(|site| (site.end(Signal::KILL), site).1);
    killed.into_iter().for_each(Site::start);
}

#[test]
fn ledgers_agree_after_both_are_killed_and_verify_offline() {
    let (mut north, mut south) = Site::pair("cpus=8");
    north.say("run --cpus 4 -- echo hello").ok();
    kill_and_start([&mut north, &mut south]);
    let [contract] = &settled(&north, &south)[..] else { panic!("not one contract") };
    assert_eq!(contract["receipt"]["exit_code"], 0);
    let export = format!("contract export {}", &text(&contract["id"])[..6]);
    let file = north.say(&export).ok();
    assert_eq!(file, south.say(&export).ok());

    assert_eq!([north.end(Signal::TERM), south.end(Signal::TERM)], [Some(0); 2]);
    fs::remove_dir_all(north.dir()).unwrap();
    fs::write(north.home().join("good"), &file).unwrap();
    assert_eq!(north.json("verify good")["valid"], true);
    fs::write(north.home().join("bad"), file.replace("\"cpus\": 4", "\"cpus\": 5")).unwrap();
    assert_eq!(north.json("verify bad")["valid"], false);
    north.say("verify bad").refused(&["not valid"]);
}

#[test]
fn a_job_that_runs_across_the_kill_finishes_once() {
    let (mut north, mut south) = Site::pair("cpus=8");
    let script = "echo begun; echo x >> count; sleep 3; echo ended";
    let run = north.command(&format!("run --cpus 4 --output count -- {script}")).spawn().unwrap();
    until(|| !north.list("jobs").is_empty());
    north.await_output(&text(&north.list("jobs")[0]["id"]));
    kill_and_start([&mut north, &mut south]);
    assert_eq!(Said::from(run.wait_with_output().unwrap()).ok(), "begun\nended\n");
    assert_eq!(fs::read_to_string(north.home().join("count")).unwrap(), "x\n");
    assert_eq!(settled(&north, &south).len(), 1);
}

#[test]
fn a_job_that_ends_while_both_are_down_comes_home() {
    let (mut north, mut south) = Site::pair("cpus=8");
    let job = north.submit("--cpus 4 -- echo begun; sleep 2; echo ended; exit 7");
    north.await_output(&job);
    let contract = text(&north.json(&format!("job show {job}"))["contract"]);
    south.end(Signal::KILL);
    north.end(Signal::KILL);
    until(|| south.dir().join("jobs").join(&contract).join("outcome").exists());
    south.start();
    north.start();
    assert_eq!(north.json(&format!("job wait {job}"))["exit_code"], 7);
    assert_eq!(north.say(&format!("job logs {job}")).ok(), "begun\nended\n");
    until(|| !south.dir().join("jobs").join(&contract).exists());
}

#[test]
fn a_job_waits_for_a_partner_that_is_down() {
    let (mut north, mut south) = Site::pair("cpus=8");
    south.end(Signal::KILL);
    until(|| north.list("peers")[0]["connected"] == false);
    let job = north.submit("--cpus 4 -- true");
    assert!(text(&north.json(&format!("job show {job}"))["reason"]).contains("south: cannot be reached"));
    kill_and_start([&mut north, &mut south]);
    assert_eq!(north.json(&format!("job wait {job}"))["state"], "done");
}

pub(crate) fn children(parent: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).unwrap();
    let lists: String =
        threads.flat_map(|thread| fs::read_to_string(thread?.path().join("children"))).collect();
    lists.split_whitespace().map(|child| child.parse().unwrap()).collect()
}

/// Kills what a power cut would: the daemon, and the wrapper of its one running job.
fn cut_power(site: &mut Site) {
    let wrappers: Vec<_> = children(site.pid() as i32).into_iter().flat_map(children).collect();
    site.end(Signal::KILL);
    for wrapper in wrappers {
        kill_process(Pid::from_raw(wrapper).unwrap(), Signal::KILL).unwrap();
    }
    site.start();
}

#[test]
fn a_job_that_dies_with_its_site_is_lost_unless_it_may_be_rerun() {
    let (north, mut south) = Site::pair("cpus=8");
    for (flag, state, attempt) in [("", "lost", 1), ("--rerun", "done", 2)] {
        let job = north.submit(&format!(
            "--cpus 4 --at south {flag} -- echo $INTERTIE_ATTEMPT; test $INTERTIE_ATTEMPT = 2 || sleep 60"
        ));
        north.await_output(&job);
        cut_power(&mut south);
        let ended = north.json(&format!("job wait {job}"));
        assert_eq!((text(&ended["state"]).as_str(), &ended["attempt"]), (state, &attempt.into()));
    }
    let endings: Vec<_> =
        settled(&north, &south).iter().map(|contract| text(&contract["receipt"]["ending"])).collect();
    assert_eq!(endings, ["lost", "lost", "exited"]);
}
