//! What the site knows of the network: it probes its partners one at a time, and shares what it forecasts.

use std::collections::BTreeMap;

use intertie_policy::{Forecaster, Prediction};
use intertie_protocol::{Card, Forecast, Message, SiteId, Span, Time};

use super::timers::Timer;
use super::{Dropped, Output, Site};

/// A transfer of less says more of the latency than of the bandwidth.
pub const SMALLEST_PROBE: u64 = 512 << 10;
const LARGEST_PROBE: u64 = 4 << 20;
/// After a link has come up, when it has said what it had to.
const FIRST_AFTER: Span = Span::seconds(15);
/// The first probes come sooner: this far apart, and then twice as far each time.
const FIRST_GAP: Span = Span::minutes(1);
const GIVE_UP: Span = Span::minutes(2);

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

/// A quarter of a day's budget can be spent at once, and the rest comes in evenly.
#[derive(Default)]
struct Purse {
    spent: u64,
    at: Time,
}

impl Purse {
    /// Spends, or says when it could.
    fn spend(&mut self, bytes: u64, budget: u64, now: Time) -> Result<(), Time> {
        let (most, daily) = (budget / 4, u128::from(budget - budget / 4));
        let day = u128::from(Span::days(1).0);
        let spent =
            u128::from(self.spent).saturating_sub(u128::from((now - self.at).0) * daily / day) as u64 + bytes;
        match spent.checked_sub(most) {
            _ if bytes > most => Err(Time::NEVER),
            Some(lacking @ 1..) => Err(now + Span((u128::from(lacking) * day / daily) as u64 + 1)),
            _ => {
                (self.spent, self.at) = (spent, now);
                Ok(())
            }
        }
    }
}

#[derive(Default)]
struct Link {
    bandwidth: Forecaster,
    round_trip: Forecaster,
    due: Time,
    probes: u32,
    /// The bandwidth that partners were last told.
    told: u64,
}

#[derive(Default)]
pub(super) struct Links {
    own: BTreeMap<SiteId, Link>,
    /// What each partner has told of its own.
    heard: BTreeMap<SiteId, BTreeMap<SiteId, Forecast>>,
    /// The site that is being probed, and until when.
    probing: Option<(SiteId, Time)>,
    fetched: Purse,
    served: Purse,
}

/// One way of one link.
pub struct LinkState {
    pub from: SiteId,
    /// The site that has measured it.
    pub to: SiteId,
    pub forecast: Forecast,
    /// Where that is this site.
    pub prediction: Option<Prediction>,
}

impl Site {
    fn forecasts(&self) -> Vec<Forecast> {
        let value = |series: &Forecaster| series.predict().map(|prediction| prediction.value);
        let of = |(site, link): (&SiteId, &Link)| Forecast {
            site: *site,
            bandwidth: value(&link.bandwidth),
            round_trip: value(&link.round_trip),
        };
        self.links.own.iter().take(Card::MOST_PARTNERS).map(of).collect()
    }

    pub fn links(&self) -> Vec<LinkState> {
        let own = self
            .forecasts()
            .into_iter()
            .map(|forecast| (self.me, forecast, self.links.own[&forecast.site].bandwidth.predict()));
        let heard =
            self.links.heard.iter().flat_map(|(to, all)| all.values().map(|forecast| (*to, *forecast, None)));
        own.chain(heard)
            .map(|(to, forecast, prediction)| LinkState { from: forecast.site, to, forecast, prediction })
            .collect()
    }

    /// Bytes a second, as measured that way or else the other. A link that nobody has measured is as fast as is assumed,
    /// and no faster than either end's link to this site, since a slow site is mostly slow to all.
    pub(super) fn bandwidth(&self, from: SiteId, to: SiteId) -> u64 {
        let measured = |from: SiteId, to: SiteId| match to == self.me {
            true => Some(self.links.own.get(&from)?.bandwidth.predict()?.value),
            false => self.links.heard.get(&to)?.get(&from)?.bandwidth,
        };
        let guessed = || {
            [from, to]
                .into_iter()
                .filter_map(|end| measured(end, self.me))
                .fold(self.policy.transfer_rate, u64::min)
        };
        measured(from, to).or_else(|| measured(to, from)).unwrap_or_else(guessed).max(1)
    }

    /// For a partner whose link is up.
    pub(super) fn watch_link(&mut self, site: SiteId) {
        let due = self.now + FIRST_AFTER;
        let link = self.links.own.entry(site).or_insert_with(|| Link { due, ..Link::default() });
        self.timers.no_later_than(Timer::Probe, link.due.max(due));
    }

