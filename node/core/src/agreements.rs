//! The agreements between this site and others, and the papers that they are made of.

mod invitations;
mod log;
mod negotiation;
mod papers;
mod pleas;

use std::collections::BTreeMap;

use intertie_policy::{Cap, with_memory};
use intertie_protocol::{
    Agreement, Amount, Card, Hash, Label, Name, Offer, Plea, Proposal, Refusal, RuleName, Settlement, Signed,
    SiteId, Span, Time,
};

use self::invitations::Invitations;
pub use self::invitations::Invite;
use self::log::AgreementLog;
pub use self::log::{AgreementVersions, OfferStatus};
pub(crate) use self::negotiation::{REVOKED, status_in_words};
use crate::context::Context;
use crate::ids::{OfferId, SeriesId};
use crate::peers::Peers;
use crate::timers::Timer;

/// The most agreements in force with one site. It keeps a [`Message::Standing`] well below the largest message.
const MOST_AGREEMENTS: usize = 32;
/// The most papers between two sites. Even beyond this limit, an agreement can still be accepted or ended.
const MOST_PAPERS: usize = 4096;
/// How long a site goes on dialling a former partner, which may not have heard of the end.
const FAREWELL: Span = Span::days(30);

pub(crate) struct Agreements {
    me: SiteId,
    logs: BTreeMap<SiteId, AgreementLog>,
    /// Every version of an agreement that both sites have signed. Old versions are kept, since contracts name them.
    signed: BTreeMap<OfferId, Agreement>,
    invitations: Invitations,
    pleas: BTreeMap<Hash, Plea>,
}

impl Agreements {
    pub(crate) fn new(me: SiteId) -> Self {
        Self {
            me,
            logs: BTreeMap::new(),
            signed: BTreeMap::new(),
            invitations: Invitations::default(),
            pleas: BTreeMap::new(),
        }
    }

    pub(crate) fn get(&self, id: OfferId) -> Option<&Agreement> {
        self.signed.get(&id)
    }

