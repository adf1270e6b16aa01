//! Large inputs, which travel as trees and which the tasks of an array share, and what crosses the wire.

use crate::cluster::Cluster;
use crate::harness::{Site, until};
use crate::people::{Daemon, People};

/// Makes 10M of inputs with private, read-only and sparse files, two that are merely alike, and a link.
const DATA: &str = "mkdir -p data/deep data/gone; head -c 10M /dev/urandom > data/noise; echo secret > data/key; echo a | tee data/one > data/two
    touch -d @86400.5 data/one data/two; truncate -s 300M data/holes; ln -s noise data/link; echo old > data/gone/old
    chmod 600 data/key; chmod 444 data/two; chmod 750 data/deep";
/// It prints [`SEEN`] if it finds those inputs untouched. Then it changes them in every way.
const CHANGE: &str =
    "cd data; echo $(stat -c %a key two deep) $(stat -c %.1Y one) $(cat key gone/*) $(wc -c < link) $(ls)
    test $(stat -c %b holes) = 0 || echo filled
    echo b >> one; cat two; rm -r gone; mkdir gone; mv deep moved; echo more >> noise; mv key renamed";
const SEEN: &str = "600 444 750 86400.5 secret old 10485760 deep gone holes key link noise one two\na\n";

/// Runs an array whose first tasks only add files, and whose last ones change their inputs. Gives the file system that its
/// tasks have had.
fn sweep(flags: &str, run: impl Fn(&str) -> String) -> String {
    let task = format!(
        "n=$SLURM_ARRAY_TASK_ID; stat -f -c %T . >&2; if [ $n -le 12 ]; then echo $n > data/deep/new$n; ls data/deep; else {CHANGE}; fi"
    );
    let steps = format!(
        "mkdir -p sweep; cd sweep; {DATA}; array=$(intertie submit --parsable {flags} --input data --array 1-15 -- sh -ec '{task}')
        intertie job wait $array >&2; intertie job logs $array 2>../kinds; sort -u ../kinds
        intertie job fetch --to ../back ${{array}}_3 >&2; cd ../back; find . -type f"
    );
    let (said, added) = (run(&steps), (1..=12).map(|task| format!("new{task}\n")).collect::<String>());
    let kind = said
        .strip_prefix(&(added + &SEEN.repeat(3)))
        .and_then(|rest| rest.strip_suffix("\n./data/deep/new3\n"));
    kind.unwrap_or_else(|| panic!("{said}")).into()
}

#[test]
fn a_job_has_its_own_copy_of_large_inputs_and_only_what_it_has_changed_comes_back() {
    let (north, south) = Site::pair("cpus=8");
    // The second tree takes its files from the first, and two of them are alike.
    north.in_project(&format!("{DATA}; chmod 644 data/two; intertie run --at south --input data -- true; echo > data/x; intertie run --at south --input data -- sh -c 'echo c > data/one; grep -q a data/two' ; rm -r data")).ok();
    let steps = format!(
        "{DATA}; intertie run --at south --input data -- sh -ec '{CHANGE}; perl -e \"rename(q(moved), q(again)) or die\"'
        echo $(stat -c %a data/renamed) $(wc -c < data/noise) $(cat data/one); ls -d intertie-* 2>&- || true"
    );
    assert_eq!(north.in_project(&steps).ok(), format!("{SEEN}600 10485765 a b\n"));
    assert_eq!(south.shell("find site/inputs -type f"), "");

    // A file that is named keeps its place, also through a link, and a parent's result replaces one.
    let steps = "ln -s data/noise alias; parent=$(intertie submit --output data -- sh -c 'mkdir data; echo new > data/one')
        intertie run --at south --input alias --input data/one --input data/gone/old --input-from $parent -- sh -c 'wc -c < alias; cat data/one data/gone/old'";
    assert_eq!(north.in_project(steps).ok(), "10485765\nnew\nold\n");
}

#[test]
fn tasks_share_their_inputs_and_none_sees_anothers_changes() {
    let (north, south) = (Site::serving("north --cpus 1"), Site::serving("south --cpus 1"));
    south.lend("unlimited", &north);
    let kind = sweep("--at south", |steps| north.in_project(steps).ok());
    assert_eq!(kind == "overlayfs", south.has_sandbox());
    // The first twelve tasks have run in bundles.
    assert!(north.list("contract list").len() < 12);
}

