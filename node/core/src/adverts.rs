//! Telling partners what they could start here and beyond, and keeping what they have told this site.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Cap, limit_to};
use intertie_protocol::{Advert, Amount, Message, Name, Proposal, SiteId, Span, Time, Vacancy, VoId};

use super::prospects::Lead;
use super::queue::Lane;
use super::timers::Timer;
use super::{Dropped, Site};

/// A burst of changes makes one advert.
const LEAST_GAP: Span = Span(10);
const REFRESH: Span = Span::minutes(5);
/// Outlasts one lost refresh.
const LASTS: Span = Span::minutes(11);
/// Over all the pools that lie beyond, so that an advert stays well below the largest message.
const MOST_STEPS_BEYOND: usize = 8192;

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
        self.stale |= self.heard.remove(&site).is_some();
    }

    pub(super) fn vacancies(&self, (site, host): Lead, now: Time) -> Option<&[Vacancy]> {
        let (_, advert) = self.heard.get(&site).filter(|(expires, _)| *expires > now)?;
        let beyond = || advert.beyond.iter().find(|(other, _)| *other == host).map(|(_, pools)| &pools[..]);
        if site == host { Some(&advert.pools) } else { beyond() }
    }

    pub(super) fn vacancy(&self, lead: Lead, pool: &Name, now: Time) -> Option<&Vacancy> {
        self.vacancies(lead, now)?.iter().find(|vacancy| vacancy.pool == *pool)
    }

    /// The partners whose jobs wait for room here.
    pub(super) fn seekers(&self, now: Time) -> impl Iterator<Item = SiteId> {
        let heard = self.heard.iter();
        heard.filter(move |(_, (expires, advert))| *expires > now && advert.seeking).map(|(site, _)| *site)
    }

    /// What the site's cap leaves a VO.
    pub(super) fn left_for(&self, site: SiteId, vo: VoId) -> Amount {
        let capped =
            self.heard.get(&site).and_then(|(_, advert)| advert.capped.iter().find(|capped| capped.0 == vo));
        capped.map_or(Amount::UNLIMITED, |capped| capped.1)
    }
}

impl Site {
    /// Sends the site an advert even if it is the same as the last, as when it has subtracted from that one.
    pub(super) fn advertise_afresh(&mut self, site: SiteId) {
        self.adverts.sent.remove(&site);
        self.adverts.stale = true;
    }

    /// Says again what a lost message would otherwise leave unsaid.
    pub(super) fn refresh(&mut self, site: SiteId) {
        self.send_keys(site, self.me);
        self.send_keys(site, site);
        self.send_directory(site);
        self.send_standing(site);
        self.recall(site);
        self.send_open_offers(site);
        self.advertise_afresh(site);
        self.timers.no_later_than(Timer::Refresh, self.now + REFRESH);
    }

    pub(super) fn refresh_links(&mut self) {
        // Agreements expire, and contracts drain.
        self.directory.stale = true;
        for site in self.peers.links.keys().copied().collect::<Vec<_>>() {
            self.refresh(site);
        }
    }

    /// What a partner's guests could start in a pool now.
    pub(super) fn vacancy(&self, site: SiteId, index: usize) -> Option<Vacancy> {
        let pool = &self.policy.pools[index];
        self.check_drain(Some(&pool.name), true).ok()?;
        let caps: Vec<_> =
            self.peers.active_with(site, self.now).map(|offer| self.cap_under(offer)).collect();
        let vacancy = self.planner.calendar().vacancy(index, pool, &caps, self.now)?;
        let measured = self.batch.survey.paces.get(&pool.name).filter(|_| !vacancy.steps.is_empty());
        Some(Vacancy { pace: measured.copied().unwrap_or(vacancy.pace), ..vacancy })
    }

