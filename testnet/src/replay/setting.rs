//! A scenario with its files read and its names resolved, for one seed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use intertie::config::Config;
use intertie_core::{Discovery, SiteConfig, SiteRule};
use intertie_policy::Demand;
use intertie_protocol::{Amount, Hash, Label, Mode, Name, Quota, Rates, Rule, Size, Span, codec};
use intertie_sim::Wire;

use super::scenario::{self, Outage, Scenario, Split, Topology};
use crate::workload::{Arrival, Log, Workload, synthetic};

const SYNTHETIC_LOAD: f64 = 0.7;
const SYNTHETIC_SPAN: Span = Span::days(28);
const USUAL: Wire = Wire { latency: Span(20), bandwidth: 100 << 20 };

/// Each is read once, however many runs use it.
pub(super) type Logs = BTreeMap<PathBuf, Arc<Log>>;

pub(super) struct Setting {
    /// Of the swept key.
    pub(super) value: Option<String>,
    pub(super) seed: u64,
    pub(super) rerun: bool,
    pub(super) transit: bool,
    pub(super) split: Option<Split>,
    pub(super) wire: Wire,
    pub(super) sites: Vec<Site>,
    /// Those that some site names.
    pub(super) vos: BTreeMap<Name, Quota>,
    pub(super) links: BTreeMap<(usize, usize), Link>,
    pub(super) failures: Vec<Failure>,
}

pub(super) struct Site {
    pub(super) name: Name,
    pub(super) policy: SiteConfig,
    pub(super) input: u64,
    log: Option<Arc<Log>>,
    from: Span,
    after: Span,
    span: Option<Span>,
    load: Option<f64>,
    movable: f64,
    /// By the log's group.
    vos: BTreeMap<String, String>,
    vo_per_group: bool,
}

/// `give` and `take` are those of the pair's first site.
pub(super) struct Link {
    pub(super) wire: Wire,
    pub(super) give: Amount,
    pub(super) take: Amount,
    pub(super) prices: (Rates, Rates),
}

pub(super) struct Failure {
    pub(super) site: usize,
    pub(super) kind: Outage,
    pub(super) at: Span,
    pub(super) span: Span,
}

impl Setting {
    pub(super) fn new(
        scenario: &Scenario,
        value: Option<String>,
        seed: u64,
        logs: &mut Logs,
    ) -> Result<Self> {
        let site = |site: &scenario::Site| {
            Site::new(scenario, site, logs).with_context(|| format!("site {}", site.name.0))
        };
        let sites: Vec<_> = scenario.sites.iter().map(site).collect::<Result<_>>()?;
        let place = |name: &str| {
            let found = sites.iter().position(|site| site.name.matches(name));
            found.with_context(|| format!("a link or failure names {name:?}, and no [[site]] has that name"))
        };
        for (index, site) in sites.iter().enumerate() {
            ensure!(
                place(site.name.as_str())? == index,
                "two sites are named {}; give each its own name",
                site.name
            );
        }
        let limit = sites.iter().map(|site| site.policy.input_limit).max().unwrap_or(0);
        if let Some(site) = sites.iter().find(|site| site.input > limit) {
            bail!(
                "the `input` of {} is {}, and no site takes more than {}; a bare number is mebibytes",
                site.name,
                Size(site.input),
                Size(limit)
            );
        }
        let named =
            scenario.sites.iter().flat_map(|site| site.vos.iter().filter(|(_, groups)| !groups.is_empty()));
        let mut vos: BTreeMap<_, _> = named.map(|(name, _)| (name.clone(), Quota::NONE)).collect();
        ensure!(vos.len() <= 250, "a scenario has at most 250 VOs");
        for vo in &scenario.vos {
            let quota = vos
                .get_mut(&vo.name.0)
                .with_context(|| format!("no site puts a group into the VO {} with `vos`", vo.name.0))?;
            *quota = vo.quota.map_or(Quota::NONE, |limit| Quota {
                mode: Mode::Fixed,
                limit: limit.0.0,
                ..Quota::NONE
            });
        }
        let network = &scenario.network;
        let wire = |usual: Wire, latency: Option<Span>, bandwidth: Option<u64>| {
            let wire = Wire {
                latency: latency.unwrap_or(usual.latency),
                bandwidth: bandwidth.unwrap_or(usual.bandwidth),
            };
            let hint =
                "a latency is at most \"1s\", such as \"20ms\", and a bandwidth above zero, such as \"100M\"";
            ensure!(wire.latency <= Span::seconds(1) && wire.bandwidth > 0, hint);
            Ok(wire)
        };
        let usual = wire(USUAL, network.latency.map(|span| span.0), network.bandwidth.map(|size| size.0.0))?;
        let topology = network.topology.map_or(Topology::Mesh, |topology| topology.0);
        let full = |pair| {
            (
                pair,
                Link {
                    wire: usual,
                    give: Amount::UNLIMITED,
                    take: Amount::UNLIMITED,
                    prices: Default::default(),
                },
            )
        };
        let mut links: BTreeMap<_, _> = topology.pairs(sites.len()).map(full).collect();
        for link in &scenario.links {
            let (one, other) = (place(&link.between[0])?, place(&link.between[1])?);
            ensure!(one != other, "a link joins {} to itself", sites[one].name);
            let [give, take] =
                [link.give, link.take].map(|limit| limit.map_or(Amount::UNLIMITED, |limit| limit.0.0));
            let wire = wire(usual, link.latency.map(|span| span.0), link.bandwidth.map(|size| size.0.0))?;
            links.remove(&(other, one));
            links.insert(
                (one, other),
                Link {
                    wire,
                    give,
                    take,
                    prices: link.price.map(|price| price.0.range()).unwrap_or_default(),
                },
            );
        }
        let failure = |failure: &scenario::Failure| {
            Ok(Failure {
                site: place(&failure.site)?,
                kind: failure.kind.0,
                at: failure.at.0,
                span: failure.span.0,
            })
        };
        let failures = scenario.failures.iter().map(failure).collect::<Result<_>>()?;
        Ok(Self {
            value,
            seed,
            rerun: scenario.rerun,
            transit: scenario.transit,
            split: scenario.split,
            wire: usual,
            sites,
            vos,
            links,
            failures,
        })
    }

