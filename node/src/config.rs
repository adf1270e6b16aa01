//! `site.toml`.

mod backend;
mod federation;
mod files;
mod loaded;
mod mistake;
mod modules;
mod pool;
mod ports;
mod profiles;
mod roster;
mod rules;
mod serving;
mod site;
mod tes;
mod values;

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::Context;
use intertie_core::{Discovery, Probing, SMALLEST_PROBE, SiteConfig, SiteRule};
use intertie_net::Transport;
use intertie_protocol::{Card, Feature, Label, Name, Pool, Rule, Size, Span};
use serde::Deserialize;
use toml::Spanned;

pub use self::backend::{BackendConfig, Monitor, Names};
pub(crate) use self::federation::DEFAULT_NOTICE;
pub use self::federation::{Brokering, Chosen, FederationConfig, Prices, StandingConfig};
pub use self::files::Files;
pub(crate) use self::loaded::Loaded;
pub use self::mistake::{Mistake, parse_toml};
pub use self::modules::{ModulesConfig, Selector};
pub use self::pool::{PoolConfig, SeveralNodes};
pub use self::profiles::{ProfileConfig, ResourceConfig};
pub(crate) use self::roster::{Nodes, Roster};
pub use self::rules::{Access, IssuerConfig, Limit, UserAt, VoConfig};
pub(crate) use self::serving::{ApiConfig, LogConfig, LogFormat, SiteUrl};
pub(crate) use self::tes::{StorageConfig, TesConfig};
pub use self::values::{Address, Isolation, Listen, Portion, Typed, Word};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default)]
    pub(crate) site: site::SiteWide,
    #[serde(default)]
    pub network: Network,
    #[serde(default)]
    pub(crate) api: ApiConfig,
    #[serde(default)]
    pub(crate) log: LogConfig,
    #[serde(default)]
    pub backend: BackendConfig,
    #[serde(default)]
    pub monitor: Monitor,
    #[serde(default, rename = "pool")]
    pub pools: Vec<PoolConfig>,
    #[serde(default)]
    pub jobs: Jobs,
    #[serde(default)]
    pub files: Files,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default)]
    pub sandbox: Sandbox,
    pub modules: Option<ModulesConfig>,
    #[serde(default)]
    pub access: Access,
    #[serde(default, rename = "vo")]
    pub vos: Vec<VoConfig>,
    #[serde(default, rename = "issuer")]
    pub issuers: Vec<IssuerConfig>,
    #[serde(default)]
    pub federation: FederationConfig,
    #[serde(default)]
    pub standing: Vec<StandingConfig>,
    #[serde(default, rename = "resource")]
    pub resources: Vec<ResourceConfig>,
    #[serde(default, rename = "profile")]
    pub profiles: Vec<ProfileConfig>,
    #[serde(default)]
    pub(crate) tes: TesConfig,
    #[serde(default)]
    pub(crate) storage: Vec<StorageConfig>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub listen: Typed<Listen>,
    pub advertise: Vec<Spanned<Typed<Address>>>,
    pub transfer_rate: Spanned<Typed<Size>>,
    pub transports: Spanned<Vec<Typed<Word<Transport>>>>,
    pub probe_budget: Spanned<Typed<Size>>,
    pub probe_every: Spanned<Typed<Span>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    pub default_time: Spanned<Typed<Span>>,
    pub longest_wait: Spanned<Typed<Span>>,
    pub most_waiting: Spanned<u64>,
    pub plan_depth: Spanned<u64>,
    pub half_life: Spanned<Typed<Span>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub user_jobs: Spanned<u64>,
    pub user_inputs: Typed<Size>,
    pub user_results: Typed<Size>,
    pub partner_files: Option<Typed<Size>>,
}

impl Default for Limits {
    fn default() -> Self {
        let intertie_core::Limits { user_jobs, partner_files } = Default::default();
        let bytes = Typed(Size(partner_files));
        Self {
            user_jobs: unwritten(user_jobs as u64),
            user_inputs: bytes,
            user_results: bytes,
            partner_files: None,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    pub share: Vec<Spanned<PathBuf>>,
    images: Option<bool>,
    terminals: bool,
    closed_networks: Vec<Typed<ipnet::Ipv4Net>>,
}

impl Sandbox {
    pub(crate) fn allows_images(&self) -> bool {
        self.images != Some(false)
    }
}

fn unwritten<T>(value: T) -> Spanned<T> {
    Spanned::new(0..0, value)
}

impl Default for Network {
    fn default() -> Self {
        Self {
            listen: Typed(Listen(SocketAddr::from(([0, 0, 0, 0], 7401)))),
            advertise: vec![],
            probe_budget: unwritten(Typed(Size(Probing::default().budget))),
            probe_every: unwritten(Typed(Probing::default().every)),
            transfer_rate: unwritten(Typed(Size(10 << 20))),
            transports: unwritten(vec![Typed(Word(Transport::Tcp)), Typed(Word(Transport::Quic))]),
        }
    }
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            default_time: unwritten(Typed(Span::hours(1))),
            longest_wait: unwritten(Typed(Span::days(30))),
            most_waiting: unwritten(1_000_000),
            plan_depth: unwritten(256),
            half_life: unwritten(Typed(Span::days(7))),
        }
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    anyhow::ensure!(!text.trim().is_empty(), "{} is empty; restore it from a copy", path.display());
    Ok(text)
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        Ok(Self::parse(&read(path)?, path)?)
    }

