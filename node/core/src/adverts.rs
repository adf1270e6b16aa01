//! Telling partners what they could start here and beyond. Partners that have lent more hear of free room first.

use std::collections::{BTreeMap, BTreeSet};

use intertie_policy::{Cap, favour, head_start, limit_to, room_after, subtract};
use intertie_protocol::{
    Advert, Amount, Message, Proposal, Reach, Refusal, RuleName, Shape, SiteId, Span, Time, Vacancy, VoId,
};

use crate::base::Base;
use crate::timers::Timer;

/// The least time between two adverts, so that a burst of changes leads to a single advert.
const LEAST_GAP: Span = Span(10);
/// How often a site says again what a lost message would otherwise leave unsaid.
pub(crate) const REFRESH: Span = Span::minutes(5);
/// How long an advert stands. It outlasts one lost refresh.
const LASTS: Span = Span::minutes(11);
/// The most steps that an advert lists for all the pools beyond this site. It keeps an advert well below the largest
/// message.
const MOST_STEPS_BEYOND: usize = 8192;

#[derive(Default)]
pub(crate) struct Adverts {
    sent: BTreeMap<SiteId, Advert>,
    /// Whether anything has changed since the adverts in `sent` were last compared with the calendar.
    needs_review: bool,
    not_before: Time,
}

impl Adverts {
    pub(crate) fn review_soon(&mut self) {
        self.needs_review = true;
    }

    /// Makes sure that the site is sent an advert, even if nothing in it has changed.
    pub(crate) fn send_afresh(&mut self, site: SiteId) {
        self.sent.remove(&site);
        self.needs_review = true;
    }

    /// Sends each partner its advert if that has changed. `seeks` says whether home jobs wait for room at a site.
    pub(crate) fn send(&mut self, base: &mut Base, seeks: impl Fn(SiteId) -> bool) {
        if !self.needs_review {
            return;
        }
        if base.cx.now < self.not_before {
            return base.cx.timers.no_later_than(Timer::Adverts, self.not_before);
        }
        self.needs_review = false;
        for site in base.agreements.connected_partners(&base.cx) {
            let (advert, changes) = advert_for(base, site, seeks(site));
            base.cx.timers.no_later_than(Timer::Adverts, changes);
            if self.sent.get(&site) != Some(&advert) {
                self.not_before = base.cx.now + LEAST_GAP;
                self.sent.insert(site, advert.clone());
                base.cx.send(site, Message::Advert(advert));
            }
        }
    }
}

/// Returns the advert for a partner, and the time at which it will change even if nothing else happens.
fn advert_for(base: &Base, site: SiteId, seeking: bool) -> (Advert, Time) {
    let (mut pools, mut changes) = (Vec::new(), Time::NEVER);
    for index in 0..base.cx.config.pools.len() {
        if let Some(mut vacancy) = vacancy_for(base, site, index) {
            changes = changes.min(withhold(base, site, index, &mut vacancy));
            pools.push(vacancy);
        }
    }
    let covered: BTreeSet<_> =
        base.active_with(site).flat_map(|offer| &offer.lent_by(base.cx.me).vos).collect();
    let left = |vo: &VoId| Some((*vo, base.capacity.planner().calendar().left(Cap::Vo(*vo), base.cx.now)?));
    let capped = covered.into_iter().filter_map(left).collect();
    (Advert { lasts: LASTS, pools, capped, beyond: room_beyond(base, site), seeking }, changes)
}

