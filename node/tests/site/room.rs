//! The disk as a resource: limits, bookings and results, on file systems that are really small.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Site, text, until};

/// A tmpfs that holds one of a site's folders.
pub(crate) struct Mount(PathBuf);

impl Mount {
    pub(crate) fn at(site: &mut Site, folder: &str, size: &str) -> Option<Self> {
        site.end(Signal::TERM);
        let script = r#"cp -a "$1" old; mount -t tmpfs -o "size=$2" tmpfs "$1"; cp -a old/. "$1"; rm -r old"#;
        let mut mount = Command::new("sh");
        mount.args(["-ec", script, "sh", folder, size]).current_dir(site.home());
        if !mount.output().unwrap().status.success() {
            crate::skipped(format_args!("it needs root, to mount a tmpfs"));
            return None;
        }
        site.start();
        Some(Self(site.home().join(folder)))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).status().ok();
    }
}

/// A site of 1 CPU and its partner of 8. The one that is named has a disk of that size.
fn pair_with(small: &str, size: &str) -> Option<(Site, Site, Mount)> {
    let (mut north, mut south) = (Site::serving("north --cpus 1"), Site::serving("south --cpus 8"));
    let mount = Mount::at(if small == "north" { &mut north } else { &mut south }, "site", size)?;
    south.lend("cpus=6", &north);
    Some((north, south, mount))
}

fn ended(site: &Site, job: &str) -> Value {
    site.json(&format!("job wait {job}"))
}

#[track_caller]
fn fails_with(job: &Value, words: &str) {
    assert!(job["state"] == "failed" && text(&job["reason"]).contains(words), "{job}");
}

fn reason(site: &Site, job: &str) -> String {
    site.json(&format!("job show {job}"))["reason"].as_str().unwrap_or_default().into()
}

fn leave_free(site: &Site, mebibytes: u32) {
    let free = "$(df --output=avail -B1 site | tail -n1)";
    site.shell(&format!("fallocate -l $(( {free} - ({mebibytes} << 20) )) site/filler"));
}

const GREEDY: [&str; 4] = [
    "yes > file; sleep 600",
    "for n in 1 2 3 4 5 6; do yes > $n & done; sleep 600",
    "while fallocate -l 20M $((n += 1)); do :; done; yes > rest; sleep 600",
    "exec 3> hidden; rm hidden; yes >&3; sleep 600",
];

#[test]
fn a_greedy_guest_is_ended_and_the_hosts_own_job_keeps_its_files() {
    // The folders of jobs are in memory on the first disk, and watched on the second.
    for size in ["100M", "1200M"] {
        let Some((north, south, _mount)) = pair_with("south", size) else { return };
        let steady =
            "until [ $((n += 1)) = 100 ]; do head -c 30000 /dev/zero | tee -a kept || exit; sleep 0.05; done";
        let own = south.submit(&format!("--output kept -- {steady}"));
        let bystander = north.submit("--at south -- head -c 200000 /dev/zero > file; sleep 5");
        for script in GREEDY {
            fails_with(&ended(&north, &north.submit(&format!("--at south -- {script}"))), "disk");
        }
        fails_with(&ended(&north, &north.submit("--at south -- yes")), "output limit");
        assert_eq!([&ended(&south, &own)["state"], &ended(&north, &bystander)["state"]], ["done"; 2]);
        south.say(&format!("job fetch {own}")).ok();
        assert_eq!(south.home().join("kept").metadata().unwrap().len(), 99 * 30_000);
        assert!(!south.log().contains("full"), "{}", south.log());
    }
}

#[test]
fn of_guests_within_their_limits_the_one_that_runs_the_disk_short_is_ended() {
    let Some((north, south, _mount)) = pair_with("south", "1200M") else { return };
    leave_free(&south, 480);
    let modest = north.submit("--at south -- head -c 10M /dev/zero > file; echo written; sleep 4");
    north.await_output(&modest);
    let greedy = north.submit(
        "--at south -- for n in $(seq 28); do head -c 10M /dev/zero > $n; sleep 0.02; done; sleep 600",
    );
    fails_with(&ended(&north, &greedy), "was running out");
    assert_eq!(ended(&north, &modest)["state"], "done");
}

#[test]
fn room_that_a_job_books_is_its_limit_and_is_not_promised_twice() {
    let Some((north, south, _mount)) = pair_with("south", "100M") else { return };
    north.say("run --at south --disk 1G -- true").refused(&["one job may book 37M", "files.disk"]);
    north.say("run --home --disk 1M -- true").refused(&["--disk is for a portable job"]);
    north.say("run --at south --disk 37M -- head -c 35M /dev/zero > /tmp/file").ok();
    for site in ["north", "south"] {
        let job = north.submit(&format!("--at {site} --disk 5M -- head -c 9M /dev/zero > file; true"));
        fails_with(&ended(&north, &job), "its disk limit of 5M");
    }
    let first = north.submit("--at south --disk 37M -- echo begun; sleep 600");
    north.await_output(&first);
    assert_eq!(south.list("guests")[0]["disk_bytes"], 37 << 20);
    let guest = north.submit("--at south --disk 10M -- true");
    until(|| reason(&north, &guest).contains("needs 10M of its disk"));
    south.await_output(&south.submit("--at south --disk 37M -- echo begun; sleep 600"));
    let own = south.submit("--at south --disk 20M -- true");
    until(|| reason(&south, &own).contains("needs 20M"));
    north.say(&format!("job cancel {first}")).ok();
    assert_eq!([&ended(&north, &guest)["state"], &ended(&south, &own)["state"]], ["done"; 2]);
    let contract = north.say(&format!("contract export {guest}")).ok();
    std::fs::write(north.home().join("contract"), contract).unwrap();
    north.say("verify contract").ok();
}