#[test]
fn a_task_tells_files_apart_that_are_alike_and_gets_back_what_it_has_linked() {
    let site = Site::serving("north --cpus 1");
    let steps = format!(
        "{DATA}; chmod 644 data/two; intertie run --input data -- true; touch data/more
        array=$(intertie submit --parsable --array 1 --input data -- sh -ec 'cd data; mkdir o; cp -a one two o; echo b >> o/one; ln key link2; echo c >> key')
        {{ intertie job wait $array; intertie job fetch $array; }} >&2; cat data/o/two data/key data/link2"
    );
    assert_eq!(site.in_project(&steps).ok(), "a\nsecret\nc\nsecret\nc\n");
}

#[test]
fn tasks_that_run_together_take_the_room_of_one() {
    let (north, south) = Site::pair("cpus=8");
    if !south.has_sandbox() {
        return crate::skipped(format_args!("it needs a sandbox"));
    }
    let submit = "intertie submit --parsable --at south --input data --array 1-4 -- sh -c 'cat data/noise > /dev/null; sleep 600'";
    let array = north.in_project(&format!("{DATA}; {submit}")).ok();
    until(|| north.json(&format!("job show {array}"))["tasks"]["running"] == 4);
    let mebibytes = south.shell("du -smc site/cache site/jobs site/inputs | tail -1 | cut -f1");
    north.say(&format!("job cancel {array}")).ok();
    assert_eq!(mebibytes, "11\n");
}

#[test]
fn tasks_share_their_inputs_under_a_daemon_that_is_not_root() {
    let Some(people) = People::new() else { return };
    let north = people.site(None, Daemon::Alone);
    assert_eq!(sweep("", |steps| north.sh("ada", steps).ok()), "overlayfs");
}

#[test]
fn tasks_get_copies_where_overlayfs_or_a_change_of_owners_is_refused() {
    // A ramfs has no extended attributes for the upper layer, and no mount of it can map owners.
    for folder in ["jobs", "cache"] {
        let mount = format!(
            "case $2 in serve) mkdir -p site/{folder}; mount -t ramfs none site/{folder};; esac; exec \"$@\""
        );
        if People::new().is_none() {
            return;
        }
        let prefix = ["unshare", "-m", "sh", "-ec", &mount, "sh"].map(String::from).into();
        let mut site = Site::behind(prefix, "north --cpus 1");
        site.start();
        assert_ne!(sweep("", |steps| site.in_project(steps).ok()), "overlayfs");
    }
}

#[test]
fn tasks_share_their_inputs_at_a_slurm_partner() {
    let Some(cluster) = Cluster::slurm(2) else { return };
    let (north, south) = (Site::serving("north --cpus 1"), cluster.site("south", ""));
    south.lend("unlimited", &north);
    assert_eq!(sweep("--at south", |steps| north.in_project(steps).ok()), "overlayfs");
    until(|| south.shell("find . -name noise ! -path './site/cache/*'").is_empty());
}

#[test]
fn at_a_slurm_home_a_users_job_reads_its_private_inputs_with_a_daemon_that_is_not_root() {
    let Some(people) = People::new() else { return };
    let Some(cluster) = Cluster::slurm_behind(people.prefix(), 2) else { return };
    let north = people.site(Some(&cluster), Daemon::WithDeputy);
    let steps = format!("mkdir project; cd project; {DATA}; intertie run --input data -- sh -ec '{CHANGE}'");
    assert_eq!(north.sh("ada", &steps).ok(), SEEN);
}

#[test]
fn htcondor_takes_large_inputs_to_its_node() {
    let Some(pool) = Cluster::condor() else { return };
    let (north, south) = (Site::serving("north --cpus 1"), pool.site("south", ""));
    south.lend("cpus=4", &north);
    assert!(sweep("--at south", |steps| north.in_project(steps).ok()).contains("overlayfs"));
}

#[test]
fn inputs_results_and_followed_output_cross_the_wire_once_and_a_job_goes_where_its_files_are() {
    let Some(said) = crate::namespaces::run("travel.sh") else { return };
    assert_eq!(
        said,
        "first 31\nchanged 0\nplaced south east\nreturned 0\nmade 6\nagain 0\ntext 0\nfollowed 21\npassed 10\n"
    );
}
