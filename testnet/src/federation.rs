//! Real daemons on loopback, with agreements between them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use intertie::screen::tell;
use serde_json::Value;

use crate::member::{Member, PROGRAM};

/// Lists the sites, one a line. `down` touches no folder without it.
pub(crate) const ROSTER: &str = "testnet-sites";

/// The terms under which the sites of a testnet lend each other all that they have.
pub(crate) const EVERYTHING: [&str; 4] = ["--give", "unlimited", "--take", "unlimited"];

/// An agreement between the sites of two numbers, with the flags for the first site's `invite`.
pub(crate) type Link = ((usize, usize), Vec<String>);

/// The name and the CPUs of each site, and the links between the sites.
pub(crate) type Layout = (Vec<(String, u64)>, Vec<Link>);

pub(crate) struct Federation {
    pub(crate) members: Vec<Member>,
}

impl Federation {
    /// Makes a site for each name, with so many CPUs.
    pub(crate) fn create(dir: &Path, sites: &[(String, u64)]) -> Result<Self> {
        Self::create_at(dir, sites, |_| crate::ports::free_address(), &[])
    }

    /// The same, with an address for each site's number, and further flags for `init`.
    pub(crate) fn create_at(
        dir: &Path,
        sites: &[(String, u64)],
        address: impl Fn(usize) -> Result<String>,
        flags: &[&str],
    ) -> Result<Self> {
        std::fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
        let mut members = Vec::new();
        for (name, cpus) in sites {
            let member = Member::new(dir, name);
            let init = ["init", name, "--listen", &address(members.len())?, "--cpus", &cpus.to_string()];
            member.text(&[&init, flags].concat())?;
            members.push(member);
        }
        let names: String = sites.iter().map(|(name, _)| format!("{name}\n")).collect();
        std::fs::write(dir.join(ROSTER), names)?;
        Ok(Self { members })
    }

    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let names = std::fs::read_to_string(dir.join(ROSTER)).with_context(|| {
            format!("there is no testnet in {}; name the folder that was given to `up`", dir.display())
        })?;
        Ok(Self { members: names.split_whitespace().map(|name| Member::new(dir, name)).collect() })
    }

    /// A link with these flags between every two sites.
    pub(crate) fn mesh(&self, terms: &[&str]) -> Vec<Link> {
        let pairs = (0..self.members.len()).flat_map(|later| (0..later).map(move |earlier| (earlier, later)));
        pairs.map(|pair| (pair, terms.iter().map(|flag| (*flag).into()).collect())).collect()
    }

    /// Starts the daemons and [joins](Self::join) them. Returns each site's status.
    pub(crate) fn start(&self, terms: &[&str]) -> Result<Vec<Value>> {
        self.start_with(&self.mesh(terms))
    }

    pub(crate) fn start_with(&self, links: &[Link]) -> Result<Vec<Value>> {
        let statuses = self.members.iter().map(start_for_guests).collect::<Result<_>>()?;
        self.link(links)?;
        Ok(statuses)
    }

    /// Gives each pair an agreement, with these flags for `invite`, and waits until all have heard each other's adverts.
    pub(crate) fn join(&self, terms: &[&str]) -> Result<()> {
        self.link(&self.mesh(terms))
    }

    fn link(&self, links: &[Link]) -> Result<()> {
        for (index, member) in self.members.iter().enumerate() {
            let agreements = member.list(&["agreement", "list"])?;
            for ((inviter, _), terms) in links.iter().filter(|((_, joiner), _)| *joiner == index) {
                let inviter = self.members.get(*inviter).context("a link names a site that is not there")?;
                if !agreements.iter().any(|one| one["partner"] == inviter.name && one["state"] == "active") {
                    let invite: Vec<_> =
                        ["invite"].into_iter().chain(terms.iter().map(String::as_str)).collect();
                    member.text(&["join", inviter.text(&invite)?.trim()])?;
                }
            }
        }
        for (index, member) in self.members.iter().enumerate() {
            let ends = links.iter().flat_map(|((one, other), _)| [(*one, *other), (*other, *one)]);
            let partners =
                ends.filter(|(own, _)| *own == index).filter_map(|(_, other)| self.members.get(other));
            member.await_adverts(&partners.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Jobs outlive their daemons, so they are cancelled first. Returns how many daemons were running.
    pub(crate) fn stop(&self) -> Result<usize> {
        let running = self.members.iter().filter(|member| member.is_up());
        let cancelled: Vec<_> = running.map(Member::cancel_jobs).collect();
        let stopped: Vec<_> = self.members.iter().map(Member::stop).collect();
        cancelled.into_iter().collect::<Result<()>>()?;
        stopped.into_iter().map(|stopped| stopped.map(usize::from)).sum()
    }
}

/// Puts an `intertie` command in the folder.
pub(crate) fn link_program(dir: &Path) -> Result<PathBuf> {
    let link = dir.join(PROGRAM);
    if link.is_symlink() {
        std::fs::remove_file(&link)?;
    }
    std::os::unix::fs::symlink(std::env::current_exe()?, &link)
        .with_context(|| format!("cannot make the link {}", link.display()))?;
    Ok(link)
}

/// A site without a sandbox takes no guests unless told to. Here all sites belong to one user, so it is told.
fn start_for_guests(member: &Member) -> Result<Value> {
    let status = member.start()?;
    let problem = status["enforced"]["sandbox_problem"].as_str();
    let Some(problem) = problem.filter(|_| status["pools"][0]["isolation"] == "sandbox") else {
        return Ok(status);
    };
    tell(&format!("{} has no sandbox: {problem}", member.name));
    tell(&format!(
        "{} opts out with isolation = \"none\": its guests run with your own rights.",
        member.name
    ));
    member.stop()?;
    let config = member.dir.join("site.toml");
    let text = std::fs::read_to_string(&config)?.replace("isolation = \"sandbox\"", "isolation = \"none\"");
    std::fs::write(config, text)?;
    member.start()
}
