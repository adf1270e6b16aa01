//! What happens once a job's files are home, and before the job counts as over: its results are delivered, and the
//! last words of one that has failed are read.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use intertie_backend::ErrandLimit;
use intertie_core::{Arrival, Binding, Job, Origin, Site};
use intertie_protocol::{Ending, Hash, Outcome, Part};
use intertie_runner::deputy::last_words::cause;
use intertie_runner::deputy::{Absent, Errand, Proxy};

use super::{Daemon, Results};
use crate::daemon::numbers_of;

const DEPUTY_EVERY: Duration = Duration::from_secs(2);
static DELIVERIES: ErrandLimit = ErrandLimit::new();

impl Daemon {
    pub(super) async fn receive(&self, contract: Hash, outcome: &Outcome) -> Result<Arrival, String> {
        let look = move |site: &Site| {
            let contract = site.entry(contract)?.contract;
            let is_current =
                |job: &Job| job.attempt.as_ref().is_some_and(|attempt| attempt.contract == contract.id());
            Some((
                site.job(contract.proposal.job).filter(is_current)?,
                contract.permit.as_ref()?.rank as usize,
            ))
        };
        let Some((job, rank)) = self.engine.query(look).await else { return Ok(Arrival::default()) };
        match job.bundle() {
            Some(_) => self.receive_bundle(contract, &job, outcome).await,
            None => self.receive_job(contract.into(), &job, outcome, rank).await,
        }
    }

    pub(super) async fn receive_job(
        &self,
        results: Results,
        job: &Job,
        outcome: &Outcome,
        rank: usize,
    ) -> Result<Arrival, String> {
        let (proxy, mut arrival) = (self.mandates.proxy(&job.request), Arrival::default());
        if matches!(outcome.ending, Ending::Exited(1..) | Ending::Signalled(_)) {
            arrival.last_words = self.last_words(results, job, proxy.clone()).await.unwrap_or_default();
        }
        // The files of an attempt that is about to be repeated would only be in the way of the next one's.
        let is_repeated =
            job.request.rerun && !job.cancelled && matches!(outcome.ending, Ending::Lost | Ending::Preempted);
        let is_due =
            job.request.personal.as_ref().is_some_and(|personal| personal.is_delivered) && !is_repeated;
        if let Some(proxy) = proxy.filter(|_| is_due && outcome.started.is_some()) {
            let id = job.part_of().unwrap_or(job.id);
            let errand = || Errand::Deliver { job: id, number: job.request.number, rank };
            arrival.note = self.deliver_results(results, outcome, proxy, errand).await.map_err(|error| {
                format!("{error:#}; `intertie job fetch {} --to FOLDER` writes them elsewhere", id.short())
            })?;
        }
        Ok(arrival)
    }

    /// Waits for as long as the deputy is down.
    async fn deliver_results(
        &self,
        results: Results,
        outcome: &Outcome,
        proxy: Proxy,
        errand: impl Fn() -> Errand,
    ) -> Result<String> {
        let _only_writer =
            self.files.exclusive(proxy.mandate.as_ref().context("the job has no mandate")?).await;
        let mut has_warned = false;
        loop {
            let open = |part| match outcome.files().any(|(left, _)| left == part) {
                true => File::open(self.files.result(results, part)),
                false => File::open("/dev/null"),
            };
            let files = [open(Part::Stdout)?, open(Part::Stderr)?, open(Part::Outputs)?];
            let (proxy, errand, turn) = (proxy.clone(), errand(), DELIVERIES.take(proxy.uid).await?);
            let call = move || (proxy.call(&errand, &files.each_ref().map(AsFd::as_fd)), drop(turn)).0;
            match tokio::task::spawn_blocking(call).await? {
                Err(error) if error.is::<Absent>() && has_warned => {}
                Err(error) if error.is::<Absent>() => {
                    tracing::warn!("results wait to be delivered: {error}");
                    has_warned = true;
                }
                delivered => return delivered,
            }
            tokio::time::sleep(DEPUTY_EVERY).await;
        }
    }

    async fn last_words(&self, results: Results, job: &Job, proxy: Option<Proxy>) -> Result<String> {
        let request = &job.request;
        let destination =
            |origin| request.deliveries.iter().find(|one| one.from == origin).map(|one| &one.to);
        let is_merged = destination(Origin::Stderr).is_some()
            && destination(Origin::Stderr) == destination(Origin::Stdout);
        let parts = [Part::Stderr].into_iter().chain(is_merged.then_some(Part::Stdout));
        let captured = { parts }.find_map(|part| File::open(self.files.result(results, part)).ok());
        let errand = Errand::LastWords(numbers_of(job));
        let proxy = proxy.filter(|_| request.binding() != Binding::Portable);
        tokio::task::spawn_blocking(move || match (captured, proxy) {
            (Some(file), _) => Ok(cause(file)?),
            (None, Some(proxy)) => proxy.call(&errand, &[]),
            (None, None) => Ok(String::new()),
        })
        .await?
    }
}
