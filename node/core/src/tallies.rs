//! How much of the site each user and each partner takes up, so that none can take all.

use std::collections::BTreeMap;

use intertie_protocol::{Blob, Hash, Proposal, Refusal, SiteId, Size};

use super::room::Promised;
use super::{Entry, Job, Role, Site};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Jobs and reservations that are not over.
    pub user_jobs: usize,
    /// Bytes of inputs, and of results that it has not collected.
    pub partner_files: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { user_jobs: 250_000, partner_files: 1 << 40 }
    }
}

#[derive(Default)]
pub(super) struct Tallies {
    jobs: BTreeMap<String, usize>,
    files: BTreeMap<Hash, Vec<Blob>>,
    /// Contracts may share their inputs, which are stored once.
    uses: BTreeMap<(SiteId, Hash, u64), u32>,
    bytes: BTreeMap<SiteId, u128>,
    pub(super) promised: Promised,
}

impl Tallies {
    pub(super) fn enter_job(&mut self, job: &Job) {
        if !matches!(job.role, Role::Part(_)) {
            *self.jobs.entry(job.request.user.clone()).or_default() += 1;
        }
    }

    pub(super) fn leave_job(&mut self, job: &Job) {
        if job.is_live()
            && !matches!(job.role, Role::Part(_))
            && let Some((user, count @ 2..)) = self.jobs.remove_entry(&job.request.user)
        {
            self.jobs.insert(user, count - 1);
        }
    }

    /// Counts what the site `me` keeps for a guest's contract now, in place of what it kept before.
    pub(super) fn count_files(&mut self, me: SiteId, entry: &Entry) {
        let (contract, consumer) = (&entry.contract, entry.contract.consumer());
        self.promised.count(me, contract);
        let kept: Vec<_> = match &contract.receipt {
            _ if consumer == me || contract.proposal.host() != me => return,
            _ if entry.is_purged() => vec![],
            Some(receipt) => receipt.outcome.files().map(|(_, blob)| blob).collect(),
            None => contract.proposal.work.and_then(|work| work.inputs).into_iter().collect(),
        };
        let bytes = self.bytes.entry(consumer).or_default();
        for blob in &kept {
            let uses = self.uses.entry((consumer, blob.hash, blob.size)).or_default();
            *bytes += if *uses == 0 { blob.size.into() } else { 0 };
            *uses += 1;
        }
        for blob in self.files.remove(&contract.id()).unwrap_or_default() {
            match self.uses.remove_entry(&(consumer, blob.hash, blob.size)) {
                Some((key, uses @ 2..)) => drop(self.uses.insert(key, uses - 1)),
                _ => *bytes -= u128::from(blob.size),
            }
        }
        self.files.extend((!kept.is_empty()).then_some((contract.id(), kept)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.uses.is_empty() && self.promised.is_empty()
    }
}

impl Site {
    pub(super) fn check_user(&self, user: &str) -> Result<(), Refusal> {
        let most = self.policy.limits.user_jobs;
        if self.tallies.jobs.get(user).is_none_or(|count| *count < most) {
            return Ok(());
        }
        let reason =
            format!("{user} has {most} jobs that are not over, the most that `limits.user_jobs` allows");
        Err(Refusal::later("jobs.user", reason, None))
    }

    pub(super) fn check_files(&self, proposal: &Proposal) -> Result<(), Refusal> {
        let (consumer, most) = (proposal.consumer(), self.policy.limits.partner_files);
        let is_new = |blob: &Blob| !self.tallies.uses.contains_key(&(consumer, blob.hash, blob.size));
        let inputs = proposal.work.and_then(|work| work.inputs).filter(is_new).map_or(0, |blob| blob.size);
        let held = self.tallies.bytes.get(&consumer).copied().unwrap_or(0);
        if held + u128::from(inputs) <= most.into() || !proposal.onward.is_empty() {
            return self.check_room_for_guest(proposal, inputs);
        }
        let reason = format!("the site keeps at most {} of files for one partner's jobs", Size(most));
        Err(match inputs > most {
            true => Refusal::never("files.partner", reason),
            false => Refusal::later("files.partner", reason, None),
        })
    }
}
