//! The admin's rules for each VO, and what they come to for one home site.

use std::collections::BTreeMap;

use intertie_policy::{Cap, Choice, Fit, Strategy, check_rule, check_welcome, rule_for};
use intertie_protocol::{Amount, Feature, Label, Name, Pool, Refusal, Rule, Shape, SiteId, Span, VoId};

use super::{Discovery, Leases, Probing, Profile, Site, StandingRule};

/// What the admin has decided.
#[derive(Clone, Debug)]
pub struct Policy {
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
    pub limits: super::Limits,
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

/// Under what a batch system takes a VO's jobs.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Billing {
    pub account: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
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

impl Site {
    /// A rule for `*` is meant for other sites' VOs, and must not shut out this site's own.
    pub fn site_rule(&self, vo: VoId) -> Option<&SiteRule> {
        let rule = rule_for(&self.rules, |one| &one.rule, &self.charter(vo)?.name, vo)?;
        Some(rule).filter(|one| vo != self.card.vo || one.rule.vo.precision() > 0)
    }

    pub(super) fn is_named(&self, label: &Label, site: SiteId) -> bool {
        self.certified_name(site).is_some_and(|name| label.matches(&name, &site.0))
    }

    fn resolve(&self, rule: &SiteRule, home: SiteId) -> Rule {
        let here = rule
            .banned_users
            .iter()
            .filter(|(_, site)| site.as_ref().is_none_or(|site| self.is_named(site, home)));
        Rule {
            welcome: rule.rule.welcome && !rule.banned_sites.iter().any(|site| self.is_named(site, home)),
            banned_users: here.map(|(user, _)| user.clone()).collect(),
            ..rule.rule.clone()
        }
    }

    /// What a partner is told.
    pub(super) fn rules_for(&self, home: SiteId) -> Vec<Rule> {
        self.rules.iter().map(|rule| self.resolve(rule, home)).collect()
    }

    pub(super) fn own_rule(&self, vo: VoId, home: SiteId) -> Rule {
        self.site_rule(vo).map_or_else(|| Rule::OPEN.clone(), |rule| self.resolve(rule, home))
    }

    /// The sites that the rule for `*` bans, with which this one has no dealings at all.
    pub(super) fn bans_for_all(&self) -> impl Iterator<Item = &Label> {
        self.policy
            .rules
            .iter()
            .filter(|rule| rule.rule.vo.precision() == 0)
            .flat_map(|rule| &rule.banned_sites)
    }

    pub(super) fn check_forward(&self, vo: VoId, site: SiteId) -> Result<(), Refusal> {
        let for_vo = self.site_rule(vo).into_iter().flat_map(|rule| &rule.banned_sites);
        if self.bans_for_all().chain(for_vo).any(|label| self.is_named(label, site)) {
            let reason = format!(
                "{} has banned {}, and sends no job there",
                self.name_of(self.me),
                self.name_of(site)
            );
            return Err(Refusal::never("site.ban", reason));
        }
        let allowed = self.site_rule(vo).and_then(|rule| rule.forward.as_ref());
        if allowed.is_none_or(|labels| labels.iter().any(|label| self.is_meant_by(label, site))) {
            return Ok(());
        }
        Err(Refusal::never(
            "site.forward",
            format!("{} does not send the VO's jobs there", self.name_of(self.me)),
        ))
    }

    pub(super) fn cap_of(&self, vo: VoId) -> Option<Amount> {
        self.site_rule(vo).map(|rule| rule.rule.cap).filter(|cap| *cap != Amount::UNLIMITED)
    }

    /// A shape in one of this site's pools, under the VO's cap and hours.
    pub(super) fn fit_for(&self, vo: VoId, pool: usize, shape: Shape) -> Fit {
        let hours = self.site_rule(vo).map_or(Rule::OPEN.hours, |rule| rule.rule.hours);
        Fit {
            caps: self.cap_of(vo).map(|_| Cap::Vo(vo)).into_iter().collect(),
            hours,
            ..Fit::new(pool, shape)
        }
    }
}

pub(super) fn check_all(
    rule: &Rule,
    who: (&str, &str),
    pool: &Pool,
    shape: Shape,
    duration: Span,
) -> Result<(), Refusal> {
    check_welcome(rule, who.0, who.1).and_then(|()| check_rule(rule, pool, shape, duration))
}
