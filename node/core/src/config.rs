//! What the driver tells a site when opening it: the site's keys, and what its admin has decided.

mod profiles;

use std::collections::BTreeMap;

use intertie_policy::{Choice, Hours, Order, Strategy, TimeZone};
use intertie_protocol::{
    Amount, Certificate, Charter, Feature, Label, Modules, Name, Pool, Revocation, Rule, Shape, Signed, Span,
    Terms, WorkingKey,
};

pub use self::profiles::{Hooks, MOST_VALUES, Naming, Profile, ProfileExtra, Supply};

/// The site's keys.
#[derive(Clone)]
pub struct Identity {
    pub key: WorkingKey,
    /// The first charter of the VO that holds the site's own users. `vo_secret` is that VO's key.
    pub charter: Signed<Charter>,
    pub vo_secret: [u8; 32],
    /// The certificates of the working keys that the site has had before.
    pub earlier: Vec<Signed<Certificate>>,
    pub revocation: Option<Signed<Revocation>>,
}

/// What the admin has decided.
#[derive(Clone, Debug)]
pub struct SiteConfig {
    pub addresses: Vec<String>,
    /// The zone of the site's own clocks.
    pub time_zone: TimeZone,
    pub pools: Vec<Pool>,
    /// The pools that should sandbox a job and cannot, each with the cause.
    pub unsafe_pools: BTreeMap<Name, String>,
    /// The host names of each pool's nodes, for the pools that name their nodes.
    pub hosts: BTreeMap<Name, Vec<String>>,
    pub leases: Leases,
    /// The features that the site offers to jobs.
    pub features: Vec<Feature>,
    pub modules: Vec<Modules>,
    pub profiles: Vec<Profile>,
    pub probing: Probing,
    pub rules: Vec<SiteRule>,
    pub input_limit: u64,
    pub output_limit: u64,
    /// The most room on the disk that one job may book.
    pub disk_limit: u64,
    /// The bandwidth, in bytes a second, that is assumed when weighing a transfer against a wait.
    pub transfer_rate: u64,
    pub default_time: Span,
    pub longest_wait: Span,
    pub most_waiting: usize,
    pub limits: Limits,
    pub plan_depth: usize,
    /// The order in which waiting jobs move up at home and are offered to partners. Only a replay changes it.
    pub order: Order,
    /// The time after which past usage counts half as much in fair share.
    pub half_life: Span,
    pub federation: Federation,
}

/// How the site deals with others.
#[derive(Clone, Debug)]
pub struct Federation {
    pub discovery: Discovery,
    /// Whether the site relays connections between other members.
    pub relays: bool,
    /// The most contracts in a chain that the site starts or passes on.
    pub hops: usize,
    pub choice: Choice,
    pub broker: Strategy,
    pub favour_lenders: bool,
    /// The standing rules. The first rule that names a site applies to that site.
    pub standing: Vec<StandingRule>,
}

impl Default for Federation {
    fn default() -> Self {
        let (discovery, choice, broker, standing) = Default::default();
        Self { discovery, relays: true, hops: 4, choice, broker, favour_lenders: true, standing }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Discovery {
    #[default]
    On,
    /// The site takes in other sites' cards but does not pass them on, so that the federations on its two sides stay apart.
    Gateway,
    /// The site knows only its partners.
    Off,
}

/// How much the site spends on measuring its links.
#[derive(Clone, Copy, Debug)]
pub struct Probing {
    /// The most bytes that the site fetches for probes in a day. It also serves at most this many bytes to partners' probes.
    pub budget: u64,
    pub every: Span,
}

impl Default for Probing {
    fn default() -> Self {
        Self { budget: 256 << 20, every: Span::minutes(30) }
    }
}

/// How much of the site one user or one partner may take up.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most jobs and reservations that one user may have that are not over.
    pub user_jobs: usize,
    /// The most bytes that are kept for one partner's jobs, counting their inputs and the results that the partner has not
    /// collected.
    pub partner_files: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { user_jobs: 250_000, partner_files: 1 << 40 }
    }
}

