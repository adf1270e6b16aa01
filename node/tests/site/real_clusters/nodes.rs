//! Nodes that come, go, sleep, or lack something.

use std::fs;

use rustix::process::Signal;

use super::{assert_fails_with, ended, findings, in_slurm, pair, pools};
use crate::cluster::{Cluster, Layout, NODE};
use crate::harness::{Site, text, until};

/// Slurm 22.05 takes a change of its nodes only with a restart.
fn set_partitions(cluster: &mut Cluster, main: &str, other: &str) {
    cluster.sh(&format!(
        "sed -i '/^PartitionName=/d' slurm.conf; echo 'PartitionName=main Default=YES Nodes={main}' >> slurm.conf; \
         [ -z '{other}' ] || echo 'PartitionName=other Nodes={other}' >> slurm.conf; scontrol reconfigure"
    ));
}

#[test]
fn pools_follow_the_cluster_and_a_new_partition_is_not_lent() {
    let layout = Layout::of(&[NODE, NODE, "CPUs=8 RealMemory=4096", NODE], "");
    let Some(mut cluster) =
        Layout { settings: "PartitionName=main Nodes=n1 Default=YES".into(), ..layout }.start()
    else {
        return;
    };
    let (north, mut south) = pair(&cluster, "");
    assert_eq!(pools(&south), ["main 1 4 4096 0"]);
    set_partitions(&mut cluster, "n[1-3]", "n4");
    until(|| pools(&south) == ["main 2 8 8192 0", "main-2 1 8 4096 0"]);
    assert!(findings(&south, "warning").contains("in no pool, and so are not lent: n4"));
    until(|| north.list("peers")[0]["pools"].as_array().unwrap().len() == 2);
    assert_eq!(in_slurm(&cluster, &ended(&north, "--at south --cpus 8 -- true"), "%N"), "n3");

    // The site remembers them while the controller is down.
    cluster.controller("stop");
    south.end(Signal::KILL);
    south.start();
    assert_eq!(pools(&south), ["main 2 8 8192 0", "main-2 1 8 4096 0"]);
    cluster.controller("start");
    set_partitions(&mut cluster, "n2", "");
    until(|| pools(&south) == ["main 1 4 4096 0"]);
    assert_eq!(in_slurm(&cluster, &ended(&north, "--at south --cpus 4 -- true"), "%N"), "n2");
    set_partitions(&mut cluster, "n[1-2]", "");
    until(|| pools(&south) == ["main 2 8 8192 0"]);
    south.edit_config("# follow = true", "follow = false");
    south.say("policy reload").ok();
    assert_eq!(pools(&south), ["main 1 4 4096 0"]);
}

#[test]
fn a_node_that_the_admin_has_left_out_keeps_its_partition_from_growing() {
    let layout = Layout::of(&[NODE, NODE, NODE], "");
    let Some(mut cluster) =
        Layout { settings: "PartitionName=main Nodes=n[1-2] Default=YES".into(), ..layout }.start()
    else {
        return;
    };
    let mut site = cluster.site("north", "");
    site.reconfigure("hosts = \"n[1-2]\"", "hosts = \"n1\"");
    set_partitions(&mut cluster, "n[1-3]", "");
    until(|| fs::read_to_string(site.dir().join("nodes.json")).unwrap().contains("n3"));
    assert_eq!(pools(&site), ["main 1 4 4096 0"]);
}

#[test]
fn a_guest_waits_for_one_node_to_power_up() {
    let cloud = format!("{NODE} State=CLOUD");
    let saving = "SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=1000\nResumeTimeout=600";
    let Some(mut cluster) = Layout::of(&[&cloud, &cloud, &cloud], "").with(saving).start() else { return };
    let (north, south) = pair(&cluster, "");
    assert_eq!(pools(&south), ["main 3 12 12288 0"]);
    let job = north.submit("--at south -- true");
    let waking = |cluster: &Cluster| cluster.sh("sinfo -hN -t powering_up -o %N");
    // The node takes longer than the job's start window.
    std::thread::sleep(std::time::Duration::from_secs(60));
    until(|| {
        north.json(&format!("job show {job}"))["attempt"] == 2
            && cluster.sh("squeue -h -o %T") == "CONFIGURING"
    });
    let node = waking(&cluster);
    assert_eq!(node.lines().count(), 1, "{node}");
    assert!(north.list("peers")[0]["backed_off_until"].is_null());
    cluster.controller(&format!("boot {node}"));
    assert_eq!(super::over(&north, &job)["state"], "done");
    assert_eq!(waking(&cluster), "");
}

