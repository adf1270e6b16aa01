//! Room on the disk as a resource. A job's inputs and the room that it books are counted before it is granted or
//! started, and stay promised to it until it ends.

use std::collections::BTreeMap;

use intertie_protocol::{Blob, Contract, Hash, Proposal, Refusal, SiteId, Size, Span};

use super::{Request, Site};

/// A fetch that lacks room says so again well within this time.
const STALLED_FOR: Span = Span::seconds(5);

/// The bytes that may still be filled, as the driver last saw them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    /// By the archives of guests' inputs.
    pub inputs: u64,
    /// By the working folders of guests, and by those of the site's own jobs.
    pub guests: u64,
    pub home: u64,
}

impl Room {
    pub const ENDLESS: Self = Self { inputs: u64::MAX, guests: u64::MAX, home: u64::MAX };
}

/// What open contracts may yet write. A booking counts in full until its job ends, since only the job's node knows
/// how much of it is filled.
#[derive(Default)]
pub(super) struct Promised {
    each: BTreeMap<Hash, u64>,
    sum: u128,
    /// What guests have booked.
    lent: BTreeMap<Hash, u64>,
}

impl Promised {
    pub(super) fn count(&mut self, me: SiteId, contract: &Contract) {
        let (id, proposal) = (contract.id(), &contract.proposal);
        if contract.receipt.is_some() || proposal.host() != me {
            self.set(id, None);
            self.lent.remove(&id);
        } else if !self.each.contains_key(&id) {
            let bytes = needed(proposal.work.and_then(|work| work.inputs), proposal.disk);
            self.set(id, Some(bytes).filter(|bytes| *bytes > 0));
            self.lent.extend(proposal.disk.filter(|_| contract.consumer() != me).map(|bytes| (id, bytes)));
        }
    }

    /// A job that has started has its inputs unpacked, and they show in the disk's own figure.
    pub(super) fn note_start(&mut self, contract: &Contract) {
        if self.each.contains_key(&contract.id()) {
            self.set(contract.id(), Some(contract.proposal.disk.unwrap_or(0)));
        }
    }

    fn set(&mut self, id: Hash, bytes: Option<u64>) {
        self.sum -= u128::from(self.each.remove(&id).unwrap_or(0));
        self.sum += u128::from(bytes.unwrap_or(0));
        self.each.extend(bytes.map(|bytes| (id, bytes)));
    }

    fn left_of(&self, room: u64) -> u64 {
        u128::from(room).saturating_sub(self.sum) as u64
    }

    pub(super) fn is_empty(&self) -> bool {
        self.each.is_empty()
    }
}

pub(super) fn needed(inputs: Option<Blob>, disk: Option<u64>) -> u64 {
    inputs.map_or(0, |inputs| inputs.size).saturating_add(disk.unwrap_or(0))
}

fn check_fit(needed: u64, left: u64) -> Result<(), Refusal> {
    if needed <= left {
        return Ok(());
    }
    let [needed, left] = [needed, left].map(Size::roughly);
    Err(Refusal::later(
        "site.disk",
        format!("the job needs {needed} of its disk, which has room for {left}"),
        None,
    ))
}

pub(super) fn check_disk_limit(disk: Option<u64>, most: u64) -> Result<(), Refusal> {
    let Some(disk) = disk.filter(|disk| *disk > most) else { return Ok(()) };
    let [disk, most] = [disk, most].map(Size::roughly);
    Err(Refusal::never("files.disk", format!("the job asks for {disk} of disk, and one job may book {most}")))
}

impl Site {
    /// For a guest, whose inputs are fetched as an archive of `fetched` bytes and then unpacked.
    pub(super) fn check_room_for_guest(&self, proposal: &Proposal, fetched: u64) -> Result<(), Refusal> {
        let Some(work) = proposal.work.filter(|_| proposal.onward.is_empty()) else { return Ok(()) };
        check_disk_limit(proposal.disk, self.policy.disk_limit)?;
        if self.room.guests == 0 {
            return Err(Refusal::later(
                "site.disk",
                "what is free of its disk is kept for its own jobs",
                None,
            ));
        }
        if let Some(disk) = proposal.disk {
            check_fit(
                disk,
                self.tallies
                    .promised
                    .lent
                    .values()
                    .fold(self.policy.disk_limit, |left, one| left.saturating_sub(*one)),
            )?;
        }
        check_fit(fetched, self.room.inputs)?;
        // A stream of guests must not keep the room from a job of the site's own that waits for it.
        let awaited = self.queue.short_of_room.values().find(|bytes| **bytes <= self.room.home);
        let room = self.room.guests.min(self.room.home - awaited.unwrap_or(&0));
        match needed(work.inputs, proposal.disk).saturating_add(fetched) {
            0 => Ok(()),
            needed => check_fit(needed, self.tallies.promised.left_of(room)),
        }
    }

    /// Whether a job of the site's own could start here now.
    pub(super) fn check_room_at_home(&self, request: &Request) -> Result<(), Refusal> {
        match needed(request.inputs, request.disk) {
            ..=Size::SMALL_FILE => Ok(()),
            needed => check_fit(needed, self.tallies.promised.left_of(self.room.home)),
        }
    }

    /// The results of a contract cannot be fetched for lack of room.
    pub(super) fn on_stalled(&mut self, id: Hash, why: String) {
        if self.ledger.get(id).is_some() {
            self.ledger.annotate(id).stalled = Some((self.now, why));
            self.give_up_if_stalled(id);
        }
    }

    pub(super) fn why_stalled(&self, id: Hash) -> Option<&str> {
        let (since, why) = self.ledger.get(id)?.stalled.as_ref()?;
        (self.now < *since + STALLED_FOR).then_some(why)
    }

    /// A job that is cancelled still brings its files home, unless they find no room.
    pub(super) fn give_up_if_stalled(&mut self, id: Hash) {
        let job = self.ledger.get(id).and_then(|live| self.jobs.get(&live.entry.contract.proposal.job));
        if let Some(why) = self.why_stalled(id).filter(|_| job.is_some_and(|job| job.cancelled)) {
            self.countersign(id, Err(format!("its results were given up, since {why}")));
        }
    }
}