    pub(super) fn send_forecasts(&mut self, site: SiteId) {
        if self.links.own.values().any(|link| link.told > 0) {
            self.send(site, Message::Forecasts(self.forecasts()));
        }
    }

    pub(super) fn on_forecasts(&mut self, from: SiteId, forecasts: Vec<Forecast>) -> Result<(), Dropped> {
        if forecasts.len() > Card::MOST_PARTNERS {
            return Err(Dropped::Oversized("too many links"));
        }
        self.links
            .heard
            .insert(from, forecasts.into_iter().map(|forecast| (forecast.site, forecast)).collect());
        Ok(())
    }

    pub(super) fn note_round_trip(&mut self, site: SiteId, micros: u64) {
        if self.is_partner(site) {
            self.watch_link(site);
            self.links.own.entry(site).or_default().round_trip.add(micros);
        }
    }

    /// A transfer counts as a probe does, and saves the next one.
    pub(super) fn on_timed(&mut self, site: SiteId, bandwidth: Option<u64>, is_probe: bool) {
        if is_probe && self.links.probing.take_if(|(probed, _)| *probed == site).is_some() {
            self.timers.set(Timer::Probe, self.now);
        }
        let Some(link) = self.links.own.get_mut(&site) else { return };
        let gap = (FIRST_GAP * (1 << link.probes.min(20))).min(self.policy.probing.every);
        (link.probes, link.due) = (link.probes + 1, self.now + gap);
        let Some(bandwidth) = bandwidth else {
            // The partner may only have been serving another.
            link.due = self.now + Span(gap.0 / 12);
            return;
        };
        link.bandwidth.add(bandwidth);
        let forecast = link.bandwidth.predict().map_or(0, |prediction| prediction.value);
        if forecast.abs_diff(link.told) > link.told / 10 {
            link.told = forecast;
            self.timers.no_later_than(Timer::Forecasts, self.now + Span(200));
        }
    }

    /// Makes every link due. The budget still holds.
    pub fn probe_links(&mut self, now: Time) {
        self.set_time(now);
        self.connected_partners()
            .into_iter()
            .for_each(|site| self.links.own.entry(site).or_default().due = Time(0));
        self.timers.set(Timer::Probe, self.now);
    }

    /// Whether a probe that [`Self::probe_links`] has asked for is yet to end.
    pub fn is_probing(&self) -> bool {
        self.links.probing.is_some() || self.timers.is_due(Timer::Probe, self.now)
    }

    pub(super) fn review_links(&mut self) {
        if let Some((site, until)) = self.links.probing {
            return if until > self.now {
                self.timers.set(Timer::Probe, until)
            } else {
                self.on_timed(site, None, true)
            };
        }
        let is_open = |site: SiteId| {
            self.peers.is_connected(site) && self.peers.active_with(site, self.now).next().is_some()
        };
        let next = self.links.own.iter().filter(|(site, _)| is_open(**site)).min_by_key(|(_, link)| link.due);
        let Some((&site, link)) = next else { return };
        // Half a second's worth.
        let bytes =
            link.bandwidth.predict().map_or(0, |one| one.value / 2).clamp(SMALLEST_PROBE, LARGEST_PROBE);
        let (budget, bytes) =
            (self.policy.probing.budget, bytes.min(self.policy.probing.budget / 4).max(SMALLEST_PROBE));
        match if link.due > self.now {
            Err(link.due)
        } else {
            self.links.fetched.spend(bytes, budget, self.now)
        } {
            Err(later) => self.timers.set(Timer::Probe, later),
            Ok(()) => {
                self.links.probing = Some((site, self.now + GIVE_UP));
                self.timers.set(Timer::Probe, self.now + GIVE_UP);
                self.emit(Output::Probe(site, bytes));
            }
        }
    }

    /// How many bytes a partner's probe gets.
    pub fn serve_probe(&mut self, now: Time, site: SiteId, bytes: u64) -> Option<u64> {
        self.set_time(now);
        self.peers.active_with(site, self.now).next()?;
        let budget = self.policy.probing.budget;
        let bytes = bytes.min(LARGEST_PROBE).min(budget / 4).max(SMALLEST_PROBE);
        self.links.served.spend(bytes, budget, self.now).ok().map(|()| bytes)
    }
}