    pub fn parse(text: &str, path: &Path) -> Result<Self, Mistake> {
        let config: Self = parse_toml(text, path)?;
        config.check().map_err(|(span, message)| Mistake::at(text, path, span, message))?;
        Ok(config)
    }

    fn check(&self) -> Result<(), (std::ops::Range<usize>, String)> {
        fn rule<T>(
            value: &Spanned<T>,
            holds: impl Fn(&T) -> bool,
            message: &str,
        ) -> Result<(), (std::ops::Range<usize>, String)> {
            if holds(value.get_ref()) { Ok(()) } else { Err((value.span(), message.to_owned())) }
        }
        let largest = Pool::LARGEST_NODE;
        for (index, pool) in self.pools.iter().enumerate() {
            let earlier = &self.pools[..index];
            let new = |name: &Typed<Name>| {
                !earlier.iter().any(|other| other.name.get_ref().0.matches(name.0.as_str()))
            };
            rule(&pool.name, new, "an earlier pool has this name; give each its own")?;
            rule(&pool.name, |_| index < Card::MOST_POOLS, "a site has at most 64 pools")?;
            rule(&pool.cpus, |cpus| (1..=largest.cpus).contains(cpus), "a node has 1 to 16777216 CPUs")?;
            let sane = |memory: &Typed<Size>| (1 << 20..=largest.memory).contains(&memory.0.0);
            rule(&pool.memory, sane, "a node has 1M to 64T of memory; a bare number is mebibytes")?;
            let counted = |nodes: &u32| (1..=Pool::MOST_NODES).contains(nodes);
            pool.nodes.iter().try_for_each(|nodes| rule(nodes, counted, "a pool has 1 to 100000 nodes"))?;
            let few = |gpus: &u64| *gpus <= largest.gpus;
            pool.gpus.iter().try_for_each(|gpus| rule(gpus, few, "a node has at most 65536 GPUs"))?;
        }
        for (index, vo) in self.vos.iter().enumerate() {
            let spelled = |name: &Typed<Label>| name.0.to_string().to_ascii_lowercase();
            let new = |name: &Typed<Label>| {
                !self.vos[..index].iter().any(|other| spelled(other.name.get_ref()) == spelled(name))
            };
            rule(&vo.name, new, "an earlier [[vo]] has this name; make the two into one")?;
            rule(&vo.name, |_| index < Rule::MOST, "a site has rules for at most 256 VOs")?;
            vo.check()?;
            let known = |name: &Typed<Name>| {
                self.pools.iter().any(|pool| pool.name.get_ref().0.matches(name.0.as_str()))
            };
            vo.pools.iter().flatten().try_for_each(|pool| rule(pool, known, "no [[pool]] has this name"))?;
        }
        if let Some(last) = self.vos.last() {
            let told = |one: SiteRule| Rule {
                banned_users: one.banned_users.into_iter().map(|user| user.0).collect(),
                ..one.rule
            };
            let all = self
                .rules()
                .into_iter()
                .flat_map(|one| one.namesakes.clone().map(|other| *other).into_iter().chain([one]));
            let fits = Rule::check_all(&all.map(told).collect::<Vec<_>>()).is_ok();
            rule(
                &last.name,
                |_| fits,
                "the rules and their bans come to more than 256K, or to more than 256 where those that grant something to a bare name count twice",
            )?;
        }
        for (index, issuer) in self.issuers.iter().enumerate() {
            let new = |url: &String| !self.issuers[..index].iter().any(|other| other.url.get_ref() == url);
            rule(&issuer.url, new, "an earlier [[issuer]] has this url; keep one")?;
        }
        self.federation.check(&self.standing)?;
        self.check_backend()?;
        self.check_api()?;
        self.storage.iter().try_for_each(StorageConfig::check)?;
        self.profiles()?;
        let is_useful = |budget: &Typed<Size>| budget.0.0 == 0 || budget.0.0 >= 4 * SMALLEST_PROBE;
        rule(&self.network.probe_budget, is_useful, "write 0 for no probes, or at least \"2M\"")?;
        rule(&self.network.probe_every, |span| span.0 >= Span::seconds(10), "this must be at least \"10s\"")?;
        let distinct = |all: &Vec<_>| all.len() == 1 || all.len() == 2 && all[0] != all[1];
        rule(&self.network.transports, distinct, "write \"tcp\", \"quic\", or each once")?;
        rule(&self.jobs.half_life, |span| span.0 >= Span::hours(1), "this must be at least \"1h\"")?;
        if let Some(extra) = self.network.advertise.get(Card::MOST_ADDRESSES) {
            return Err((extra.span(), "a site advertises at most 16 addresses".into()));
        }
        for path in &self.sandbox.share {
            rule(path, |path| path.is_absolute(), "a shared folder needs an absolute path")?;
        }
        rule(
            &self.network.transfer_rate,
            |rate| rate.0.0 > 0,
            "the rate must be above zero, such as \"10M\"",
        )?;
        for span in [&self.jobs.default_time, &self.jobs.longest_wait] {
            rule(span, |span| span.0 >= Span::seconds(1), "this must be at least \"1s\"")?;
        }
        rule(&self.limits.user_jobs, |count| *count > 0, "this must be at least 1")?;
        rule(&self.jobs.most_waiting, |count| *count > 0, "this must be at least 1")?;
        rule(&self.jobs.plan_depth, |depth| (1..=100_000).contains(depth), "the depth is 1 to 100000")
    }

