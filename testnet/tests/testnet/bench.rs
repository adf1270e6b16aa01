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
    for (name, least) in [("all", 20), ("soak", 5)] {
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
