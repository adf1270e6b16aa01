//! Contracts for a set start: reservations, the parts of a split job, and whatever goes into a reservation.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{
    Amount, Document, Grade, Hash, Invalid, Keyring, Leg, Name, Proposal, Rates, Refusal, Shape, Signed,
    SiteId, Span, Time,
};

/// Makes a proposal one for `not_before` exactly. Its booking never moves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Appointment {
    /// The reservation whose nodes it takes, by its first contract at the host.
    pub within: Option<Hash>,
    /// Where that reservation is another site's.
    pub sublease: Option<Signed<Sublease>>,
    pub amends: Option<Amendment>,
    pub profile: Option<Name>,
    pub charges: Charges,
}

impl Appointment {
    /// How much later than `not_before` it may still start.
    pub const LEEWAY: Span = Span::seconds(30);
    /// Reservations within reservations.
    pub const DEEPEST: usize = 8;
}

/// What a profile costs besides the agreement's rates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charges {
    /// Once, in millionths of a credit.
    pub fee: u64,
    pub rates: Rates,
}

/// Makes a reservation's contract the successor of another, which ends when this one has its permit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amendment {
    pub first: Hash,
    pub last: Hash,
    pub longer_by: Span,
}

/// A holder's leave for another site to book a part of its reservation. It holds nothing by itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sublease {
    pub to: SiteId,
    pub within: Hash,
    /// The sites from the signer to the owner, without the signer.
    pub onward: Vec<SiteId>,
    pub pool: Name,
    pub shape: Shape,
    pub start: Time,
    pub duration: Span,
    pub nonce: u64,
}

impl Document for Sublease {
    const TAG: &'static str = "intertie/sublease/1";
}

/// One part of a split job, as all its parts are told.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fellow {
    pub site: Name,
    /// As in its [`crate::Grant`].
    pub hosts: String,
    pub shape: Shape,
}

impl Fellow {
    pub const MOST: usize = 64;
    /// In bytes.
    pub const LONGEST_HOSTS: usize = 4096;
}

pub(crate) fn check_hosts(hosts: &str) -> Result<(), Invalid> {
    let plain = hosts.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:,".contains(&byte));
    require(
        plain && hosts.len() <= Fellow::LONGEST_HOSTS,
        "a list of hosts is not plain, or exceeds 4096 bytes",
    )
}

/// What a site could book for one duration, by its start. A hint, which binds nobody.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    /// Each holds for the starts until the next.
    pub rooms: Vec<Room>,
    pub charges: Charges,
    /// The speed that a job would get.
    pub pace: u32,
    /// Why the proposal that was asked about would be refused for lack of room.
    pub obstacle: Option<Refusal>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Room {
    pub from: Time,
    /// Over all nodes together.
    pub most: Amount,
    /// So many nodes that each have so much free.
    pub nodes: Vec<Shape>,
}

impl Quote {
    pub const MOST_ROOMS: usize = 256;
    pub const MOST_KINDS: usize = 8;

    pub fn check(&self) -> Result<(), Invalid> {
        let small = self.rooms.iter().all(|room| room.nodes.len() <= Self::MOST_KINDS);
        require(small && self.rooms.len() <= Self::MOST_ROOMS, "a quote is too large")?;
        require(self.rooms.is_sorted_by_key(|room| room.from), "a quote's times are out of order")
    }
}

impl Proposal {
    pub fn is_reservation(&self) -> bool {
        self.work.is_none()
    }

    pub fn within(&self) -> Option<Hash> {
        self.appointment.as_ref()?.within
    }

    pub fn sublease(&self) -> Option<&Signed<Sublease>> {
        self.appointment.as_ref()?.sublease.as_ref()
    }

    pub fn amends(&self) -> Option<Amendment> {
        self.appointment.as_ref()?.amends
    }

    pub fn profile(&self) -> Option<&Name> {
        self.appointment.as_ref()?.profile.as_ref()
    }

    pub fn charges(&self) -> Charges {
        self.appointment.as_ref().map(|appointment| appointment.charges).unwrap_or_default()
    }

