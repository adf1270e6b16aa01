//! `demo`, `up`, `down` and `chaos`.

use std::process::Command;

use crate::{json, testnet};

#[test]
fn the_demo_spreads_its_jobs_and_cleans_up() {
    let scratch = tempfile::tempdir().unwrap();
    let report = json(testnet().arg("demo").env("TMPDIR", scratch.path()));
    let jobs = report["jobs"].as_array().unwrap();
    assert!(jobs.iter().all(|job| job["valid"] == true));
    assert!(jobs.iter().any(|job| job["site"] != "village"));
    assert_eq!(report["primes"], 1923);
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}

#[test]
fn without_a_sandbox_the_demo_says_so_and_opts_out() {
    // A user namespace that allows no further one is a machine without a sandbox.
    let script = "echo 0 > /proc/sys/user/max_user_namespaces && echo 0 > /proc/sys/user/max_mnt_namespaces && exec \"$@\"";
    let confined = |program: &[&str]| {
        Command::new("unshare").args(["-Ur", "sh", "-c", script, "sh"]).args(program).output()
    };
    if !confined(&["true"]).is_ok_and(|output| output.status.success()) {
        return crate::skipped(format_args!("this machine has no user namespaces"));
    }
    let output = confined(&[env!("CARGO_BIN_EXE_intertie-testnet"), "demo"]).unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{said}");
    assert!(said.contains("north has no sandbox") && said.contains("isolation = \"none\""), "{said}");
}

#[test]
fn up_leaves_a_federation_and_down_stops_it() {
    let dir = tempfile::tempdir().unwrap();
    let control = |words: &[&str]| json(testnet().args(words).arg("--dir").arg(dir.path()));
    let site = |words: &[&str]| {
        let mut command = Command::new(dir.path().join("intertie"));
        command.env("INTERTIE_DIR", dir.path().join("site1")).args(words).output().unwrap()
    };
    let sites = control(&["up", "--sites", "3"]);
    let ran = site(&["run", "--cpus", "4", "--", "sh", "-c", "echo $INTERTIE_SITE"]);
    site(&["submit", "--cpus", "2", "--", "sleep", "600"]);
    assert_eq!(control(&["down"])["stopped"], 3);
    assert_eq!(ran.stdout, b"site3\n");
    assert!(!site(&["status"]).status.success());

    assert_eq!(control(&["up"]), sites);
    let jobs = site(&["jobs"]);
    control(&["down"]);
    assert!(String::from_utf8_lossy(&jobs.stdout).contains("cancelled"));
}

#[test]
fn up_takes_sizes_ports_and_a_topology_or_a_scenario() {
    let dir = tempfile::tempdir().unwrap();
    let control = |folder: &str, words: &str| {
        json(testnet().current_dir(&dir).args(words.split(' ')).args(["--dir", folder]))
    };
    let agreements = |folder: &str, site: &str| {
        let (folder, list) = (dir.path().join(folder), ["agreement", "list"]);
        json(Command::new(folder.join("intertie")).env("INTERTIE_DIR", folder.join(site)).args(list))
    };
    // These ports lie below those that the testnet and the kernel hand out.
    let first = 7000 + std::process::id() % 2000;
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let refused = testnet().current_dir(&dir).args(["up", "--dir", "line", "--first-port", &port]).output();
    assert!(String::from_utf8_lossy(&refused.unwrap().stderr).contains("give another --first-port"));
    let sites = control("line", &format!("up --cpus 3,5,7 --topology line --first-port {first}"));
    control("line", "down");
    assert_eq!(control("line", "up"), sites);
    let at_the_end = agreements("line", "site3");
    control("line", "down");
    assert_eq!(
        (&sites[2]["cpus"], &sites[2]["address"]),
        (&7.into(), &format!("127.0.0.1:{}", first + 2).into())
    );
    assert!(
        at_the_end.as_array().unwrap().len() == 1 && at_the_end[0]["take"]["transit"] == true,
        "{at_the_end}"
    );

    let scenario = "site = [{ name = 'lab', cpus = 2 }, { name = 'centre', cpus = 9 }]\n\
        link = [{ between = ['centre', 'lab'], give = 'cpus=4', price = '0.02..0.08' }]";
    std::fs::write(dir.path().join("two.toml"), scenario).unwrap();
    let sites = control("two", "up --scenario two.toml");
    let terms = agreements("two", "lab")[0]["take"].clone();
    control("two", "down");
    assert_eq!((&sites[1]["name"], &sites[1]["cpus"]), (&"centre".into(), &9.into()));
    assert_eq!(
        [&terms["cpus"], &terms["price"]["cpu_hour"], &terms["top_price"]["cpu_hour"]],
        [4, 20_000, 80_000]
    );
}

#[test]
fn greedy_guests_on_small_disks_harm_no_home_job_and_stop_no_site() {
    let has_tools = Command::new("sh").args(["-c", "command -v mkfs.ext4 && losetup --find"]).output();
    if !rustix::process::geteuid().is_root() || !has_tools.is_ok_and(|output| output.status.success()) {
        return crate::skipped(format_args!("it needs root, loop devices and `mkfs.ext4`"));
    }
    let scratch = tempfile::tempdir().unwrap();
    let flags = ["chaos", "--sites", "3", "--for", "15s", "--disk", "200M", "--seed", "1"];
    let report = json(testnet().args(flags).env("TMPDIR", scratch.path()));
    assert_eq!(report["violations"], serde_json::json!([]));
    assert!(
        report["greedy_guests"].as_u64() > Some(2) && report["large_home_jobs"].as_u64() > Some(2),
        "{report}"
    );
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}

#[test]
fn chaos_breaks_no_promise_and_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let report = json(
        testnet()
            .args(["chaos", "--sites", "3", "--for", "10s", "--seed", "1"])
            .env("TMPDIR", scratch.path()),
    );
    assert_eq!(report["violations"], serde_json::json!([]));
    let count = |name: &str| report[name].as_u64().unwrap();
    assert!(count("kills") >= 3 && count("jobs") >= 20 && count("jobs_at_partners") > 0, "{report}");
    assert!(count("tasks") == 300 && count("tasks_in_bundles") > 100, "{report}");

    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    // Daemons and jobs both have the folder among their arguments.
    for process in std::fs::read_dir("/proc").unwrap().flatten() {
        let command = std::fs::read_to_string(process.path().join("cmdline")).unwrap_or_default();
        assert!(!command.contains(scratch.path().to_str().unwrap()), "{command}");
    }

    let probe = Command::new("unshare").args(["--net", "nft", "list", "ruleset"]).output();
    if !rustix::process::geteuid().is_root() || !probe.is_ok_and(|output| output.status.success()) {
        return crate::skipped(format_args!("partitions need root, network namespaces and `nft`"));
    }
    assert!(report["namespaces"] == true && count("partitions") > 0, "{report}");
}
