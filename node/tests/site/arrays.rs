//! Arrays and pipelines over real sites.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::Cluster;
use crate::harness::{Site, settled, text, until};

#[test]
fn a_pipeline_that_is_submitted_at_once_finishes_over_three_sites_across_a_restart() {
    let [south, mut north, east] = Site::line(["south --cpus 2", "north --cpus 1", "east --cpus 2"], "");
    let submit = r#"first=$(intertie submit --hold --at south --output numbers -- sh -c 'seq 40 > numbers')
        square='n=$(sed -n ${SLURM_ARRAY_TASK_ID}p numbers); sleep 0.2; echo $((n * n)) $INTERTIE_SITE > square.$n'
        squares=$(intertie submit --parsable --array 1-40 --input-from $first --output 'square.*' -- sh -c "$square")
        sum='cat square.* | { while read n site; do sum=$((sum + n)); echo $site; done; echo $sum; } | sort -u > sum'
        printf '#!/bin/sh\n%s\n' "$sum" > sum.sh
        intertie submit --at east --input-from $squares --output sum sum.sh
        echo $first"#;
    let ids = north.in_project(submit).ok();
    let (last, first) = ids.trim().split_once('\n').unwrap();
    assert!(text(&north.json(&format!("job show {last}"))["reason"]).contains("to succeed"));
    north.end(Signal::KILL);
    north.start();
    north.say(&format!("job release {first}")).ok();
    // No command of the user's runs from here on.
    let sum = north.home().join("project/sum");
    until(|| sum.exists());
    assert_eq!(std::fs::read_to_string(sum).unwrap(), "22140\neast\nnorth\nsouth\n");
    drop((south, east));
}

#[test]
fn short_tasks_share_contracts_and_each_has_its_own_folder_output_and_status() {
    let (north, south) = Site::pair("cpus=2");
    let task = "test ! -e mine && touch mine && echo $SLURM_ARRAY_TASK_ID && test $((SLURM_ARRAY_TASK_ID % 250)) != 0";
    let array = text(&north.json(&format!("submit --at south --array 1-600 -- {task}"))["array"]);
    let waited = north.say(&format!("job wait {array}"));
    assert!(waited.status == 1 && waited.stdout.contains("of 600 tasks, 2 failed"), "{waited:?}");
    assert!(
        waited.stderr.contains("(task 250) failed") && waited.stderr.contains("(task 500) failed"),
        "{waited:?}"
    );
    let expected: String = (1..=600).map(|index| format!("{index}\n")).collect();
    assert_eq!(north.say(&format!("job logs {array}")).ok(), expected);
    assert_eq!(north.say(&format!("job logs {array}_599")).ok(), "599\n");
    assert_eq!(north.say("jobs").ok().lines().count(), 2);
    let tasks = north.list("jobs");
    assert!((1..).zip(&tasks).all(|(index, task)| task["index"] == index && task["array"] == array));
    let (contracts, used) = (settled(&north, &south), tasks.iter().map(|task| text(&task["contract"])));
    assert!(used.collect::<BTreeSet<_>>().len() < 100 && contracts.len() < 150, "{}", contracts.len());
}

#[test]
fn a_retry_runs_only_the_tasks_that_have_failed_and_their_results_arrive() {
    let (north, _south) = Site::pair("cpus=2");
    let steps = r#"printf '#!/bin/sh\necho $INTERTIE_ATTEMPT > out.$SLURM_ARRAY_TASK_ID\ntest $SLURM_ARRAY_TASK_ID$INTERTIE_ATTEMPT != 11\n' > job.sh
        array=$(intertie submit --parsable --portable --at south --array 1-2 job.sh)
        intertie job wait $array >&2 && exit 9
        intertie job retry --failed $array >&2
        intertie job wait $array >&2
        cat out.1 out.2 intertie-*/attempt-1/out.1"#;
    assert_eq!(north.in_project(steps).ok(), "2\n1\n1\n");
}