    /// Whether its consumer already pays its provider for these nodes, by a reservation.
    pub fn is_prepaid(&self) -> bool {
        self.within().is_some() && self.sublease().is_none_or(|sublease| sublease.signer() != self.provider)
    }

    /// What it counts for in prices, budgets, quotas and limits.
    pub fn billed(&self) -> Amount {
        if self.is_prepaid() { Amount::ZERO } else { self.shape.total() }
    }

    /// Its duration, less what the contract that it amends had.
    pub fn added(&self) -> Span {
        self.amends().map_or(self.duration, |amendment| amendment.longer_by)
    }

    /// Every site of its chain, once: home first, the host last.
    pub fn route(&self) -> Vec<SiteId> {
        let mut sites = [&self.path[..], &[self.provider], &self.onward].concat();
        sites.dedup();
        sites
    }

    pub(crate) fn check_appointment(&self) -> Result<(), Invalid> {
        let Some(appointment) = &self.appointment else {
            return require(!self.is_reservation(), "a reservation has no set start");
        };
        let Appointment { within, sublease, amends, profile, charges } = &**appointment;
        require(self.grade == Grade::Firm && !self.preemptible, "a set start is firm, and not preemptible")?;
        let last = self.not_before + Appointment::LEEWAY;
        let last = if self.is_reservation() { last.max(self.permit_by) } else { last };
        require(self.start_by <= last, "a set start has too wide a window")?;
        let is_plain = sublease.is_none() && amends.is_none() && profile.is_none();
        require(is_plain || self.is_reservation(), "only a reservation is sublet, amended or has a profile")?;
        require(sublease.is_none() || within.is_some(), "a sublease names no reservation")?;
        require(within.is_none() || profile.is_none(), "a part of a reservation has no profile of its own")?;
        let is_direct = within.is_none() && self.hops() == 1;
        require(amends.is_none() || is_direct, "a sublet or forwarded reservation is not amended")?;
        require(profile.is_some() || *charges == Charges::default(), "only a profile has charges")?;
        require(!self.is_prepaid() || self.rates == Rates::default(), "a reservation's nodes are paid twice")
    }

    /// Whether it may have a part of `whole`, a contract at the same host.
    pub fn verify_within(&self, whole: &Signed<Proposal>, keys: &Keyring) -> Result<(), Invalid> {
        let is_named =
            whole.is_reservation() && whole.onward.is_empty() && self.within() == Some(whole.tenancy());
        require(is_named && self.pool == whole.pool, "it names another reservation")?;
        let mut route = whole.route();
        if let Some(sublease) = self.sublease() {
            keys.verify(sublease, route[0])?;
            let Sublease { to, within, shape, start, duration, .. } = **sublease;
            let is_given = (Some(within), shape, start, duration)
                == (self.within(), self.shape, self.not_before, self.duration);
            require(is_given, "it differs from its sublease")?;
            route.insert(0, to);
        }
        require(self.route() == route, "the reservation is another site's")?;
        let is_smaller = self.shape.nodes <= whole.shape.nodes && self.shape.each.within(whole.shape.each);
        require(is_smaller, "it is larger than its reservation")?;
        let is_during = whole.not_before <= self.not_before
            && self.not_before + self.duration <= whole.not_before + whole.duration;
        require(is_during, "it is not within the time of its reservation")
    }
}

impl Signed<Proposal> {
    /// What a reservation's contracts have in common: the id of the first.
    pub fn tenancy(&self) -> Hash {
        self.amends().map_or(self.id(), |amendment| amendment.first)
    }

    /// `wholes` lead from the reservation that it is within to one that is within none.
    pub(crate) fn verify_wholes(&self, wholes: &[Leg], keys: &Keyring) -> Result<(), Invalid> {
        require(wholes.len() <= Appointment::DEEPEST, "reservations lie more than 8 deep")?;
        let outermost = wholes.iter().try_fold(self, |part, Leg { proposal, grant }| {
            keys.verify(proposal, proposal.consumer())?;
            keys.verify(grant, proposal.provider)?;
            require(grant.contract == proposal.id(), "the grant is for another proposal")?;
            part.verify_within(proposal, keys).map(|()| proposal)
        })?;
        require(outermost.within().is_none(), "the chain of reservations does not reach their owner")
    }
}
