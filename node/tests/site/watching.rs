//! Looking into a running job's folder, terminals, and what is done at a job's end.

use rustix::process::Signal;

use crate::cluster::Cluster;
use crate::harness::{Site, text, until};
use crate::people::{Daemon, People};
use crate::workflows::HERE;

fn look_into(north: &Site, flags: &str) {
    north.shell("head -c 700000 /dev/urandom > large");
    let line = "mkdir many; (cd many; seq 400 | xargs touch); mkfifo pipe; ln -s /etc/passwd out; ln -s large in; echo begun; sleep 600";
    let job = north.submit(&format!("{flags} --input large -- {line}"));
    north.await_output(&job);
    let row = |entry: &serde_json::Value| format!("{} {}", text(&entry["name"]), text(&entry["kind"]));
    let listed: Vec<_> = north.list(&format!("job ls {job}")).iter().map(row).collect();
    assert_eq!(listed, ["in link", "large file", "many folder", "out link", "pipe other"]);
    assert_eq!(north.list(&format!("job ls {job} many")).len(), 400);
    assert!(
        north.command(&format!("job cat {job} in")).output().unwrap().stdout
            == std::fs::read(north.home().join("large")).unwrap()
    );
    for (path, why) in [
        ("out", "leads out"),
        ("../tmp", "leads out"),
        ("/etc/passwd", "leads out"),
        ("pipe", "not a regular file"),
        ("x", "No such file"),
    ] {
        north.say(&format!("job cat {job} {path}")).refused(&[why]);
    }
    north.say(&format!("job cancel {job}")).ok();
    north.say(&format!("job ls {job}")).refused(&["job fetch"]);
}

#[test]
fn a_running_jobs_folder_is_seen_at_home_and_beyond_a_partner_and_nothing_else_is() {
    let [north, _mid, _south] = Site::line(["north --cpus 1", "mid --cpus 1", "south --cpus 4"], "--transit");
    look_into(&north, "--at north");
    until(|| north.say("run --transit --cpus 2 -- true").status == 0);
    look_into(&north, "--transit --cpus 2");
}

#[test]
fn a_slurm_partner_shows_a_jobs_folder_and_gives_a_terminal() {
    let Some(cluster) = Cluster::slurm(2).filter(|_| crate::has("python3")) else { return };
    let (north, south) = (Site::serving("north --cpus 1"), cluster.site("south", ""));
    south.lend("unlimited", &north);
    look_into(&north, "--at south");
    type_at(&north, &south);
}

fn type_at(north: &Site, south: &Site) {
    south.edit_config("# terminals = false", "terminals = true");
    south.say("policy reload").ok();
    until(|| north.in_project("script -qec 'intertie run --pty -- true' /dev/null").status == 0);
    north.in_project(&format!("python3 {HERE}/terminal.py")).ok();
    assert_eq!(north.shell("cat project/made"), "130\n");
    assert_eq!(north.list("jobs").iter().rev().take(2).filter(|job| job["state"] == "cancelled").count(), 2);
}

#[test]
fn a_shell_runs_at_a_partner_only_if_that_allows_terminals() {
    let (north, south) = Site::pair("cpus=2");
    north.say("run --pty").refused(&["needs a terminal"]);
    if crate::has("/usr/bin/python3") && crate::has("script") {
        let said = north.in_project("script -qec 'intertie run --pty' /dev/null");
        assert!(said.status == 1 && said.stdout.contains("terminals = true"), "{said:?}");
        type_at(&north, &south);
    }
}

#[test]
fn a_command_and_a_mail_follow_each_end_once_even_across_a_crash() {
    let (mut north, _south) = Site::pair("cpus=8");
    let ends = |site: &Site| site.in_project("cat ends mail 2>/dev/null || true").ok();
    let script = r#"mkdir bin; printf '#!/bin/sh\n(echo "$@"; cat) >> %s/mail' "$PWD" > bin/sendmail; chmod +x bin/sendmail
        PATH=$PWD/bin:$PATH WORD=own intertie submit --hold --cpus 2 --name $'a\nBcc: b' --mail ada@example.org \
            --on-end 'echo "$WORD $INTERTIE_STATE $INTERTIE_EXIT_CODE $INTERTIE_SITE" >> ends; echo oh; false' -- sh -c 'echo "\$(touch x)" >&2; exit 3'"#;
    let job = north.in_project(script).ok().trim().to_owned();
    north.end(Signal::KILL);
    north.start();
    north.say(&format!("job release {job}")).ok();
    until(|| north.in_project(&format!("grep -q 'has failed' intertie-{job}-end.log")).status == 0);
    let said = ends(&north);
    assert!(said.starts_with("own failed 3 south\n-i -- ada@example.org\nTo: ada@example.org\n"), "{said}");
    assert!(said.contains("(a Bcc: b) is failed\n") && said.contains("Reason: $(touch x)"), "{said}");
    north.end(Signal::KILL);
    north.start();
    north
        .in_project("intertie submit --array 1-20 --on-end 'echo array $INTERTIE_STATE >> ends' -- true")
        .ok();
    until(|| ends(&north).contains("array done"));
    north.in_project("intertie submit --on-end 'mv made seen' -- sh -c 'echo a > made'").ok();
    until(|| north.home().join("project/seen").exists());
    north.in_project(&format!("intertie job retry {job}")).ok();
    until(|| ends(&north).matches("own failed").count() > 1);
    assert_eq!(north.shell("cat project/ends"), "own failed 3 south\narray done\nown failed 3 south\n");
    assert_eq!(north.say("submit --mail=-oQ/tmp -- true").status, 2);
}

#[test]
fn the_deputy_runs_the_command_at_a_jobs_end_as_its_user() {
    let Some(people) = People::new() else { return };
    let mut shared = people.site(None, Daemon::WithDeputy);
    shared.sh("ada", "intertie submit --on-end 'id -un > who' -- true").ok();
    until(|| shared.sh("ada", "cat who").stdout == "ada\n");
    shared.stop_deputy();
    shared.sh("ada", "intertie submit --on-end true -- true").refused(&["--on-end", "deputy"]);
}
