//! Telling partners what they could start here, and keeping what they have told this site.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::Cap;
use intertie_protocol::{Advert, Amount, Message, Name, Proposal, SiteId, Span, Time, Vacancy, VoId};

use super::timers::Timer;
use super::{Dropped, Site};

/// A burst of changes makes one advert.
const LEAST_GAP: Span = Span(10);
const REFRESH: Span = Span::minutes(5);
/// Outlasts one lost refresh.
const LASTS: Span = Span::minutes(11);

#[derive(Default)]
pub(super) struct Adverts {
    /// Whether the calendar has changed since adverts were last compared with it.
    pub(super) stale: bool,
    not_before: Time,
    sent: BTreeMap<SiteId, Advert>,
    /// With their expiry, and less what has been proposed since.
    heard: BTreeMap<SiteId, (Time, Advert)>,
}

impl Adverts {
    pub(super) fn forget(&mut self, site: SiteId) {
        self.heard.remove(&site);
    }

    pub(super) fn vacancies(&self, site: SiteId, now: Time) -> Option<&[Vacancy]> {
        self.heard.get(&site).filter(|(expires, _)| *expires > now).map(|(_, advert)| advert.pools.as_slice())
    }

    /// What the site's cap leaves a VO.
    pub(super) fn left_for(&self, site: SiteId, vo: VoId) -> Amount {
        let capped =
            self.heard.get(&site).and_then(|(_, advert)| advert.capped.iter().find(|capped| capped.0 == vo));
        capped.map_or(Amount::UNLIMITED, |capped| capped.1)
    }

    fn vacancy_mut(&mut self, site: SiteId, pool: &Name) -> Option<&mut Vacancy> {
        self.heard.get_mut(&site)?.1.pools.iter_mut().find(|vacancy| vacancy.pool == *pool)
    }
}

impl Site {
    /// Sends the site an advert even if it is the same as the last, as when it has subtracted from that one.
    pub(super) fn advertise_afresh(&mut self, site: SiteId) {
        self.adverts.sent.remove(&site);
        self.adverts.stale = true;
        self.timers.no_later_than(Timer::Refresh, self.now + REFRESH);
    }

    pub(super) fn refresh_partners(&mut self) {
        for site in self.connected_partners() {
            self.send_standing(site);
            self.advertise_afresh(site);
        }
    }

    pub(super) fn send_adverts(&mut self) {
        if !self.adverts.stale {
            return;
        }
        if self.now < self.adverts.not_before {
            return self.timers.set(Timer::Adverts, self.adverts.not_before);
        }
        self.adverts.stale = false;
        for site in self.connected_partners() {
            let agreements: Vec<_> = self.peers.active_with(site, self.now).map(|offer| offer.id()).collect();
            let vacancy = |(index, pool)| self.planner.calendar().vacancy(index, pool, &agreements, self.now);
            let pools = self.policy.pools.iter().enumerate().filter_map(vacancy).collect();
            let covered: BTreeSet<_> = self
                .peers
                .active_with(site, self.now)
                .flat_map(|offer| &offer.lent_by(self.me).vos)
                .collect();
            let left = |vo: &VoId| Some((*vo, self.planner.calendar().left(Cap::Vo(*vo), self.now)?));
            let advert =
                Advert { lasts: LASTS, pools, capped: covered.into_iter().filter_map(left).collect() };
            if self.adverts.sent.get(&site) != Some(&advert) {
                self.adverts.not_before = self.now + LEAST_GAP;
                self.adverts.sent.insert(site, advert.clone());
                self.send(site, Message::Advert(advert));
            }
        }
    }

    pub(super) fn on_advert(&mut self, from: SiteId, advert: Advert) -> Result<(), Dropped> {
        advert.check()?;
        self.adverts.heard.insert(from, (self.now + advert.lasts, advert));
        // The advert was made before these arrived.
        let crossed: Vec<_> =
            self.queue.unanswered.values().filter(|sent| sent.provider == from).cloned().collect();
        crossed.iter().for_each(|proposal| self.subtract_from_advert(proposal));
        self.queue.worth_offering = true;
        Ok(())
    }

    pub(super) fn subtract_from_advert(&mut self, proposal: &Proposal) {
        let capped = self
            .adverts
            .heard
            .get_mut(&proposal.provider)
            .into_iter()
            .flat_map(|(_, advert)| &mut advert.capped);
        capped
            .filter(|(vo, _)| *vo == proposal.vo)
            .for_each(|(_, left)| *left = *left - proposal.shape.total());
        let pools = self.peers.get(proposal.provider).into_iter().flat_map(|peer| &peer.about.card.pools);
        if let Some(pool) = { pools }.find(|pool| pool.name == proposal.pool)
            && let Some(vacancy) = self.adverts.vacancy_mut(proposal.provider, &proposal.pool)
        {
            intertie_policy::subtract(vacancy, pool, proposal.shape, proposal.duration);
        }
    }
}
