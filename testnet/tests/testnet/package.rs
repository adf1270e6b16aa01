//! The Debian package, installed in a fresh system under a real systemd.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::manual::{commands, programs};
use crate::succeed;

#[test]
fn the_package_makes_a_member_whose_jobs_outlast_a_restart() {
    let tree = std::env::var_os("INTERTIE_TEST_DEBIAN_ROOT").filter(|_| rustix::process::geteuid().is_root());
    let Some(tree) = tree else {
        return crate::skipped(format_args!("it needs root, systemd-nspawn, and INTERTIE_TEST_DEBIAN_ROOT"));
    };
    let (scratch, programs) = (tempfile::tempdir().unwrap(), programs());
    let (system, source) = (scratch.path().join("system"), Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    succeed(Command::new("cp").arg("-a").arg(tree).arg(&system));
    let trial = system.join("trial");
    fs::create_dir(&trial).unwrap();
    let package = succeed(Command::new(source.join("node/package/build")).arg(programs.path()));
    succeed(Command::new("cp").arg(package.trim()).arg(&trial));
    let install = &commands("docs/install.md")[1];
    fs::write(trial.join("install.sh"), install.replace("target/release/", "")).unwrap();
    fs::write(trial.join("run"), include_str!("package.sh")).unwrap();
    let unit = "[Unit]\nSuccessAction=exit\nFailureAction=exit\n[Service]\nType=oneshot\nExecStart=bash /trial/run\n\
        StandardOutput=file:/trial/log\nStandardError=inherit\n";
    fs::write(system.join("etc/systemd/system/trial.service"), unit).unwrap();
    let mut boot = Command::new("timeout");
    boot.args(["300", "systemd-nspawn", "--boot", "--register=no", "--keep-unit", "--console=pipe"]);
    boot.args(["--private-network", "--private-users=pick", "--private-users-ownership=chown"]);
    // It would otherwise forbid calls that the sandbox makes.
    boot.env("SYSTEMD_SECCOMP", "0").arg("--directory").arg(&system).arg("systemd.unit=trial.service");
    let output = boot.output().unwrap();
    let log = fs::read_to_string(trial.join("log")).unwrap_or_else(|_| format!("{output:?}"));
    assert!(log.ends_with("the package works\n"), "{log}");
    println!("{log}");
}
