//! The local backend, with real processes.

mod files;
mod lifecycle;
mod limits;
mod sandbox;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};
use std::{env, fs};

use intertie_backend::local::{Backend, Settings};
use intertie_protocol::{Amount, Ending, Hash, Outcome, Part, Span, Time};
use intertie_runner::order::Order;
use tempfile::TempDir;
use tokio::task::JoinHandle;

/// Names a copy of the binary, for a user who may not enter the build folder.
const PROGRAM: &str = "BACKEND_TEST_PROGRAM";

/// A site folder with a backend.
struct Site {
    folder: TempDir,
    backend: Backend,
}

impl Site {
    fn new() -> Self {
        let folder = private_folder();
        Self { backend: backend(settings(folder.path())), folder }
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    /// The values of `Order::sandbox` that this machine can run.
    async fn modes(&self) -> Vec<bool> {
        if has_sandbox(&self.backend).await { vec![false, true] } else { vec![false] }
    }

    async fn run(&self, order: Order) -> Finished {
        run(&self.backend, contract(), order).await
    }

    /// Returns once the job has printed something.
    async fn start(&self, contract: Hash, order: Order) -> JoinHandle<Finished> {
        let backend = self.backend.clone();
        let job = tokio::spawn(async move { run(&backend, contract, order).await });
        until(|| !self.stdout(contract).is_empty()).await;
        job
    }

    fn stdout(&self, contract: Hash) -> String {
        fs::read_to_string(self.backend.file(contract, Part::Stdout)).unwrap_or_default()
    }
}

#[derive(Debug)]
struct Finished {
    contract: Hash,
    outcome: Outcome,
    stdout: String,
    stderr: String,
    outputs: Vec<u8>,
}

impl Finished {
    #[track_caller]
    fn ended(&self, ending: Ending) -> &Self {
        let stderr: String = self.stderr.chars().take(2000).collect();
        assert_eq!(self.outcome.ending, ending, "{:?}\n{stderr}", self.outcome);
        self
    }

    #[track_caller]
    fn succeeded(&self) -> &str {
        &self.ended(Ending::Exited(0)).stdout
    }

    #[track_caller]
    fn notes(&self, words: &str) -> &Self {
        assert!(self.outcome.note.contains(words), "no {words:?} in {:?}", self.outcome.note);
        self
    }
}

/// Runs a job, and checks what holds for every job.
async fn run(backend: &Backend, contract: Hash, order: Order) -> Finished {
    let mut announced = None;
    let outcome = backend.run(contract, order, |time| announced = Some(time)).await;
    assert_eq!(announced, outcome.started);
    assert!(outcome.note.len() <= Outcome::LONGEST_NOTE);
    let read = |part| {
        let bytes = fs::read(backend.file(contract, part)).unwrap_or_default();
        let recorded = outcome.files().find(|file| file.0 == part).map(|(_, blob)| (blob.hash, blob.size));
        assert_eq!(recorded, (!bytes.is_empty()).then(|| (Hash::of(&bytes), bytes.len() as u64)));
        bytes
    };
    let text = |part| String::from_utf8_lossy(&read(part)).into_owned();
    let (stdout, stderr, outputs) = (text(Part::Stdout), text(Part::Stderr), read(Part::Outputs));
    assert!(!backend.file(contract, Part::Stdout).with_file_name("scratch").exists(), "{outcome:?}");
    Finished { contract, outcome, stdout, stderr, outputs }
}

fn private_folder() -> TempDir {
    let private = fs::Permissions::from_mode(0o700);
    tempfile::Builder::new().permissions(private).tempdir().expect("a temporary folder")
}

fn program() -> PathBuf {
    env::var_os(PROGRAM).map_or(env!("CARGO_BIN_EXE_intertie").into(), PathBuf::from)
}

fn settings(site: &Path) -> Settings {
    Settings { site: site.to_owned(), program: program(), share: Vec::new(), gpus: 0 }
}

fn backend(settings: Settings) -> Backend {
    Backend::new(settings).expect("a backend")
}

/// Where `unshare` can make the namespaces, a failed probe is a bug and no reason to skip.
async fn has_sandbox(backend: &Backend) -> bool {
    let Err(why) = backend.probe().await.sandbox else { return true };
    let unshare = Command::new("unshare").args(["-Urmpnf", "--mount-proc", "true"]).output();
    assert!(!unshare.is_ok_and(|unshare| unshare.status.success()), "{why}");
    crate::skipped(format_args!("in a sandbox: {why}"));
    false
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn contract() -> Hash {
    Hash::of(&fastrand::u128(..).to_le_bytes())
}

fn now() -> Time {
    Time(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}

fn shell(script: &str, sandbox: bool) -> Order {
    Order {
        trees: vec![],
        input_tree: None,
        modules: None,
        outbound: None,
        forbids_images: false,
        yields: false,
        clock: None,
        command: ["sh", "-c", script].map(String::from).into(),
        env: Vec::new(),
        inputs: None,
        outputs: Vec::new(),
        output_limit: 1 << 20,
        disk: Default::default(),
        amount: Amount { cpus: 1, memory: 256 << 20, gpus: 0 },
        start_by: now() + Span::minutes(2),
        duration: Span::minutes(2),
        sandbox,
        run_as: None,
        parts: vec![],
        is_one_node: false,
        is_virtual: false,
        not_before: now(),
        is_networked: false,
        cluster: None,
        grace: Span::seconds(5),
        extras: vec![],
        personal: None,
    }
}

async fn until(mut condition: impl FnMut() -> bool) {
    for _ in 0..12_000 {
        if condition() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    panic!("waited a minute in vain");
}

/// A command that runs one test of this binary, or all whose names start with `name`.
fn rerun(binary: &Path, name: &str) -> Command {
    let module = module_path!().split_once("::").map_or("", |(_, module)| module);
    let mut command = Command::new(binary);
    command.arg(format!("{module}::{name}"));
    command
}

#[test]
fn all_of_it_holds_for_an_ordinary_user() {
    if !is_root() {
        return crate::skipped(format_args!(
            "only root can change user, and the other tests run as an ordinary one"
        ));
    }
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let (tests, intertie) = (folder.path().join("tests"), folder.path().join("intertie"));
    for (from, to) in [(env::current_exe().unwrap(), &tests), (program(), &intertie)] {
        // Were this process to write the copy, a fork on another thread could keep it busy.
        assert!(Command::new("install").arg(from).arg(to).status().unwrap().success());
    }
    let mut command = rerun(&tests, "");
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", "/nonexistent").env(PROGRAM, intertie);
    let output = command.current_dir("/").uid(65534).gid(65534).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && !said.contains(" 0 passed"), "{said}");
}
