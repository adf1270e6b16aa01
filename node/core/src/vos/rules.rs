//! The admin's rules for each VO, and what they come to for one home site.
//!
//! Anyone can give a VO any name, so a name must not be all that it takes to get what a rule grants. A name in a rule is
//! therefore *bound* to one VO.

use std::ops::Range;

use intertie_policy::{Cap, Fit, Hours, check_rule, check_welcome, rule_for};
use intertie_protocol::{
    Agreement, Amount, Charter, Label, Name, Pool, Proposal, Refusal, Rule, RuleName, Shape, Signed, SiteId,
    Span, Time, VoId,
};

use super::Vos;
use crate::agreements::Agreements;
use crate::config::{Billing, SiteConfig, SiteRule};
use crate::peers::Peers;
use crate::records::{Binding, Request};

impl Vos {
    /// Returns the VO that a name is bound to. That is the VO of this name that was made here, or else the first VO of this
    /// name that this site has signed an agreement for. A later agreement can never displace it, since agreements are kept
    /// for good.
    fn bound_to(&self, agreements: &Agreements, name: &Name) -> Option<VoId> {
        let signed_at = |one: &Agreement| {
            if one.offer.signer() == self.me { one.offer.issued } else { one.acceptance.issued }
        };
        let first_signed = |vo: VoId| {
            let naming = agreements
                .all()
                .filter(|one| one.offer.give.vos.contains(&vo) || one.offer.take.vos.contains(&vo));
            naming.map(signed_at).min()
        };
        let rank = |charter: &Signed<Charter>| {
            let since = if self.is_founded_here(charter) { Time(0) } else { first_signed(charter.vo())? };
            Some((since, charter.vo()))
        };
        self.charters()
            .filter(|charter| charter.name.matches(name.as_str()))
            .filter_map(rank)
            .min()
            .map(|(_, vo)| vo)
    }

    /// Returns the VO that a label means. A label with enough of an id means the VO that has that id. Any other label means
    /// the VO that its name is bound to.
    pub(crate) fn meant_by(&self, agreements: &Agreements, label: &Label) -> Option<VoId> {
        let mut matching = self.charters().filter(|charter| label.matches(&charter.name, &charter.vo().0));
        if label.is_exact() {
            return matching.next().map(|charter| charter.vo());
        }
        self.bound_to(agreements, label.name()?)
            .filter(|bound| matching.any(|charter| charter.vo() == *bound))
    }

    /// Returns the config's rules with their names bound. A rule that grants something to a name is split into a rule for
    /// the VO that the name is bound to, and a rule for the other VOs of that name.
    fn bound_rules(&self, config: &SiteConfig, agreements: &Agreements) -> Vec<SiteRule> {
        let mut rules = Vec::new();
        for rule in &config.rules {
            let Some(namesakes) = &rule.namesakes else {
                rules.push(rule.clone());
                continue;
            };
            if let Some(vo) = self.meant_by(agreements, &rule.rule.vo) {
                // A rule that has that VO's id comes first.
                let has_id = |other: &SiteRule| {
                    let is_it = |name| other.rule.vo.is_exact() && other.rule.vo.matches(name, &vo.0);
                    rule.rule.vo.name().is_some_and(is_it)
                };
                if !config.rules.iter().any(has_id) {
                    let mut own = rule.clone();
                    own.rule.vo = own.rule.vo.with_id(vo);
                    rules.push(own);
                }
            }
            rules.push(SiteRule::clone(namesakes));
        }
        rules
    }

    pub(crate) fn bind_rules(&mut self, config: &SiteConfig, agreements: &Agreements) {
        self.rules = self.bound_rules(config, agreements);
    }

    pub(crate) fn on_agreement_changed(&mut self) {
        self.may_rebind = true;
    }

    /// Whether a new charter or agreement has bound a name to a VO since this was last asked.
    pub(crate) fn must_rebind(&mut self, config: &SiteConfig, agreements: &Agreements) -> bool {
        std::mem::take(&mut self.may_rebind)
            && config.rules.iter().any(|rule| rule.namesakes.is_some())
            && self.bound_rules(config, agreements) != self.rules
    }

    /// The admin's rule for the VO. A rule for `*` is meant for other sites' VOs, and must not shut out this site's own.
    pub(crate) fn site_rule(&self, vo: VoId) -> Option<&SiteRule> {
        let rule = rule_for(&self.rules, |one| &one.rule, &self.charter(vo)?.name, vo)?;
        Some(rule).filter(|one| vo != self.own || one.rule.vo.precision() > 0)
    }

    /// Whether the VO's jobs may connect to other machines. Here the rule for `*` counts for the site's own VO too, since it
    /// takes nothing away.
    pub(crate) fn allows_outbound(&self, vo: VoId) -> bool {
        let rule =
            self.charter(vo).and_then(|charter| rule_for(&self.rules, |one| &one.rule, &charter.name, vo));
        rule.is_some_and(|rule| rule.allows_outbound)
    }

    pub(crate) fn labels_with_outbound(&self) -> Vec<Label> {
        self.rules.iter().filter(|rule| rule.allows_outbound).map(|rule| rule.rule.vo.clone()).collect()
    }

    /// The rules that a partner is told of.
    pub(crate) fn rules_for(&self, peers: &Peers, home: SiteId) -> Vec<Rule> {
        self.rules.iter().map(|rule| self.resolve(peers, rule, home)).collect()
    }

