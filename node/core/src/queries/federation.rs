//! Questions about other sites, agreements and VOs.

use std::collections::BTreeSet;

use intertie_policy::Quotas;
use intertie_protocol::{
    Agreement, Amount, Card, Certificate, Change, Charter, Feature, Invitation, Listing, Maintenance,
    Modules, Name, Offer, Person, Refusal, Release, Signed, SiteId, Time, VoId,
};

use crate::agreements::{AgreementVersions, OfferStatus, lent_at, status_in_words};
use crate::base::Base;
use crate::config::SiteRule;
use crate::ids::OfferId;
use crate::interface::Dropped;
use crate::links::LinkState;
use crate::peers::Contact;
use crate::state::State;
use crate::vos::{Governor, secret_for};

pub struct PeerState {
    pub connected: bool,
    /// The number of agreements with the site that are in force.
    pub agreements: usize,
    pub contact: Option<Contact>,
    /// What the site's advert offers now, summed over all its pools.
    pub free: Option<Amount>,
}

impl State {
    /// Returns the site's name for use in a message. If the name is unknown, returns the beginning of the site's id.
    pub fn name_of(&self, site: SiteId) -> String {
        self.base.peers.name_of(site)
    }

    /// Finds this site or a partner by its name.
    pub fn site_named(&self, name: &str) -> Option<SiteId> {
        self.base.agreements.site_named(&self.base.peers, name)
    }

    /// The sites that partners would pass jobs through or to, each with the name that the partner gives for it.
    pub fn sites_beyond(&self) -> impl Iterator<Item = &(SiteId, Name)> {
        self.base.peers.reaches().flat_map(|reach| &reach.via)
    }

    /// The modules that this site shares, and those of each partner with which an agreement is in force.
    pub fn modules(&self) -> Vec<(SiteId, &[Modules])> {
        let Base { cx, peers, agreements, .. } = &self.base;
        let partners: BTreeSet<_> = agreements.all_active(cx.now).map(|offer| offer.other(cx.me)).collect();
        let theirs = partners.into_iter().map(|site| (site, peers.modules_of(site)));
        [(cx.me, &cx.config.modules[..])].into_iter().chain(theirs).collect()
    }

    /// Whether a partner has said that it has the feature.
    pub fn has_feature(&self, partner: SiteId, feature: Feature) -> bool {
        self.base.peers.has_feature((partner, partner), feature)
    }

    /// The same for a host beyond a partner. Every site on the way has the feature too.
    pub fn has_feature_at(&self, partner: SiteId, host: SiteId, feature: Feature) -> bool {
        self.base.peers.has_feature((partner, host), feature)
    }

    /// Whether an agreement with the site is in force, or ever was.
    pub fn is_partner(&self, site: SiteId) -> bool {
        self.base.agreements.is_partner(site)
    }

    /// Whether the site is a member of the federation, or has exchanged a paper with this site.
    pub fn knows(&self, site: SiteId) -> bool {
        self.base.peers.knows(site)
    }

    /// Whether the holder of the certified key may have a link at all.
    pub fn may_link(&self, certificate: &Signed<Certificate>) -> Result<(), Dropped> {
        self.base.peers.may_link(&self.base.cx, certificate)
    }

    /// The members whose cards this site has.
    pub fn members(&self) -> impl ExactSizeIterator<Item = SiteId> {
        self.base.peers.members().map(|(site, _)| site)
    }

    pub fn member_names(&self) -> impl Iterator<Item = (SiteId, &Name)> {
        self.base.peers.members()
    }

    pub fn member(&self, site: SiteId) -> Option<Listing> {
        self.base.peers.member(&self.base.cx, site)
    }

    /// The newest card of a member or a former partner.
    pub fn card_of(&self, site: SiteId) -> Option<Signed<Card>> {
        self.base.peers.card_of(&self.base.cx, site)
    }

