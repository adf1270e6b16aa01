//! Bundles at their host, which runs the members one after another, and what their home reads of that.

use intertie_core::{Arrival, Event};
use intertie_protocol::{Bundle, Ending, Hash, JobId, Outcome, Proposal, Span, Time};

use super::{Fact, Observer, Program, World};

/// After a crash, the members that would have started within this time count as claimed.
const CLAIMED_AHEAD: Span = Span::seconds(1);

/// What a bundle does if nothing cuts it short. The times are those of the world.
pub(super) struct Journal {
    /// The members that start within the slice, each with its start, its end and its ending.
    turns: Vec<(JobId, Time, Time, Ending)>,
    /// When the host hands back the others.
    closes: Time,
    /// Each member's outcome, once the bundle is over.
    outcomes: Vec<Outcome>,
    members: usize,
}

impl Journal {
    /// Starts no member after this time, and says when the last one will have ended.
    pub(super) fn close(&mut self, now: Time) -> Time {
        self.closes = self.closes.min(now);
        self.turns.retain(|(_, start, ..)| *start <= now);
        self.turns.last().map_or(now, |(_, _, end, _)| now.max(*end))
    }
}

impl<O: Observer> World<O> {
    /// Starts a bundle, and says when it will be over.
    pub(super) fn begin_bundle(&mut self, proposal: &Proposal, program: Program, bundle: &Bundle) -> Time {
        let value = |values: &[String], name| {
            values[bundle.variables.iter().position(|one| one == name).expect("it is set")].clone()
        };
        let (mut at, closes, mut turns) = (self.now, self.now + bundle.slice, Vec::new());
        for member in &bundle.members {
            if at > closes {
                break;
            }
            let own = program.for_task(&value(&member.values, "SLURM_ARRAY_TASK_ID"));
            let ending =
                if own.runs_for <= bundle.limit { Ending::Exited(own.status) } else { Ending::TimedOut };
            let (id, end) = (
                value(&member.values, "INTERTIE_JOB").parse().expect("it is an id"),
                at + own.runs_for.min(bundle.limit),
            );
            turns.push((id, at, end, ending));
            at = end;
        }
        self.journals.insert(
            (proposal.job, proposal.attempt),
            Journal { turns, closes, outcomes: vec![], members: bundle.members.len() },
        );
        at
    }

    /// Writes down what has become of each member, if the job that has just ended is a bundle. Says whether it is.
    pub(super) fn end_bundle(&mut self, site: usize, proposal: &Proposal, ending: Ending) -> bool {
        let (now, skew) = (self.now, self.nodes[site].plan.skew);
        let Some(journal) = self.journals.get_mut(&(proposal.job, proposal.attempt)) else { return false };
        let bare = |ending| Outcome::bare(ending, now + skew, "");
        for &(id, start, end, own) in &journal.turns {
            let outcome = if start <= now {
                let (end, ending) = if end <= now { (end, own) } else { (now, ending) };
                self.observer.see(now, site, Fact::Ran(id, start..end, ending));
                Outcome { started: Some(start + skew), ended: end + skew, ..bare(ending) }
            } else if ending == Ending::Lost && start <= now + CLAIMED_AHEAD {
                bare(Ending::Lost)
            } else {
                break;
            };
            journal.outcomes.push(outcome);
        }
        journal.outcomes.resize(journal.members, bare(Ending::NotStarted));
        true
    }

    fn journal_of(&self, site: usize, contract: Hash) -> Option<&Journal> {
        let proposal = self.site(site)?.entry(contract)?.contract.proposal;
        self.journals.get(&(proposal.job, proposal.attempt))
    }

    /// What home finds in the files of a contract.
    pub(super) fn files_found(&self, site: usize, contract: Hash) -> Arrival {
        let outcomes = self.journal_of(site, contract).into_iter().flat_map(|journal| &journal.outcomes);
        Arrival {
            members: outcomes.map(|outcome| (outcome.clone(), Ok(Arrival::default()))).collect(),
            ..Arrival::default()
        }
    }

    pub(super) fn peek(&mut self, site: usize, contract: Hash, from: usize) {
        let is_readable = from == site || self.network.carries(site, from);
        let closed =
            self.journal_of(site, contract).filter(|journal| is_readable && journal.closes < self.now);
        if let Some(kept) = closed.map(|journal| journal.turns.len()) {
            self.observer.see(self.now, site, Fact::Peeked(contract));
            self.event(site, Event::HandedBack(contract, kept));
        }
    }
}