    /// The room at each site that the partner has been told of, as far as its agreement with this one goes.
    fn room_beyond(&self, site: SiteId) -> Vec<(SiteId, Vec<Vacancy>)> {
        let Some(told) = self.reaches.told.get(&site).filter(|_| self.check_drain(None, true).is_ok()) else {
            return vec![];
        };
        let offers = self.peers.active_with(site, self.now).filter(|offer| offer.lent_by(self.me).transit);
        let left = offers
            .map(|offer| self.planner.calendar().left_until(self.cap_under(offer), self.now, Time::NEVER));
        let (left, mut steps) = (left.max().unwrap_or_default(), 0);
        let rooms = told.iter().filter_map(|reach| {
            let pools = self.adverts.vacancies((reach.via[0].0, reach.host()?), self.now)?;
            steps += pools.iter().map(|pool| pool.steps.len() + 4).sum::<usize>();
            let pools = pools.iter().map(|pool| limit_to(pool, left)).collect();
            reach.host().filter(|_| steps <= MOST_STEPS_BEYOND).map(|host| (host, pools))
        });
        rooms.collect()
    }

    /// With the time at which it changes by itself.
    fn advert_for(&self, site: SiteId) -> (Advert, Time) {
        let (mut pools, mut changes) = (Vec::new(), Time::NEVER);
        for index in 0..self.policy.pools.len() {
            if let Some(mut vacancy) = self.vacancy(site, index) {
                changes = changes.min(self.withhold(site, index, &mut vacancy));
                pools.push(vacancy);
            }
        }
        let offers = self.peers.active_with(site, self.now);
        let covered: BTreeSet<_> = offers.flat_map(|offer| &offer.lent_by(self.me).vos).collect();
        let left = |vo: &VoId| Some((*vo, self.planner.calendar().left(Cap::Vo(*vo), self.now)?));
        let capped = covered.into_iter().filter_map(left).collect();
        let seeking =
            self.queue.lanes.keys().any(|lane| matches!(lane, Lane::Away(hosts) if hosts.contains(&site)));
        (Advert { lasts: LASTS, pools, capped, beyond: self.room_beyond(site), seeking }, changes)
    }

    pub(super) fn send_adverts(&mut self) {
        if !self.adverts.stale {
            return;
        }
        if self.now < self.adverts.not_before {
            return self.timers.no_later_than(Timer::Adverts, self.adverts.not_before);
        }
        self.adverts.stale = false;
        for site in self.connected_partners() {
            let (advert, changes) = self.advert_for(site);
            self.timers.no_later_than(Timer::Adverts, changes);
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
        let passed_on = self.forwarding.pending.values().map(|(_, sent)| sent);
        let unanswered = self.queue.unanswered.values().chain(passed_on);
        let crossed: Vec<_> =
            unanswered.filter(|sent| sent.provider == from && sent.appointment.is_none()).cloned().collect();
        crossed.iter().for_each(|proposal| self.subtract_from_advert(proposal));
        self.queue.worth_offering = true;
        self.adverts.stale |= !self.reaches.told.is_empty();
        Ok(())
    }

    pub(super) fn subtract_from_advert(&mut self, proposal: &Proposal) {
        let (site, host) = (proposal.provider, proposal.host());
        let (Some((_, advert)), Some(peer)) =
            (self.adverts.heard.get_mut(&site), self.peers.known.get(&site))
        else {
            return;
        };
        let (card, vacancies) = if site == host {
            let capped = advert.capped.iter_mut().filter(|(vo, _)| *vo == proposal.vo);
            capped.for_each(|(_, left)| *left = *left - proposal.shape.total());
            (Some(&*peer.about.card), Some(&mut advert.pools))
        } else {
            let reach = peer.about.reach.iter().find(|reach| reach.host() == Some(host));
            let beyond = advert.beyond.iter_mut().find(|(other, _)| *other == host);
            (reach.map(|reach| &reach.card), beyond.map(|(_, pools)| pools))
        };
        if let Some(pool) = card.iter().flat_map(|card| &card.pools).find(|pool| pool.name == proposal.pool)
            && let Some(vacancy) = vacancies.into_iter().flatten().find(|vacancy| vacancy.pool == pool.name)
        {
            intertie_policy::subtract(vacancy, pool, proposal.shape, proposal.duration);
        }
    }
}
