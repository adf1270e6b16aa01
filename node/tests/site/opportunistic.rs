//! Pools whose guests yield to home jobs.

use serde_json::{Value, json};

use crate::cluster::{Cluster, Layout, NODE};
use crate::harness::{Site, text, until};
use crate::manual::{examples, run};

/// Adds up the numbers from 1 to 1000, and stops at each hundred that the file `stops` names until it is evicted. Each attempt
/// also uses up one input, and leaves a file that no later attempt touches.
const SUMS: &str = r#"#!/bin/bash
#SBATCH --cpus-per-task=2 --time=5 --signal=B:USR1@10
#INTERTIE --portable --rerun
trap 'echo $next $sum > .checkpoint; exit 0' USR1 TERM
read next sum < .checkpoint || { next=1; sum=0; }
ticket=$(ls tickets | head -1); rm tickets/$ticket
echo $INTERTIE_SITE > began-at-$next
echo $ticket >> ~/.tickets
mkdir ~/.cache || exit 9; touch ~/.cache/locked; chmod 0 ~/.cache/locked
for ((; next <= 1000; next++)); do
    if grep -qx $next stops; then sed -i /^$next$/d stops; echo waits at $next; while :; do sleep 0.05; done; fi
    sum=$((sum + next))
done
echo $sum $(cat ~/.tickets) > sum
"#;

pub(crate) fn make_opportunistic(site: &Site) {
    site.edit_config("# opportunistic = false", "opportunistic = true\nnotice = \"10s\"");
    site.say("policy reload").ok();
}

fn lender(name: &str, home: &Site) -> Site {
    let site = Site::serving(&format!("{name} --cpus 2"));
    make_opportunistic(&site);
    site.lend("cpus=2 --price 100", home);
    site
}

fn submit_sums(home: &Site, stops: &str) -> String {
    let script = format!(
        "mkdir tickets; touch tickets/{{a,b,c}}; printf '{stops}' > stops; cat > job <<'END'\n{SUMS}END\nintertie submit job"
    );
    home.in_project(&script).ok().trim().into()
}

/// Waits until the job has come to this stop, and says where it runs.
fn await_stop(home: &Site, job: &str, stop: u32) -> String {
    until(|| home.say(&format!("job logs {job}")).stdout.contains(&format!("waits at {stop}")));
    text(&home.json(&format!("job show {job}"))["site"])
}

fn files(home: &Site) -> String {
    home.in_project("grep . began-at-* sum").ok()
}

#[test]
fn an_evicted_guest_goes_on_elsewhere_with_its_files_and_pays_nothing_for_the_lost_runs() {
    let north = Site::serving("north --cpus 2");
    if !north.has_sandbox() {
        return;
    }
    let blocker = north.submit("--cpus 2 -- sleep 600");
    let lenders = ["south", "east", "west"].map(|name| (name, lender(name, &north)));
    north.say("submit --at south -- true").refused(&["only jobs with --rerun", "pool.opportunistic"]);
    assert_eq!(north.list("explain --rerun --at south")[0]["fits"], "now");
    let job = submit_sums(&north, "300\\n700\\n");
    let hosts = [300, 700].map(|stop| {
        let name = await_stop(&north, &job, stop);
        let (_, host) = lenders.iter().find(|(one, _)| *one == name).unwrap();
        assert_eq!(host.say(&format!("run --at {name} --cpus 2 -- echo mine")).ok(), "mine\n");
        name
    });
    assert_ne!(hosts[0], hosts[1]);

    // The third lender is idle, but the job has been evicted often enough.
    until(|| north.say(&format!("explain {job}")).stdout.contains("evicted 2 times"));
    north.say(&format!("job cancel {blocker}")).ok();
    north.say(&format!("job wait {job}")).ok();
    let [first, second] = hosts;
    assert_eq!(
        files(&north),
        format!("began-at-1:{first}\nbegan-at-300:{second}\nbegan-at-700:north\nsum:500500 a b c\n")
    );
    let away = north.list("usage --jobs").into_iter().filter(|one| one["site"] != "north");
    let charges: Value = away.map(|one| json!([one["ending"], one["cost"]])).collect();
    assert_eq!(charges, json!([["preempted", 0], ["preempted", 0]]));
    assert_eq!(north.json("vo usage north")["rows"][0]["jobs"], 2);
}

#[test]
fn a_guest_that_ignores_its_signal_is_killed_when_its_notice_is_over() {
    let north = Site::serving("north --cpus 1");
    let south = lender("south", &north);
    south.edit_config("notice = \"10s\"", "notice = \"1s\"");
    south.say("policy reload").ok();
    let guest = north.submit("--rerun --cpus 2 --time 1h -- trap '' TERM; echo up; sleep 3600");
    north.await_output(&guest);
    assert_eq!(south.say("run --at south -- echo mine").ok(), "mine\n");
    until(|| north.json(&format!("job show {guest}"))["state"] == "waiting");
    south.edit_config("opportunistic = true", "");
    south.say("policy reload").refused(&["only a pool with `opportunistic = true` gives notice"]);
}

