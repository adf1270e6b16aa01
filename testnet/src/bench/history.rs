//! A home site with very many settled contracts, each with its job.

use anyhow::{Context, Result};
use intertie::key_in;
use intertie_core::{Attempt, Entry, Job, JobState, Record, StoreReader};
use intertie_protocol::{
    Contract, Grant, Hash, JobId, Permit, Proposal, Receipt, Received, Span, WorkingKey,
};
use intertie_store::Store;
use rayon::prelude::*;

use super::bed::{Bed, await_done, id_of, idle_job, submit};
use super::figure::Figure;
use super::{Size, disk_use, mebibytes, median_of, seconds};
use crate::member::eventually;

/// Jobs that go through each of their steps together, as at a busy site.
const TOGETHER: usize = 16;

/// Signs further contracts like one that has really run, since a million sandboxes would take hours.
struct Copier {
    home: WorkingKey,
    partner: WorkingKey,
    job: Job,
    entry: Entry,
}

impl Copier {
    /// What the home writes, step by step, for the job that ran so many milliseconds before the real one.
    fn steps(&self, age: u64) -> Option<[Vec<Record>; 5]> {
        let (model, id) = (&self.entry.contract, JobId(Hash::of(&age.to_le_bytes()).0));
        let proposal = self.home.sign(Proposal { job: id, ..Proposal::clone(&model.proposal) });
        let (contract, issued) = (proposal.id(), model.grant.issued - Span(age));
        let grant = self.partner.sign(Grant { contract, issued, ..Grant::clone(&model.grant) });
        let permit = self.home.sign(Permit { contract, job: id, ..Permit::clone(model.permit.as_ref()?) });
        let receipt = self.partner.sign(Receipt {
            contract,
            permit: Some(permit.id()),
            ..Receipt::clone(model.receipt.as_ref()?)
        });
        let received = Some(self.home.sign(Received { receipt: receipt.id() }));

        let permitted = Contract { permit: Some(permit), ..Contract::new(proposal, grant) };
        let settled = Contract { receipt: Some(receipt), received, ..permitted.clone() };
        let entry = |contract| Record::Entry(Entry { contract, ..self.entry.clone() });
        let job = |state, attempt| {
            Record::Job(Job { id, order: self.job.order - (age << 12), state, attempt, ..self.job.clone() })
        };
        let ended = Attempt { contract, ..self.job.attempt.clone()? };
        let started = Attempt { outcome: None, ..ended.clone() };
        Some([
            vec![job(JobState::Waiting, None)],
            vec![job(JobState::Placed, Some(Attempt { started: None, ..started.clone() })), entry(permitted)],
            vec![job(JobState::Placed, Some(started))],
            vec![entry(settled)],
            vec![job(self.job.state, Some(ended))],
        ])
    }
}

fn document_bytes(Contract { proposal, grant, permit, receipt, received, .. }: &Contract) -> usize {
    let later = [
        permit.as_ref().map(|one| one.bytes()),
        receipt.as_ref().map(|one| one.bytes()),
        received.as_ref().map(|one| one.bytes()),
    ];
    later.into_iter().flatten().chain([proposal.bytes(), grant.bytes()]).map(<[u8]>::len).sum()
}

/// Returns the bytes of the signed documents. The daemon is left stopped.
fn fill(bed: &Bed, count: usize) -> Result<u64> {
    let real = run_job(bed)?;
    bed.home().stop()?;
    let store = eventually("the store", || Ok(Store::open(&bed.home().dir.join("store")).ok()))?;
    let job = store.job(real).context("the job is not stored")?;
    let entry = job
        .attempt
        .as_ref()
        .and_then(|attempt| store.entry(attempt.contract))
        .context("its contract is not stored")?;
    let bytes = document_bytes(&entry.contract) * count;
    let copier = Copier { home: key_in(&bed.home().dir)?, partner: key_in(&bed.partner().dir)?, job, entry };
    for ages in (1..=count as u64).rev().collect::<Vec<_>>().chunks(64 * TOGETHER) {
        let jobs: Option<Vec<_>> = ages.par_iter().map(|age| copier.steps(*age)).collect();
        for jobs in jobs.context("the contract is not settled")?.chunks_mut(TOGETHER) {
            for step in 0..5 {
                store.apply(
                    &jobs.iter_mut().flat_map(|steps| std::mem::take(&mut steps[step])).collect::<Vec<_>>(),
                )?;
            }
        }
        store.sync()?;
    }
    Ok(bytes as u64)
}

fn run_job(bed: &Bed) -> Result<JobId> {
    Ok(id_of(&await_done(bed.home(), &submit(bed.home(), &idle_job(bed.partner()))?)?)?.parse()?)
}

struct Measured {
    first_start: f64,
    start: f64,
    listing: f64,
    reconnection: f64,
    memory: f64,
    disk: f64,
    documents: f64,
}

fn measure(count: usize) -> Result<Measured> {
    let bed = Bed::pair(2)?;
    let (home, documents) = (bed.home(), mebibytes(fill(&bed, count)?));
    let first_start = seconds(|| home.start())?;
    // This waits for the check that goes on after a start, and has the daemon read everything.
    home.text(&["store", "check"])?;
    let memory = mebibytes(home.process()?.peak_memory()?);
    let start = median_of(3, || home.stop().and_then(|_| seconds(|| home.start())))?;
    home.text(&["store", "check"])?;
    Ok(Measured {
        first_start,
        start,
        listing: median_of(5, || seconds(|| home.text(&["jobs"])))?,
        reconnection: median_of(5, || {
            bed.partner().stop().and_then(|_| seconds(|| bed.partner().start().and_then(|_| run_job(&bed))))
        })?,
        memory: memory.max(mebibytes(home.process()?.peak_memory()?)),
        disk: mebibytes(disk_use(&home.dir.join("store"))?),
        documents,
    })
}

pub(super) fn run(size: Size) -> Result<Vec<Figure>> {
    let (few, many) = (size.of(100_000), size.of(1_000_000));
    let (small, large) = (measure(few)?, measure(many)?);
    let figure = |what, of: fn(&Measured) -> f64, unit| {
        Figure::new(format!("{what}, {many} contracts"), of(&large), unit).beside(few, of(&small))
    };
    Ok(vec![
        figure("peak memory", |one| one.memory, "MiB").under(200.0),
        figure("first start after them", |one| one.first_start, "s").ratio_at_most(2.0),
        figure("later starts", |one| one.start, "s").ratio_at_most(2.0),
        figure("`jobs`", |one| one.listing, "s").ratio_at_most(2.0),
        figure("reconnecting", |one| one.reconnection, "s").ratio_at_most(2.0),
        Figure::new(format!("disk, {many} contracts"), large.disk, "MiB")
            .beside("their documents", large.documents)
            .ratio_at_most(3.0),
    ])
}