    /// Of the slowest pool. That is where a job takes its time in the log.
    pub(super) fn speed(&self) -> u32 {
        self.sites.iter().flat_map(|site| &site.policy.pools).map(|pool| pool.speed).min().unwrap_or(1)
    }

    /// Whether a job may leave its home. That is drawn for each job, and is the same in every mode.
    pub(super) fn may_move(&self, home: usize, job: &Arrival) -> bool {
        let site = &self.sites[home];
        site.movable >= 1.0
            || fastrand::Rng::with_seed(seed_from(&(self.seed, &site.name, &job.id))).f64() < site.movable
    }

    /// Each site's. They are made for each run, so that a large sweep holds only those that are playing.
    pub(super) fn workloads(&self) -> Vec<Workload> {
        self.sites.iter().map(|site| site.workload(self.seed)).collect()
    }
}

impl Topology {
    pub(crate) fn pairs(self, count: usize) -> impl Iterator<Item = (usize, usize)> {
        let all = (0..count).flat_map(move |one| (one + 1..count).map(move |other| (one, other)));
        all.filter(move |&(one, other)| match self {
            Self::Mesh => true,
            Self::Line => other == one + 1,
            Self::Ring => other == one + 1 || (one, other) == (0, count - 1),
            Self::Star => one == 0,
            Self::None => false,
        })
    }
}

fn seed_from(what: &impl serde::Serialize) -> u64 {
    u64::from_le_bytes(*Hash::of(&codec::encode(what)).0.first_chunk().expect("it has 32"))
}

/// A log knows CPUs and nothing of nodes, and its jobs may be of any length and wait any time.
fn one_pool(cpus: u64) -> Result<Config> {
    ensure!((1..=1 << 24).contains(&cpus), "it needs 1 to 16777216 CPUs");
    let text = format!(
        "jobs.longest_wait = '3650d'\npool = [{{ name = 'main', cpus = {cpus}, memory = '{cpus}M', longest = '3650d' }}]"
    );
    Ok(Config::parse(&text, Path::new(""))?)
}

