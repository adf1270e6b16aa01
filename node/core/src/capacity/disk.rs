//! Room on the disk as a resource.
//!
//! A job's inputs and the room that it books are counted before it is granted or started, and stay promised to it until it
//! ends. The files that are kept for each partner are counted too, so that no partner can take all.

use std::collections::BTreeMap;

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{
    Blob, Contract, Hash, InputTree, JobId, Proposal, Refusal, RuleName, SiteId, Size, Time,
};

use super::{Capacity, Holder};
use crate::config::SiteConfig;
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::ContractId;
use crate::interface::DiskRoom;
use crate::records::{Entry, Job, Request};

pub(super) struct Disk {
    is_low: bool,
    room: DiskRoom,
    promised: Promised,
    kept: Kept,
    /// The home jobs that could have started but for room on the disk, with the bytes that each needs.
    awaited: BTreeMap<JobId, u64>,
}

impl Disk {
    pub(super) fn new() -> Self {
        let (promised, kept, awaited) = Default::default();
        Self { is_low: false, room: DiskRoom::ENDLESS, promised, kept, awaited }
    }
}

/// What open contracts may yet write. A booking counts in full until its job ends, since only the job's node knows how much
/// of it is filled.
#[derive(Default)]
struct Promised {
    each: BTreeMap<ContractId, u64>,
    sum: u128,
    /// The bytes of disk that each guest has booked.
    lent: BTreeMap<ContractId, u64>,
}

impl Promised {
    fn count(&mut self, me: SiteId, contract: &Contract) {
        let (id, proposal) = (contract.id(), &contract.proposal);
        if contract.receipt.is_some() || proposal.host() != me {
            self.set(id, None);
            self.lent.remove(&id);
        } else if !self.each.contains_key(&id) {
            let bytes = needed_under(proposal);
            self.set(id, Some(bytes).filter(|bytes| *bytes > 0));
            self.lent.extend(proposal.disk.filter(|_| contract.consumer() != me).map(|bytes| (id, bytes)));
        }
    }

    fn set(&mut self, id: ContractId, bytes: Option<u64>) {
        self.sum -= u128::from(self.each.remove(&id).unwrap_or(0));
        self.sum += u128::from(bytes.unwrap_or(0));
        self.each.extend(bytes.map(|bytes| (id, bytes)));
    }

    fn left_of(&self, room: u64) -> u64 {
        if is_planted(Bug::RoomForgotten) { room } else { u128::from(room).saturating_sub(self.sum) as u64 }
    }
}

/// The inputs of guests, and their results until those are collected.
#[derive(Default)]
struct Kept {
    files: BTreeMap<ContractId, Vec<Blob>>,
    /// How many contracts use each file of each partner. Inputs that contracts share are stored once.
    uses: BTreeMap<(SiteId, Hash, u64), u32>,
    bytes: BTreeMap<SiteId, u128>,
}

impl Kept {
    fn count(&mut self, me: SiteId, entry: &Entry) {
        let (contract, consumer) = (&entry.contract, entry.contract.consumer());
        let kept: Vec<_> = match &contract.receipt {
            _ if consumer == me || contract.proposal.host() != me => return,
            _ if entry.is_purged() => vec![],
            Some(receipt) => receipt.outcome.files().map(|(_, blob)| blob).collect(),
            None => contract.proposal.luggage().collect(),
        };
        let bytes = self.bytes.entry(consumer).or_default();
        for blob in &kept {
            let uses = self.uses.entry((consumer, blob.hash, blob.size)).or_default();
            *bytes += if *uses == 0 { blob.size.into() } else { 0 };
            *uses += 1;
        }
        for blob in self.files.remove(&contract.id()).unwrap_or_default() {
            if let Some((key, uses @ 2..)) = self.uses.remove_entry(&(consumer, blob.hash, blob.size)) {
                self.uses.insert(key, uses - 1);
            } else {
                *bytes -= u128::from(blob.size);
            }
        }
        if !kept.is_empty() {
            self.files.insert(contract.id(), kept);
        }
    }
}

/// What a job's own folder takes. A tree that it may share counts too, since its node may have to copy that.
fn needed(inputs: Option<Blob>, tree: Option<InputTree>, disk: Option<u64>) -> u64 {
    let copied = inputs.into_iter().chain(tree.map(|inputs| inputs.tree));
    copied.map(|blob| blob.size).chain(disk).fold(0, u64::saturating_add)
}

fn needed_under(proposal: &Proposal) -> u64 {
    needed(proposal.work.and_then(|work| work.inputs), proposal.input_tree, proposal.disk)
}

fn needed_for(request: &Request) -> u64 {
    needed(request.inputs, request.input_tree, request.disk)
}

fn check_fit(needed: u64, left: u64) -> Result<(), Refusal> {
    if needed <= left {
        return Ok(());
    }
    let [needed, left] = [needed, left].map(Size::roughly);
    Err(Refusal::later(
        RuleName::SiteDisk,
        format!("the job needs {needed} of its disk, which has room for {left}"),
        None,
    ))
}