    /// The federation's other members, and former partners.
    pub fn peers(&self) -> impl Iterator<Item = (SiteId, PeerState)> {
        let (base, now) = (&self.base, self.base.cx.now);
        let sites: BTreeSet<_> =
            self.members().chain(base.peers.known().filter(|site| self.is_partner(*site))).collect();
        sites.into_iter().map(move |site| {
            let free = base.routes.vacancies((site, site), now).map(|pools| {
                let present = pools.iter().filter_map(|pool| pool.steps.iter().find(|step| step.until > now));
                present.fold(Amount::ZERO, |sum, step| sum + step.free)
            });
            let (connected, contact) = (base.cx.is_connected(site), base.peers.contact(site).copied());
            (site, PeerState { connected, agreements: base.active_with(site).count(), contact, free })
        })
    }

    /// The maintenance that a partner has announced and that is not over.
    pub fn maintenance_of(&self, partner: SiteId, now: Time) -> impl Iterator<Item = &Maintenance> {
        self.base.peers.maintenance_of(partner).iter().filter(move |one| one.until > now)
    }

    pub fn check_skew(&self, site: SiteId) -> Result<(), Refusal> {
        self.base.check_skew(site)
    }

    /// The partners with an agreement in force whose ledgers this site has yet to take in after a restore or a revocation.
    pub fn unheard(&self) -> impl Iterator<Item = SiteId> {
        let Base { cx, peers, restore, agreements, .. } = &self.base;
        peers
            .own_card()
            .partners
            .iter()
            .copied()
            .filter(|site| restore.is_unheard(*site) && agreements.is_active_with(*site, cx.now))
    }

    /// Returns when the host is next given a job, if this site is avoiding it because it has lost jobs or not started them.
    pub fn backed_off_until(&self, host: SiteId) -> Option<Time> {
        self.base.accounts.backed_off_until(host, self.base.cx.now)
    }

    pub fn links(&self) -> Vec<LinkState> {
        self.links.all(self.id())
    }

    /// Whether a probe that was asked for is yet to end.
    pub fn is_probing(&self) -> bool {
        self.links.is_probing(&self.base.cx)
    }

    /// The invitations that can still be used.
    pub fn open_invitations(&self, now: Time) -> impl Iterator<Item = &Signed<Invitation>> {
        self.base
            .agreements
            .unused_invitations()
            .filter(move |one| one.expires > now && one.key_serial() > self.revoked())
    }

    /// Every version of an agreement that both sites have signed.
    pub fn agreements(&self) -> impl Iterator<Item = &Agreement> {
        self.base.agreements.all()
    }

    /// Every agreement and every negotiation, each with its other site.
    pub fn all_versions(&self) -> impl Iterator<Item = (SiteId, &AgreementVersions)> {
        self.base.agreements.all_versions()
    }

    pub fn find_offer(&self, id: OfferId) -> Result<(&AgreementVersions, &Signed<Offer>), Refusal> {
        self.base.agreements.find_offer(id)
    }

    pub fn status_in_words(&self, status: OfferStatus) -> String {
        status_in_words(&self.base.peers, status)
    }

    /// The offers that wait for an admin, each with the reason why no standing rule has answered it.
    pub fn inbox(&self) -> impl Iterator<Item = (&Signed<Offer>, String)> {
        self.standing.inbox(&self.base)
    }

    /// When the last of the agreements in force with a site expires.
    pub fn agreed_until(&self, site: SiteId) -> Option<Time> {
        self.base.active_with(site).map(|offer| offer.expires).max()
    }

    /// Returns an amount that `lender` would lend. If its memory was left to be in proportion to its CPUs, the figure is
    /// worked out from the lender's pools.
    pub fn lent_at(&self, lender: SiteId, amount: Amount) -> Amount {
        lent_at(&self.base.cx, &self.base.peers, lender, amount)
    }

