//! What becomes of a contract in each state if neither its consumer nor the backend says anything.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Ending, Outcome, Span, Time};

use super::ending::give_up_results;
use super::launch::stop;
use super::passages::passage_ends;
use super::{Launched, Provided, Provider};
use crate::base::{Base, retained_until};
use crate::context::Context;
use crate::ids::ContractId;
use crate::records::Entry;
use crate::timers::{Retry, Timer};

/// How long the backend has to answer once it is told to stop an overdue job.
const LAST_CHANCE: Span = Span::minutes(5);

impl Provider {
    fn deadline(&self, base: &Base, id: ContractId) -> Time {
        let Entry { contract, slot, .. } = base.contracts.entry(id);
        let proposal = &contract.proposal;
        match &self.contracts[&id].state {
            Provided::AwaitingPermit if is_planted(Bug::NoDeadline) => Time::NEVER,
            Provided::Granted | Provided::Reserving | Provided::Staging | Provided::AwaitingPermit => {
                proposal.permit_by
            }
            Provided::Queued if !proposal.is_reservation() => proposal.start_by + Span(1),
            // A reservation has deadlines of its own, and a doubted contract waits for its other sites.
            Provided::Queued | Provided::Open(_) | Provided::Doubted => Time::NEVER,
            Provided::Launched(job) => {
                job.overdue_since.map_or(base.surely_over(proposal), |since| since + LAST_CHANCE)
            }
            Provided::Forwarded(_) => passage_ends(base, contract),
            Provided::Ended { .. } => slot.as_ref().and(retained_until(contract)).unwrap_or(Time::NEVER),
        }
    }

    /// When the backend is to be told that the job's notice is over.
    fn preempt_at(&self, base: &Base, id: ContractId) -> Time {
        match self.contracts[&id].state {
            Provided::Launched(job) if !job.is_preempted => {
                base.contracts.entry(id).reclaim_at.unwrap_or(Time::NEVER)
            }
            _ => Time::NEVER,
        }
    }

    /// Sets the contract's timer for whatever is next due.
    pub(crate) fn watch(&self, base: &mut Base, id: ContractId) {
        let next = if base.contracts.entry(id).is_live() {
            self.deadline(base, id).min(self.preempt_at(base, id)).min(self.contracts[&id].retry.at)
        } else {
            Time::NEVER
        };
        base.cx.timers.set(Timer::Provided(id), next);
    }

    /// Says everything about the contract again, as on a new link.
    pub(crate) fn resume(&mut self, cx: &mut Context, id: ContractId) {
        self.edit(id).retry = Retry::at(cx.now);
        cx.wake(Timer::Provided(id));
    }

    pub(crate) fn review(&mut self, base: &mut Base, id: ContractId) {
        if !base.contracts.get(id).is_some_and(Entry::is_live) || base.is_frozen(id) {
            return;
        }
        if self.deadline(base, id) <= base.cx.now {
            self.on_deadline(base, id);
        } else if self.preempt_at(base, id) <= base.cx.now
            && let Provided::Launched(job) = &mut self.edit(id).state
        {
            job.is_preempted = true;
            stop(base, id);
        } else if self.contracts[&id].retry.at <= base.cx.now {
            self.report(base, id);
        }
        self.watch(base, id);
    }

    fn on_deadline(&mut self, base: &mut Base, id: ContractId) {
        match &mut self.edit(id).state {
            Provided::Granted | Provided::Reserving | Provided::Staging | Provided::AwaitingPermit => {
                self.close_unstarted(base, id, "no permit came in time")
            }
            Provided::Queued => {
                self.close_unstarted(base, id, "its nodes were not free within its start window")
            }
            Provided::Launched(Launched { overdue_since: overdue @ None, .. }) => {
                *overdue = Some(base.cx.now);
                stop(base, id);
            }
            Provided::Launched(_) => {
                self.close(base, id, Outcome::bare(Ending::Lost, base.cx.now, "the job could not be ended"))
            }
            Provided::Forwarded(_) => self.free_passage(base, &base.contracts.proposal(id).clone()),
            Provided::Ended { .. } => give_up_results(base, id),
            Provided::Open(_) | Provided::Doubted => unreachable!("neither has a deadline"),
        }
    }
}
