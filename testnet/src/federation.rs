//! `intertie-testnet up` and `down`: real daemons on loopback.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie::screen::{Screen, table, tell};
use serde_json::{Value, json};

use crate::member::{Member, PROGRAM};

/// Lists the sites, one a line. `down` touches no folder without it.
const ROSTER: &str = "testnet-sites";

/// The terms under which the sites of a testnet lend each other all that they have.
pub(crate) const EVERYTHING: [&str; 4] = ["--give", "unlimited", "--take", "unlimited"];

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

    fn open(dir: &Path) -> Result<Self> {
        let names = std::fs::read_to_string(dir.join(ROSTER)).with_context(|| {
            format!("there is no testnet in {}; name the folder that was given to `up`", dir.display())
        })?;
        Ok(Self { members: names.split_whitespace().map(|name| Member::new(dir, name)).collect() })
    }

    /// Starts the daemons and [joins](Self::join) them. Returns each site's status.
    pub(crate) fn start(&self, terms: &[&str]) -> Result<Vec<Value>> {
        let statuses = self.members.iter().map(start_for_guests).collect::<Result<_>>()?;
        self.join(terms)?;
        Ok(statuses)
    }

    /// Gives each pair an agreement, with these flags for `invite`, and waits until all have heard each other's adverts.
    pub(crate) fn join(&self, terms: &[&str]) -> Result<()> {
        for (index, member) in self.members.iter().enumerate() {
            let agreements = member.list(&["agreement", "list"])?;
            for earlier in &self.members[..index] {
                if !agreements.iter().any(|one| one["partner"] == earlier.name && one["state"] == "active") {
                    member.text(&["join", earlier.text(&[&["invite"], terms].concat())?.trim()])?;
                }
            }
        }
        for member in &self.members {
            let others: Vec<_> = self.members.iter().filter(|other| other.name != member.name).collect();
            member.await_adverts(&others)?;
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

#[derive(clap::Args)]
pub(crate) struct Up {
    /// How many sites, up to 64 [default: 3, or as many as the folder already holds]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=64))]
    sites: Option<u64>,
    /// The folder for the sites; one that `down` left is started again
    #[arg(long, value_name = "FOLDER")]
    dir: PathBuf,
}

impl Up {
    pub(crate) fn run(self, screen: Screen) -> Result<()> {
        let dir = std::path::absolute(&self.dir)?;
        let federation = if dir.join(ROSTER).exists() {
            Federation::open(&dir)?
        } else {
            // Sizes differ, so that some jobs fit only at a partner.
            let sites: Vec<_> =
                (0..self.sites.unwrap_or(3)).map(|n| (format!("site{}", n + 1), 1 << (n % 4))).collect();
            Federation::create(&dir, &sites)?
        };
        let count = federation.members.len();
        ensure!(
            self.sites.is_none_or(|sites| sites == count as u64),
            "{} already holds a testnet of {count} sites; leave out --sites, or name another folder",
            dir.display()
        );
        let link = link_program(&dir)?;

        let statuses = federation.start(&EVERYTHING).inspect_err(|_| drop(federation.stop()))?;
        let view = |(member, status): (&Member, &Value)| {
            let (cpus, address) = (&status["pools"][0]["cpus"], &status["addresses"][0]);
            json!({ "name": member.name, "id": status["id"], "cpus": cpus, "address": address, "dir": member.dir })
        };
        let sites: Vec<_> = federation.members.iter().zip(&statuses).map(view).collect();
        screen.show(&sites, |sites| {
            let cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let columns = ["name", "cpus", "address", "dir"];
            let rows = sites.iter().map(|site| columns.iter().map(|column| cell(&site[column])).collect());
            let quoted =
                |path: &Path| shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned();
            let (link, first, dir) = (quoted(&link), quoted(&dir.join("site1")), quoted(&dir));
            format!(
                "{}\n\nTry:   {link} --dir {first} run --cpus {} -- hostname\n\
                 Stop:  intertie-testnet down --dir {dir}",
                table(&columns, rows),
                count.min(2),
            )
        })
    }
}

pub(crate) fn down(dir: &Path, screen: Screen) -> Result<()> {
    let stopped = Federation::open(dir)?.stop()?;
    screen.show(&json!({ "stopped": stopped }), |_| {
        format!("Daemons stopped: {stopped}. The sites stay in {}; `up` starts them again.", dir.display())
    })
}
