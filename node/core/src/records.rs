//! What a site stores. The store has its own copies of these types for each format.
//!
//! Records are plain data. Each kind has one machine that owns it, and the others read it through that machine.

mod array;
mod coallocation;
mod dependency;
mod entry;
mod job;
mod request;
mod reservation;

use std::collections::BTreeSet;
use std::ops::Range;

use intertie_protocol::{
    About, Card, Certificate, Charter, Contract, Features, Hash, Invitation, JobId, Listing, Name, Paper,
    Plea, Release, Signed, SiteId, Span, Sublease, Tally, Time, Totals, VoId, codec,
};
use serde::{Deserialize, Serialize};

pub use self::array::{
    Array, ArraySpec, Bundled, Grouping, Lines, TaskCounts, TaskPlace, is_bundle, task_id,
};
pub(crate) use self::array::{Mark, bundle_id, marked, possible_arrays, with_line};
pub use self::coallocation::{Coallocation, CoallocationSpec, Reserve, SubJob};
pub use self::dependency::{Condition, Dependency};
pub use self::entry::Entry;
pub use self::job::{Attempt, Job, JobState, Role};
pub use self::request::{After, Binding, Delivery, Origin, Personal, Request, SlurmId};
pub(crate) use self::reservation::pool_of;
pub use self::reservation::{Assigned, Cluster, HostedReservation, Stage};

/// One item in the store. A later record with the same kind and key replaces the earlier record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "nearly all records are of the large kinds")]
pub enum Record {
    /// The site's own card.
    Card(Signed<Card>),
    Peer(Peer),
    Paper(Paper),
    Invitation(Issued),
    Job(Job),
    Entry(Entry),
    /// The newest charter of a VO.
    Charter(Signed<Charter>),
    /// A version of a charter that a contract names.
    Edition(Signed<Charter>),
    /// The key of a VO that this site keeps.
    Secret(VoId, [u8; 32]),
    /// The release that a home site had last sent when this site, as the VO's keeper, signed a new version of the charter.
    Release(Signed<Release>),
    Spent(Spent),
    /// A member's card. `None` means that the site is no longer a member.
    Listing(SiteId, Option<Listing>),
    /// A certificate that is stored on its own, as for a site that is known only from a chain of contracts.
    Certificate(Signed<Certificate>),
    Account(PartnerBalance),
    Drains(Vec<Drain>),
    /// The id of an offer that a standing rule has made or accepted.
    ByRule(Hash),
    Reservation(HostedReservation),
    Recovery(Recovery),
    Archived(Archived),
    /// What a partner has last said of its features.
    Features(Features),
    /// The key that decrypts the names of the people in a VO that this site vouches for.
    PeopleKey(VoId, [u8; 32]),
    Lines(Lines),
    Saving(Saving),
    WriteOff(WriteOff),
    Subleased(Subleased),
    Stance(Stance),
    /// A manager's request for resources, with its id. `None` means that it has lapsed.
    Plea(Hash, Option<Plea>),
    /// How many of an array's tasks have had their run in the bundle under this contract. It outlasts the archiving of both.
    TasksRun(Hash, u32),
}

impl Record {
    pub const EDITION: u8 = b'h';
    pub const LISTING: u8 = b'm';
    pub const TASKS_RUN: u8 = b'T';

    /// Returns a letter for the record's kind, and the record's key among the records of that kind.
    pub fn key(&self) -> (u8, [u8; 32]) {
        match self {
            Self::Card(card) => (b's', card.signer().0),
            Self::Peer(peer) => (b'p', peer.about.card.signer().0),
            Self::Features(features) => (b'f', features.card.signer().0),
            Self::Paper(paper) => (b'a', paper.id().0),
            Self::Listing(site, _) => (Self::LISTING, site.0),
            Self::Certificate(certificate) => (b't', certificate.id().0),
            Self::Account(account) => (b'b', account.partner.0),
            Self::ByRule(offer) => (b'r', offer.0),
            Self::Drains(_) => (b'd', [0; 32]),
            Self::Recovery(_) => (b'w', [0; 32]),
            Self::Archived(archived) => (b'x', archived.partner.0),
            Self::Invitation(issued) => (b'i', issued.invitation.id().0),
            Self::Charter(charter) => (b'v', charter.vo().0),
            Self::Edition(charter) => (Self::EDITION, charter.id().0),
            Self::Secret(vo, _) => (b'k', vo.0),
            Self::PeopleKey(vo, _) => (b'y', vo.0),
            Self::Release(release) => (b'e', Hash::of(&codec::encode(&(release.vo, release.signer()))).0),
            Self::Spent(spent) => (b'u', Hash::of(&codec::encode(&(spent.vo, &spent.group, spent.hour))).0),
            Self::Saving(saving) => (Saving::KIND, Hash::of(&codec::encode(&(saving.hour, saving.opened))).0),
            Self::WriteOff(write_off) => (b'W', write_off.partner.0),
            Self::Subleased(subleased) => (b'S', subleased.sublease.id().0),
            Self::Stance(stance) => (b'V', stance.vo.0),
            Self::Plea(id, _) => (b'P', id.0),
            Self::TasksRun(contract, _) => (Self::TASKS_RUN, contract.0),
            Self::Reservation(reservation) => (b'n', reservation.id.0),
            Self::Job(job) if job.request.reserve().is_some() => (Job::RESERVATION, job.id.0),
            Self::Job(job) if job.of_array().is_some() => (Job::OF_ARRAY, job.id.0),
            Self::Job(job) => (Job::KIND, job.id.0),
            Self::Lines(lines) => (Lines::KIND, Lines::key(lines.array, lines.first).0),
            Self::Entry(entry) => (Entry::KIND, entry.contract.id().0),
        }
    }

