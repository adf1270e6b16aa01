//! That each benchmark runs, at a hundredth of its size. No figure is held to its target here.

use std::process::Command;

use serde_json::Value;

use crate::testnet;

#[test]
fn every_benchmark_measures_itself_and_its_peer_and_leaves_nothing_behind() {
    if !Command::new("unshare").args(["-Urm", "true"]).status().is_ok_and(|status| status.success()) {
        return crate::skipped(format_args!("the sandbox needs user namespaces"));
    }
    let scratch = tempfile::tempdir().unwrap();
    // HTCondor runs as another user.
    std::fs::set_permissions(&scratch, std::os::unix::fs::PermissionsExt::from_mode(0o711)).unwrap();
    for (name, least) in [("all", 20), ("soak", 5), ("directory", 9)] {
        let output = testnet()
            .args(["bench", name, "--quick", "--json"])
            .env("TMPDIR", scratch.path())
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{said}{}", String::from_utf8_lossy(&output.stdout));
        let lacks: std::collections::BTreeSet<_> =
            said.lines().filter_map(|line| line.strip_prefix("skipped: ")).collect();
        lacks.iter().for_each(|lack| crate::skipped(format_args!("{lack}")));

        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        let figures = report["figures"].as_array().unwrap();
        assert!(figures.len() >= least, "{report}");
        for figure in figures {
            let is_compared =
                figure["beside"].is_null() || figure["beside_value"].is_number() || !lacks.is_empty();
            assert!(figure["value"].is_number() && is_compared, "{figure}");
        }
    }
    let left = Command::new("find").arg(scratch.path()).args(["-mindepth", "1"]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&left.stdout), "");
}

/// The command lines of the processes that name this folder.
fn users_of(folder: &std::path::Path) -> Vec<String> {
    let lines = std::fs::read_dir("/proc").unwrap().flatten().flat_map(|process| {
        ["cmdline", "environ"]
            .map(|file| std::fs::read_to_string(process.path().join(file)).unwrap_or_default())
    });
    lines.filter(|line| line.contains(folder.to_str().unwrap())).collect()
}

#[test]
fn a_benchmark_that_gets_sigterm_leaves_no_process_and_no_file() {
    if !Command::new("unshare").args(["-Urm", "true"]).status().is_ok_and(|status| status.success()) {
        return crate::skipped(format_args!("the sandbox needs user namespaces"));
    }
    let scratch = tempfile::tempdir().unwrap();
    let mut bench = testnet().args(["bench", "soak"]).env("TMPDIR", scratch.path()).spawn().unwrap();
    while users_of(scratch.path()).iter().filter(|line| line.ends_with("\0serve\0")).count() < 2 {
        assert!(bench.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    rustix::process::kill_process(rustix::process::Pid::from_child(&bench), rustix::process::Signal::TERM)
        .unwrap();
    assert_eq!(bench.wait().unwrap().code(), Some(1));
    assert_eq!((users_of(scratch.path()), scratch.path().read_dir().unwrap().count()), (vec![], 0));
}
