//! Folders that jobs bring with `--with`, and the cache that holds them.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::cluster::Cluster;
use crate::harness::{Site, text, until};
use crate::people::{Daemon, People};

/// Makes the folder `set` with 8M that cannot be compressed, a program, a link and an old file.
const DATA: &str = "mkdir -p set/bin; head -c 8M /dev/urandom > set/noise; printf '#!/bin/sh\\necho tool' > set/bin/tool; \
                    chmod 700 set/bin/tool; ln -s bin/tool set/link; ln set/bin/tool set/twin; touch -d @86400.5 set/old";
/// It prints [`SEEN`] if it finds that folder whole and read-only.
const LOOK: &str = "$PWD/set/link; test set/twin -ef set/bin/tool || echo apart; stat -c %.1Y /work/set/old; wc -c < set/noise; touch set/new 2>&- || echo read-only";
const SEEN: &str = "tool\n86400.5\n8388608\nread-only\n";

fn sandboxed_pair() -> Option<(Site, Site)> {
    let pair = Site::pair("cpus=8");
    if !pair.1.has_sandbox() {
        crate::skipped(format_args!("it needs a sandbox"));
    }
    pair.1.has_sandbox().then_some(pair)
}

/// The bytes that a daemon has read from files. It reads all that it sends of a tree.
fn bytes_read(site: &Site) -> u64 {
    let counts = fs::read_to_string(format!("/proc/{}/io", site.pid())).unwrap();
    counts.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn cached(site: &Site) -> Vec<Value> {
    site.json("cache")["trees"].as_array().unwrap().clone()
}

fn kibibytes(site: &Site, folders: &str) -> u64 {
    site.shell(&format!("du -skc {folders} | tail -1 | cut -f1")).trim().parse().unwrap()
}

#[test]
fn a_folder_is_seen_read_only_at_its_path_and_travels_once() {
    let Some((north, south)) = sandboxed_pair() else { return };
    let run = format!("intertie run --at south --portable --with set -- sh -c '{LOOK}; echo made > result'");
    let said = north.in_project(&format!("{DATA}; {run}; ls"));
    assert_eq!((said.stdout, said.stderr), (format!("{SEEN}result\nset\n"), String::new()));
    assert!(kibibytes(&north, "site/inputs site/results") < 100);

    // An insertion and a new name cost home a few chunks, and the host has one copy of what is unchanged.
    let before = bytes_read(&north);
    let change = "(head -c 3M set/noise; echo more; tail -c 5M set/noise) > set/longer";
    let compare =
        "intertie run --at south --with set --output sum -- sh -c 'md5sum set/longer > sum'; md5sum -c sum";
    north.in_project(&format!("{change}; {compare}")).ok();
    assert_eq!((cached(&south).len(), kibibytes(&south, "site/cache") >> 10), (2, 16));
    let (copied, before) = (bytes_read(&north) - before, bytes_read(&north));
    north.in_project(&run).ok();
    // Home itself has made the new file from the old, and checked it once more when the rest came.
    assert!(copied < 18 << 20 && bytes_read(&north) - before < 1 << 20, "{copied}");
}

#[test]
fn tasks_share_one_copy_and_a_folder_is_found_through_a_link_and_through_a_site_in_between() {
    let [north, mid, south] = Site::line(["north --cpus 1", "mid --cpus 1", "south --cpus 4"], "--transit");
    if !south.has_sandbox() {
        return crate::skipped(format_args!("it needs a sandbox"));
    }
    north.in_project(&format!("cd ..; {DATA}; ln -s .. project/up")).ok();
    until(|| north.say("explain --transit --at south --with set").stdout.contains("nothing stands"));
    let steps = "array=$(intertie submit --parsable --transit --at south --portable --with up/set --array 1-40 -- sh -c 'up/set/link; ~/set/link')
        intertie job wait $array >&2; intertie job logs $array";
    assert_eq!(north.in_project(steps).ok(), "tool\n".repeat(80));
    assert!(cached(&mid).is_empty() && kibibytes(&south, "site/cache site/jobs site/inputs") < 9000);
    assert_eq!(cached(&south)[0]["site"], "north");
}

#[test]
fn a_folder_is_found_by_the_path_that_was_typed_and_its_neighbours_stay() {
    let Some((north, _south)) = sandboxed_pair() else { return };
    let make = "mkdir -p ../far ../other ref v2/big; echo far > ../far/f; echo other > ../other/f; echo big > v2/big/f; echo near > v2/f
        ln -s far ../link; ln -s ../../other ref/out; ln -s v2 current";
    let steps = r"intertie run --portable --with ../link --with ref --with ref/out --with current/big -- cat ../link/f ref/out/f current/big/f current/f
        printf '#!/bin/sh\n#INTERTIE --with ~/far --output none\ncat ~/far/f' | intertie run -";
    assert_eq!(north.in_project(&format!("{make}; {steps}")).ok(), "far\nother\nbig\nnear\nfar\n");

    // A parent's result in a read-only folder is the job's fault, and not the site's.
    let steps = "parent=$(intertie submit --output ref -- sh -c 'mkdir ref; echo new > ref/f')
        intertie run --at south --input-from $parent --with ref -- true";
    let said = north.in_project(steps);
    assert!(said.status != 0 && said.stderr.contains("it would lie in a folder of --with"), "{said:?}");
}

#[test]
fn a_folder_that_cannot_travel_is_refused_with_its_cause() {
    let mut site = Site::serving("north --cpus 1");
    site.in_project(&format!("{DATA}; mkdir odd; mkfifo odd/pipe")).ok();
    let cases = [
        ("nothing", "No such file"),
        ("set/old", "--input"),
        (".", "submit folder"),
        ("/usr", "system folder"),
        ("odd", "odd/pipe"),
        ("../site", "keys"),
        ("set --home", "--home"),
    ];
    for (flags, cause) in cases {
        site.in_project(&format!("intertie run --with {flags} -- true")).refused(&[cause]);
    }
    site.reconfigure("[files]", "[files]\ninput_limit = '1M'");
    site.in_project("intertie run --with set -- true").refused(&["set", "`input_limit` is 1M"]);
    assert!(cached(&site).is_empty());
}

#[test]
fn the_cache_evicts_the_least_recently_used_and_never_what_a_job_needs() {
    let Some((north, mut south)) = sandboxed_pair() else { return };
    south.reconfigure("[files]", "[files]\ncache_limit = '10M'");
    north.in_project("for name in a b c d; do mkdir $name; head -c 3M /dev/urandom > $name/noise; done").ok();
    let busy = north.in_project("intertie submit --at south --with a -- sh -c 'echo begun; sleep 600'").ok();
    north.await_output(busy.trim());
    north.in_project("for name in b c b; do intertie run --at south --with $name -- true; done").ok();
    let ids = || cached(&south).iter().map(|tree| text(&tree["id"])).collect::<Vec<_>>();
    let [a, _, b] = <[_; 3]>::try_from(ids()).unwrap();
    north.in_project("intertie run --at south --with d -- true").ok();
    until(|| ids().len() == 3);
    assert_eq!(ids()[..2], [a.clone(), b]);
    assert!(south.say("cache trim").ok().contains("in use"));
    assert_eq!(ids(), [a]);

    let done = north.in_project("intertie submit --with b -- true").ok();
    north.say(&format!("job wait {done}")).ok();
    assert_eq!(north.json("cache trim --to 7M")["trees"].as_array().unwrap().len(), 2);
    north.say("cache trim").ok();
    north.say(&format!("job retry {done}")).refused(&["has left the site's cache"]);
    north.say(&format!("job cancel {busy}")).ok();
}

#[test]
fn killing_either_daemon_in_a_transfer_loses_no_chunk() {
    let Some((mut north, mut south)) = sandboxed_pair() else { return };
    north.in_project("mkdir set; head -c 200M /dev/urandom > set/noise; md5sum set/noise > sum").ok();
    let job = north.in_project("intertie submit --at south --with set --input sum -- md5sum -c sum").ok();
    let arrived = |south: &Site| {
        let files = walkdir::WalkDir::new(south.dir().join("cache")).into_iter().flatten();
        files
            .filter(|file| file.file_name() == "noise")
            .flat_map(|file| file.metadata())
            .map(|about| about.len())
            .sum::<u64>()
    };
    let after = |south: &Site, bytes: u64| {
        until(|| (0..200).any(|_| arrived(south) > bytes));
    };
    after(&south, 20 << 20);
    south.end(Signal::KILL);
    let first = arrived(&south);
    south.start();
    after(&south, first + (20 << 20));
    north.end(Signal::KILL);
    let second = arrived(&south);
    north.start();
    assert_eq!(north.json(&format!("job wait {job}"))["state"], "done");
    assert!(second < 200 << 20 && bytes_read(&north) < (205 << 20) - second, "{first} {second}");
}

#[test]
fn a_user_can_neither_see_nor_use_nor_detect_anothers_folder() {
    let Some(people) = People::new() else { return };
    let north = people.site(None, Daemon::WithDeputy);
    let run = "mkdir -p project/set; cd project; seq 100000 > set/data; touch -d @1 set/data; intertie run --with set -- wc -l set/data";
    assert_eq!(north.sh("ada", run).ok(), "100000 set/data\n");
    let tree = text(&cached(&north.site)[0]["id"]);
    assert!(north.sh("bob", "intertie cache; intertie cache trim").ok().starts_with("No folder is cached"));
    let ask = |tree: &str| {
        let job = format!(r#"{{"command": ["true"], "with": [{{"tree": "{tree}", "path": "/data"}}]}}"#);
        let socket = north.site.dir().join("api.sock");
        north
            .sh(
                "bob",
                &format!("curl -s --unix-socket {} --json '{job}' localhost/v1/jobs", socket.display()),
            )
            .ok()
    };
    assert!(ask(&tree).contains("no such tree") && ask(&tree) == ask(&"0".repeat(64)));
    assert!(
        north
            .sh("bob", &format!("ls {}/cache", north.site.dir().display()))
            .stderr
            .contains("Permission denied")
    );
    north.sh("bob", run).ok();
    let owners: Vec<_> =
        cached(&north.site).iter().map(|one| [text(&one["user"]), text(&one["id"])]).collect();
    assert_eq!(owners, [["ada", &tree], ["bob", &tree]]);
    assert_eq!(
        north.site.shell(&format!("find {}/cache -name data -links 1 | wc -l", north.site.dir().display())),
        "2\n"
    );
}

#[test]
fn a_slurm_partner_shows_a_folder_from_a_spool_on_the_same_or_another_file_system() {
    let Some(cluster) = Cluster::slurm(2) else { return };
    let (north, mut south) = (Site::serving("north --cpus 1"), cluster.site("south", ""));
    south.lend("unlimited", &north);
    north.in_project(DATA).ok();
    let run = |then: &str| {
        north.in_project(&format!("intertie run --at south --with set -- sh -c '{LOOK}; {then}'")).ok()
    };
    assert_eq!(run("stat -c %h set/noise"), format!("{SEEN}2\n"));

    let Some(_mount) = crate::room::Mount::at(&mut south, "site/cache", "3G") else { return };
    let busy =
        north.in_project("intertie submit --at south --with set -- sh -c 'echo begun; sleep 600'").ok();
    north.await_output(busy.trim());
    // The stock and both jobs have the one copy.
    assert_eq!(run("stat -c %h set/noise"), format!("{SEEN}3\n"));
    north.say(&format!("job cancel {busy}")).ok();
    until(|| south.shell("find . -name noise ! -path './site/cache/*'").is_empty());
}

#[test]
fn at_a_slurm_home_a_users_job_has_its_folder_with_a_daemon_that_is_not_root() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let north = people.site(Some(&cluster), Daemon::WithDeputy);
    let steps = format!("mkdir project; cd project; {DATA}; intertie run --with set -- sh -c '{LOOK}'");
    assert_eq!(north.sh("ada", &steps).ok(), SEEN);
}

#[test]
fn htcondor_takes_a_folder_to_its_node() {
    let Some(pool) = Cluster::condor() else { return };
    let (north, south) = (Site::serving("north --cpus 1"), pool.site("south", ""));
    south.lend("cpus=4", &north);
    assert_eq!(
        north.in_project(&format!("{DATA}; intertie run --at south --with set -- sh -c '{LOOK}'")).ok(),
        SEEN
    );
}

#[test]
fn an_environment_goes_only_where_the_system_can_run_it() {
    let Some((north, south)) = sandboxed_pair().filter(|_| crate::has("python3")) else { return };
    north.in_project("python3 -m venv --without-pip venv").ok();
    let said = north
        .in_project("intertie run --at south --with venv -- python -c 'import sys; print(sys.prefix)'")
        .ok();
    assert_eq!(said, format!("{}/project/venv\n", north.home().display()));
    // The packages of an interpreter that travels are no part of its environment.
    assert_eq!(south.shell("find site/cache -path '*/site-packages/*'"), "");
    north
        .in_project("printf '#!/bin/sh\n. venv/bin/activate' > job.sh; intertie run --input job.sh job.sh")
        .refused(&["add --with"]);

    // The partner's system is this machine's, so the job asks for more in the way that an environment would.
    north.say("run --at south -C glibc-2.5 -- true").ok();
    north.say("run --at south -C glibc-2.999 -- true").refused(&["needs the attribute glibc-2.999"]);
    // This environment's Python is one that no system has.
    let fake = "mount -t tmpfs none /usr/local/bin; touch /usr/local/bin/python3.39; ln -sf /usr/local/bin/python3.39 venv/bin/python";
    let said = north.in_project(&format!(
        "unshare -m --map-current-user --keep-caps sh -ec '{fake}; intertie run --with venv -- true'"
    ));
    said.refused(&["south", "needs the attribute local-python3.39"]);
}

/// The variable names an environment with numpy.
fn analyse_with(variable: &str) {
    let Ok(environment) = std::env::var(variable) else {
        return crate::skipped(format_args!("{variable} names no environment with numpy"));
    };
    let Some((north, south)) = sandboxed_pair() else { return };
    let run = |power: u32| {
        let analysis =
            format!("import numpy; print(numpy.linalg.matrix_power(numpy.eye(2) * 2, {power}).trace())");
        let script = format!("printf '#!/bin/bash\n#INTERTIE --with {environment}\npython a.py' > job.sh");
        north.in_project(&format!("echo '{analysis}' > a.py; {script}; intertie run --at south job.sh")).ok()
    };
    assert_eq!(run(3), "16.0\n");
    let (before, trees) = (bytes_read(&north), cached(&south).len());
    assert_eq!(run(4), "32.0\n");
    assert!(bytes_read(&north) - before < 1 << 20 && cached(&south).len() == trees);
}

#[test]
fn a_numpy_analysis_runs_at_a_partner_in_a_virtual_environment() {
    analyse_with("INTERTIE_TEST_VENV");
}

#[test]
fn a_numpy_analysis_runs_at_a_partner_in_a_conda_environment() {
    analyse_with("INTERTIE_TEST_CONDA");
}
