//! How a host's past conduct counts. A host that loses jobs or does not start them is given one job at a time, with ever
//! longer pauses, until a job runs there.

use intertie_protocol::{Contract, Ending, Refusal, RuleName, SiteId, Time, Wish};

use super::Accounts;
use crate::context::Context;
use crate::records::{Entry, Request};
use crate::timers::Timer;

impl Accounts {
    /// Records a strike against a host that was given the permit for a home job and has made nothing of it.
    pub(crate) fn suspect(&mut self, cx: &mut Context, contract: &Contract) {
        let host = contract.proposal.host();
        let Some(permit) = contract.permit.as_ref().filter(|_| host != self.me) else { return };
        let suspicion = self.suspects.entry(host).or_default();
        suspicion.strike(permit.issued, cx.now);
        cx.timers.no_later_than(Timer::Offers, suspicion.until.max(cx.now));
    }

    /// Notes that the host is given a job. If the host is under suspicion, this job is its only trial for now.
    pub(crate) fn note_permit(&mut self, host: SiteId, now: Time) {
        if let Some(suspicion) = self.suspects.get_mut(&host) {
            suspicion.probe(now);
        }
    }

    /// Judges the host by a home job's receipt. However the job itself has fared, a site that ran it has done its part.
    pub(crate) fn judge_host(&mut self, cx: &mut Context, Entry { contract, wish, .. }: &Entry) {
        let (Some(permit), Some(receipt)) = (&contract.permit, &contract.receipt) else { return };
        match receipt.outcome.ending {
            // A reservation, or a job within a reservation, may end through its holder's own doing, so the host is not
            // blamed.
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

    /// Returns when the host is next given a job, if this site is avoiding it because of its past conduct.
    pub(crate) fn backed_off_until(&self, host: SiteId, now: Time) -> Option<Time> {
        self.suspects.get(&host).map(|suspicion| suspicion.until).filter(|until| *until > now)
    }

    /// Refuses a host that this site is avoiding because of its past conduct, unless the user has named the site to run at.
    pub(crate) fn check_host(&self, request: &Request, host: SiteId, now: Time) -> Result<(), Refusal> {
        let Some(until) = self.backed_off_until(host, now).filter(|_| request.at.is_none()) else {
            return Ok(());
        };
        let reason =
            "it has lost jobs or not started them, and gets one at a time, ever more rarely, until one runs";
        Err(Refusal::later(RuleName::SiteBackedOff, reason, Some(until)))
    }
}
