//! A reservation as the site that owns its nodes stores it.

use std::ops::Range;

use intertie_policy::{Claim, Schedule, Slot};
use intertie_protocol::{Ending, Hash, Name, Pool, Proposal, Signed, Span, Time};

use crate::config::Hooks;

/// A reservation on this site's nodes. From its start to its end it is a pool of its own. If it has a profile, a set-up
/// comes before that and a teardown after it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostedReservation {
    /// That of its first contract.
    pub id: Hash,
    /// Of the contract in force.
    pub proposal: Signed<Proposal>,
    /// Of an amendment that is granted, and lacks its permit.
    pub next: Option<Signed<Proposal>>,
    /// From its set-up on. Its end is `after` past that of its contract.
    pub slot: Slot,
    pub after: Span,
    /// How many reservations it lies within.
    pub depth: u8,
    pub stage: Stage,
    /// Since when the contract in force is charged.
    pub opened: Option<Time>,
    pub cluster: Option<Cluster>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It lacks its permit.
    Granted,
    Booked,
    SettingUp,
    /// It has its nodes, and waits for its start.
    Ready,
    Open,
    /// It waits for what is in it to end, and has had its nodes or not.
    Closing {
        ending: Ending,
        note: String,
        has_begun: bool,
    },
    /// Its contract has ended. The hooks have until then.
    TearingDown(Time),
    /// Its teardown has failed, for this reason.
    HeldBack(String),
    Over,
}

impl Stage {
    /// Whether it has its nodes.
    pub fn has_begun(&self) -> bool {
        !matches!(self, Self::Granted | Self::Booked | Self::Closing { has_begun: false, .. } | Self::Over)
    }

    /// Whether anything may go into it.
    pub(crate) fn is_confirmed(&self) -> bool {
        matches!(self, Self::Booked | Self::SettingUp | Self::Ready | Self::Open)
    }
}

impl HostedReservation {
    pub fn end(&self) -> Time {
        self.proposal.not_before + self.proposal.duration
    }

    /// Of its contracts, the one that needs more.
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

/// What a profile has come to for one reservation. It holds all that the teardown needs, whatever the config becomes.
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