    pub(crate) fn net(&self) -> intertie_net::Settings {
        let intertie_core::Federation { discovery, relays, .. } = self.federation.with(&[]);
        let transports = self.network.transports.get_ref().iter().map(|transport| transport.0.0).collect();
        intertie_net::Settings {
            listen: self.network.listen.0.0,
            transports,
            discovers: discovery != Discovery::Off,
            answers_lookups: discovery == Discovery::On,
            relays,
        }
    }

    /// The addresses that no job's outbound network may reach, besides those that its own node closes. On a cluster that node
    /// is not this machine, and behind NAT it has another address than the one that the site advertises.
    pub(crate) fn closed_networks(&self) -> std::io::Result<Vec<ipnet::Ipv4Net>> {
        let advertised = self
            .network
            .advertise
            .iter()
            .flat_map(|address| address.get_ref().0.to_string().to_socket_addrs());
        let own = if_addrs::get_if_addrs()?
            .into_iter()
            .map(|interface| interface.ip())
            .chain(advertised.flatten().map(|address| address.ip()));
        let own = own.filter_map(
            |address| if let IpAddr::V4(address) = address { Some(address.into()) } else { None },
        );
        Ok(self.sandbox.closed_networks.iter().map(|range| range.0).chain(own).collect())
    }

    fn rules(&self) -> Vec<SiteRule> {
        let all = self.vos.iter().find(|vo| vo.name.get_ref().0.precision() == 0);
        self.vos.iter().map(|vo| vo.rule(all, &self.site.time_zone())).collect()
    }

    /// `sandbox` says whether guests can be isolated on this machine, and if not, why.
    pub fn policy(&self, addresses: Vec<String>, sandbox: &Result<(), String>) -> SiteConfig {
        let unsafe_pool = |pool: &PoolConfig| Some((pool.name.get_ref().0.clone(), sandbox.clone().err()?));
        let sandboxes_all = sandbox.is_ok() && self.pools.iter().all(PoolConfig::is_sandboxed);
        let has = |feature: &Feature| match feature {
            Feature::SamePath => sandboxes_all,
            Feature::Images => self.sandbox.allows_images(),
            Feature::Terminal => self.sandbox.terminals,
            _ => true,
        };
        SiteConfig {
            unsafe_pools: self
                .pools
                .iter()
                .filter(|pool| pool.is_sandboxed())
                .filter_map(unsafe_pool)
                .collect(),
            hosts: self.pools.iter().map(PoolConfig::territory).map(|pool| (pool.name, pool.hosts)).collect(),
            leases: self.leases(),
            modules: self.shared_modules(),
            features: Feature::ALL.into_iter().filter(has).collect(),
            profiles: self.profiles().expect("they were checked when the config was read"),
            probing: Probing {
                budget: self.network.probe_budget.get_ref().0.0,
                every: self.network.probe_every.get_ref().0,
            },
            rules: self.rules(),
            federation: self.federation.with(&self.standing),
            half_life: self.jobs.half_life.get_ref().0,
            addresses,
            time_zone: self.site.time_zone(),
            pools: self.pools.iter().map(|pool| pool.pool(&self.site, &self.backend, sandbox)).collect(),
            input_limit: self.files.input_limit(),
            output_limit: self.files.output_limit(),
            disk_limit: self.files.disk_limit(),
            transfer_rate: self.network.transfer_rate.get_ref().0.0,
            default_time: self.jobs.default_time.get_ref().0,
            longest_wait: self.jobs.longest_wait.get_ref().0,
            limits: intertie_core::Limits {
                user_jobs: *self.limits.user_jobs.get_ref() as usize,
                partner_files: self.limits.partner_files.map_or(self.files.partner_files(), |size| size.0.0),
            },
            most_waiting: *self.jobs.most_waiting.get_ref() as usize,
            plan_depth: *self.jobs.plan_depth.get_ref() as usize,
            order: Default::default(),
        }
    }
}
