//! Running a batch system's commands: with no shell, none of the daemon's environment, and a time limit.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::deputy::{Errand, Proxy};

const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct User {
    pub(crate) name: String,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    /// For a job's own user: the means to act as that user.
    pub(crate) proxy: Option<Proxy>,
}

impl User {
    pub(crate) fn named(name: &str) -> Option<Self> {
        let user = uzers::get_user_by_name(name)?;
        Some(Self { name: name.into(), uid: user.uid(), gid: user.primary_group_id(), proxy: None })
    }

    pub(crate) fn with_id(uid: u32) -> Option<Self> {
        Self::named(uzers::get_user_by_uid(uid)?.name().to_str()?)
    }

    /// A job's own user. One whom the system no longer knows keeps the id, and every errand then fails.
    pub(crate) fn behind(proxy: Proxy) -> Self {
        let known = uzers::get_user_by_uid(proxy.uid);
        let name = known.as_ref().map_or(proxy.uid.to_string(), |user| user.name().to_string_lossy().into());
        Self {
            name,
            uid: proxy.uid,
            gid: known.map_or(65_534, |user| user.primary_group_id()),
            proxy: Some(proxy),
        }
    }

    /// The way to this user's rights, if it leads through the deputy.
    pub(super) fn deputy(&self) -> Option<&Proxy> {
        self.proxy.as_ref().filter(|_| !crate::deputy::is_direct(self.uid))
    }

    /// The one who runs this process.
    pub(crate) fn own() -> Self {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let name = uzers::get_user_by_uid(uid).map(|user| user.name().to_string_lossy().into());
        Self { name: name.unwrap_or(uid.to_string()), uid, gid, proxy: None }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Tools {
    /// The variable that names the batch system's config, and its value if the site has one.
    pub(crate) config: (&'static str, Option<PathBuf>),
    /// Who submits the jobs that have no leased account.
    pub(crate) user: User,
}

impl Tools {
    /// The batch system's config, as the site names it or else as the daemon's environment does.
    pub(crate) fn config(&self) -> Option<PathBuf> {
        self.config.1.clone().or_else(|| env::var_os(self.config.0).map(PathBuf::from))
    }

    /// Blocks, and gives what the command printed. With no user it runs as the daemon's.
    pub(crate) fn run(&self, user: Option<&User>, line: &[impl AsRef<OsStr>], input: &str) -> Result<String> {
        self.run_for_both(user, line, input).map(|(printed, _)| printed)
    }

    /// Gives its standard error too, unless it has run through the deputy.
    pub(super) fn run_for_both(
        &self,
        user: Option<&User>,
        line: &[impl AsRef<OsStr>],
        input: &str,
    ) -> Result<(String, String)> {
        let program = line[0].as_ref().display().to_string();
        let config = self.config();
        if let Some(deputy) = user.and_then(User::deputy) {
            let line = line.iter().map(|word| word.as_ref().to_string_lossy().into()).collect();
            return Ok((
                deputy.call(&Errand::Tool { line, input: input.into(), config }, &[])?,
                String::new(),
            ));
        }
        let mut command = Command::new(&line[0]);
        command
            .args(&line[1..])
            .current_dir("/")
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs(config.map(|config| (self.config.0, config)));
        // Slurm then prints times as seconds, and does not shorten a list of an array's tasks.
        command.envs([("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0")]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        if let Some(user) = user.filter(|user| user.uid != rustix::process::geteuid().as_raw()) {
            command.uid(user.uid).gid(user.gid);
        }
        let output = tokio::runtime::Handle::current().block_on(async {
            let mut child =
                command.spawn().with_context(|| format!("cannot run {program}; is it on the PATH?"))?;
            let stdin = child.stdin.take();
            let ended = async {
                // One that leaves without reading says why.
                stdin.context("it is piped")?.write_all(input.as_bytes()).await.ok();
                anyhow::Ok(child.wait_with_output().await?)
            };
            tokio::time::timeout(PATIENCE, ended)
                .await
                .ok()
                .with_context(|| format!("{program} gave no answer in 20s"))?
        })?;
        let complaint =
            String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(
            output.status.success(),
            "{program} failed: {}",
            &complaint[..complaint.floor_char_boundary(512)]
        );
        Ok((String::from_utf8_lossy(&output.stdout).into(), complaint))
    }
}
