//! Power cuts and full disks, on a real file system in an image.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{Said, Site, settled, text, until};

/// An ext4 image that holds a site's folder.
struct Disk(PathBuf);

impl Disk {
    /// The site's daemon is down until it is started again.
    fn under(site: &mut Site, size: &str) -> Option<Self> {
        let disk = Self(site.home().into());
        site.end(Signal::TERM);
        let made = disk.shell(&format!(
            "truncate -s {size} image; mkfs.ext4 -q -m 0 -b 4096 image; mkdir disk; mount -o loop image disk"
        ));
        if made.status != 0 {
            crate::skipped(format_args!("it needs root, loop devices and `mkfs.ext4`"));
            return None;
        }
        disk.shell("mv site disk; ln -s disk/site site; sync -f disk").ok();
        Some(disk)
    }

    fn shell(&self, script: &str) -> Said {
        Command::new("sh").args(["-ec", script]).current_dir(&self.0).output().unwrap().into()
    }

    /// What was not synced is in the mounted file system's cache and not in the image, so a copy lacks it.
    fn lose_power(&self) {
        self.shell("cp --sparse=always image cut").ok();
        until(|| self.shell("umount disk").status == 0);
        self.shell("mv cut image; mount -o loop image disk").ok();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.shell("umount --lazy disk");
    }
}

/// In a process namespace, so that its wrappers and jobs die with it.
fn boot(site: &mut Site) {
    site.prefix = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"].map(String::from).into();
    site.start();
    site.prefix.clear();
}

/// Each loop notes only what the site has acknowledged.
const LOAD: &str = r#"
large=$(head -c 30000 /dev/urandom | base64 -w0)
while :; do "$0" submit --at south --env "LARGE=$large" -- true >> jobs; done &
while :; do "$0" --dir "$1" submit --at north -- true >> guests; done &
while :; do "$0" --json run -- echo kept > last && tr -d ' \n' < last >> done && echo >> done; done &
while :; do group=$(head -c 30 /dev/urandom | od -An -tx1 | tr -d ' \n'); "$0" vo group add "atlas/$group" && echo "$group" >> groups; done
"#;

#[test]
fn twenty_power_cuts_under_load_lose_nothing_that_was_acknowledged() {
    let [mut north, south] = Site::line(["north --cpus 8", "south --cpus 8"], "");
    north.say("vo create atlas").ok();
    // Past the size at which sled would move a value to a file that it does not sync.
    let long = "x".repeat(150);
    (0..100).for_each(|number| drop(north.say(&format!("vo member add atlas {long}{number}")).ok()));
    let Some(disk) = Disk::under(&mut north, "256M") else { return };
    let lines = |name: &str| -> Vec<String> {
        fs::read_to_string(disk.0.join(name)).unwrap_or_default().lines().map(str::to_owned).collect()
    };
    let (mut rng, kinds) = (fastrand::Rng::with_seed(1), ["jobs", "guests", "done", "groups"]);
    boot(&mut north);
    for cut in 0..20 {
        let before = kinds.map(|kind| lines(kind).len());
        let mut load = Command::new("sh");
        load.args(["-c", LOAD, env!("CARGO_BIN_EXE_intertie")]).arg(south.dir()).current_dir(north.home());
        load.env("INTERTIE_DIR", north.dir()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut load = load.process_group(0).spawn().unwrap();
        until(|| kinds.iter().zip(before).all(|(kind, count)| lines(kind).len() > count));
        std::thread::sleep(Duration::from_millis(rng.u64(..200)));

        north.end(Signal::KILL);
        kill_process_group(Pid::from_child(&load), Signal::KILL).unwrap();
        load.wait().unwrap();
        until(|| File::open(north.dir().join("daemon.lock")).unwrap().try_lock().is_ok());
        disk.lose_power();
        boot(&mut north);

        let jobs: BTreeSet<_> =
            north.list("jobs").iter().map(|job| text(&job["id"])[..12].to_owned()).collect();
        let lost: Vec<_> = lines("jobs").into_iter().filter(|job| !jobs.contains(job)).collect();
        assert!(lost.is_empty(), "cut {cut} has lost the jobs {lost:?}");
        let vo = north.say("vo show atlas").ok();
        assert!(lines("groups").iter().all(|group| vo.contains(group)), "cut {cut} has lost a group");
        for done in
            lines("done")[before[2]..].iter().flat_map(|line| serde_json::from_str::<serde_json::Value>(line))
        {
            assert_eq!(north.say(&format!("job logs {}", text(&done["id"]))).ok(), "kept\n", "cut {cut}");
        }
    }
    for site in [&north, &south] {
        until(|| site.list("jobs").iter().all(|job| job["state"] != "waiting" && job["state"] != "running"));
    }
    settled(&north, &south);
    north.say("ledger compare south").ok();
    north.say("store check").ok();
    assert!(!north.log().contains("rolled back"), "south holds a signature that north has lost");
}

#[test]
fn a_full_disk_refuses_clearly_and_the_site_resumes_whole() {
    let [mut north, south] = Site::line(["north --cpus 1", "south --cpus 8"], "");
    let Some(disk) = Disk::under(&mut north, "64M") else { return };
    north.start();
    let away = north.submit("--cpus 2 -- echo begun; sleep 4; echo ended");
    north.await_output(&away);

    disk.shell("fallocate -l $(( $(df --output=avail -B1 disk | tail -n1) - 6000000 )) disk/most").ok();
    until(|| north.say("status").ok().contains("nearly full"));
    north.say("submit -- true").refused(&["disk is nearly full"]);
    assert!(south.say("explain --at north").stdout.contains("site.disk"));

    // The daemon gives its reserve to the store, until that is taken too.
    disk.shell("for n in 1 2 3; do cat /dev/zero >> disk/rest || sync -f disk; sleep 0.5; done").ok();
    // The store has some room of its own left, which changes to a VO use up.
    let mut groups = Vec::new();
    let refusal = loop {
        let group = format!("north/group{}", groups.len());
        match north.say(&format!("vo group add {group}")) {
            Said { status: 0, .. } => groups.push(group),
            refusal => break refusal,
        }
    };
    until(|| north.say("status").stderr.contains("is full"));
    north.say("submit -- true").refused(&["is full", "has lost nothing"]);
    assert!(!refusal.stderr.contains("panicked"), "{refusal:?}");

    disk.shell("rm disk/most disk/rest").ok();
    until(|| north.say("status").status == 0);
    assert_eq!(north.json(&format!("job wait {away}"))["state"], "done");
    assert_eq!(north.say(&format!("job logs {away}")).ok(), "begun\nended\n");
    let vo = north.say("vo show north").ok();
    assert!(groups.iter().all(|group| vo.contains(group)), "{vo}");
    assert_eq!(north.say("run -- echo again").ok(), "again\n");
    north.say("store check").ok();
    assert_eq!(settled(&north, &south).len(), 1);
}
