//! Sums up one home site's contracts for a VO.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use intertie_core::{Job, StoreReader, is_bundle};
use intertie_protocol::{Consumption, Contract, Ending, JobId, SiteId, Tally, Time};
use intertie_store::Store;

/// A group, a user and a host.
type Row = (String, String, SiteId);

pub(super) struct Count<'a> {
    store: &'a Store,
    during: Range<Time>,
    /// The jobs, CPU-milliseconds and GPU-milliseconds of each row.
    sums: BTreeMap<Row, [u64; 3]>,
    /// The jobs that were preempted or lost. Each counts once, however often it was started.
    interrupted: BTreeMap<JobId, Row>,
    /// The jobs that have been counted for a run that may have followed such an end.
    resumed: BTreeSet<JobId>,
    /// Whether the number of tasks was known for every bundle.
    pub(super) is_exact: bool,
}

impl<'a> Count<'a> {
    pub(super) fn new(store: &'a Store, during: Range<Time>) -> Self {
        let (sums, interrupted, resumed) = Default::default();
        Self { store, during, sums, interrupted, resumed, is_exact: true }
    }

    /// Adds the part of a contract's run that lies within the time that is asked about.
    pub(super) fn add(&mut self, contract: &Contract, run: Range<Time>) {
        let (proposal, during) = (&contract.proposal, &self.during);
        let end = run.end.min(run.start + proposal.duration);
        if run.start < during.end && end >= during.start {
            let spent = Tally::spending(proposal.billed(), end.min(during.end) - run.start.max(during.start));
            let [.., cpu_ms, gpu_ms] = spent.0;
            let row = (proposal.group.clone(), proposal.user.clone(), proposal.host());
            let jobs = self.jobs_under(contract, &row);
            let sum = self.sums.entry(row).or_default();
            *sum = [sum[0] + jobs, sum[1].saturating_add(cpu_ms), sum[2].saturating_add(gpu_ms)];
        }
    }

    /// Says how many jobs a contract adds. A bundle adds its tasks, and a split job is counted with its first part.
    fn jobs_under(&mut self, contract: &Contract, row: &Row) -> u64 {
        let (proposal, permit) = (&contract.proposal, contract.permit.as_ref());
        if proposal.is_reservation() || permit.is_some_and(|permit| permit.rank > 0) {
            return 0;
        }
        if is_bundle(proposal.job) {
            let running = || {
                let job = self.store.job(proposal.job).filter(Job::is_live)?;
                Some(job.bundle()?.positions.len() as u64)
            };
            // A bundle has neither if its journal was lost, or if it has come back from a partner's ledger.
            let tasks = self.store.tasks_run(contract.id()).map(u64::from).or_else(running);
            self.is_exact &= tasks.is_some();
            return tasks.unwrap_or(1);
        }
        let whole = proposal.appointment.as_ref().and_then(|_| self.store.job(proposal.job)?.part_of());
        let job = whole.unwrap_or(proposal.job);
        let ending = contract.receipt.as_ref().map(|receipt| receipt.outcome.ending);
        if matches!(ending, Some(Ending::Preempted | Ending::Lost)) {
            self.interrupted.insert(job, row.clone());
            return 0;
        }
        if proposal.attempt > 1 || whole.is_some() {
            self.resumed.insert(job);
        }
        1
    }

    pub(super) fn into_rows(mut self, home: SiteId) -> Vec<Consumption> {
        for (_, row) in self.interrupted.into_iter().filter(|(job, _)| !self.resumed.contains(job)) {
            self.sums.entry(row).or_default()[0] += 1;
        }
        let row = |((group, user, host), [jobs, cpu_ms, gpu_ms]): (Row, [u64; 3])| Consumption {
            group,
            user,
            home,
            host,
            jobs,
            cpu_ms,
            gpu_ms,
        };
        self.sums.into_iter().map(row).collect()
    }
}
