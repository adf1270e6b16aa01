//! A site beside a real HTCondor pool.

use std::fs;

use rustix::process::Signal;

use crate::cluster::Cluster;
use crate::harness::{Site, until};

#[test]
fn a_job_from_a_local_site_runs_in_the_pool_beside_its_own_users() {
    let Some(pool) = Cluster::condor() else { return };
    let (north, mut south) = (Site::serving("north --cpus 1"), pool.site("south", ""));
    south.lend("cpus=4", &north);
    let user = if rustix::process::geteuid().is_root() {
        "setpriv --reuid=65534 --regid=65534 --clear-groups"
    } else {
        ""
    };
    pool.sh(&format!("printf 'executable = /bin/sleep\\narguments = 600\\nqueue' | {user} condor_submit -"));
    until(|| south.json("status")["pools"][0]["in_use"]["cpus"] == 1);
    fs::write(north.home().join("in"), "data").unwrap();
    let key = south.dir().join("keys/working.key");
    let said = north.say(&format!(
        "run --cpus 2 --input in --output out -- cp in out; srun -n2 echo $INTERTIE_SITE; cat {}; exit 7",
        key.display()
    ));
    assert_eq!((said.status, said.stdout.as_str()), (7, "south\nsouth\n"), "{said:?}");
    assert!(said.stderr.contains("No such file"), "{said:?}");
    assert_eq!(fs::read_to_string(north.home().join("out")).unwrap(), "data");
    assert_eq!(pool.sh("condor_history -af AcctGroup RequestCpus"), "intertie.north 2");
    north.say("run --cpus 2 --firm -- true").refused(&["makes no reservations"]);

    let job = north.submit("--cpus 2 -- seq 300000 > so-far; echo begun; sleep 600");
    north.await_output(&job);
    south.end(Signal::KILL);
    south.start();
    north.say(&format!("job cancel {job}")).ok();
    assert_eq!(north.json(&format!("job wait {job}"))["state"], "cancelled");
    let logs = north.say(&format!("job logs {job}"));
    assert_eq!([logs.stdout, logs.stderr], ["begun\n", ""]);
    north.say(&format!("job fetch {job}")).ok();
    north.shell("seq 300000 | cmp - so-far");

    // A home job that has to wait does so in HTCondor's queue, and is removed from it unstarted.
    let job = south.submit("--at south --cpus 4 -- true");
    until(|| pool.sh("condor_q -allusers -af JobStatus") == "2\n1");
    south.say(&format!("job cancel {job}")).ok();
    let ended = south.json(&format!("job wait {job}"));
    assert_eq!([&ended["state"], &ended["ending"]], ["cancelled", "not-started"]);
    assert_eq!(pool.sh("condor_history -af ClusterId").lines().count(), 3);
}
