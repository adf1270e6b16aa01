//! Running a script of this folder in namespaces of its own, where it can build any network.

use std::process::Command;

use crate::harness::Said;

/// What it printed. It gets the path of `intertie`, and an empty folder.
pub(crate) fn run(script: &str) -> Option<String> {
    let confined = || {
        let mut command = Command::new("unshare");
        command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        command.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        command
    };
    let probe = confined().args(["ip", "link", "add", "one", "type", "veth"]).output();
    if !probe.is_ok_and(|output| output.status.success()) {
        crate::skipped(format_args!("it needs user and network namespaces, and `ip`"));
        return None;
    }
    let (folder, mut command) = (tempfile::tempdir().unwrap(), confined());
    command.args(["timeout", "300", "bash", &format!("{}/tests/site/{script}", env!("CARGO_MANIFEST_DIR"))]);
    Some(Said::from(command.arg(env!("CARGO_BIN_EXE_intertie")).current_dir(&folder).output().unwrap()).ok())
}
