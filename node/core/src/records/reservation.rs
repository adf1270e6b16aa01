//! A reservation as the site that owns its nodes stores it.

use std::ops::Range;

use intertie_policy::{Claim, Schedule, Slot};
use intertie_protocol::{Ending, Hash, Name, Pool, Proposal, Signed, Span, Time};

use crate::config::Hooks;

/// A reservation on this site's nodes. From its start to its end it is a pool of its own. If it has a profile, a set-up
/// comes before that and a teardown after it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostedReservation {
    /// The id of the reservation's first contract. It stays the same through amendments.
    pub id: Hash,
    /// The proposal of the contract that is in force now.
    pub proposal: Signed<Proposal>,
    /// The proposal of an amendment that has been granted and still waits for its permit.
    pub next: Option<Signed<Proposal>>,
    /// The nodes and the time that were booked with the first grant, beginning with the set-up. The booking lasts for
    /// `after` beyond the end of the contract.
    pub slot: Slot,
    pub after: Span,
    /// How many other reservations this reservation lies within.
    pub depth: u8,
    pub stage: Stage,
    /// The time from which the contract in force is charged. It is `None` until the reservation opens.
    pub opened: Option<Time>,
    pub cluster: Option<Cluster>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The reservation is granted, and waits for its permit.
    Granted,
    Booked,
    SettingUp,
    /// The reservation has its nodes, and waits for its start.
    Ready,
    Open,
    /// The reservation waits for the jobs and sublets in it to end. `has_begun` says whether it had got its nodes.
    Closing {
        ending: Ending,
        note: String,
        has_begun: bool,
    },
    /// The reservation's contract has ended, and its teardown hooks have until this time to finish.
    TearingDown(Time),
    /// The teardown has failed for this reason, so the reservation keeps its nodes until an admin releases them.
    HeldBack(String),
    Over,
}

impl Stage {
    /// Whether the reservation has its nodes.
    pub fn has_begun(&self) -> bool {
        !matches!(self, Self::Granted | Self::Booked | Self::Closing { has_begun: false, .. } | Self::Over)
    }

    /// Whether the reservation has its permit and is not closing, so that jobs and sublets may go into it.
    pub(crate) fn is_confirmed(&self) -> bool {
        matches!(self, Self::Booked | Self::SettingUp | Self::Ready | Self::Open)
    }
}

impl HostedReservation {
    pub fn end(&self) -> Time {
        self.proposal.not_before + self.proposal.duration
    }

    /// Returns the proposal that needs the longer booking: a pending amendment if it lengthens the reservation, and
    /// otherwise the contract in force.
    pub(crate) fn widest(&self) -> &Signed<Proposal> {
        self.next.as_ref().filter(|next| next.duration > self.proposal.duration).unwrap_or(&self.proposal)
    }

    pub(crate) fn booking(&self) -> Slot {
        let end = match self.stage {
            Stage::TearingDown(until) => until,
            Stage::HeldBack(_) => self.slot.start + HELD_BACK_FOR,
            _ => self.widest().not_before + self.widest().duration + self.after,
        };
        Slot { end: end.max(self.slot.start), ..self.slot.clone() }
    }
}

/// The private cluster that a profile gives one reservation. It holds all that the teardown needs, even if the config
/// changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub profile: Name,
    pub hooks: Hooks,
    pub setup: Range<Time>,
    pub teardown: Span,
    pub assigned: Vec<Assigned>,
}

impl Cluster {
    pub(crate) fn schedule(&self, proposal: &Proposal) -> Schedule {
        let run = proposal.not_before..proposal.not_before + proposal.duration;
        Schedule { setup: self.setup.clone(), end: run.end + self.teardown, run }
    }
}

/// The units of one resource that a cluster has.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assigned {
    pub claim: Claim,
    pub values: Vec<String>,
    pub prefix: Option<u8>,
}

/// The nodes that a reservation has, as a pool.
pub(crate) fn pool_of(proposal: &Proposal) -> Pool {
    Pool::plain(proposal.pool.clone(), proposal.shape)
}

/// How long a reservation that is held back is booked for. It stands for "until the admin has seen to it".
const HELD_BACK_FOR: Span = Span::days(3650);