    /// Every version of an agreement that both sites have signed.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Agreement> {
        self.signed.values()
    }

    /// The version of an agreement that a proposal names.
    pub(crate) fn offer_of(&self, proposal: &Proposal) -> Option<&Signed<Offer>> {
        Some(&self.get(proposal.agreement?)?.offer)
    }

    /// The limit in the calendar that guests under this agreement count against.
    pub(crate) fn cap_under(&self, offer: &Signed<Offer>) -> Cap {
        Cap::Agreement(offer.other(self.me), offer.series)
    }

    /// Every agreement and every negotiation, each with its other site.
    pub(crate) fn all_versions(&self) -> impl Iterator<Item = (SiteId, &AgreementVersions)> {
        self.logs.iter().flat_map(|(site, log)| log.all().map(|(_, versions)| (*site, versions)))
    }

    pub(crate) fn versions_with(&self, site: SiteId) -> impl Iterator<Item = (SeriesId, &AgreementVersions)> {
        self.logs.get(&site).into_iter().flat_map(AgreementLog::all)
    }

    /// The versions of an agreement that is known to exist.
    pub(crate) fn versions(&self, site: SiteId, series: SeriesId) -> &AgreementVersions {
        self.logs[&site].get(series).expect("papers are kept for good")
    }

    /// The last version of each agreement with the site, whether or not it is in force.
    pub(crate) fn last_with(&self, site: SiteId) -> impl Iterator<Item = &Agreement> {
        self.versions_with(site).filter_map(|(_, versions)| versions.current())
    }

    /// The terms that are in force with the site.
    pub(crate) fn active_with(&self, site: SiteId, now: Time) -> impl Iterator<Item = &Signed<Offer>> {
        self.versions_with(site).filter_map(move |(_, versions)| Some(&versions.in_force(now)?.offer))
    }

    /// The terms that are in force with any site.
    pub(crate) fn all_active(&self, now: Time) -> impl Iterator<Item = &Signed<Offer>> {
        self.all_versions().filter_map(move |(_, versions)| Some(&versions.in_force(now)?.offer))
    }

    pub(crate) fn is_active_with(&self, site: SiteId, now: Time) -> bool {
        self.active_with(site, now).next().is_some()
    }

    /// Sets a timer for the next agreement with the site that runs out. No paper marks that end, yet it changes where
    /// waiting jobs can go.
    pub(crate) fn watch_expiry(&self, cx: &mut Context, site: SiteId) {
        let next = self.active_with(site, cx.now).map(|offer| offer.expires).min();
        cx.timers.no_later_than(Timer::Expiry(site), next.unwrap_or(Time::NEVER));
    }

    /// Whether an agreement with the site is in force, or ever was.
    pub(crate) fn is_partner(&self, site: SiteId) -> bool {
        self.last_with(site).next().is_some()
    }

    pub(crate) fn connected_partners(&self, cx: &Context) -> Vec<SiteId> {
        cx.connected().filter(|site| self.is_partner(*site)).collect()
    }

    /// Whether there is an agreement with the site, or a paper that it may not have heard of yet.
    pub(crate) fn has_business_with(&self, site: SiteId, now: Time) -> bool {
        self.pleas(now).any(|plea| plea.home == self.me && plea.host == site)
            || self.versions_with(site).any(|(_, versions)| {
                let last = versions.offers().next_back().map(|offer| offer.issued);
                let ended = versions.terminations().iter().map(|termination| termination.issued);
                versions.in_force(now).is_some() || ended.chain(last).any(|at| now < at + FAREWELL)
            })
    }

    pub(crate) fn settlements(&self, partner: SiteId) -> &[Settlement] {
        self.logs.get(&partner).map_or(&[], AgreementLog::settlements)
    }

    /// Finds this site or a partner by its name. No two of these sites have the same name.
    pub(crate) fn site_named(&self, peers: &Peers, name: &str) -> Option<SiteId> {
        [self.me].into_iter().chain(peers.known()).find(|site| {
            peers.keys().name(*site).is_some_and(|known| known.matches(name))
                && (*site == self.me || self.is_partner(*site))
        })
    }

    /// Whether a rule that grants something to this label grants it to the site. Any site can take any name, so a bare name
    /// means the partner of that name. It means a site that is no partner only while no other known site has the same name.
    pub(crate) fn is_meant_by(&self, peers: &Peers, label: &Label, site: SiteId) -> bool {
        let has_namesake = || {
            let known = [self.me].into_iter().chain(peers.known());
            let known = known.filter_map(|other| Some((other, peers.keys().name(other)?)));
            known.chain(peers.members()).any(|(other, name)| other != site && label.matches(name, &other.0))
        };
        let is_sure =
            || label.precision() == 0 || label.is_exact() || site == self.me || self.is_partner(site);
        peers.is_named(label, site) && (is_sure() || !has_namesake())
    }

    /// Checks that this site may sign a first or a further agreement with `site`.
    pub(crate) fn check_newcomer(
        &self,
        cx: &Context,
        peers: &Peers,
        site: SiteId,
        name: &Name,
    ) -> Result<(), Refusal> {
        let (own, partners, most) = (peers.name_of(self.me), &peers.own_card().partners, Card::MOST_PARTNERS);
        if cx.config.bans_for_all().any(|label| label.matches(name, &site.0)) {
            return Err(Refusal::never(RuleName::SiteBan, format!("{own} has banned the site {name}")));
        }
        if self.site_named(peers, name.as_str()).is_some_and(|known| known != site) {
            let reason =
                format!("{own} already knows another site as {name}; sites that meet need different names");
            return Err(Refusal::never(RuleName::SiteName, reason));
        }
        let is_crowded = !partners.contains(&site) && partners.len() >= most;
        if is_crowded || self.active_with(site, cx.now).count() >= MOST_AGREEMENTS {
            let reason =
                format!("{own} holds at most {most} partners and {MOST_AGREEMENTS} agreements with each");
            return Err(Refusal::never(RuleName::SitePartners, reason));
        }
        Ok(())
    }
}

/// Returns an amount that `lender` would lend. If its memory was left to be in proportion to its CPUs, the figure is worked
/// out from the lender's pools.
pub(crate) fn lent_at(cx: &Context, peers: &Peers, lender: SiteId, amount: Amount) -> Amount {
    if lender == cx.me {
        return with_memory(amount, &cx.config.pools);
    }
    with_memory(amount, peers.card_of(cx, lender).as_ref().map_or(&[], |card| &card.pools))
}