#[test]
fn a_node_that_lacks_the_spool_is_named_and_avoided() {
    let spool = tempfile::tempdir().unwrap();
    fs::set_permissions(&spool, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let prefix = vec!["env".into(), "BLIND=n1".into(), format!("HIDDEN={}", spool.path().display())];
    let Some(cluster) = Layout { prefix, ..Layout::of(&[NODE, NODE], "") }.start() else { return };
    let (north, mut south) = pair(&cluster, &format!("--spool {}", spool.path().display()));
    let job = ended(&north, "--at south -- true");
    assert_eq!((text(&job["state"]), in_slurm(&cluster, &job, "%N")), ("done".into(), "n2".into()));
    assert!(south.say("status").ok().contains("the node n1 cannot open the spool"));
    south.reconfigure("hosts = \"n[1-2]\"", "hosts = \"n1\"");
    cluster.sh("scontrol update NodeName=n1 State=RESUME || true");
    assert_fails_with(&ended(&north, "--at south -- true"), "n1 cannot open the spool");
    assert!(findings(&south, "failed").contains("n1 cannot open the spool"));
}

/// Runs a command as root of a user namespace that has all ids, and in which this limit is zero.
fn without(limit: &str) -> Vec<String> {
    let script = format!(
        "mkfifo ${{f:=$(mktemp -u)}}; (read -r _ < $f; for map in uid gid; do echo 0 0 4294967295 > /proc/$$/${{map}}_map; done; echo > $f) & \
         exec unshare -U --keep-caps sh -ec 'echo > $0; read -r _ < $0; rm $0; echo 0 > /proc/sys/user/{limit}; exec \"$@\"' $f \"$@\""
    );
    ["sh", "-ec", &script, "sh"].map(String::from).into()
}

#[test]
fn a_node_without_namespaces_is_found_by_a_trial() {
    let Some(mut cluster) =
        Layout { prefix: without("max_pid_namespaces"), ..Layout::of(&[NODE], "") }.start()
    else {
        return;
    };
    // The daemon's own machine has them.
    cluster.prefix.drain(..4);
    let (north, south) = pair(&cluster, "");
    assert!(south.has_sandbox());
    let words = "the node n1 cannot create namespaces: the kernel allows no more; allow user namespaces with `sysctl user.max_pid_";
    assert!(findings(&south, "failed").contains(words));
    assert_fails_with(&ended(&north, "--at south -- true"), words);
    assert_eq!(south.say("run --home -- echo ran").ok(), "ran\n");
}

#[test]
fn the_sandbox_works_without_network_namespaces() {
    if !rustix::process::geteuid().is_root() {
        return crate::skipped(format_args!("it needs root"));
    }
    let (north, mut south) =
        (Site::serving("north --cpus 1"), Site::behind(without("max_net_namespaces"), "south --cpus 2"));
    south.start();
    south.lend("cpus=2", &north);
    let (port, name) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), format!("intertie-test-{}", south.pid()));
    let address =
        <std::os::unix::net::SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(&name)
            .unwrap();
    let _listener = std::os::unix::net::UnixListener::bind_addr(&address).unwrap();
    let tries = format!(
        "use Socket; sub try {{ my $s; print socket($s, $_[0], SOCK_STREAM, 0) && connect($s, $_[1]) ? qq(reached\\n) : qq(refused\\n) }} \
         try(AF_INET, pack_sockaddr_in({}, INADDR_LOOPBACK)); try(AF_UNIX, pack(q(S a*), AF_UNIX, qq(\\0{name})))",
        port.local_addr().unwrap().port()
    );
    assert_eq!(north.shell(&format!("perl -e '{tries}'")), "reached\nreached\n");
    let said = north.say(&format!(
        "run --at south --cpus 2 -- perl -e '{tries}'; srun -n2 id -un; cat {}/keys/*",
        south.dir().display()
    ));
    assert_eq!(said.stdout, "refused\nrefused\nnobody\nnobody\n", "{said:?}");
}

#[test]
fn a_node_of_a_new_kind_is_not_lent_where_the_admin_withholds_a_pool() {
    let layout = Layout::of(&[NODE, "CPUs=8 RealMemory=4096", "CPUs=8 RealMemory=4000"], "");
    let Some(mut cluster) =
        Layout { settings: "PartitionName=main Nodes=n[1-2] Default=YES".into(), ..layout }.start()
    else {
        return;
    };
    let mut site = cluster.site("north", "");
    site.reconfigure("hosts = \"n2\"", "hosts = \"n2\"\nguests = false");
    set_partitions(&mut cluster, "n[1-3]", "");
    until(|| pools(&site).len() == 3);
    assert!(text(&site.json("status")["pools"][2]["no_guests"]).contains("guests = false"));
}
