//! What the site knows of the network. It probes a link when a decision has needed its bandwidth, one link at a time, and
//! shares what it forecasts.

mod needs;

use std::collections::BTreeMap;

use intertie_policy::{Forecaster, Prediction};
use intertie_protocol::{Card, Forecast, Message, SiteId, Span, Time};

use self::needs::{AFTER_FAILURE, Needs};
use crate::agreements::Agreements;
use crate::context::Context;
use crate::interface::{Dropped, Output};
use crate::timers::Timer;

/// The fewest bytes in a probe. A smaller transfer says more about the latency than about the bandwidth.
pub const SMALLEST_PROBE: u64 = 512 << 10;
const LARGEST_PROBE: u64 = 4 << 20;

const GIVE_UP: Span = Span::minutes(2);

/// Keeps the bytes of probes within a daily budget. A quarter of the budget can be spent at once, and the rest becomes
/// available evenly over the day.
#[derive(Default)]
struct Purse {
    spent: u64,
    at: Time,
}

impl Purse {
    /// Spends `bytes` if the budget allows that now. Otherwise the error is the time at which it will.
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
    /// When the link was last timed, by a probe or by a transfer.
    timed: Option<Time>,
    /// How many probes in a row have failed, and when the last did.
    failures: (u32, Time),
    /// Since when a probe has been waiting for its turn.
    wanted: Option<Time>,
    /// The bandwidth that partners were last told for this link.
    told: u64,
}

#[derive(Default)]
pub(crate) struct Links {
    own: BTreeMap<SiteId, Link>,
    /// What each partner has told of its own links.
    heard: BTreeMap<SiteId, BTreeMap<SiteId, Forecast>>,
    /// The site that is being probed, and the time at which that probe is given up.
    probing: Option<(SiteId, Time)>,
    fetched: Purse,
    served: Purse,
    needs: Needs,
}

/// One direction of one link.
pub struct LinkState {
    pub from: SiteId,
    /// The receiving site, which has measured the link.
    pub to: SiteId,
    pub forecast: Forecast,
    /// The details of the bandwidth's forecast. They are known only if this site has measured the link itself.
    pub prediction: Option<Prediction>,
}

impl Links {
    fn forecasts(&self) -> Vec<Forecast> {
        let value = |series: &Forecaster| series.predict().map(|prediction| prediction.value);
        let of = |(site, link): (&SiteId, &Link)| Forecast {
            site: *site,
            bandwidth: value(&link.bandwidth),
            round_trip: value(&link.round_trip),
        };
        self.own.iter().take(Card::MOST_PARTNERS).map(of).collect()
    }

    pub(crate) fn all(&self, me: SiteId) -> Vec<LinkState> {
        let own = self.forecasts().into_iter().map(|one| (me, one, self.own[&one.site].bandwidth.predict()));
        let heard =
            self.heard.iter().flat_map(|(to, all)| all.values().map(|forecast| (*to, *forecast, None)));
        own.chain(heard)
            .map(|(to, forecast, prediction)| LinkState { from: forecast.site, to, forecast, prediction })
            .collect()
    }

    /// The bandwidth from one site to another, as the receiving site has measured it.
    fn measured(&self, me: SiteId, from: SiteId, to: SiteId) -> Option<u64> {
        match to == me {
            true => Some(self.own.get(&from)?.bandwidth.predict()?.value),
            false => self.heard.get(&to)?.get(&from)?.bandwidth,
        }
    }

    /// Returns the bandwidth from one site to another in bytes a second, as measured in that direction or else in the other.
    /// A link that nobody has measured is taken to be as fast as the config assumes, but no faster than either end's link to
    /// this site, since a slow site is usually slow for everyone.
    ///
    /// `bytes` is how much the caller would send that way. If that is much, the link is then measured for later decisions.
    pub(crate) fn bandwidth(&self, cx: &Context, from: SiteId, to: SiteId, bytes: u64) -> u64 {
        self.needs.note(cx, (from, to), bytes);
        let measured = |from, to| self.measured(cx.me, from, to);
        let guessed = || {
            [from, to]
                .into_iter()
                .filter_map(|end| measured(end, cx.me))
                .fold(cx.config.transfer_rate, u64::min)
        };
        measured(from, to).or_else(|| measured(to, from)).unwrap_or_else(guessed).max(1)
    }

    /// Has a partner's link probed, unless it has been timed lately. A failed probe costs its bytes too, so the pause
    /// doubles with each failure.
    fn probe_if_stale(&mut self, cx: &mut Context, agreements: &Agreements, site: SiteId) {
        if !agreements.is_active_with(site, cx.now) {
            return;
        }
        let link = self.own.entry(site).or_default();
        let (every, (failures, last)) = (cx.config.probing.every, link.failures);
        let pause = (AFTER_FAILURE * ((1 << failures.min(20)) / 2)).min(every);
        if link.timed.is_none_or(|timed| timed + every <= cx.now) && last + pause <= cx.now {
            link.wanted.get_or_insert(cx.now);
            cx.wake(Timer::Probe);
        }
    }

