//! The Debian package's content. `node/package/trial` installs it under a real systemd.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::manual::{programs, source};
use crate::succeed;

const NOBODY: u32 = 65534;

#[test]
fn the_package_has_its_manual_pages_and_gives_an_ordinary_user_a_demo() {
    if Command::new("dpkg-shlibdeps").arg("--version").output().is_err() {
        return crate::skipped(format_args!("it needs dpkg-dev"));
    }
    let (programs, tree) = (programs(), tempfile::tempdir().unwrap());
    let package = succeed(Command::new(source().join("node/package/build")).arg(programs.path()));
    succeed(Command::new("dpkg-deb").args(["--extract", package.trim()]).arg(tree.path()));
    fs::set_permissions(&tree, Permissions::from_mode(0o755)).unwrap();

    let usr = tree.path().join("usr");
    let page = succeed(Command::new("zcat").arg(usr.join("share/man/man1/intertie-agreement-accept.1.gz")));
    assert!(page.contains("intertie agreement accept"), "{page}");
    let notices = fs::read_to_string(usr.join("share/doc/intertie/copyright")).unwrap();
    assert!(notices.contains("======== sled v0.34.7") && notices.contains("Apache License"));
    let complete = ". share/bash-completion/completions/intertie; COMP_WORDS=(intertie doc) COMP_CWORD=1
        _intertie intertie doc intertie; echo \"${COMPREPLY[@]}\"";
    assert_eq!(succeed(Command::new("bash").args(["-c", complete]).current_dir(&usr)), "doctor\n");

    let mut demo = Command::new(usr.join("bin/intertie-testnet"));
    if rustix::process::geteuid().is_root() {
        demo.uid(NOBODY).gid(NOBODY);
    }
    let said = succeed(demo.arg("demo").env_clear().env("PATH", "/usr/bin:/bin").current_dir("/"));
    assert!(said.matches("verified").count() >= 10 && said.contains("a direct count confirms"), "{said}");
}
