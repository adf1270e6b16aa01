//! Files that go with a job and come back, and those that a guest must not reach.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::harness::{Site, text};

#[test]
fn inputs_keep_their_modes_and_outputs_come_back() {
    let (north, _south) = Site::pair("cpus=8");
    let home = north.home();
    fs::create_dir_all(home.join("data/deep")).unwrap();
    fs::write(home.join("data/deep/a b.txt"), "some words").unwrap();
    fs::set_permissions(home.join("data/deep/a b.txt"), Permissions::from_mode(0o640)).unwrap();
    let script = "#!/bin/sh\nstat -c %a data/deep/*\nmkdir out\ncat data/deep/* | tr a-z A-Z > out/loud\n";
    fs::write(home.join("shout"), script).unwrap();
    fs::set_permissions(home.join("shout"), Permissions::from_mode(0o755)).unwrap();

    let job = north.submit("--cpus 2 --input data --input shout --output out -- ./shout");
    north.say(&format!("job wait {job}")).ok();
    assert_eq!(north.say(&format!("job logs {job}")).ok(), "640\n");
    north.say(&format!("job fetch {job} --to results")).ok();
    assert_eq!(fs::read_to_string(home.join("results/out/loud")).unwrap(), "SOME WORDS");
    // Nothing is written through a link, even one of the user's own.
    north.shell("mkdir linked scratch; ln -s ../scratch linked/out");
    north.say(&format!("job fetch {job} --to linked")).ok();
    assert_eq!(north.shell("ls scratch; cat linked/intertie-*/out/loud"), "SOME WORDS");
    north.say("submit --input site/keys -- true").refused(&["holds the site's keys"]);
    north.say("submit --input absent -- true").refused(&["cannot read the input absent"]);
}

fn peak_memory(site: &Site) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", site.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[test]
fn a_large_file_passes_through_without_being_held() {
    const SIZE: u64 = 96 << 20;
    let (north, south) = Site::pair("cpus=8");
    File::create(north.home().join("large")).unwrap().set_len(SIZE).unwrap();
    let before = [&north, &south].map(peak_memory);
    north.say("run --cpus 2 --input large --output back -- mv large back").ok();
    assert_eq!(north.home().join("back").metadata().unwrap().len(), SIZE);
    for (site, before) in [&north, &south].into_iter().zip(before) {
        // The kernel counts pages in batches, so its peak can fall a little.
        assert!(peak_memory(site) < before + SIZE / 2, "{before} became {}", peak_memory(site));
    }
}

#[test]
fn a_guest_reaches_neither_the_site_nor_another_job() {
    let (north, south) = Site::pair("cpus=8");
    if !south.has_sandbox() {
        return crate::skipped(format_args!("this machine has no sandbox"));
    }
    let other = north.submit("--cpus 2 -- echo secret > notes; echo ready; sleep 60");
    north.await_output(&other);
    let contract = text(&north.json(&format!("job show {other}"))["contract"]);
    let dir = south.dir();
    let notes = dir.join("jobs").join(contract).join("scratch/work/notes");
    let (dir, notes, program) = (dir.display(), notes.display(), env!("CARGO_BIN_EXE_intertie"));
    let script = format!(
        "cat {dir}/keys/working.key > /dev/null && echo keys; ls {dir}/store > /dev/null && echo store
         test -S {dir}/api.sock && echo socket; cat {notes} /proc/*/cwd/notes | head -1
         ln -s {dir}/keys/working.key key; ln -s {dir}/keys keys; ln -s /etc/passwd passwd
         {program} --dir {dir} status > /dev/null && echo api; true"
    );

    // A home-bound job has no sandbox, which shows that the script would find them.
    assert_eq!(south.say(&format!("run --home -- {script}")).stdout, "keys\nstore\nsocket\nsecret\napi\n");
    let guest = north
        .say(&format!("run --cpus 2 --output key --output keys/working.key --output passwd -- {script}"));
    assert_eq!(guest.stdout, "");
    assert!(guest.stderr.contains("symbolic link"), "{guest:?}");
    assert_eq!(north.shell("find intertie-* -type f; readlink intertie-*/passwd"), "/etc/passwd\n");
    for name in ["key", "keys", "passwd"] {
        assert!(north.home().join(name).symlink_metadata().is_err(), "{name} came back");
    }
    north.say(&format!("job cancel {other}")).ok();
}
