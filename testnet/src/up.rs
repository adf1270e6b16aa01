//! `intertie-testnet up` and `down`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie::screen::{Screen, table, tell};
use serde_json::{Value, json};

use crate::federation::{EVERYTHING, Federation, Layout, Link, ROSTER, link_program};
use crate::member::Member;
use crate::replay::{Topology, layout_of};

/// Lists the agreements that `up` makes. Without it, every two sites have one.
const LINKS: &str = "testnet-links.json";
const MOST_SITES: u64 = 64;

#[derive(clap::Args)]
pub(crate) struct Up {
    /// How many sites, up to 64 [default: 3, or one for each of --cpus, or as many as the folder already holds]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=MOST_SITES))]
    sites: Option<u64>,
    /// The folder for the sites; one that `down` left is started again
    #[arg(long, value_name = "FOLDER")]
    dir: PathBuf,
    /// The sites' CPUs, which are repeated if there are more sites [default: 1,2,4,8]
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = clap::value_parser!(u64).range(1..=65_536))]
    cpus: Vec<u64>,
    /// The first site's port on 127.0.0.1; each further site gets the next [default: any that are free]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    first_port: Option<u16>,
    /// Which sites have an agreement; all but a mesh allow transit [default: mesh]
    #[arg(long, value_enum, ignore_case = true)]
    topology: Option<Topology>,
    /// Take the sites' names and CPUs, and their agreements, from a scenario for `replay`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["sites", "cpus", "topology"])]
    scenario: Option<PathBuf>,
}

impl Up {
    /// The names and CPUs of the sites that the flags ask for, and the links between them.
    fn layout(&self) -> Result<Layout> {
        if let Some(path) = &self.scenario {
            tell(
                "Only the scenario's sites, their CPUs and their agreements are used. Each site has the default policy, and no jobs.",
            );
            return layout_of(path);
        }
        // Sizes differ, so that some jobs fit only at a partner.
        let sizes = if self.cpus.is_empty() { &[1, 2, 4, 8] } else { &self.cpus[..] };
        let count =
            self.sites.map_or(if self.cpus.len() > 1 { sizes.len() } else { 3 }, |sites| sites as usize);
        ensure!(self.cpus.len() <= count, "--cpus names more sizes than there are sites");
        let topology = self.topology.unwrap_or(Topology::Mesh);
        let transit = (topology != Topology::Mesh).then_some("--transit");
        let terms: Vec<_> = EVERYTHING.into_iter().chain(transit).map(String::from).collect();
        let sites =
            (1..=count).zip(sizes.iter().cycle()).map(|(number, cpus)| (format!("site{number}"), *cpus));
        Ok((sites.collect(), topology.pairs(count).map(|pair| (pair, terms.clone())).collect()))
    }

    fn create(&self, dir: &Path) -> Result<(Federation, Vec<Link>)> {
        let (sites, links) = self.layout()?;
        ensure!(
            sites.len() as u64 <= MOST_SITES,
            "`up` starts at most {MOST_SITES} sites, and that makes {}",
            sites.len()
        );
        let last = self.first_port.map_or(0, usize::from) + sites.len() - 1;
        ensure!(
            last <= u16::MAX.into(),
            "the last site would have the port {last}; give a lower --first-port"
        );
        let address = |index: usize| match self.first_port {
            Some(first) => Ok(format!("127.0.0.1:{}", usize::from(first) + index)),
            None => crate::ports::free_address(),
        };
        // The folder keeps its ports, so it is not made with one that is taken.
        for port in self.first_port.into_iter().flat_map(|first| first..=last as u16) {
            std::net::TcpListener::bind(("127.0.0.1", port))
                .with_context(|| format!("cannot listen on the port {port}; give another --first-port"))?;
        }
        let federation = Federation::create_at(dir, &sites, address, &[])?;
        std::fs::write(dir.join(LINKS), serde_json::to_vec(&links)?)?;
        Ok((federation, links))
    }

    fn reopen(&self, dir: &Path) -> Result<(Federation, Vec<Link>)> {
        ensure!(
            self.cpus.is_empty()
                && self.first_port.is_none()
                && self.topology.is_none()
                && self.scenario.is_none(),
            "{} already holds a testnet, which keeps its shape; give only --dir, or name another folder",
            dir.display()
        );
        let (federation, path) = (Federation::open(dir)?, dir.join(LINKS));
        let links = match path.exists() {
            true => serde_json::from_slice(&std::fs::read(&path)?)
                .with_context(|| format!("cannot read {}", path.display()))?,
            false => federation.mesh(&EVERYTHING),
        };
        Ok((federation, links))
    }

    pub(crate) fn run(self, screen: Screen) -> Result<()> {
        let dir = std::path::absolute(&self.dir)?;
        let (federation, links) =
            if dir.join(ROSTER).exists() { self.reopen(&dir)? } else { self.create(&dir)? };
        let count = federation.members.len();
        ensure!(
            self.sites.is_none_or(|sites| sites == count as u64),
            "{} already holds a testnet of {count} sites; leave out --sites, or name another folder",
            dir.display()
        );
        let link = link_program(&dir)?;

        let statuses = federation.start_with(&links).inspect_err(|_| drop(federation.stop()))?;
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
            let (link, first, dir) = (quoted(&link), quoted(&federation.members[0].dir), quoted(&dir));
            format!(
                "{}\n\nTry:   {link} --dir {first} run --cpus {} -- hostname\n\
                 Stop:  intertie-testnet down --dir {dir}",
                table(&columns, rows),
                // Where that is possible, the job is too large for the first site alone.
                (count as u64)
                    .min(2)
                    .min(sites.iter().filter_map(|site| site["cpus"].as_u64()).take(2).max().unwrap_or(1)),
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
