//! How a host's past conduct counts. A site that swallows jobs gets one at a time, ever more rarely, until one runs.

use intertie_protocol::{Contract, Ending, Refusal, RuleName, SiteId, Time, Wish};

use super::Accounts;
use crate::context::Context;
use crate::records::{Entry, Request};
use crate::timers::Timer;

impl Accounts {
    /// Counts against the host of a home job that it has taken the permit and made nothing of it.
    pub(crate) fn suspect(&mut self, cx: &mut Context, contract: &Contract) {
        let host = contract.proposal.host();
        let Some(permit) = contract.permit.as_ref().filter(|_| host != self.me) else { return };
        let suspicion = self.suspects.entry(host).or_default();
        suspicion.strike(permit.issued, cx.now);
        cx.timers.no_later_than(Timer::Offers, suspicion.until.max(cx.now));
    }

    /// Notes that the host is given a job. If it is suspected, that is its one trial for now.
    pub(crate) fn note_permit(&mut self, host: SiteId, now: Time) {
        if let Some(suspicion) = self.suspects.get_mut(&host) {
            suspicion.probe(now);
        }
    }

    /// Judges the host by a home job's receipt. However the job itself has fared, a site that ran it has done its part.
    pub(crate) fn judge_host(&mut self, cx: &mut Context, Entry { contract, wish, .. }: &Entry) {
        let (Some(permit), Some(receipt)) = (&contract.permit, &contract.receipt) else { return };
        match receipt.outcome.ending {
            // The holder's own doings end these too.
            _ if contract.proposal.is_reservation() || contract.proposal.within().is_some() => {}
            Ending::NotStarted if receipt.outcome.refusal().is_some() => {}
            Ending::Lost => self.suspect(cx, contract),
            Ending::NotStarted | Ending::Cancelled if *wish == Wish::Run => self.suspect(cx, contract),
            Ending::NotStarted | Ending::Cancelled | Ending::Preempted => {}
            _ => {
                if self.suspects.get(&permit.site).is_some_and(|suspicion| suspicion.is_news(permit.issued)) {
                    self.suspects.remove(&permit.site);
                }
            }
        }
    }

    /// Gives every host a fresh start, as a reload of the config does.
    pub(crate) fn forgive_all(&mut self) {
        self.suspects.clear();
    }

    /// When a site that is being left alone is next tried.
    pub(crate) fn backed_off_until(&self, host: SiteId, now: Time) -> Option<Time> {
        self.suspects.get(&host).map(|suspicion| suspicion.until).filter(|until| *until > now)
    }

    /// Refuses a host that is being left alone. A user who names the site still gets it.
    pub(crate) fn check_host(&self, request: &Request, host: SiteId, now: Time) -> Result<(), Refusal> {
        let Some(until) = self.backed_off_until(host, now).filter(|_| request.at.is_none()) else {
            return Ok(());
        };
        let reason =
            "it has lost jobs or not started them, and gets one at a time, ever more rarely, until one runs";
        Err(Refusal::later(RuleName::SiteBackedOff, reason, Some(until)))
    }
}
