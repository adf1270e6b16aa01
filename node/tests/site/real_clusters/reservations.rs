//! Slurm's reservations, and the site's own among them.

use super::{THREADED, pair};
use crate::cluster::{Cluster, Layout, NODE};
use crate::harness::{text, until};
use crate::people::{Daemon, People};

fn reserved_cores(cluster: &Cluster) -> String {
    cluster.sh("scontrol -o show reservation | grep intertie | grep -o ' CoreCnt=[0-9]*' || true")
}

#[test]
fn nothing_is_reserved_within_any_turn_of_a_maintenance() {
    let Some(cluster) = Layout::of(&["CPUs=2 RealMemory=4096", "CPUs=8 RealMemory=4096"], "").start() else {
        return;
    };
    let site = cluster.site("north", "");
    cluster.sh("scontrol create reservation Nodes=ALL StartTime=now+2hours Duration=120 Users=root Flags=MAINT,DAILY");
    // The calendar may not have heard of it yet. The later turns are far beyond what it holds.
    for start in ["+150m", "+150m", "+1590m", "+43350m"] {
        site.say(&format!("reserve --cpus 3 --time 10m --start {start}")).refused(&["nothing is reserved"]);
    }
    assert_eq!(reserved_cores(&cluster), "");
    site.say("reserve --cpus 3 --time 10m --start +30h").ok();
}

#[test]
fn a_part_of_each_node_is_reserved_in_whole_cores_and_can_be_extended() {
    let Some(cluster) = Layout::of(&[THREADED, THREADED], "").start() else { return };
    let (north, south) = pair(&cluster, "");
    let booked = north.json("reserve --at south --nodes 2 --cpus 10 --time 20m");
    let id = text(&booked["id"]);
    assert_eq!((&booked["cpus"], reserved_cores(&cluster).as_str()), (&12.into(), "CoreCnt=6"));
    north.say(&format!("reservation extend {id} --by 10m")).ok();
    let cpus = || (north.json(&format!("reservation show {id}"))["cpus"].clone(), reserved_cores(&cluster));
    // Slurm cannot resize it, and the site does not say that it has.
    north.say(&format!("reservation shrink {id} --cpus 8")).refused(&["cannot resize"]);
    assert_eq!(cpus(), (12.into(), "CoreCnt=6".into()));
    assert_eq!(
        north.say(&format!("run --reservation {id} --time 5m --cpus 5 -- echo $INTERTIE_CPUS")).ok(),
        "6\n"
    );
    north.say(&format!("reservation cancel {id}")).ok();
    until(|| reserved_cores(&cluster).is_empty());

    // Another's reservation of one core leaves the rest of its node to the site.
    cluster.sh("scontrol create reservation Nodes=n1 CoreCnt=1 StartTime=now Duration=60 Users=root");
    until(|| south.json("status")["pools"][0]["in_use"]["cpus"] == 2);
}

#[test]
fn a_firm_job_gets_its_cores_where_slurm_counts_no_threads() {
    let Some(cluster) = Layout::of(&[&format!("CPUs=4 {THREADED}")], "").start() else { return };
    let (north, _south) = pair(&cluster, "");
    let job = north.submit("--at south --firm --cpus 2 --time 5m -- echo begun; sleep 600");
    north.await_output(&job);
    assert_eq!((reserved_cores(&cluster), cluster.sh("squeue -h -o %C")), ("CoreCnt=2".into(), "2".into()));
}

#[test]
fn a_daemon_without_rights_keeps_off_hidden_reservations_and_says_why_it_makes_none() {
    let Some(people) = People::new() else { return };
    let layout = Layout { prefix: people.prefix(), ..Layout::of(&[NODE, NODE], "") };
    let Some(cluster) = layout.with("PrivateData=reservations").start() else { return };
    let mut south = people.site(Some(&cluster), Daemon::WithDeputy);
    let north = crate::harness::Site::serving("west --cpus 1");
    south.site.lend("unlimited", &north);
    cluster.sh("scontrol create reservation Nodes=n1 StartTime=now+10minutes Duration=60 Users=root");
    let job = super::ended(&north, "--cpus 2 -- true");
    assert_eq!((&job["attempt"], super::in_slurm(&cluster, &job, "%N")), (&1.into(), "n2".into()));
    cluster.sh("scontrol create reservation Nodes=n2 StartTime=now Duration=60 Users=root");
    let verdict = || north.list("explain --cpus 2 --time 30m").pop().unwrap();
    until(|| verdict()["fits"] == "later");
    assert_eq!(north.list("explain --cpus 2 --time 2m").pop().unwrap()["fits"], "now");

    south.site.reconfigure("reservations = false", "reservations = true");
    south.site.say("reserve --at north --cpus 1 --time 2m").refused(&["scontrol failed", "Invalid user id"]);
}
