//! Scenario files, and the flags that stand for one or change one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use intertie::config::{Brokering, Chosen, Limit, Portion, Prices, Typed, parse_toml};
use intertie_policy::Order;
use intertie_protocol::{Name, Size, Span, Tally};
use serde::Deserialize;
use toml::{Table, Value};

const DEFAULT: &str = include_str!("../../scenarios/three-sites.toml");

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Scenario {
    #[serde(default)]
    pub(super) seed: u64,
    pub(super) load: Option<Typed<Load>>,
    pub(super) movable: Option<Typed<Movable>>,
    #[serde(default)]
    pub(super) rerun: bool,
    #[serde(default)]
    pub(super) transit: bool,
    pub(super) split: Option<Split>,
    pub(super) order: Option<Typed<Ordering>>,

    #[serde(default)]
    pub(super) federation: Federation,
    #[serde(default)]
    pub(super) network: Network,
    #[serde(default)]
    pub(super) pool: Protection,
    #[serde(rename = "site")]
    pub(super) sites: Vec<Site>,
    #[serde(default, rename = "vo")]
    pub(super) vos: Vec<Vo>,
    #[serde(default, rename = "link")]
    pub(super) links: Vec<Link>,
    #[serde(default, rename = "failure")]
    pub(super) failures: Vec<Failure>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Network {
    pub(super) topology: Option<Typed<Topology>>,
    pub(super) latency: Option<Typed<Span>>,
    pub(super) bandwidth: Option<Typed<Size>>,
}

/// Replaces these keys of each site's.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Federation {
    pub(super) hops: Option<usize>,
    pub(super) choice: Option<Typed<Chosen>>,
    pub(super) broker: Option<Typed<Brokering>>,
    pub(super) favour_lenders: Option<bool>,
}

/// Lets the broker divide wide jobs.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Split {
    /// Of the narrowest that it may divide.
    #[serde(default)]
    pub(super) cpus: u64,
    /// What each part exchanges with the others, for each second of its run in the log.
    pub(super) exchange: Option<Typed<Size>>,
}

/// Replaces these keys of a site's pools.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Protection {
    pub(super) guests: Option<bool>,
    pub(super) keep: Option<Typed<Portion>>,
    pub(super) lend: Option<Typed<Portion>>,
    pub(super) recall: Option<Typed<Span>>,
    pub(super) opportunistic: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Site {
    pub(super) name: Typed<Name>,
    pub(super) cpus: Option<u64>,
    pub(super) speed: Option<u32>,
    pub(super) config: Option<PathBuf>,
    #[serde(default)]
    pub(super) pool: Protection,
    pub(super) log: Option<PathBuf>,
    pub(super) from: Option<Typed<Span>>,
    /// How much later than they otherwise would the site's jobs arrive.
    pub(super) after: Option<Typed<Span>>,
    #[serde(rename = "for")]
    pub(super) span: Option<Typed<Span>>,
    pub(super) load: Option<Typed<Load>>,
    pub(super) movable: Option<Typed<Movable>>,
    pub(super) input: Option<Typed<Size>>,
    /// Each VO with the log's groups that belong to it.
    #[serde(default)]
    pub(super) vos: BTreeMap<Name, Vec<Typed<String>>>,
    #[serde(default)]
    pub(super) vo_per_group: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Vo {
    pub(super) name: Typed<Name>,
    pub(super) share: Option<std::num::NonZeroU32>,
    pub(super) priority: Option<i32>,
    pub(super) quota: Option<Typed<Amounts>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Link {
    pub(super) between: [String; 2],
    pub(super) latency: Option<Typed<Span>>,
    pub(super) bandwidth: Option<Typed<Size>>,
    pub(super) give: Option<Typed<Limit>>,
    pub(super) take: Option<Typed<Limit>>,
    pub(super) price: Option<Typed<Prices>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Failure {
    pub(super) site: String,
    pub(super) kind: Typed<Outage>,
    pub(super) at: Typed<Span>,
    #[serde(rename = "for")]
    pub(super) span: Typed<Span>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Topology {
    Mesh,
    Line,
    Ring,
    Star,
    None,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(super) enum Outage {
    Daemon,
    Power,
    Network,
    Swallow,
}

impl FromStr for Topology {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        clap::ValueEnum::from_str(text, true)
            .map_err(|_| format!("{text:?} is not mesh, line, ring, star or none"))
    }
}

impl FromStr for Outage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        clap::ValueEnum::from_str(text, true)
            .map_err(|_| format!("{text:?} is not daemon, power, network or swallow"))
    }
}

/// The order in which waiting jobs take room that has come free.
#[derive(Clone, Copy)]
pub(super) struct Ordering(pub(super) Order);

impl FromStr for Ordering {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "aged" => Ok(Self(Order::Aged)),
            "shortest" => Ok(Self(Order::Shortest)),
            "arrival" => Ok(Self(Order::Arrival)),
            _ => Err(format!("{text:?} is not aged, shortest or arrival")),
        }
    }
}

/// The part of a site's CPU time that its own jobs ask for.
#[derive(Clone, Copy)]
pub(super) struct Load(pub(super) f64);