/// What a partner's guests could start in a pool now.
fn vacancy_for(base: &Base, site: SiteId, index: usize) -> Option<Vacancy> {
    let pool = &base.cx.config.pools[index];
    base.capacity.check_serving(Some(&pool.name), true).ok()?;
    let caps: Vec<_> = base.active_with(site).map(|offer| base.agreements.cap_under(offer)).collect();
    let mut vacancy = base.capacity.planner().calendar().vacancy(index, pool, &caps, base.cx.now)?;
    // The room ends where maintenance begins, so partners send only jobs that are over by then.
    let maintenance = base.capacity.maintenance(Some(&pool.name), true).into_iter();
    if let Some(closes) =
        maintenance.filter(|closed| closed.end > base.cx.now).map(|closed| closed.start).min()
    {
        let earlier = vacancy.steps.partition_point(|step| step.until < closes);
        vacancy.steps.truncate(if closes <= base.cx.now { 0 } else { earlier + 1 });
        vacancy.steps.iter_mut().for_each(|step| step.until = step.until.min(closes));
    }
    let measured = base.capacity.survey().paces.get(&pool.name).filter(|_| !vacancy.steps.is_empty());
    Some(Vacancy { pace: measured.copied().unwrap_or(vacancy.pace), ..vacancy })
}

/// Returns the room at each host beyond this site that the partner has been told of, limited to what the partner's agreement
/// with this site has left.
fn room_beyond(base: &Base, site: SiteId) -> Vec<(SiteId, Vec<Vacancy>)> {
    let (told, now) = (base.routes.told(site), base.cx.now);
    if told.is_empty() || base.capacity.check_serving(None, true).is_err() {
        return vec![];
    }
    let offers = base.active_with(site).filter(|offer| offer.lent_by(base.cx.me).transit);
    let calendar = base.capacity.planner().calendar();
    let left = offers.map(|offer| calendar.left_until(base.agreements.cap_under(offer), now, Time::NEVER));
    let (left, mut steps) = (left.max().unwrap_or_default(), 0);
    let room_at = |reach: &Reach| {
        let host = reach.host()?;
        let pools = base.routes.vacancies((reach.via[0].0, host), now)?;
        steps += pools.iter().map(|pool| pool.steps.len() + 4).sum::<usize>();
        (steps <= MOST_STEPS_BEYOND).then(|| (host, pools.iter().map(|pool| limit_to(pool, left)).collect()))
    };
    told.iter().filter_map(room_at).collect()
}

/// Hides room that has just come free from a partner's view of a pool, while partners with more favour wait for room.
/// Returns the time at which some of that room is next shown again.
fn withhold(base: &Base, site: SiteId, pool: usize, vacancy: &mut Vacancy) -> Time {
    if base.capacity.freed().is_empty() {
        return Time::NEVER;
    }
    let favour_of = |site| {
        let (lent, borrowed) = base.accounts.cpu_ms(site);
        favour(borrowed, lent)
    };
    let (own, now) = (favour_of(site), base.cx.now);
    let wait = head_start(base.routes.seekers(now).filter(|other| favour_of(*other) > own).count());
    let kept = base.capacity.freed().iter().filter(|freed| freed.pool == pool && freed.at + wait > now);
    let each = kept.clone().fold(Amount::ZERO, |sum, freed| sum + freed.amount);
    subtract(vacancy, &base.cx.config.pools[pool], Shape { nodes: 1, each }, Span::ZERO);
    kept.map(|freed| freed.at + wait).min().unwrap_or(Time::NEVER)
}

/// Refuses a proposal to start now in room that is withheld from its sender. The proposal may have been sent before the
/// advert arrived, or may ignore the advert.
pub(crate) fn check_favours(base: &Base, proposal: &Proposal, pool: usize) -> Result<(), Refusal> {
    let site = proposal.consumer();
    if base.capacity.freed().is_empty() {
        return Ok(());
    }
    let Some(mut vacancy) = vacancy_for(base, site, pool) else { return Ok(()) };
    let fits = |vacancy: &Vacancy| {
        room_after(vacancy, &base.cx.config.pools[pool], proposal.shape, proposal.duration, proposal.end_by())
            .is_some()
    };
    let (fitted, until) = (fits(&vacancy), withhold(base, site, pool, &mut vacancy));
    if !fitted || fits(&vacancy) {
        return Ok(());
    }
    let reason = "room that has just come free goes first to partners that have lent more";
    Err(Refusal::later(RuleName::SiteFavours, reason, Some(until)))
}