pub(crate) fn check_disk_limit(disk: Option<u64>, most: u64) -> Result<(), Refusal> {
    let Some(disk) = disk.filter(|disk| *disk > most) else { return Ok(()) };
    let [disk, most] = [disk, most].map(Size::roughly);
    Err(Refusal::never(
        RuleName::FilesDisk,
        format!("the job asks for {disk} of disk, and one job may book {most}"),
    ))
}

impl Capacity {
    pub(crate) fn on_disk_low(&mut self, cx: &mut Context, is_low: bool) {
        if std::mem::replace(&mut self.disk.is_low, is_low) != is_low {
            cx.note(Fact::ServiceChanged);
        }
    }

    pub(crate) fn on_disk_room(&mut self, room: DiskRoom) {
        self.disk.room = room;
    }

    pub(crate) fn check_disk(&self) -> Result<(), Refusal> {
        let reason = "its disk is nearly full, so it takes nothing new until its admin has made room";
        if self.disk.is_low { Err(Refusal::later(RuleName::SiteDisk, reason, None)) } else { Ok(()) }
    }

    /// Counts what the site keeps and has promised for a contract now, in place of what it counted before.
    pub(crate) fn count_files(&mut self, me: SiteId, entry: &Entry) {
        self.disk.promised.count(me, &entry.contract);
        self.disk.kept.count(me, entry);
    }

    /// Stops counting a started job's inputs as promised. They have been unpacked, so the disk's own figure now includes
    /// them.
    pub(crate) fn note_unpacked(&mut self, contract: &Contract) {
        if self.disk.promised.each.contains_key(&contract.id()) {
            self.disk.promised.set(contract.id(), Some(contract.proposal.disk.unwrap_or(0)));
        }
    }

    /// Checks that the disk has room for a guest's files, and that they keep its partner within the limit on stored bytes.
    pub(crate) fn check_files(&self, config: &SiteConfig, proposal: &Proposal) -> Result<(), Refusal> {
        let (consumer, most, kept) = (proposal.consumer(), config.limits.partner_files, &self.disk.kept);
        if !proposal.onward.is_empty() {
            return Ok(());
        }
        let is_new = |blob: &Blob| !kept.uses.contains_key(&(consumer, blob.hash, blob.size));
        let fetched = proposal.luggage().filter(is_new).fold(0, |sum, blob| blob.size.saturating_add(sum));
        if kept.bytes.get(&consumer).copied().unwrap_or(0) + u128::from(fetched) <= most.into() {
            return proposal.work.map_or(Ok(()), |_| self.check_room_for_guest(config, proposal, fetched));
        }
        let reason = format!("the site keeps at most {} of files for one partner's jobs", Size(most));
        Err(if fetched > most {
            Refusal::never(RuleName::FilesPartner, reason)
        } else {
            Refusal::later(RuleName::FilesPartner, reason, None)
        })
    }

    /// Checks that the disk has room for a guest. Its trees and the archive of its inputs are `fetched`. Its inputs are then
    /// copied into its own folder, so they count twice.
    fn check_room_for_guest(
        &self,
        config: &SiteConfig,
        proposal: &Proposal,
        fetched: u64,
    ) -> Result<(), Refusal> {
        let (Disk { room, promised, awaited, .. }, disk) = (&self.disk, proposal.disk);
        check_disk_limit(disk, config.disk_limit)?;
        if room.guests == 0 {
            return Err(Refusal::later(
                RuleName::SiteDisk,
                "what is free of its disk is kept for its own jobs",
                None,
            ));
        }
        if let Some(disk) = disk {
            check_fit(
                disk,
                promised.lent.values().fold(config.disk_limit, |left, one| left.saturating_sub(*one)),
            )?;
        }
        check_fit(fetched, room.inputs)?;
        // A stream of guests must not keep the room from a job of the site's own that waits for it.
        let awaited = awaited.values().find(|bytes| **bytes <= room.home);
        let room = room.guests.min(room.home - awaited.unwrap_or(&0));
        check_fit(needed_under(proposal).saturating_add(fetched), promised.left_of(room))
    }

    /// Whether the disk would let a job of the site's own start here now.
    pub(crate) fn check_room_at_home(&self, request: &Request) -> Result<(), Refusal> {
        match needed_for(request) {
            ..=Size::SMALL_FILE => Ok(()),
            needed => check_fit(needed, self.disk.promised.left_of(self.disk.room.home)),
        }
    }

    /// Keeps guests from the room that this job waits for.
    pub(crate) fn await_room(&mut self, job: &Job) {
        self.disk.awaited.insert(job.id, needed_for(&job.request));
    }

    pub(crate) fn stop_awaiting_room(&mut self, job: JobId) {
        self.disk.awaited.remove(&job);
    }

    /// Returns when a waiting job is planned to start at home. Returns `None` for a job that waits for room on the disk,
    /// since nobody can say when there will be room.
    pub(crate) fn place_at_home(&self, job: &Job) -> Option<Time> {
        self.planner.planned_start(Holder::of(job)).filter(|_| !self.disk.awaited.contains_key(&job.id))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.disk.kept.uses.is_empty() && self.disk.promised.each.is_empty() && self.planner.is_idle()
    }
}