    /// The agreements in force that put no limit on the CPUs, memory or GPUs that this site lends. GPUs count only if the
    /// site has any.
    pub fn lending_without_limit(&self) -> impl Iterator<Item = &Signed<Offer>> {
        let pools = &self.config().pools;
        let has_gpus = pools.iter().any(|pool| pool.node.gpus > 0);
        self.base.agreements.all_active(self.base.cx.now).filter(move |offer| {
            let lent = offer.lent_by(self.id()).at_once;
            let is_open =
                lent.cpus == u64::MAX || lent.memory >= u64::MAX - 1 || has_gpus && lent.gpus == u64::MAX;
            is_open && lent.cpus > 0 && !pools.is_empty()
        })
    }

    pub fn charter(&self, vo: VoId) -> Option<&Signed<Charter>> {
        self.base.vos.charter(vo)
    }

    /// The sites that are homes of the VO's jobs now, or that this site has seen to be homes at any time from `since` on.
    pub fn homes_since(&self, vo: VoId, since: Time) -> std::collections::BTreeSet<SiteId> {
        self.base.vos.homes_since(vo, since)
    }

    pub fn charters(&self) -> impl Iterator<Item = &Signed<Charter>> {
        self.base.vos.charters()
    }

    pub fn quotas(&self, vo: VoId) -> Option<&Quotas> {
        self.charter(vo).map(|_| self.base.vos.quotas(vo))
    }

    /// Returns the charter with its people's names decrypted, as far as this site has the key for them.
    pub fn opened(&self, charter: &Signed<Charter>) -> Charter {
        self.base.vos.opened(charter)
    }

    /// Returns the ways in which a charter of this VO may name the user: in plain text, and sealed if this site has the key.
    pub fn spellings(&self, vo: VoId, site: SiteId, user: &str) -> Vec<Person> {
        self.base.vos.spellings(vo, site, user)
    }

    /// The key that a new VO of this name gets.
    pub fn secret_for(&self, name: &Name) -> [u8; 32] {
        secret_for(&self.base.cx, name)
    }

    pub fn check_governor(
        &self,
        who: &Governor,
        charter: &Signed<Charter>,
        group: &str,
        change: &Change,
    ) -> Result<(), Refusal> {
        self.base.vos.check_governor(who, charter, group, change)
    }

    /// What each group of the VO holds, has spent and waits for at this site.
    pub fn release_of(&self, vo: VoId) -> Release {
        self.base.vos.release_of(vo, &self.jobs, self.base.cx.now)
    }

    pub fn usage_elsewhere(&self, vo: VoId) -> intertie_protocol::Overview {
        self.base.vos.usage_elsewhere(&self.base.cx, vo)
    }

    pub fn is_founded_here(&self, charter: &Signed<Charter>) -> bool {
        self.base.vos.is_founded_here(charter)
    }

    /// Whether the admin has stopped vouching for the VO.
    pub fn has_left(&self, vo: VoId) -> bool {
        self.base.vos.has_left(vo)
    }

    /// When this site, if it is the VO's heir, may take it over unless it hears from the keeper.
    pub fn recoverable_at(&self, vo: VoId) -> Option<Time> {
        self.base
            .vos
            .recoverable_at(vo, self.base.restore.recovery().map_or(Time(0), |recovery| recovery.since))
    }

    /// The name that a manager's request has given to a VO.
    pub fn name_in_pleas(&self, vo: VoId) -> Option<&Name> {
        self.base.agreements.name_in_pleas(vo)
    }

    pub fn is_connected(&self, site: SiteId) -> bool {
        self.base.cx.is_connected(site)
    }

    /// Managers' requests for resources that no admin has made an offer of.
    pub fn pleas(&self) -> impl Iterator<Item = &intertie_protocol::Plea> {
        self.base.agreements.pleas(self.base.cx.now)
    }

    /// Returns what each other home site has last reported of its usage. Only the VO's keeper gets these reports.
    pub fn releases(&self, vo: VoId) -> impl Iterator<Item = (SiteId, &Release)> {
        self.base.vos.releases(vo)
    }

    pub fn site_rule(&self, vo: VoId) -> Option<&SiteRule> {
        self.base.vos.site_rule(vo)
    }
}