#[test]
fn a_signal_that_reaches_nobody_is_followed_by_sigterm_and_a_cancel_is_no_eviction() {
    let north = Site::serving("north --cpus 1");
    let south = lender("south", &north);
    south.edit_config("notice = \"10s\"", "notice = \"6s\"");
    south.say("policy reload").ok();
    let script = "#!/bin/bash\n#SBATCH --signal=USR1@10 --time=60\n#INTERTIE --portable --rerun --output seen\n\
        trap 'echo TERM >> seen; exit' TERM; touch scratch; echo waits at $INTERTIE_ATTEMPT; sleep 3600 & wait";
    let job =
        north.in_project(&format!("cat > job <<'END'\n{script}\nEND\nintertie submit --cpus 2 job")).ok();
    let job = job.trim();
    await_stop(&north, job, 1);
    let _east = lender("east", &north);
    south.say("run --at south -- true").ok();
    assert_eq!(await_stop(&north, job, 2), "east");
    north.say(&format!("job cancel {job}")).ok();
    north.say(&format!("job wait {job}"));
    assert_eq!(north.in_project("cat seen; find . -name scratch").ok(), "TERM\nTERM\n");
}

#[test]
fn the_recipe_for_lending_idle_nodes_can_be_followed() {
    let [north, south] = ["north", "south"].map(|name| Site::serving(&format!("{name} --cpus 8")));
    if north.has_sandbox() {
        north.lend("cpus=8", &south);
        std::os::unix::fs::symlink(south.dir(), north.home().join("south")).unwrap();
        let said = run(&north, &examples("guides/lend-idle-nodes.md", "sh").concat());
        let expected = ["evicted with 30s of notice", "a home job ran", "the sum is 1275, finished at south"];
        assert!(expected.iter().all(|words| said.contains(words)), "{said}");
    }
}

/// Has a job that was given straight to Slurm take the place of a guest, and returns the guest's partition, QOS and last state.
fn yield_to_slurm(cluster: &Cluster, names_node: bool) -> String {
    let (north, south) = (Site::serving("north --cpus 2"), cluster.site("south", ""));
    make_opportunistic(&south);
    south.lend("unlimited", &north);
    let blocker = north.submit("--at north --cpus 2 -- sleep 600");
    let job = submit_sums(&north, "300\\n");
    assert_eq!(await_stop(&north, &job, 300), "south");
    let guest = cluster.sh("squeue -ah -t running -o %i");
    let named =
        if names_node { format!("-w {}", cluster.sh("squeue -ah -t running -o %N")) } else { String::new() };
    cluster.sh(&format!("timeout 100 srun --exclusive {named} true"));
    north.say(&format!("job cancel {blocker}")).ok();
    north.say(&format!("job wait {job}")).ok();
    assert_eq!(files(&north), "began-at-1:south\nbegan-at-300:north\nsum:500500 a b\n");
    cluster.sh(&format!("squeue -ah -t all -j {guest} -o '%P %q'"))
}

#[test]
fn a_guest_yields_to_a_job_that_waits_in_slurms_queue() {
    let Some(cluster) = Layout::of(&[NODE], "").start() else { return };
    assert!(yield_to_slurm(&cluster, false).starts_with("main "));
}

#[test]
fn a_guest_yields_to_a_job_that_names_its_node_although_another_node_is_free() {
    let Some(cluster) = Layout::of(&[NODE, NODE], "").start() else { return };
    assert!(yield_to_slurm(&cluster, true).starts_with("main "));
}

#[test]
fn a_guest_goes_into_a_partition_that_slurm_preempts() {
    let spare = "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\nPartitionName=spare Nodes=ALL PriorityTier=1";
    let Some(cluster) = Layout::of(&[NODE], "PriorityTier=2").with(spare).start() else { return };
    assert!(yield_to_slurm(&cluster, false).starts_with("spare "));
}

#[test]
fn a_guest_gets_a_qos_that_slurm_preempts() {
    let layout = Layout::of(&[NODE], "").with("PreemptType=preempt/qos\nPreemptMode=CANCEL");
    let Some(cluster) = layout.accounted("nobody:visitors").start() else { return };
    cluster.sh("sacctmgr -i add qos spare; sacctmgr -i modify qos normal set Preempt=spare");
    cluster.sh("sacctmgr -i modify account root,visitors set qos+=spare");
    assert_eq!(yield_to_slurm(&cluster, false), "main spare");
}
