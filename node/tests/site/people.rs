//! Ordinary users, and a daemon that is not root. Their accounts exist only in the mount namespaces of a test.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::cluster::Cluster;
use crate::harness::{Said, Site, until};

/// `tie` is a system account, as the package's daemon has. Ada is also in the group `lab`.
const ACCOUNTS: [(&str, u32); 3] = [("ada", 61_001), ("bob", 61_002), ("tie", 961)];

pub(crate) struct People {
    dir: TempDir,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Daemon {
    Root,
    WithDeputy,
    Alone,
}

/// A site whose users are [`People`].
pub(crate) struct Shared {
    pub(crate) site: Site,
    /// Put before a command, so that it knows the accounts and the batch system.
    prefix: Vec<String>,
    people: PathBuf,
    deputy: Option<Child>,
}

impl People {
    pub(crate) fn new() -> Option<Self> {
        let has_namespace =
            Command::new("unshare").args(["-m", "true"]).status().is_ok_and(|status| status.success());
        if !rustix::process::geteuid().is_root() || !has_namespace {
            crate::skipped(format_args!("it needs root, and mount namespaces"));
            return None;
        }
        let dir = tempfile::tempdir().unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o755)).unwrap();
        let [mut users, mut groups] =
            ["/etc/passwd", "/etc/group"].map(|path| fs::read_to_string(path).unwrap());
        for (name, id) in ACCOUNTS {
            let home = dir.path().join(name);
            users += &format!("{name}:x:{id}:{id}::{}:/bin/bash\n", home.display());
            groups += &format!("{name}:x:{id}:\n");
            fs::create_dir(&home).and_then(|()| chown(&home, Some(id), Some(id))).unwrap();
            fs::set_permissions(&home, fs::Permissions::from_mode(0o700)).unwrap();
        }
        fs::write(dir.path().join("passwd"), users).unwrap();
        fs::write(dir.path().join("group"), groups + "lab:x:61100:ada\n").unwrap();
        fs::create_dir(dir.path().join("bin"))
            .and_then(|()| fs::write(dir.path().join("bin/intertie"), ""))
            .unwrap();
        Some(Self { dir })
    }

    /// The build folder may be closed to other users, so the binary gets a second place.
    pub(crate) fn prefix(&self) -> Vec<String> {
        let mounts = "mount --bind $0/passwd /etc/passwd; mount --bind $0/group /etc/group; mount --bind \"$1\" $0/bin/intertie; shift; exec \"$@\"";
        [
            "unshare",
            "-m",
            "sh",
            "-ec",
            mounts,
            self.dir.path().to_str().unwrap(),
            env!("CARGO_BIN_EXE_intertie"),
        ]
        .map(String::from)
        .into()
    }

    /// The binary's second place, for a command behind [`Self::prefix`].
    pub(crate) fn program(&self) -> PathBuf {
        self.dir.path().join("bin/intertie")
    }

    pub(crate) fn site(&self, cluster: Option<&Cluster>, daemon: Daemon) -> Shared {
        self.named("north", cluster, daemon)
    }

    pub(crate) fn named(&self, name: &str, cluster: Option<&Cluster>, daemon: Daemon) -> Shared {
        let (prefix, people) =
            (cluster.map_or(self.prefix(), |cluster| cluster.prefix.clone()), self.dir.path().to_owned());
        let user = if daemon == Daemon::Root { "root" } else { "tie" };
        let as_user = format!(
            "chown {user} .; chmod 755 .; shift; exec setpriv --reuid={user} --regid={user} --init-groups $0/bin/intertie \"$@\""
        );
        let own =
            [prefix.clone(), ["sh", "-ec", &as_user, people.to_str().unwrap()].map(String::from).into()]
                .concat();
        let mut site = Site::behind(
            own,
            &format!("{name} {}", if cluster.is_some() { "--backend slurm" } else { "--cpus 2" }),
        );
        site.start();
        let mut shared = Shared { site, prefix, people, deputy: None };
        if daemon == Daemon::WithDeputy {
            shared.start_deputy();
        }
        shared
    }
}

impl Shared {
    fn command(&self) -> Command {
        let mut command = Command::new(&self.prefix[0]);
        let path = format!("{}/bin:/usr/sbin:/usr/bin:/bin", self.people.display());
        command
            .args(&self.prefix[1..])
            .env_clear()
            .env("PATH", path)
            .env("INTERTIE_DIR", self.site.dir())
            .stdin(Stdio::null());
        command
    }

    pub(crate) fn start_deputy(&mut self) {
        let socket = self.site.dir().join("deputy/socket");
        fs::remove_file(&socket).ok();
        self.deputy =
            Some(self.command().args(["intertie", "deputy"]).stderr(Stdio::null()).spawn().unwrap());
        until(|| socket.metadata().is_ok_and(|about| std::os::unix::fs::MetadataExt::uid(&about) != 0));
    }

    pub(crate) fn stop_deputy(&mut self) {
        if let Some(mut deputy) = self.deputy.take() {
            deputy.kill().and_then(|()| deputy.wait()).unwrap();
        }
    }

    pub(crate) fn home(&self, user: &str) -> PathBuf {
        self.people.join(user)
    }

    /// Runs a bash script as that user, in the user's home folder.
    pub(crate) fn sh(&self, user: &str, script: &str) -> Said {
        let mut command = self.command();
        command.args([
            "setpriv",
            &format!("--reuid={user}"),
            &format!("--regid={user}"),
            "--init-groups",
            "bash",
            "-ec",
            script,
        ]);
        command
            .current_dir(self.home(user))
            .env("HOME", self.home(user))
            .env("USER", user)
            .output()
            .unwrap()
            .into()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.stop_deputy();
    }
}
