//! Every command of the README and the quick start, which use both programs.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::succeed;

pub(crate) fn source() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn commands(page: &str) -> Vec<String> {
    let text = std::fs::read_to_string(source().join(page)).unwrap();
    text.split("```").filter_map(|block| block.strip_prefix("sh\n")).map(str::to_owned).collect()
}

/// A folder with both. Under the name `intertie`, this package's program is that one.
pub(crate) fn programs() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in ["intertie", "intertie-testnet"] {
        std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_intertie-testnet"), folder.path().join(name)).unwrap();
    }
    folder
}

/// As a new user with a network of their own, so that the usual ports are free and nothing outlives the script.
fn follow(script: &str) -> Option<String> {
    let confined = || {
        let mut command = Command::new("unshare");
        command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        command.args([
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "timeout",
            "300",
            "bash",
            "-exc",
        ]);
        command
    };
    if !confined().arg("ip link set lo up").output().is_ok_and(|output| output.status.success()) {
        crate::skipped(format_args!("it needs user and network namespaces, and `ip`"));
        return None;
    }
    let (home, programs) = (tempfile::tempdir().unwrap(), programs());
    let path = format!("{}:{}", programs.path().display(), std::env::var("PATH").unwrap());
    let mut shell = confined();
    shell.arg(format!("ip link set lo up\n{script}")).env_clear().env("PATH", path).env("HOME", home.path());
    Some(succeed(shell.current_dir(&home)))
}

/// Cargo cannot build while the tests use what it has built, so `.ci/run` runs those commands itself.
fn without_cargo(blocks: Vec<String>) -> Vec<String> {
    let ci = std::fs::read_to_string(source().join(".ci/run")).unwrap();
    let (cargo, rest): (Vec<_>, _) = blocks.into_iter().partition(|block| block.starts_with("cargo "));
    for line in cargo.iter().flat_map(|block| block.lines()) {
        let command = line.split('#').next().unwrap().trim();
        assert!(ci.lines().any(|step| step.starts_with(command)), "CI does not run {command:?}");
    }
    rest
}

#[test]
fn the_quick_start_can_be_followed() {
    let Some(said) = follow(&without_cargo(commands("docs/guides/quick-start.md")).concat()) else { return };
    let expected = ["I ran at south", "apple\npear", "Valid", "#sign-in=", "I ran at site4"];
    assert!(expected.iter().all(|words| said.contains(words)), "{said}");
}

#[test]
fn the_readmes_commands_make_a_federation() {
    // What the README leaves to the reader: a second terminal, and the other site.
    let other = "intertie --dir south init south --cpus 8 --listen 127.0.0.1:7402\n\
        intertie --dir south serve &\nuntil intertie --dir south status; do sleep 0.1; done\n";
    let line = |line: &str| match line.split('#').next().unwrap().trim() {
        "intertie serve" => "intertie serve &\nuntil intertie status; do sleep 0.1; done\n".into(),
        invite if invite.starts_with("intertie invite") => format!("{invite} > invitation\n"),
        "intertie join INVITATION" => "intertie --dir south join \"$(cat invitation)\"\n".into(),
        command => format!("{command}\n"),
    };
    let script: String = without_cargo(commands("README.md")).concat().lines().map(line).collect();
    let (session, printed) = readmes_session();
    let Some(said) = follow(&format!("{other}{script}intertie jobs\n{session}")) else { return };
    assert!(
        said.contains("#sign-in=") && said.lines().any(|job| job.contains("done") && job.contains("south")),
        "{said}"
    );
    assert!(said.ends_with(&format!("\nbegun\n{printed}")), "{said}");
}

/// The README's user begins by showing a script. This gives commands that write it and go on as that user does, and
/// what they must print.
fn readmes_session() -> (String, String) {
    let readme = std::fs::read_to_string(source().join("README.md")).unwrap();
    let session =
        readme.split("```").find_map(|block| block.strip_prefix("console\n$ cat job.sh\n")).unwrap();
    let mut steps = session.split("$ ");
    let mut commands = format!(
        "mkdir project; cd project; printf 'pear\\napple\\n' > data.txt; cat > job.sh <<'END'\n{}END\necho begun\n",
        steps.next().unwrap()
    );
    let mut printed = String::new();
    for (command, output) in steps.map(|step| step.split_once('\n').unwrap()) {
        commands += &format!("{command}\n");
        printed += output;
    }
    (commands, printed)
}
