//! One real site of a testnet, driven through the `intertie` command as its admin would.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use intertie_host::files::SocketPath;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::process::Process;

pub(crate) const PROGRAM: &str = "intertie";
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) dir: PathBuf,
    /// For its commands and its daemon.
    pub(crate) env: Vec<(&'static str, String)>,
    /// Whether its daemon has a process group of its own, so that Ctrl-C does not reach it.
    pub(crate) outlives: bool,
}

/// Asks until there is an answer.
pub(crate) fn eventually<T>(what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let since = Instant::now();
    loop {
        if let Some(found) = look()? {
            return Ok(found);
        }
        ensure!(since.elapsed() < PATIENCE, "waited {}s in vain for {what}", PATIENCE.as_secs());
        std::thread::sleep((since.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

fn intertie() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0(PROGRAM);
    Ok(command)
}

impl Member {
    pub(crate) fn new(testnet: &Path, name: &str) -> Self {
        Self { name: name.into(), dir: testnet.join(name), env: vec![], outlives: true }
    }

    pub(crate) fn text(&self, arguments: &[&str]) -> Result<String> {
        let output = intertie()?
            .envs(self.env.clone())
            .arg("--dir")
            .arg(&self.dir)
            .args(arguments)
            .stdin(Stdio::null())
            .output()?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "at {}: {}",
            self.name,
            complaint.trim().trim_start_matches("error: ")
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    pub(crate) fn json(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(&[&["--json"], arguments].concat())?)?)
    }

    pub(crate) fn list(&self, arguments: &[&str]) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.json(arguments)?)?)
    }

    pub(crate) fn socket(&self) -> std::io::Result<SocketPath> {
        SocketPath::new(&self.dir, "api.sock")
    }

    /// The kernel names the process behind the site's socket, so no stale number is ever signalled.
    fn daemon(&self) -> Option<Pid> {
        let stream = UnixStream::connect(&self.socket().ok()?.path).ok()?;
        Some(rustix::net::sockopt::socket_peercred(stream).ok()?.pid)
    }

    pub(crate) fn is_up(&self) -> bool {
        self.daemon().is_some()
    }

    pub(crate) fn process(&self) -> Result<Process> {
        let daemon = self.daemon().with_context(|| format!("the daemon of {} has ended", self.name))?;
        Ok(Process(daemon.as_raw_pid().unsigned_abs()))
    }

    /// Waits until this site has heard an advert from each of these partners.
    pub(crate) fn await_adverts(&self, partners: &[&Self]) -> Result<()> {
        eventually(&format!("{} to hear from its partners", self.name), || {
            let peers = self.list(&["peers"])?;
            let is_heard = |partner: &&Self| {
                peers.iter().any(|peer| peer["name"] == partner.name && !peer["free"].is_null())
            };
            Ok(partners.iter().all(is_heard).then_some(()))
        })
    }

    pub(crate) fn log(&self) -> PathBuf {
        self.dir.join("daemon.log")
    }

    /// Runs `serve` with this `intertie`.
    pub(crate) fn serve(&self, mut intertie: Command) -> Result<Child> {
        let log = File::options().create(true).append(true).open(self.log())?;
        intertie.envs(self.env.clone()).arg("--dir").arg(&self.dir).arg("serve");
        self.outlives.then(|| intertie.process_group(0));
        Ok(intertie.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn()?)
    }

    /// Returns the site's status.
    pub(crate) fn start(&self) -> Result<Value> {
        if !self.is_up() {
            let mut daemon = self.serve(intertie()?)?;
            eventually(&format!("the daemon of {}", self.name), || match daemon.try_wait()? {
                None => Ok(self.daemon()),
                Some(_) => {
                    let log = std::fs::read_to_string(self.log())?;
                    let cause = log.rsplit_once("error: ").map_or(log.as_str(), |(_, cause)| cause);
                    bail!("the daemon of {} did not start: {}", self.name, cause.trim())
                }
            })?;
        }
        self.json(&["status"])
    }

    /// Returns whether it was running.
    pub(crate) fn stop(&self) -> Result<bool> {
        let Some(daemon) = self.daemon() else { return Ok(false) };
        kill_process(daemon, Signal::TERM)
            .with_context(|| format!("cannot stop the daemon of {}", self.name))?;
        let lock = File::open(self.dir.join("daemon.lock"))?;
        eventually(&format!("the daemon of {} to stop", self.name), || Ok(lock.try_lock().ok()))?;
        Ok(true)
    }

    /// Newest first, so that no waiting job starts in the room that a cancelled one leaves.
    pub(crate) fn cancel_jobs(&self) -> Result<()> {
        let jobs = self.list(&["jobs"])?;
        let live = jobs.iter().rev().filter(|job| job["state"] == "waiting" || job["state"] == "running");
        live.filter_map(|job| job["id"].as_str())
            .try_for_each(|id| self.text(&["job", "cancel", id]).map(drop))
    }
}
