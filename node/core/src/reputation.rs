//! How other sites' past conduct counts: lenders get room first, and a site that swallows jobs is left alone.

use std::collections::{BTreeMap, VecDeque};

use intertie_policy::{Suspicion, favour, head_start, room_after, subtract};
use intertie_protocol::{
    Amount, Contract, Ending, Proposal, Refusal, Shape, SiteId, Span, Time, Vacancy, Wish,
};

use super::timers::Timer;
use super::{Entry, Request, Site};

#[derive(Default)]
pub(super) struct Reputation {
    /// What jobs have just given back: when, in which pool, and how much.
    freed: VecDeque<(Time, usize, Amount)>,
    pub(super) suspects: BTreeMap<SiteId, Suspicion>,
}

impl Site {
    fn favour_of(&self, site: SiteId) -> u8 {
        self.accounts.all.get(&site).map_or(0, |account| favour(account.borrowed.cpu_ms, account.lent.cpu_ms))
    }

    pub(super) fn note_freed(&mut self, pool: usize, amount: Amount) {
        let freed = &mut self.reputation.freed;
        while freed.pop_front_if(|(at, ..)| *at + head_start(usize::MAX) <= self.now).is_some() {}
        if self.policy.federation.favour_lenders && self.adverts.seekers(self.now).nth(1).is_some() {
            self.reputation.freed.push_back((self.now, pool, amount));
        }
    }

    /// Takes out of a partner's view of a pool what has just come free, while partners with more favour wait for
    /// room. Returns when that next changes.
    pub(super) fn withhold(&self, site: SiteId, pool: usize, vacancy: &mut Vacancy) -> Time {
        if self.reputation.freed.is_empty() {
            return Time::NEVER;
        }
        let own = self.favour_of(site);
        let wait =
            head_start(self.adverts.seekers(self.now).filter(|other| self.favour_of(*other) > own).count());
        let kept = self.reputation.freed.iter().filter(|(at, of, _)| *of == pool && *at + wait > self.now);
        let each = kept.clone().fold(Amount::ZERO, |sum, (.., amount)| sum + *amount);
        subtract(vacancy, &self.policy.pools[pool], Shape { nodes: 1, each }, Span::ZERO);
        kept.map(|(at, ..)| *at + wait).min().unwrap_or(Time::NEVER)
    }

    /// For a proposal to start now, which may have crossed the advert or ignored it.
    pub(super) fn check_favours(
        &self,
        site: SiteId,
        proposal: &Proposal,
        pool: usize,
    ) -> Result<(), Refusal> {
        let vacancy = Some(pool)
            .filter(|_| !self.reputation.freed.is_empty())
            .and_then(|pool| self.vacancy(site, pool));
        let Some(mut vacancy) = vacancy else { return Ok(()) };
        let fits = |vacancy: &Vacancy| {
            room_after(
                vacancy,
                &self.policy.pools[pool],
                proposal.shape,
                proposal.duration,
                proposal.end_by(),
            )
            .is_some()
        };
        let (fitted, until) = (fits(&vacancy), self.withhold(site, pool, &mut vacancy));
        if !fitted || fits(&vacancy) {
            return Ok(());
        }
        let reason = "room that has just come free goes first to partners that have lent more";
        Err(Refusal::later("site.favours", reason, Some(until)))
    }

    /// For a home job's contract, whose host has taken the permit and made nothing of it.
    pub(super) fn suspect(&mut self, contract: &Contract) {
        let host = contract.proposal.host();
        let Some(permit) = contract.permit.as_ref().filter(|_| host != self.me) else { return };
        let suspicion = self.reputation.suspects.entry(host).or_default();
        suspicion.strike(permit.issued, self.now);
        self.timers.no_later_than(Timer::Offers, suspicion.until.max(self.now));
    }

    /// For a home job's receipt. However the job itself has fared, a site that ran it has done its part.
    pub(super) fn judge_host(&mut self, Entry { contract, wish, .. }: &Entry) {
        let (Some(permit), Some(receipt)) = (&contract.permit, &contract.receipt) else { return };
        match receipt.outcome.ending {
            // The holder's own doings end these too.
            _ if contract.proposal.is_reservation() || contract.proposal.within().is_some() => {}
            Ending::NotStarted if receipt.outcome.refusal().is_some() => {}
            Ending::Lost => self.suspect(contract),
            Ending::NotStarted | Ending::Cancelled if *wish == Wish::Run => self.suspect(contract),
            Ending::NotStarted | Ending::Cancelled | Ending::Preempted => {}
            _ => {
                let suspects = &mut self.reputation.suspects;
                if suspects.get(&permit.site).is_some_and(|suspicion| suspicion.is_news(permit.issued)) {
                    suspects.remove(&permit.site);
                }
            }
        }
    }

    /// When a site that is being left alone is next tried.
    pub fn backed_off_until(&self, host: SiteId) -> Option<Time> {
        self.reputation.suspects.get(&host).map(|suspicion| suspicion.until).filter(|until| *until > self.now)
    }

    /// A user who names the site still gets it.
    pub(super) fn backed_off(&self, request: &Request, host: SiteId) -> Option<Refusal> {
        let reason =
            "it has lost jobs or not started them, and gets one at a time, ever more rarely, until one runs";
        let until = self.backed_off_until(host).filter(|_| request.at.is_none());
        until.map(|until| Refusal::later("site.backed-off", reason, Some(until)))
    }
}
