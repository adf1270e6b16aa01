//! What the driver tells the site when it opens it: who it is, and what its admin has decided.

mod profiles;

use std::collections::BTreeMap;

use intertie_policy::{Choice, Strategy};
use intertie_protocol::{
    Amount, Certificate, Charter, Feature, Label, Name, Pool, Revocation, Rule, Shape, Signed, Span, Terms,
    WorkingKey,
};

pub use self::profiles::{Hooks, MOST_VALUES, Naming, Profile, ProfileExtra, Supply};

/// The site's keys.
#[derive(Clone)]
pub struct Identity {
    pub key: WorkingKey,
    /// The first charter of the VO that holds the site's own users, and its key.
    pub charter: Signed<Charter>,
    pub vo_secret: [u8; 32],
    /// Of the keys that it has had before.
    pub earlier: Vec<Signed<Certificate>>,
    pub revocation: Option<Signed<Revocation>>,
}

/// What the admin has decided.
#[derive(Clone, Debug)]
pub struct SiteConfig {
    pub addresses: Vec<String>,
    pub pools: Vec<Pool>,
    /// Pools that should sandbox a job and cannot, with the cause.
    pub unsafe_pools: BTreeMap<Name, String>,
    /// Of the pools that name theirs.
    pub hosts: BTreeMap<Name, Vec<String>>,
    pub leases: Leases,
    /// What the site can do for a job.
    pub features: Vec<Feature>,
    pub profiles: Vec<Profile>,
    pub probing: Probing,
    pub rules: Vec<SiteRule>,
    pub input_limit: u64,
    pub output_limit: u64,
    /// The most room on the disk that one job may book.
    pub disk_limit: u64,
    /// Bytes a second that are assumed when weighing a transfer against a wait.
    pub transfer_rate: u64,
    pub default_time: Span,
    pub longest_wait: Span,
    pub most_waiting: usize,
    pub limits: Limits,
    pub plan_depth: usize,
    /// Of past usage, in fair share.
    pub half_life: Span,
    pub federation: Federation,
}

/// How the site deals with others.
#[derive(Clone, Debug)]
pub struct Federation {
    pub discovery: Discovery,
    /// Whether it carries connections between members.
    pub relays: bool,
    /// The most contracts in a chain that it starts or passes on.
    pub hops: usize,
    pub choice: Choice,
    pub broker: Strategy,
    pub favour_lenders: bool,
    /// The first that names a site applies.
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
    /// It hears cards and passes none on, so that the federations on its two sides stay apart.
    Gateway,
    /// It knows its partners only.
    Off,
}

/// How much the site spends on measuring its links.
#[derive(Clone, Copy, Debug)]
pub struct Probing {
    /// The bytes that it fetches in a day, and those that it serves.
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
    /// Jobs and reservations that are not over.
    pub user_jobs: usize,
    /// Bytes of inputs, and of results that it has not collected.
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
    /// Where every confined job needs one. Elsewhere only one of several nodes does.
    pub always: Vec<Name>,
}

/// The admin's rule for the VOs that one label names.
#[derive(Clone, Debug, PartialEq)]
pub struct SiteRule {
    /// What holds for every home site.
    pub rule: Rule,
    pub banned_sites: Vec<Label>,
    /// Each with the home site, if only one is meant.
    pub banned_users: Vec<(String, Option<Label>)>,
    pub priority: i32,
    pub share: u32,
    /// The user and group ids that its sandboxed jobs have on this machine.
    pub account: Option<(u32, u32)>,
    pub billing: Billing,
    /// The partners that home jobs may go to; `None` is all.
    pub forward: Option<Vec<Label>>,
    /// If the rule names its VO without an id, and grants it more than the rule for `*` does: what is left of it for the
    /// other VOs of that name.
    pub namesakes: Option<Box<SiteRule>>,
}

impl SiteRule {
    /// Changes nothing.
    pub fn open(vo: Label) -> Self {
        let rule = Rule { vo, ..Rule::OPEN.clone() };
        Self {
            rule,
            banned_sites: vec![],
            banned_users: vec![],
            priority: 0,
            share: 1,
            account: None,
            billing: Billing::default(),
            forward: None,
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
    /// The site makes offers until it has so many partners, and renews what it has.
    pub approach: usize,
    /// The most in each direction, with the range of prices. Their VOs are left empty.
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