impl Site {
    fn new(scenario: &Scenario, site: &scenario::Site, logs: &mut Logs) -> Result<Self> {
        if let Some(path) = site.log.as_ref().filter(|path| !logs.contains_key(*path)) {
            logs.insert(path.clone(), Arc::new(Log::read(path)?));
        }
        let log = site.log.as_ref().map(|path| logs[path].clone());
        let mut config = match (&site.config, site.cpus, log.as_ref().and_then(|log| log.cpus)) {
            (Some(_), Some(_), _) => bail!("it has both `config` and `cpus`; keep one"),
            (Some(path), None, _) => Config::load(path)?,
            (None, Some(cpus), _) | (None, None, Some(cpus)) => one_pool(cpus)?,
            (None, None, None) => bail!("give it `cpus`, or a `config` that names its site.toml"),
        };
        ensure!(log.is_some() || site.from.is_none(), "`from` needs a `log`");
        for pool in &mut config.pools {
            for given in [&scenario.pool, &site.pool] {
                pool.guests = given.guests.or(pool.guests);
                pool.keep = given.keep.clone().or(pool.keep.take());
                pool.lend = given.lend.clone().or(pool.lend.take());
                pool.recall = given.recall.or(pool.recall);
                pool.opportunistic = given.opportunistic.unwrap_or(pool.opportunistic);
            }
        }
        let groups = site
            .vos
            .iter()
            .flat_map(|(vo, groups)| groups.iter().map(|group| (group.0.clone(), vo.to_string())));
        let vos: BTreeMap<_, _> = groups.clone().collect();
        ensure!(vos.len() == groups.count(), "a group is listed twice under `vos`");
        let mut policy = config.policy(vec![], &Ok(()));
        ensure!(site.speed.is_none_or(|speed| (1..=1_000_000).contains(&speed)), "`speed` is 1 to 1000000");
        for pool in &mut policy.pools {
            (pool.speed, pool.is_networked) = (site.speed.unwrap_or(pool.speed), true);
            // No batch system is replayed, so the site's own calendar must decide when each job starts.
            pool.queue = None;
        }
        policy.leases = Default::default();
        policy.order = scenario.order.map_or(policy.order, |order| order.0.0);
        // A scenario has one VO of each name.
        policy.rules.iter_mut().for_each(|rule| rule.namesakes = None);
        let (own, given) = (&mut policy.federation, &scenario.federation);
        ensure!(given.broker.is_none() || scenario.split.is_some(), "`broker` has no effect without [split]");
        own.broker = given.broker.map_or(own.broker, |broker| broker.0.0);
        // The scenario's links are all the agreements that there are.
        own.discovery = Discovery::Off;
        own.standing.clear();
        own.hops = given.hops.unwrap_or(own.hops);
        ensure!((1..=8).contains(&own.hops), "`hops` is 1 to 8");
        own.choice = given.choice.map_or(own.choice, |choice| choice.0.0);
        own.favour_lenders = given.favour_lenders.unwrap_or(own.favour_lenders);
        for vo in &scenario.vos {
            let label: Label = vo.name.0.as_str().parse()?;
            let like = |label: &Label| policy.rules.iter().find(|rule| rule.rule.vo == *label).cloned();
            let mut rule =
                like(&label).or_else(|| like(&Rule::OPEN.vo)).unwrap_or(SiteRule::open(label.clone()));
            policy.rules.retain(|rule| rule.rule.vo != label);
            (rule.rule.vo, rule.share, rule.priority) =
                (label, vo.share.map_or(rule.share, u32::from), vo.priority.unwrap_or(rule.priority));
            policy.rules.push(rule);
        }
        Ok(Self {
            name: site.name.0.clone(),
            policy,
            input: site.input.map_or(0, |size| size.0.0),
            log,
            from: site.from.map_or(Span::ZERO, |from| from.0),
            after: site.after.map_or(Span::ZERO, |after| after.0),
            span: site.span.map(|span| span.0),
            load: site.load.or(scenario.load).map(|load| load.0.0),
            movable: site.movable.or(scenario.movable).map_or(1.0, |movable| movable.0.0),
            vos,
            vo_per_group: site.vo_per_group,
        })
    }

    pub(super) fn cpus(&self) -> u64 {
        self.policy.pools.iter().map(|pool| pool.total().cpus).sum()
    }

    fn workload(&self, seed: u64) -> Workload {
        let widest = self.policy.pools.iter().map(|pool| pool.total().cpus).max().unwrap_or(0);
        let mut workload = match (&self.log, self.load) {
            (_, Some(0.0)) => Workload::default(),
            (Some(log), load) => {
                let mut workload =
                    log.clean(widest, self.from, self.from + self.span.unwrap_or(Span(u64::MAX)));
                load.into_iter().for_each(|load| workload.scale_to(load, self.cpus()));
                workload
            }
            (None, load) => {
                // From the name, so that adding a site leaves the others' jobs as they were.
                let seed = seed_from(&(seed, &self.name));
                let (load, span) = (load.unwrap_or(SYNTHETIC_LOAD), self.span.unwrap_or(SYNTHETIC_SPAN));
                synthetic::generate(seed, self.cpus(), widest, load, span)
            }
        };
        workload.jobs.iter_mut().for_each(|job| job.submit = job.submit + self.after);
        workload
    }

    /// On as few nodes as home's largest pool allows.
    pub(super) fn demand(&self, job: &Arrival) -> Demand {
        let pool = self.policy.pools.iter().max_by_key(|pool| pool.total().cpus);
        let nodes = job.cpus.div_ceil(pool.map_or(1, |pool| pool.node.cpus));
        Demand::new(job.cpus, nodes as u32, None, 0)
    }

    pub(super) fn vouches_for(&self, vo: &Name) -> bool {
        self.vos.values().any(|name| name == vo.as_str())
    }

    pub(super) fn vo(&self, job: &Arrival) -> String {
        let own = |group| self.vo_per_group.then(|| format!("{}-{group}", self.name));
        let named = job.group.as_ref().and_then(|group| self.vos.get(group).cloned().or_else(|| own(group)));
        named.unwrap_or_else(|| self.name.to_string())
    }
}
