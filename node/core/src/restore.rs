//! Whether the site's store may lack what it has done, and whom it has caught up with since.
//!
//! All that was live in such a store is *doubted*. A doubted job gets no new attempt, and a doubted contract starts nothing.
//! The contract is also *frozen* until its other sites have been heard: nothing is said or signed about it meanwhile.

use std::collections::BTreeSet;

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{Refusal, RuleName, SiteId, Time};

use crate::context::Context;
use crate::ids::ContractId;
use crate::peers::Peers;
use crate::records::{Entry, Grouping, Issued, JobState, Record, Recovery, Stage};

pub(crate) const RESTORED: &str = "its site was restored from an older state";

pub(crate) struct Restore {
    me: SiteId,
    recovery: Option<Recovery>,
}

impl Restore {
    /// Doubts the records if a restore is due, before anything else is made of them. The contracts in `current` and their
    /// jobs are known to be up to date.
    pub(crate) fn open(cx: &mut Context, records: &mut Vec<Record>, current: &BTreeSet<ContractId>) -> Self {
        let stored =
            records.iter().find_map(|one| if let Record::Recovery(all) = one { Some(all) } else { None });
        let mut restore = Self { me: cx.me, recovery: stored.cloned() };
        let (known, revoked) = (stored.cloned().unwrap_or_default(), cx.revoked());
        if known.is_due {
            let is_current = |record: &Record| match record {
                Record::Entry(entry) => current.contains(&entry.contract.id()),
                Record::Job(job) => {
                    job.current_attempt().is_some_and(|last| current.contains(&last.contract))
                }
                _ => false,
            };
            for record in records.iter_mut().filter(|record| !is_current(record)) {
                if doubt(record, cx.now) {
                    cx.write(record.clone());
                }
            }
            records.retain(Record::is_live);
        }
        if known.is_due || revoked > known.revoked {
            let recovery =
                Recovery { since: cx.now, revoked, addresses: known.addresses, ..Recovery::default() };
            restore.store(cx, recovery);
        }
        restore
    }

    fn store(&mut self, cx: &mut Context, recovery: Recovery) {
        cx.write(Record::Recovery(recovery.clone()));
        self.recovery = Some(recovery);
    }

    pub(crate) fn recovery(&self) -> Option<&Recovery> {
        self.recovery.as_ref()
    }

    /// Notes that all of the partner's ledger has been taken in.
    pub(crate) fn note_heard(&mut self, cx: &mut Context, site: SiteId) {
        if let Some(mut recovery) = self.recovery.clone() {
            recovery.heard.insert(site);
            self.store(cx, recovery);
        }
    }

    /// Notes that the store has lost something, so that the next start doubts it.
    pub(crate) fn note_rolled_back(&mut self, cx: &mut Context) {
        self.store(cx, Recovery { is_due: true, ..self.recovery.clone().unwrap_or_default() });
    }

    pub(crate) fn is_unheard(&self, site: SiteId) -> bool {
        site != self.me && self.recovery().is_some_and(|recovery| !recovery.heard.contains(&site))
    }

    pub(crate) fn check_heard(&self, peers: &Peers, site: SiteId) -> Result<(), Refusal> {
        let reason = || format!("{} is catching up with {}", peers.name_of(self.me), peers.name_of(site));
        if self.is_unheard(site) {
            Err(Refusal::later(RuleName::SiteRecovering, reason(), None))
        } else {
            Ok(())
        }
    }

    /// Whether a doubted contract must wait until a neighbour in its chain has been heard. At a site in between, both of a
    /// job's contracts wait for both neighbours.
    pub(crate) fn is_frozen(&self, entry: &Entry) -> bool {
        let is_unheard = |route: Vec<SiteId>| {
            route
                .windows(2)
                .filter(|pair| pair.contains(&self.me))
                .flatten()
                .any(|site| self.is_unheard(*site))
        };
        entry.is_doubted && entry.is_live() && is_unheard(entry.contract.proposal.route())
    }
}

/// Marks a record that may be out of date, and says whether that has changed it.
fn doubt(record: &mut Record, now: Time) -> bool {
    match record {
        Record::Entry(entry) => entry.is_doubted = true,
        Record::Job(job) => {
            job.is_doubted = true;
            // The job may have run here, or have been cancelled, and no partner would know.
            if let Grouping::Array(array) = &mut job.grouping {
                // The array itself ends once its tasks that are placed have ended.
                array.rest.get_or_insert((JobState::Lost(now), format!("{RESTORED}; it may have run")));
            } else if job.state == JobState::Waiting && !is_planted(Bug::BackupTrusted) {
                (job.state, job.note) = (JobState::Lost(now), format!("{RESTORED}; it may have run"));
                if let Some(id) = job.request.slurm_id() {
                    job.note +=
                        &format!(". If Slurm still has it on hold, `scontrol release {id}` starts it");
                }
            }
        }
        // The reservation may have been amended or cancelled, and its nodes given to other work.
        Record::Reservation(reservation) => {
            reservation.next = None;
            reservation.stage = match (&reservation.stage, &reservation.cluster) {
                (Stage::HeldBack(_), _) => return false,
                (_, Some(cluster)) if reservation.slot.start <= now => {
                    Stage::TearingDown(now + cluster.teardown)
                }
                _ => Stage::Over,
            }
        }
        // The invitation may have been used since, by a site that the store does not know.
        Record::Invitation(issued) if issued.used_by.is_none() => issued.used_by = Some(Issued::NOBODY),
        _ => return false,
    }
    true
}