#[test]
fn each_line_of_a_file_as_an_editor_saves_it_makes_a_task_and_stays_text() {
    let site = Site::serving("north --cpus 2");
    std::fs::write(site.home().join("lines"), "\u{feff}a b\r\n\r\n  $(touch x); 'ü'  \r\n-n").unwrap();
    let run = |command: &str| {
        let array = text(&site.json(&format!("submit --each-line lines -- {command}"))["array"]);
        site.say(&format!("job wait {array}")).ok();
        site.say(&format!("job logs {array}")).ok()
    };
    assert_eq!(run(r#"printf '<%s>' "$0""#), "<a b><$(touch x); 'ü'><-n>");
    assert_eq!(run(r#"printf '%s' $SLURM_ARRAY_TASK_ID "$INTERTIE_LINE""#), "1a b2$(touch x); 'ü'3-n");
    std::fs::write(site.home().join("lines"), "\n \n").unwrap();
    site.say("submit --each-line lines -- true").refused(&["lines", "no lines"]);
}

#[test]
fn a_million_tasks_are_one_row_and_are_held_and_cancelled_as_one() {
    let site = Site::serving("north --cpus 2");
    let number = site.submit("--parsable --array 1-1000000%1 -- sleep 600");
    let counts = || site.list("jobs --summary")[0]["tasks"].clone();
    until(|| counts()["running"] == 1);
    assert_eq!(counts()["waiting"], 999_999);
    let after = site.submit(&format!("--after {number} -- true"));
    site.say(&format!("job hold {number}")).ok();
    site.say(&format!("job cancel {number}_1")).ok();
    assert!(text(&site.json(&format!("job show {number}_1000000"))["reason"]).contains("held"));
    site.say(&format!("job cancel {number}")).ok();
    assert_eq!(counts()["cancelled"], 1_000_000);
    let ended = site.json(&format!("job wait {after}"));
    assert!(ended["state"] == "cancelled" && text(&ended["reason"]).contains("can never be met"), "{ended}");
}

#[test]
fn a_portable_script_finds_what_its_parents_have_written_in_their_folder() {
    let (north, _south) = Site::pair("cpus=2");
    let steps = r#"submit() { intertie submit --parsable --portable --at south "$@"; }
        one=$(submit --hold --array 1-3 --wrap 'echo $SLURM_ARRAY_TASK_ID > a.$SLURM_ARRAY_TASK_ID')
        two=$(submit --dependency aftercorr:$one --array 1-3 --wrap 'cat a.* a.* > b.$SLURM_ARRAY_TASK_ID')
        rescue=$(submit --dependency afternotok:$two --wrap 'touch rescued')
        last=$(submit --dependency afterok:$two --wrap 'cat a.* b.* > all')
        intertie job release $one >&2; intertie job wait $last >&2
        intertie job wait $rescue >&2 || test ! -e rescued
        xargs < all"#;
    assert_eq!(north.in_project(steps).ok(), "1 2 3 1 1 2 2 3 3\n");
}

#[test]
fn jobs_that_wait_in_slurm_with_the_same_inputs_share_one_copy() {
    let Some(cluster) = Cluster::slurm(2) else { return };
    let site = cluster.site("north", "");
    // The small inputs are an archive, and the large ones a tree.
    for size in [900_000, 3_000_000] {
        site.shell(&format!("head -c {size} /dev/urandom > data"));
        let jobs = [(); 6].map(|()| site.submit("--cpus 4 --input data -- test -s data && sleep 600"));
        let copies = || {
            let found = site.shell("find site/spool -size +800k -not -name 'intertie-*' 2>/dev/null || true");
            let files = found.lines().filter_map(|path| site.home().join(path).metadata().ok());
            files.map(|file| file.ino()).collect::<BTreeSet<_>>().len()
        };
        let count = |state: &str| cluster.sh(&format!("squeue -h -t {state}")).lines().count();
        until(|| count("pending") >= 2 && site.json(&format!("job show {}", jobs[0]))["state"] == "running");
        // Each of the two jobs that run has a copy of its own.
        assert!((1..=3).contains(&copies()), "{}", copies());
        site.say(&format!("job cancel {}", jobs.join(" "))).ok();
        until(|| copies() <= usize::from(size > 1_000_000));
    }
}

#[test]
fn short_tasks_go_into_a_partners_slurm_as_a_few_batch_jobs() {
    let Some(cluster) = Cluster::slurm(2) else { return };
    let (north, south) = (Site::serving("north --cpus 1"), cluster.site("south", ""));
    south.lend("cpus=4", &north);
    let array = text(&north.json("submit --at south --array 1-500 -- echo $SLURM_ARRAY_TASK_ID")["array"]);
    assert_eq!(north.json(&format!("job wait {array}"))["tasks"]["done"], json!(500));
    assert_eq!(north.say(&format!("job logs {array}_500")).ok(), "500\n");
    assert!(cluster.sh("squeue -h -t all").lines().count() < 50);
}

#[test]
fn a_killed_launcher_is_started_again_and_its_jobs_go_on() {
    let site = Site::serving("north --cpus 2");
    let job = site.submit("-- echo begun; sleep 2");
    site.await_output(&job);
    let [launcher] = crate::crashes::children(site.pid() as i32)[..] else {
        panic!("the daemon has one child")
    };
    site.shell(&format!("grep -q ^intertie-launcher /proc/{launcher}/cmdline; kill -9 {launcher}"));
    assert_eq!(site.say("run -- echo again").ok(), "again\n");
    assert_eq!(site.json(&format!("job wait {job}"))["state"], "done");
}

#[test]
fn a_retried_job_waits_for_its_retried_parent_and_gets_only_the_new_results() {
    let site = Site::serving("north --cpus 2");
    let steps = r#"parent=$(intertie submit -- sh -c 'sleep 1; echo $INTERTIE_ATTEMPT > r$INTERTIE_ATTEMPT')
        child=$(intertie submit --input-from $parent -- sh -c 'cat r*')
        gate=$(intertie submit --hold -- true)
        late=$(intertie submit --input-from $parent --after $gate -- sh -c 'cat r*')
        intertie job wait $child >&2; intertie job logs $child
        intertie job retry $parent >&2; intertie job retry $child >&2; intertie job release $gate >&2
        intertie job wait $child $late >&2; intertie job logs $child; intertie job logs $late"#;
    assert_eq!(site.in_project(steps).ok(), "1\n2\n2\n");
}

#[test]
fn an_arrays_number_fetches_every_task_and_explains_what_they_wait_for() {
    let site = Site::serving("north --cpus 2");
    let gate = site.submit("--hold -- true");
    let array =
        site.submit(&format!("--parsable --array 1-3 --after {gate} -- touch r.$SLURM_ARRAY_TASK_ID"));
    for id in [array.clone(), format!("{array}_2")] {
        assert!(site.say(&format!("explain {id}")).ok().contains("to succeed"));
    }
    site.say(&format!("job release {gate}")).ok();
    site.say(&format!("job wait {array}")).ok();
    site.say(&format!("job fetch {array}")).ok();
    assert_eq!(site.shell("echo r.*"), "r.1 r.2 r.3\n");
}

#[test]
fn a_hold_stops_the_bundles_that_are_running() {
    let (north, _south) = Site::pair("cpus=1");
    let array = north.submit("--parsable --at south --array 1-400 -- sleep 0.1");
    let counts = || north.json(&format!("job show {array}"))["tasks"].clone();
    let is_in_bundle =
        |task: &serde_json::Value| task["reason"].as_str().is_some_and(|why| why.contains("runs in turn"));
    let mut bundled = 0;
    until(|| {
        bundled = north.list("jobs").iter().filter(|task| is_in_bundle(task)).count();
        bundled > 50
    });
    let before = north.json(&format!("job hold {array}"))["tasks"]["done"].as_u64().unwrap();
    until(|| counts()["running"] == 0);
    assert!(counts()["done"].as_u64().unwrap() - before < bundled as u64, "{}", counts());
    north.say(&format!("job cancel {array}")).ok();
}

#[test]
fn a_retry_moves_each_tasks_own_earlier_file_out_of_the_way() {
    let site = Site::serving("north --cpus 1");
    let steps = r#"array=$(intertie submit --parsable --portable --array 1-3 --wrap 'echo $INTERTIE_ATTEMPT$SLURM_ARRAY_TASK_ID > result')
        intertie job wait $array >&2; intertie job retry $array >&2; intertie job wait $array >&2
        cat result intertie-*/result* | sort | xargs; cat intertie-*/attempt-1/result | xargs"#;
    assert_eq!(site.in_project(steps).ok(), "21 22 23\n11 12 13\n");
}

#[test]
fn a_retry_keeps_what_nobody_has_fetched_and_the_log_of_a_home_bound_script() {
    let site = Site::serving("north --cpus 1");
    let steps = r#"again() { intertie job wait $1; intertie job retry $1; intertie job wait $1; } >&2
        job=$(intertie submit --parsable --output result -- sh -c 'echo r$INTERTIE_ATTEMPT > result; echo o$INTERTIE_ATTEMPT; echo e >&2')
        again $job; cat intertie-*/attempt-1/result intertie-*/attempt-1.out intertie-*/attempt-1.err
        rm -r intertie-*; intertie job delete $job >&2; again $job; find . -name 'intertie-*'
        printf '#!/bin/sh\necho log$INTERTIE_ATTEMPT\n' > job.sh
        again $(intertie submit --parsable -o log job.sh); cat intertie-*/attempt-1.out log"#;
    assert_eq!(site.in_project(steps).ok(), "r1\no1\ne\nlog1\nlog2\n");
}

#[test]
fn a_retry_is_refused_if_the_earlier_files_cannot_be_kept() {
    let site = Site::serving("north --cpus 1");
    let job = site.submit("-- echo only here");
    site.say(&format!("job wait {job}")).ok();
    site.shell(&format!("touch intertie-{}", &job[..12]));
    site.say(&format!("job retry {job}")).refused(&["cannot be kept", "job delete"]);
    assert_eq!(site.say(&format!("job logs {job}")).ok(), "only here\n");
}

#[test]
fn a_retry_keeps_a_stream_that_has_no_file_and_gives_the_new_results_their_names() {
    let site = Site::serving("north --cpus 1");
    let steps = r#"again() { intertie job wait $1; intertie job retry $1; intertie job wait $1; } >&2
        echo old > f; echo mine > unchanged
        again $(intertie submit --parsable --portable --output f --output unchanged -- sh -c 'echo o; echo f$INTERTIE_ATTEMPT > f')
        cat intertie-*/attempt-1.out intertie-*/attempt-1/f f unchanged; rm -r intertie-*
        job=$(intertie submit --parsable --output g -- sh -c 'echo g$INTERTIE_ATTEMPT > g')
        { intertie job wait $job; intertie job fetch $job; again $job; intertie job fetch $job; } >&2
        cat intertie-*/attempt-1/g g"#;
    assert_eq!(site.in_project(steps).ok(), "o\nf1\nf2\nmine\ng1\ng2\n");
}

#[test]
fn a_retry_keeps_links_and_empty_folders() {
    let site = Site::serving("north --cpus 1");
    let steps = r#"again() { intertie job wait $1; intertie job retry $1; intertie job wait $1; } >&2
        again $(intertie submit --parsable -- sh -c 'mkdir empty$INTERTIE_ATTEMPT'); ls intertie-*/attempt-1; rm -r intertie-*
        again $(intertie submit --parsable --portable -o log -- sh -c 'ln -s to$INTERTIE_ATTEMPT link')
        readlink intertie-*/attempt-1/link link"#;
    assert_eq!(site.in_project(steps).ok(), "empty1\nto1\nto2\n");
}

#[test]
fn the_route_for_a_retry_destroys_nothing_unless_it_is_told_that_all_is_kept() {
    let site = Site::serving("north --cpus 1");
    let retry = |job: &str, body: &str| {
        site.say(&format!("job wait {job}"));
        site.shell(&format!(
            "curl -s --unix-socket site/api.sock --json '{body}' localhost/v1/jobs/{job}/retry"
        ))
    };
    let script = "[ $SLURM_ARRAY_TASK_ID = 2 ] || echo only here; [ $SLURM_ARRAY_TASK_ID = 1 ]";
    let array = site.in_project(&format!("intertie submit --parsable --array 1-2 -- sh -c '{script}'")).ok();
    let array = text(&site.json(&format!("job show {array}"))["id"]);
    let job = site.submit("-- echo only here");
    for id in [&job, &array] {
        assert!(retry(id, "{}").contains("give `kept`"));
        assert!(site.say(&format!("job logs {id}")).ok().contains("only here"));
    }
    // The task that has failed has left nothing.
    assert!(retry(&array, r#"{"failed": true}"#).contains(r#""state""#));
    assert!(retry(&job, r#"{"kept": true}"#).contains(r#""state""#));
}