#[test]
fn a_guests_booking_gives_way_to_the_hosts_own_job() {
    let Some((north, south, _mount)) = pair_with("south", "1200M") else { return };
    let guest =
        north.submit("--at south --disk 400M -- head -c 390M /dev/zero > file; echo written; sleep 600");
    north.await_output(&guest);
    leave_free(&south, 240);
    south.say("run --at south -- for n in $(seq 25); do head -c 10M /dev/zero > /tmp/$n || exit; sleep 0.5; done").ok();
    fails_with(&ended(&north, &guest), "its own jobs come first");
}

#[test]
fn a_result_needs_no_room_for_a_second_copy_and_shared_memory_is_not_bound_by_the_disk() {
    let Some((north, south, _mount)) = pair_with("south", "1200M") else { return };
    north.say("run --at south --memory 1G -- truncate -s 800M /dev/shm/large").ok();
    fails_with(
        &ended(&north, &north.submit("--at south --memory 1G -- truncate -s 9G sparse")),
        "more with --disk",
    );
    leave_free(&south, 520);
    north.say("run --at south --disk 210M --output out/file --output o* -- mkdir out; yes | head -c 200M > out/file").ok();
    north.shell("yes | head -c 200M | cmp - out/file");
}

#[test]
fn an_admin_sees_and_deletes_the_results_that_a_partner_does_not_fetch() {
    let Some((mut north, south, _mount)) = pair_with("south", "100M") else { return };
    let job = north.submit("--at south -- echo begun; sleep 2; head -c 20M /dev/zero > file");
    north.await_output(&job);
    north.end(Signal::KILL);
    until(|| south.list("guests")[0]["state"] == "ended");
    let guest = south.list("guests").remove(0);
    assert!(guest["disk_bytes"].as_u64() > Some(20 << 20), "{guest}");
    south.say(&format!("guest cancel {}", text(&guest["contract"]))).ok();
    until(|| south.list("guests").is_empty() && south.shell("find site/jobs -size +1M").is_empty());
    north.start();
    fails_with(&ended(&north, &job), "went missing");
}

#[test]
fn inputs_are_granted_only_where_they_fit_and_wait_until_they_do() {
    let Some((north, mut south, _mount)) = pair_with("south", "100M") else { return };
    north.shell("head -c 150M /dev/zero > huge; head -c 20M /dev/urandom > large");
    north.say("run --at south --input huge -- true").refused(&["25M"]);
    south.reconfigure("# input_limit = \"16G\"", "input_limit = '16G'");
    until(|| north.say("explain --at south --input huge").stdout.contains("site.disk"));
    let huge = north.submit("--at south --input huge -- true");
    until(|| reason(&north, &huge).contains("of its disk"));
    north.say(&format!("job cancel {huge}")).ok();

    leave_free(&south, 50);
    let tasks: Vec<_> =
        (0..6).map(|_| north.submit("--at south --rerun --input large -- test -s large")).collect();
    until(|| reason(&north, &tasks[0]).contains("of its disk"));
    south.say("run -- true").ok();
    south.shell("rm site/filler");
    tasks.iter().for_each(|task| assert_eq!(ended(&north, task)["state"], "done"));
    // The disk is tight, so the inputs are not kept for another job.
    until(|| south.dir().join("inputs").read_dir().unwrap().count() == 0);
}

#[test]
fn a_host_that_cannot_unpack_inputs_has_not_started_the_job() {
    let (north, mut south) = Site::pair("cpus=8");
    let Some(_mount) = Mount::at(&mut south, "site/jobs", "2G,nr_inodes=200") else { return };
    north.shell("mkdir many; cd many; seq 300 | xargs touch");
    let job = north.submit("--at south --input many -- true");
    until(|| reason(&north, &job).contains("the site could not unpack the inputs"));
    south.shell("mount -o remount,nr_inodes=100000 site/jobs");
    assert_eq!(ended(&north, &job)["state"], "done");
}

