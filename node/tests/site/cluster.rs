//! A real Slurm cluster or HTCondor pool on loopback.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};

use tempfile::TempDir;

use crate::harness::{Said, Site};

/// Users that every Debian has, and that own nothing.
pub(crate) const ACCOUNTS: &str = "--accounts games,news --several-nodes account";

/// An ordinary node, as slurm.conf describes it.
pub(crate) const NODE: &str = "CPUs=4 RealMemory=4096";

pub(crate) struct Cluster {
    script: Child,
    backend: &'static str,
    /// Put before a command, so that it finds the batch system.
    pub(crate) prefix: Vec<String>,
    dir: TempDir,
}

pub(crate) fn is_installed(program: &str) -> bool {
    ["/usr/bin", "/usr/sbin", "/usr/local/bin"].iter().any(|folder| Path::new(folder).join(program).exists())
}

/// The first of so many, below those that the kernel hands out: any connection might take one of those while a daemon is down.
pub(crate) fn ports(count: u16) -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let next = || 20_000 + (std::process::id() % 40) as u16 * 256 + NEXT.fetch_add(count, Ordering::Relaxed);
    let is_free = |first: &u16| {
        (*first..first + count).all(|port| std::net::TcpListener::bind(("127.0.0.1", port)).is_ok())
    };
    std::iter::repeat_with(next).find(is_free).unwrap()
}

/// How a Slurm cluster is set up. The fields are the variables of `clusters.sh`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Layout {
    pub(crate) nodes: Vec<String>,
    pub(crate) settings: String,
    pub(crate) gres: String,
    /// Pairs such as `ada:physics`. With any, the cluster has slurmdbd and enforces its limits.
    pub(crate) accounting: String,
    /// Put before each of its commands.
    pub(crate) prefix: Vec<String>,
}

impl Layout {
    /// These nodes in the one partition `main`, which has `limits`.
    pub(crate) fn of(nodes: &[&str], limits: &str) -> Self {
        let settings = format!("PartitionName=main Nodes=ALL Default=YES {limits}");
        Self { nodes: nodes.iter().map(ToString::to_string).collect(), settings, ..Self::default() }
    }

    /// Its last node has two pretend GPUs and is in the partition `gpu`. The others are in `main` and `guests`.
    fn usual(count: usize, prefix: Vec<String>) -> Self {
        let mut nodes = vec![NODE.to_owned(); count];
        nodes[count - 1] += " Gres=gpu:a100:2 Features=nvme";
        let others = format!("Nodes=n[1-{}]", count - 1);
        let settings = format!(
            "PartitionName=main {others} Default=YES MaxTime=2-0\nPartitionName=guests {others}\nPartitionName=gpu Nodes=n{count}"
        );
        let gres = format!("NodeName=n{count} Name=gpu Type=a100 File=/dev/tty[0-1]");
        Self { nodes, settings, gres, prefix, ..Self::default() }
    }

    pub(crate) fn with(self, lines: &str) -> Self {
        Self { settings: format!("{}\n{lines}", self.settings), ..self }
    }

    pub(crate) fn accounted(self, pairs: &str) -> Self {
        Self { accounting: pairs.into(), ..self }
    }

    /// With `INTERTIE_TEST_ACCOUNTING` set, every cluster has slurmdbd and enforces its limits.
    pub(crate) fn start(mut self) -> Option<Cluster> {
        if !rustix::process::geteuid().is_root()
            || !["slurmctld", "slurmd", "munged"].into_iter().all(is_installed)
        {
            crate::skipped(format_args!("it needs root, and Slurm (Debian: slurm-wlm and munge)"));
            return None;
        }
        if self.accounting.is_empty() && std::env::var_os("INTERTIE_TEST_ACCOUNTING").is_some() {
            self.accounting = "nobody,games,news,tie:visitors ada,bob:physics".into();
        }
        if !self.accounting.is_empty() && !["slurmdbd", "mariadbd"].into_iter().all(is_installed) {
            crate::skipped(format_args!("it needs Slurm's accounting (Debian: slurmdbd and mariadb-server)"));
            return None;
        }
        let variables = [
            ("NODES", self.nodes.join("\n")),
            ("SETTINGS", self.settings),
            ("GRES", self.gres),
            ("ACCOUNTING", self.accounting),
        ];
        Some(Cluster::start("slurm", "SLURM_CONF={}/slurm.conf", self.prefix, &[], &variables))
    }
}