impl FromStr for Load {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
        let load = number
            .trim()
            .parse()
            .ok()
            .map(|number: f64| number / scale)
            .filter(|load| (0.0..=10.0).contains(load));
        load.map(Self).ok_or_else(|| format!("{text:?} is no load: write 0 to 10, such as 0.8, or \"80%\""))
    }
}

/// The part of a site's jobs that could run at another site.
#[derive(Clone, Copy)]
pub(crate) struct Movable(pub(crate) f64);

impl FromStr for Movable {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let part = text.parse().ok().filter(|Load(part)| *part <= 1.0).map(|Load(part)| Self(part));
        part.ok_or_else(|| format!("{text:?} is no part of the jobs: write 0 to 1, such as 0.3, or \"30%\""))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Amounts(pub(super) Tally);

impl FromStr for Amounts {
    type Err = intertie_protocol::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Tally::parse(text).map(Self)
    }
}

/// `--site NAME=CPUS:LOG`.
#[derive(Clone)]
pub(crate) struct SiteFlag(pub(crate) Table);

impl FromStr for SiteFlag {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let example = "write it like north=128:north.swf.gz";
        let (name, rest) = text.split_once('=').context(example)?;
        let (cpus, log) = rest.split_once(':').map_or((rest, None), |(cpus, log)| (cpus, Some(log)));
        let cpus: u32 = cpus.trim().parse().ok().context(example)?;
        let keys = [("name", name.trim().parse::<Name>()?.to_string().into()), ("cpus", cpus.into())];
        let keys = keys.into_iter().chain(log.map(|log| ("log", Value::from(log))));
        Ok(Self(keys.map(|(key, value)| (key.to_owned(), value)).collect()))
    }
}

/// A scenario that can still be changed.
#[derive(Clone)]
pub(super) struct Draft {
    table: Table,
    /// What its paths are relative to.
    folder: PathBuf,
}

impl Draft {
    /// A scenario that has no file, so that its paths are relative to the working directory.
    pub(super) fn of(table: Table) -> Self {
        Self { table, folder: "".into() }
    }

    pub(super) fn new(path: Option<&Path>, sites: &[SiteFlag]) -> Result<Self> {
        if !sites.is_empty() {
            let sites: Vec<_> = sites.iter().map(|site| Value::Table(site.0.clone())).collect();
            return Ok(Self::of([("site".to_owned(), sites.into())].into_iter().collect()));
        }
        let read = |path: &Path| {
            std::fs::read_to_string(path)
                .with_context(|| format!("cannot read the scenario {}", path.display()))
        };
        let text = path.map_or(Ok(DEFAULT.into()), read)?;
        let path = path.unwrap_or(Path::new(""));
        // Only the text knows its lines.
        parse_toml::<Scenario>(&text, path)?;
        Ok(Self { table: parse_toml(&text, path)?, folder: path.parent().unwrap_or(path).into() })
    }

    /// `key` is a path of headings, with a name after `site` or `vo`.
    pub(super) fn set(&mut self, key: &str, text: &str) -> Result<()> {
        let mut set = || {
            ensure!(
                !key.starts_with("link.") && !key.starts_with("failure."),
                "links and failures are changed in the file"
            );
            let (mut table, mut key) = (&mut self.table, key);
            if let Some((list @ ("site" | "vo"), rest)) = key.split_once('.') {
                let sites = table.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
                let named = sites.filter_map(Value::as_table_mut).filter_map(|site| {
                    let key = rest.strip_prefix(site.get("name")?.as_str()?)?.strip_prefix('.')?;
                    Some((site, key))
                });
                (table, key) = named
                    .min_by_key(|(_, key)| key.len())
                    .with_context(|| format!("write {list}.NAME.KEY, with one of the {list}s' names"))?;
            }
            while let Some((heading, rest)) = key.split_once('.') {
                let Value::Table(inner) = table.entry(heading).or_insert(Table::new().into()) else {
                    bail!("{heading} has no keys beneath it");
                };
                (table, key) = (inner, rest);
            }
            table.insert(key.into(), text.parse().unwrap_or_else(|_| text.into()));
            self.scenario().map(drop)
        };
        set().with_context(|| format!("cannot set {key} to {text:?}"))
    }

    pub(super) fn scenario(&self) -> Result<Scenario> {
        let mut scenario: Scenario =
            self.table.clone().try_into().map_err(|error| anyhow!("{}", error.message()))?;
        ensure!(
            (1..=1000).contains(&scenario.sites.len()),
            "a scenario has 1 to 1000 sites, each under [[site]]"
        );
        let unused = scenario.load.is_some() && scenario.sites.iter().all(|site| site.load.is_some());
        ensure!(!unused, "`load` has no effect, since every site names its own; change site.NAME.load");
        let unused = scenario.movable.is_some() && scenario.sites.iter().all(|site| site.movable.is_some());
        ensure!(!unused, "`movable` has no effect, since every site names its own; change site.NAME.movable");
        for path in scenario.sites.iter_mut().flat_map(|site| [&mut site.log, &mut site.config]).flatten() {
            *path = self.folder.join(&path);
        }
        Ok(scenario)
    }
}