    /// Whether [`Site::open`](crate::Site::open) needs this record.
    pub fn is_live(&self) -> bool {
        match self {
            Self::Job(job) => job.needs_care(),
            Self::Entry(entry) => entry.is_live(),
            Self::Reservation(reservation) => reservation.stage != Stage::Over,
            Self::Edition(_)
            | Self::Lines(_)
            | Self::Listing(_, None)
            | Self::Plea(_, None)
            | Self::TasksRun(..)
            | Self::Saving(_) => false,
            Self::WriteOff(write_off) => write_off.contracts.is_some(),
            Self::Subleased(subleased) => !subleased.is_over,
            Self::Spent(spent) => spent.time != Tally::ZERO,
            _ => true,
        }
    }
}

/// The time that a group was charged for the permits of one hour, less refunds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spent {
    pub vo: VoId,
    pub group: String,
    pub hour: Time,
    pub time: Tally,
}

/// Where this site stands with a VO, beside what its charter says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stance {
    pub vo: VoId,
    /// As the VO's heir, the site has not reported to the keeper later than this.
    pub promised: Time,
    /// Whether its admin has stopped vouching for the VO.
    pub has_left: bool,
    /// The sites that the VO's charter once named as homes of its jobs, each with the time at which it was dropped.
    pub former_homes: Vec<(SiteId, Time)>,
}

/// A site with which this site has exchanged a paper.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub certificates: Vec<Signed<Certificate>>,
    pub about: About,
}

impl Peer {
    pub(crate) fn listing(&self) -> Option<Listing> {
        let card = self.about.card.clone();
        let certificate = self.certificates.iter().find(|one| one.serial == card.key_serial())?.clone();
        Some(Listing { certificate, card })
    }
}

/// An invitation that this site made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Issued {
    pub invitation: Signed<Invitation>,
    pub used_by: Option<SiteId>,
}

impl Issued {
    /// An invitation that has been revoked counts as used by a site with this id, which no key has.
    pub(crate) const NOBODY: SiteId = SiteId([0; 32]);
}

/// What this site and one partner have lent each other.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartnerBalance {
    pub partner: SiteId,
    /// The totals of the settled contracts that this site has provided, and of the settled contracts that it has consumed.
    pub lent: Totals,
    pub borrowed: Totals,
    /// What guests have drawn from each agreement's budget in its latest period, paired with the agreement's series.
    pub drawn: Vec<(Hash, Drawn)>,
    /// The contract that was settled last.
    pub last: Option<Hash>,
}

/// What guests have drawn from a budget. All of a job's time is drawn with the grant, and the receipt gives back the time
/// that was not used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drawn {
    pub since: Time,
    pub cpu_ms: u64,
    pub gpu_ms: u64,
}

/// A summary of the archived contracts with one site, which may be this site itself. It covers all the contracts that were
/// granted before the time `before`.
///
/// A ledger file holds this as JSON, so its fields and the fields of `Totals` must keep their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Archived {
    pub partner: SiteId,
    pub before: Time,
    /// The latest permit deadline among the archived contracts. None of their proposals could be granted after this time.
    pub lapsed: Time,
    pub lent: Totals,
    pub borrowed: Totals,
}

impl Archived {
    pub fn add(&mut self, contract: &Contract) {
        let totals = if contract.consumer() == self.partner { &mut self.lent } else { &mut self.borrowed };
        *totals = totals.plus(Totals::of(contract));
        self.lapsed = self.lapsed.max(contract.proposal.permit_by);
    }
}

/// An admin's order that nothing new is granted or planned at the site or in a pool. What has a contract goes on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Drain {
    /// The pool that is drained. `None` drains the whole site, which then passes no jobs on either.
    pub pool: Option<Name>,
    /// Whether only guests are kept out, so that home jobs still start.
    pub guests_only: bool,
    /// The time of planned maintenance, into which no new work may run. Without it, the drain lasts until it is lifted.
    pub window: Option<Range<Time>>,
}

/// The waiting that partners have spared the home jobs which started there in one hour.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Saving {
    pub hour: Time,
    /// When the site was opened. Each run of the daemon writes records of its own, and so never has to read one.
    pub opened: Time,
    /// The jobs that had a planned start at home, and the sum of how much later that was.
    pub jobs: u64,
    pub saved: Span,
    /// The jobs that were too far back in the queue to have a planned start.
    pub unplanned: u64,
    /// The jobs that no pool at home could have run.
    pub impossible: u64,
}

impl Saving {
    pub const KIND: u8 = b'q';
}

/// An admin's word that a partner is gone for good. It holds until that partner connects again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WriteOff {
    pub partner: SiteId,
    pub since: Time,
    /// The contracts that are no longer waited for. `None` means that the partner has come back.
    pub contracts: Option<Vec<Hash>>,
    /// What this site's receipts among them charge, in millionths of a credit.
    pub cost: u64,
}

impl WriteOff {
    /// The most contracts that one record can list.
    pub const MOST: usize = 30_000;
}

/// A sublease that this site has signed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subleased {
    pub sublease: Signed<Sublease>,
    /// The reservation that it is a part of.
    pub reservation: JobId,
    pub is_revoked: bool,
    /// Whether its time has passed, so that the site may forget it.
    pub is_over: bool,
}

/// How far the site has caught up with its partners. It is stored from the site's first restore or revocation on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    /// Whether the live records have yet to be marked as doubted. The next start-up does that.
    pub is_due: bool,
    pub since: Time,
    /// The partners whose ledgers have been taken in since this recovery began.
    pub heard: BTreeSet<SiteId>,
    /// The serial number of the newest revoked key that a recovery has been begun for.
    pub revoked: u32,
    /// The addresses to dial while no partner has been heard.
    pub addresses: Vec<String>,
}