    /// The rule for the VO's jobs that come from `home`.
    pub(crate) fn own_rule(&self, peers: &Peers, vo: VoId, home: SiteId) -> Rule {
        self.site_rule(vo).map_or_else(|| Rule::OPEN.clone(), |rule| self.resolve(peers, rule, home))
    }

    /// Returns the rule for a proposal. The job is unwelcome if its home, or any site that it has come through, is banned.
    pub(crate) fn rule_for_senders(&self, peers: &Peers, proposal: &Proposal) -> Rule {
        let mut rule = self.own_rule(peers, proposal.vo, proposal.path[0]);
        rule.welcome &=
            proposal.path[1..].iter().all(|site| self.own_rule(peers, proposal.vo, *site).welcome);
        rule
    }

    pub(crate) fn check_senders(&self, peers: &Peers, proposal: &Proposal) -> Result<(), Refusal> {
        check_welcome(&self.rule_for_senders(peers, proposal), &proposal.group, &proposal.user)
    }

    /// Whether the VO's jobs may be sent to the site, or through it.
    pub(crate) fn check_forward(
        &self,
        config: &SiteConfig,
        peers: &Peers,
        agreements: &Agreements,
        vo: VoId,
        site: SiteId,
    ) -> Result<(), Refusal> {
        let (rule, own) = (self.site_rule(vo), || peers.name_of(self.me));
        let mut banned = config.bans_for_all().chain(rule.into_iter().flat_map(|rule| &rule.banned_sites));
        if banned.any(|label| peers.is_named(label, site)) {
            let reason = format!("{} has banned {}, and sends no job there", own(), peers.name_of(site));
            return Err(Refusal::never(RuleName::SiteBan, reason));
        }
        let allowed = rule.and_then(|rule| rule.forward.as_ref());
        if allowed.is_none_or(|labels| labels.iter().any(|label| agreements.is_meant_by(peers, label, site)))
        {
            return Ok(());
        }
        Err(Refusal::never(RuleName::SiteForward, format!("{} does not send the VO's jobs there", own())))
    }

    /// The most that the VO's jobs may hold at this site, if there is a limit.
    pub(crate) fn cap_of(&self, vo: VoId) -> Option<Amount> {
        self.site_rule(vo).map(|rule| rule.rule.cap).filter(|cap| *cap != Amount::UNLIMITED)
    }

    /// Returns what a shape takes in one of this site's pools, with the VO's cap, and its hours outside `maintenance`.
    pub(crate) fn fit_for(
        &self,
        vo: VoId,
        is_guest: bool,
        maintenance: Vec<Range<Time>>,
        pool: usize,
        shape: Shape,
    ) -> Fit {
        let hours = self.site_rule(vo).map_or(Hours::ALWAYS, |rule| rule.hours_for(is_guest).clone());
        Fit {
            caps: self.cap_of(vo).map(|_| Cap::Vo(vo)).into_iter().collect(),
            hours: hours.except(maintenance),
            ..Fit::new(pool, shape)
        }
    }

    /// The user and group ids that the VO's jobs have on this machine, if the rule gives it any.
    pub(crate) fn run_as(&self, vo: VoId) -> Option<(u32, u32)> {
        self.site_rule(vo)?.account
    }

    pub(crate) fn billing(&self, vo: VoId) -> Billing {
        self.site_rule(vo).map(|rule| rule.billing.clone()).unwrap_or_default()
    }

    /// Whether the job runs under its user's own account at home, and so needs no leased account. For a portable job, the
    /// VO's `account` takes precedence.
    pub(crate) fn has_own_account(&self, request: &Request) -> bool {
        request.uid().is_some()
            && (request.binding() != Binding::Portable || self.run_as(request.vo).is_none())
    }

    /// What a rule comes to for one home site.
    fn resolve(&self, peers: &Peers, rule: &SiteRule, home: SiteId) -> Rule {
        let is_from_home = |site: &Option<Label>| site.as_ref().is_none_or(|site| peers.is_named(site, home));
        let hours = rule.hours_for(home != self.me);
        let banned = rule.banned_users.iter().filter(|(_, site)| is_from_home(site));
        Rule {
            welcome: rule.rule.welcome && !rule.banned_sites.iter().any(|site| peers.is_named(site, home)),
            banned_users: banned.map(|(user, _)| user.clone()).collect(),
            hours: hours.outline(),
            longest: rule.rule.longest.min(hours.longest()),
            ..rule.rule.clone()
        }
    }
}

pub(crate) fn check_outbound(is_asked: bool, is_allowed: impl FnOnce() -> bool) -> Result<(), Refusal> {
    let reason = "the job has --internet, which the site does not allow its VO; the admin can, with `internet = true` in a [[vo]]";
    if is_asked && !is_allowed() { Err(Refusal::never(RuleName::SiteOutbound, reason)) } else { Ok(()) }
}

/// Checks a job against all of a rule. `who` is its group and its user.
pub(crate) fn check_all(
    rule: &Rule,
    who: (&str, &str),
    pool: &Pool,
    shape: Shape,
    duration: Span,
) -> Result<(), Refusal> {
    check_welcome(rule, who.0, who.1).and_then(|()| check_rule(rule, pool, shape, duration))
}