#[test]
fn results_that_find_no_room_at_home_wait_and_can_be_given_up() {
    let Some((mut north, _south, _mount)) = pair_with("north", "100M") else { return };
    let large = |size| format!("--at south --output file -- head -c {size} /dev/zero > file");
    fails_with(&ended(&north, &north.submit(&large("150M"))), "output limit of 33M");
    north.reconfigure("# output_limit = \"16G\"", "output_limit = '16G'");
    let never = north.submit(&large("150M"));
    until(|| reason(&north, &never).contains("its results wait for room"));
    assert_eq!(north.say("run -- echo served").ok(), "served\n");
    let cancelled = north.json(&format!("job cancel {never}"));
    assert!(
        cancelled["state"] == "cancelled" && text(&cancelled["reason"]).contains("given up"),
        "{cancelled}"
    );

    let first = north.submit(&large("50M"));
    assert_eq!(ended(&north, &first)["state"], "done");
    let second = north.submit(&large("50M"));
    until(|| reason(&north, &second).contains("its results wait for room"));
    north.say(&format!("job delete {second}")).refused(&["has not ended"]);
    north.say(&format!("job delete {first}")).ok();
    assert_eq!(ended(&north, &second)["state"], "done");
    assert!(!north.log().contains("full"), "{}", north.log());
}

#[test]
fn results_are_kept_from_the_jobs_end_until_they_expire_or_are_deleted() {
    let mut site = Site::serving("north --cpus 2");
    site.reconfigure("# keep_results = \"30d\"", "keep_results = '3s'");
    let early = site.submit("-- echo early; sleep 4");
    let over = ended(&site, &early);
    let [end, expiry] =
        ["ended", "results_expire"].map(|key| text(&over[key]).parse::<jiff::Timestamp>().unwrap());
    assert!(expiry.as_millisecond() - end.as_millisecond() >= 3000, "{over}");
    until(|| site.say("policy reload").status == 0 && site.say(&format!("job logs {early}")).status != 0);
    assert!(jiff::Timestamp::now() >= expiry);

    site.reconfigure("'3s'", "'30d'");
    let jobs = [site.submit("-- echo one"), site.submit("-- echo two")];
    jobs.iter().for_each(|job| drop(ended(&site, job)));
    assert!(site.say(&format!("job show {}", jobs[0])).ok().contains("results kept until"));
    let deleted = site.list(&format!("job delete {}", jobs.join(" ")));
    assert!(deleted.iter().all(|job| job["results_expire"].is_null() && job["state"] == "done"));
    site.say(&format!("job logs {}", jobs[0])).refused(&["were deleted"]);
    assert_eq!(site.dir().join("results").read_dir().unwrap().count(), 0);
}

#[test]
fn a_new_attempt_frees_the_room_of_the_one_before() {
    let (north, _south) = Site::pair("cpus=1");
    let kept = || north.dir().join("results").read_dir().unwrap().count();
    // Most tasks of the array run in bundles.
    for (flags, tasks) in [("", 1), ("--array 1-60", 60)] {
        let job = north.submit(&format!("--parsable --at south {flags} -- echo $INTERTIE_ATTEMPT"));
        north.say(&format!("job wait {job}")).ok();
        north.say(&format!("job retry {job}")).ok();
        north.say(&format!("job wait {job}")).ok();
        until(|| kept() == tasks);
        assert_eq!(north.say(&format!("job logs {job}")).ok(), "2\n".repeat(tasks));
        north.say(&format!("job delete {job}")).ok();
        assert_eq!(kept(), 0);
    }
}

#[test]
fn the_results_of_an_array_whose_retry_was_cancelled_can_be_deleted() {
    let site = Site::serving("north --cpus 1");
    let array = site.submit("--parsable --array 1-60 -- echo printed");
    for line in ["job wait ID", "drain", "job retry ID", "job cancel ID", "job delete ID"] {
        site.say(&line.replace("ID", &array)).ok();
    }
    assert_eq!(site.shell("ls site/results"), "");
}

#[test]
fn the_results_of_an_earlier_attempt_that_a_crash_has_left_are_deleted() {
    let (mut north, _south) = Site::pair("cpus=1");
    let names = |site: &Site| site.shell("ls site/results");
    let jobs = ["", "--array 1-60"]
        .map(|flags| north.submit(&format!("--parsable --at south {flags} -- echo $INTERTIE_ATTEMPT")));
    let all = jobs.join(" ");
    north.say(&format!("job wait {all}")).ok();
    north.shell("cp -a site/results earlier");
    jobs.iter().for_each(|job| drop(north.say(&format!("job retry {job}")).ok()));
    north.say(&format!("job wait {all}")).ok();
    until(|| names(&north).lines().count() == 61);
    let present = names(&north);
    north.end(Signal::KILL);
    north.shell("cp -a earlier/. site/results");
    assert_ne!(names(&north), present);
    north.start();
    until(|| names(&north) == present);
    assert_eq!(north.say(&format!("job logs {}", jobs[1])).ok(), "2\n".repeat(60));
}

#[test]
fn a_home_job_ends_when_the_jobs_have_a_file_system_of_their_own() {
    let mut site = Site::serving("north --cpus 1");
    let Some(_mount) = Mount::at(&mut site, "site/jobs", "100M") else { return };
    assert_eq!(site.say("run --output file -- echo printed; echo written > file").ok(), "printed\n");
    assert_eq!(site.shell("cat file"), "written\n");
}