    /// Goes on with a probe that has waited for the partner's link to come back.
    pub(crate) fn resume(&self, cx: &mut Context, site: SiteId) {
        if self.own.get(&site).is_some_and(|link| link.wanted.is_some()) {
            cx.wake(Timer::Probe);
        }
    }

    pub(crate) fn send_forecasts(&self, cx: &mut Context, site: SiteId) {
        if self.own.values().any(|link| link.told > 0) {
            cx.send(site, Message::Forecasts(self.forecasts()));
        }
    }

    pub(crate) fn on_forecasts(&mut self, from: SiteId, forecasts: Vec<Forecast>) -> Result<(), Dropped> {
        if forecasts.len() > Card::MOST_PARTNERS {
            return Err(Dropped::Oversized("too many links"));
        }
        self.heard.insert(from, forecasts.into_iter().map(|forecast| (forecast.site, forecast)).collect());
        Ok(())
    }

    pub(crate) fn on_round_trip(&mut self, partner: SiteId, micros: u64) {
        self.own.entry(partner).or_default().round_trip.add(micros);
    }

    pub(crate) fn on_probed(&mut self, cx: &mut Context, site: SiteId, bandwidth: Option<u64>) {
        if self.probing.take_if(|(probed, _)| *probed == site).is_some() {
            cx.wake(Timer::Probe);
        }
        if bandwidth.is_none() {
            self.needs.note_failure(cx, site);
        }
        self.on_timed(cx, site, bandwidth);
    }

    /// Takes in the speed of a probe or a file transfer. A transfer makes a probe needless for as long as a probe does.
    pub(crate) fn on_timed(&mut self, cx: &mut Context, site: SiteId, bandwidth: Option<u64>) {
        let Some(link) = self.own.get_mut(&site) else { return };
        link.wanted = None;
        let Some(bandwidth) = bandwidth else { return link.failures = (link.failures.0 + 1, cx.now) };
        (link.timed, link.failures) = (Some(cx.now), Default::default());
        link.bandwidth.add(bandwidth);
        let forecast = link.bandwidth.predict().map_or(0, |prediction| prediction.value);
        if forecast.abs_diff(link.told) > link.told / 10 {
            link.told = forecast;
            cx.timers.no_later_than(Timer::Forecasts, cx.now + Span(200));
        }
    }

    /// Makes every link due for a probe. The budget still holds.
    pub(crate) fn probe_all(&mut self, cx: &mut Context, agreements: &Agreements) {
        for site in agreements.connected_partners(cx) {
            self.own.entry(site).or_default().wanted = Some(cx.now);
        }
        cx.wake(Timer::Probe);
    }

    /// Whether a probe that [`Self::probe_all`] has asked for is yet to end.
    pub(crate) fn is_probing(&self, cx: &Context) -> bool {
        self.probing.is_some() || cx.timers.is_due(Timer::Probe, cx.now)
    }

    pub(crate) fn review(&mut self, cx: &mut Context, agreements: &Agreements) {
        match self.probing {
            Some((_, until)) if until > cx.now => return cx.timers.set(Timer::Probe, until),
            Some((site, _)) => return self.on_probed(cx, site, None),
            None => {}
        }
        let is_open = |site: SiteId| cx.is_connected(site) && agreements.is_active_with(site, cx.now);
        let waiting = self.own.iter().filter(|(site, link)| link.wanted.is_some() && is_open(**site));
        let Some((&site, link)) = waiting.min_by_key(|(_, link)| link.wanted) else { return };
        // A probe should take half a second.
        let budget = cx.config.probing.budget;
        let bytes = probe_size(link.bandwidth.predict().map_or(0, |one| one.value / 2), budget);
        match self.fetched.spend(bytes, budget, cx.now) {
            Err(later) => cx.timers.set(Timer::Probe, later),
            Ok(()) => {
                self.probing = Some((site, cx.now + GIVE_UP));
                cx.timers.set(Timer::Probe, cx.now + GIVE_UP);
                cx.emit(Output::Probe(site, bytes));
            }
        }
    }

    /// Returns how many bytes a partner's probe is served. Returns `None` if no agreement is in force or the budget is
    /// spent.
    pub(crate) fn serve_probe(
        &mut self,
        cx: &Context,
        agreements: &Agreements,
        site: SiteId,
        bytes: u64,
    ) -> Option<u64> {
        agreements.active_with(site, cx.now).next()?;
        let bytes = probe_size(bytes, cx.config.probing.budget);
        self.served.spend(bytes, cx.config.probing.budget, cx.now).ok().map(|()| bytes)
    }
}

fn probe_size(wanted: u64, budget: u64) -> u64 {
    wanted.min(LARGEST_PROBE).min(budget / 4).max(SMALLEST_PROBE)
}