impl Cluster {
    pub(crate) fn slurm(nodes: usize) -> Option<Self> {
        Self::slurm_behind(vec![], nodes)
    }

    /// Two nodes, with `accounts` such as `ada:physics`. `prefix` is put before each of its commands.
    pub(crate) fn accounted(prefix: Vec<String>, accounts: &str) -> Option<Self> {
        Layout::usual(2, prefix).accounted(accounts).start()
    }

    pub(crate) fn slurm_behind(prefix: Vec<String>, nodes: usize) -> Option<Self> {
        Layout::usual(nodes, prefix).start()
    }

    pub(crate) fn condor() -> Option<Self> {
        Self::condor_with("")
    }

    /// Debian 12 has no HTCondor, so `INTERTIE_TEST_CONDOR_ROOT` may name a tree of Debian 13 that has.
    pub(crate) fn condor_with(settings: &str) -> Option<Self> {
        let (tree, is_root) =
            (std::env::var("INTERTIE_TEST_CONDOR_ROOT").ok(), rustix::process::geteuid().is_root());
        let within = match tree {
            _ if is_installed("condor_master") => vec![],
            Some(tree) if is_root => Vec::from(
                ["unshare", "-m", "sh", "-c", "mount --bind \"$0/usr\" /usr && exec \"$@\"", &tree]
                    .map(String::from),
            ),
            _ => {
                crate::skipped(format_args!("it needs HTCondor's daemons (Debian 13: condor)"));
                return None;
            }
        };
        let as_nobody =
            if is_root { &["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"][..] } else { &[] };
        Some(Self::start(
            "htcondor",
            "CONDOR_CONFIG={}/condor_config",
            within,
            as_nobody,
            &[("SETTINGS", settings.into())],
        ))
    }

    fn start(
        backend: &'static str,
        variable: &str,
        mut prefix: Vec<String>,
        user: &[&str],
        variables: &[(&str, String)],
    ) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&dir, std::fs::Permissions::from_mode(0o1777)).unwrap();
        prefix.extend(["env".into(), variable.replace("{}", dir.path().to_str().unwrap())]);
        let mut command = Command::new(&prefix[0]);
        command.args(&prefix[1..]).args(user).args([
            "bash",
            "-c",
            include_str!("clusters.sh"),
            "clusters.sh",
        ]);
        command
            .arg(backend.trim_start_matches("ht"))
            .arg(dir.path())
            .arg(ports(8).to_string())
            .envs(variables.iter().cloned())
            .current_dir("/");
        let script = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut cluster = Self { script, backend, prefix, dir };
        cluster.await_ready();
        cluster
    }

    fn await_ready(&mut self) {
        let mut line = String::new();
        BufReader::new(self.script.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
    }

    /// `stop`, `start` or `restart`; or `boot` and the name of a node.
    pub(crate) fn controller(&mut self, order: &str) {
        writeln!(self.script.stdin.as_mut().unwrap(), "{order}").unwrap();
        self.await_ready();
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(crate) fn try_sh(&self, script: &str) -> Said {
        Command::new(&self.prefix[0])
            .args(&self.prefix[1..])
            .args(["sh", "-ec", script])
            .current_dir(self.dir())
            .output()
            .unwrap()
            .into()
    }

    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        self.try_sh(script).ok().trim().into()
    }

    /// `lines` end its config.
    pub(crate) fn site(&self, flags: &str, lines: &str) -> Site {
        let mut site = Site::behind(self.prefix.clone(), &format!("{flags} --backend {}", self.backend));
        site.append_config(lines);
        site.start();
        site
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.script.stdin.take();
        self.script.wait().ok();
    }
}
