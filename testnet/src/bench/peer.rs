//! Real Slurm, HTCondor and HyperQueue on loopback, used through their own commands.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use intertie::screen::tell;
use tempfile::TempDir;

use crate::process::Process;

/// A tree of Debian 13 with HTCondor, for a machine that has none.
const CONDOR_ROOT: &str = "INTERTIE_TEST_CONDOR_ROOT";
const SBATCH: &str = "sbatch --quiet --time=1";
const CONDOR_SUBMIT: &str =
    "condor_submit -terse transfer_executable=false should_transfer_files=no request_memory=32";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Slurm,
    /// A Slurm of two CPUs.
    SmallSlurm,
    Federation,
    Flocking,
    HyperQueue,
}

pub(super) struct Peer {
    kind: Kind,
    script: Child,
    answers: BufReader<ChildStdout>,
    dir: TempDir,
}

fn is_installed(program: &str) -> bool {
    ["/usr/sbin", "/usr/bin", "/usr/local/sbin"].iter().any(|folder| Path::new(folder).join(program).exists())
}

impl Kind {
    /// What goes before the script's command line, or else what the machine lacks.
    fn prefix(self) -> Result<Vec<String>, &'static str> {
        let is_root = rustix::process::geteuid().is_root();
        let has_slurm = is_root && ["slurmctld", "slurmd", "munged"].into_iter().all(is_installed);
        let tree = std::env::var(CONDOR_ROOT).ok().filter(|_| is_root && !is_installed("condor_master"));
        let words = match self {
            Self::Slurm | Self::SmallSlurm if !has_slurm => {
                return Err("Slurm needs root, and Debian's slurm-wlm and munge");
            }
            Self::Federation if !(has_slurm && is_installed("slurmdbd") && is_installed("mariadbd")) => {
                return Err(
                    "a Slurm federation needs root, and Debian's slurm-wlm, munge, slurmdbd and mariadb-server",
                );
            }
            Self::Slurm | Self::SmallSlurm | Self::Federation => vec![],
            Self::HyperQueue => {
                // It listens on every address, so it gets a network of its own.
                let words = [
                    "unshare",
                    "-Urnu",
                    "sh",
                    "-c",
                    "hostname localhost && ip link set lo up && TQDM_DISABLE=1 exec \"$@\"",
                    "sh",
                    "python3",
                    "-c",
                ];
                let tried = Command::new(words[0]).args(&words[1..]).arg("import hyperqueue").output();
                if !tried.is_ok_and(|output| output.status.success()) {
                    return Err(
                        "HyperQueue needs `pip install hyperqueue`, `ip`, and user and network namespaces",
                    );
                }
                words.into()
            }
            Self::Flocking => {
                let within = match &tree {
                    Some(tree) => {
                        &["unshare", "-m", "sh", "-c", "mount --bind \"$0/usr\" /usr && exec \"$@\"", tree][..]
                    }
                    None if is_installed("condor_master") => &[],
                    None => return Err("flocking needs HTCondor's daemons (Debian 13: condor)"),
                };
                let as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];
                [within, if is_root { &as_nobody } else { &[] }].concat()
            }
        };
        Ok(words.into_iter().map(String::from).collect())
    }

    /// Starts the peer, measures it and stops it. `None`, and a word on why, if this machine cannot run it.
    pub(super) fn measure<T>(self, measure: impl FnOnce(&mut Peer) -> Result<T>) -> Result<Option<T>> {
        let Ok(mut line) = self.prefix().map_err(|lack| tell(&format!("skipped: {lack}"))) else {
            return Ok(None);
        };
        let dir = tempfile::tempdir()?;
        std::fs::set_permissions(&dir, std::fs::Permissions::from_mode(0o1777))?;
        let name = match self {
            Self::Slurm => "slurm",
            Self::SmallSlurm => "small_slurm",
            Self::Federation => "federation",
            Self::Flocking => "flocking",
            Self::HyperQueue => "hyperqueue",
        };
        match self {
            Self::HyperQueue => line.push(include_str!("short_tasks.py").into()),
            _ => line.extend(["bash", "-c", include_str!("peers.sh"), "peers.sh", name].map(String::from)),
        }
        let mut command = Command::new(&line[0]);
        command.args(&line[1..]).arg(dir.path()).arg(crate::ports::free(8)?.to_string()).current_dir("/");
        let mut script = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(script.stdout.take().context("it is piped")?);
        let mut peer = Peer { kind: self, script, answers, dir };
        peer.answer().with_context(|| format!("the peer `{name}` did not start"))?;
        measure(&mut peer).map(Some)
    }
}

impl Peer {
    fn answer(&mut self) -> Result<String> {
        let mut said = String::new();
        for line in (&mut self.answers).lines() {
            let line = line?;
            if let Some(status) = line.strip_prefix("status ") {
                ensure!(status == "0", "a batch system's command failed: {said}");
                return Ok(said);
            }
            said += &(line + "\n");
        }
        bail!("its script has ended")
    }

    pub(super) fn sh(&mut self, line: &str) -> Result<String> {
        writeln!(self.script.stdin.as_mut().context("it is piped")?, "{line}")?;
        self.answer()
    }

    pub(super) fn slurm_conf(&self) -> PathBuf {
        self.dir.path().join("east/slurm.conf")
    }

    /// Returns the time, in seconds since 1970, at which a new job starts: at the other cluster or pool if there is one.
    pub(super) fn start_job(&mut self) -> Result<String> {
        let submit = match self.kind {
            Kind::Federation => {
                format!("{SBATCH} --cluster-constraint=far --output=stamp --wrap 'date +%s.%N'")
            }
            Kind::Flocking => format!(
                "{CONDOR_SUBMIT} executable=/bin/date arguments=+%s.%N output=stamp -queue 1 -file /dev/null"
            ),
            _ => format!("{SBATCH} --output=stamp --wrap 'date +%s.%N'"),
        };
        self.sh(&format!("{submit} >/dev/null && await test -s stamp && cat stamp && rm stamp"))
    }

    /// Submits them with one command each, and returns when all are over. In a federation, those that are not
    /// `forwarded` may run at either cluster.
    pub(super) fn run_jobs(&mut self, count: usize, forwarded: bool) -> Result<()> {
        let far = if forwarded { "--cluster-constraint=far" } else { "" };
        let (submit, queue) = match self.kind {
            Kind::Flocking => (
                format!("{CONDOR_SUBMIT} executable=/bin/true -queue 1 -file /dev/null"),
                "condor_q -af ClusterId",
            ),
            _ => (format!("{SBATCH} {far} --output=/dev/null --wrap true"), "squeue --federation --noheader"),
        };
        let all = format!("(for _ in {{1..{count}}}; do {submit} >/dev/null || exit; done)");
        self.sh(&format!("{all} && await is_silent {queue}")).map(drop)
    }

    /// Submits an array to Slurm, and returns when all its tasks are over.
    pub(super) fn run_array(&mut self, tasks: usize) -> Result<()> {
        let submit = format!("{SBATCH} --array=1-{tasks} --output=/dev/null --wrap /bin/true");
        self.sh(&format!("{submit} && await is_silent squeue --noheader")).map(drop)
    }

    /// Of all its daemons, in bytes.
    pub(super) fn memory(&self) -> Result<u64> {
        Process(self.script.id()).descendants().iter().map(|daemon| daemon.memory()).sum()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.script.stdin.take();
        self.script.wait().ok();
    }
}