/// The accounts that the site leases, each to one job at a time.
#[derive(Clone, Debug, Default)]
pub struct Leases {
    pub accounts: u64,
    /// The pools in which every confined job needs a leased account. In other pools, only a job with several nodes does.
    pub always: Vec<Name>,
}

/// The admin's rule for the VOs that one label names.
#[derive(Clone, Debug, PartialEq)]
pub struct SiteRule {
    /// The part of the rule that is the same for every home site.
    pub rule: Rule,
    /// When the jobs of this site's own users may run, and when guests may.
    pub hours: Hours,
    pub guest_hours: Hours,
    pub banned_sites: Vec<Label>,
    /// The names of banned users. If a name comes with a label, the ban applies only to jobs whose home site has that label.
    pub banned_users: Vec<(String, Option<Label>)>,
    pub priority: i32,
    pub share: u32,
    /// The user and group ids that the VO's sandboxed jobs have on this machine.
    pub account: Option<(u32, u32)>,
    pub billing: Billing,
    /// The sites that the VO's jobs may be sent to or through. `None` allows every site.
    pub forward: Option<Vec<Label>>,
    /// Whether the VO's portable jobs may connect to other machines.
    pub allows_outbound: bool,
    /// The rule for other VOs that have the same name. It is set if this rule names its VO without an id, and grants that VO
    /// more than the rule for `*` does.
    pub namesakes: Option<Box<SiteRule>>,
}

impl SiteRule {
    pub(crate) fn hours_for(&self, is_guest: bool) -> &Hours {
        if is_guest { &self.guest_hours } else { &self.hours }
    }

    /// Returns a rule for these VOs that restricts nothing and leaves every setting at its default.
    pub fn open(vo: Label) -> Self {
        let rule = Rule { vo, ..Rule::OPEN.clone() };
        Self {
            rule,
            hours: Hours::ALWAYS,
            guest_hours: Hours::ALWAYS,
            banned_sites: vec![],
            banned_users: vec![],
            priority: 0,
            share: 1,
            account: None,
            billing: Billing::default(),
            forward: None,
            allows_outbound: false,
            namesakes: None,
        }
    }
}

/// The account, partition and QOS under which a batch system takes a VO's jobs.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Billing {
    pub account: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
}

/// Says which offers the site makes and signs without asking an admin.
#[derive(Clone, Debug)]
pub struct StandingRule {
    pub sites: Vec<Label>,
    pub except: Vec<Label>,
    /// The site makes offers by itself until it has this many partners. Unless this is 0, it also renews its agreements.
    pub approach: usize,
    /// The most that the site lends and the most that it borrows, each with its range of prices. The lists of VOs in these
    /// terms are left empty, since `own_vos` and `vos` say which VOs are covered.
    pub give: Terms,
    pub take: Terms,
    pub least_take: Amount,
    /// Whether the two sites' own VOs are covered, besides `vos`.
    pub own_vos: bool,
    pub vos: Vec<Label>,
    pub lasts: Option<Span>,
    pub notice: Span,
}

impl SiteConfig {
    /// The pool of this name, with its index.
    pub(crate) fn pool(&self, name: &Name) -> Option<(usize, &Pool)> {
        self.pools.iter().enumerate().find(|(_, pool)| pool.name == *name)
    }

    /// Whether a batch system runs the pool's jobs.
    pub(crate) fn has_queue(&self, pool: &Name) -> bool {
        self.pool(pool).is_some_and(|(_, pool)| pool.queue.is_some())
    }

    pub(crate) fn has_batch_system(&self) -> bool {
        self.pools.iter().any(|pool| pool.queue.is_some())
    }

    /// Whether a confined job of this shape runs under a leased account.
    pub(crate) fn needs_lease(&self, pool: &Name, shape: Shape) -> bool {
        self.leases.accounts > 0 && (shape.nodes > 1 || self.leases.always.contains(pool))
    }

    /// The sites that the rule for `*` bans. This site has no dealings with them at all.
    pub(crate) fn bans_for_all(&self) -> impl Iterator<Item = &Label> {
        self.rules.iter().filter(|rule| rule.rule.vo.precision() == 0).flat_map(|rule| &rule.banned_sites)
    }
}
