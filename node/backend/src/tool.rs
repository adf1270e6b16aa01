//! Runs a batch system's commands as the right user, by way of the deputy if need be.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::Result;
use intertie_runner::deputy::{Errand, Proxy, tool};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub(crate) gid: u32,
    /// For a job's own user: the means to act as that user.
    pub(crate) proxy: Option<Proxy>,
}

impl User {
    pub fn named(name: &str) -> Option<Self> {
        let user = uzers::get_user_by_name(name)?;
        Some(Self { name: name.into(), uid: user.uid(), gid: user.primary_group_id(), proxy: None })
    }

    pub fn with_id(uid: u32) -> Option<Self> {
        Self::named(uzers::get_user_by_uid(uid)?.name().to_str()?)
    }

    /// A job's own user. One whom the system no longer knows keeps the id, and every errand then fails.
    pub fn behind(proxy: Proxy) -> Self {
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
        self.proxy.as_ref().filter(|_| !intertie_runner::deputy::is_direct(self.uid))
    }

    /// The one who runs this process.
    pub fn own() -> Self {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let name = uzers::get_user_by_uid(uid).map(|user| user.name().to_string_lossy().into());
        Self { name: name.unwrap_or(uid.to_string()), uid, gid, proxy: None }
    }
}

#[derive(Clone, Debug)]
pub struct Tools {
    /// The variable that names the batch system's config.
    pub(crate) config_variable: Option<&'static str>,
    /// That config, if the site names one.
    pub(crate) config: Option<PathBuf>,
    /// Who submits the jobs that have no leased account.
    pub user: User,
}

impl Tools {
    /// Returns the batch system's config, as the site names it or else as the daemon's environment does.
    pub fn config(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| env::var_os(self.config_variable?).map(PathBuf::from))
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
        let config = self.config();
        if let Some(deputy) = user.and_then(User::deputy) {
            let line = line.iter().map(|word| word.as_ref().to_string_lossy().into()).collect();
            return Ok((
                deputy.call(&Errand::Tool { line, input: input.into(), config }, &[])?,
                String::new(),
            ));
        }
        tool::run(line, input, self.config_variable.zip(config), user.map(|user| (user.uid, user.gid)))
    }
}
