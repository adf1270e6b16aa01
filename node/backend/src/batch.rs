//! What all jobs at one batch system share: the last survey, the spool, and the leases.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use intertie_protocol::{Hash, Outlook, Refusal, Wish};
use intertie_runner::wrapper::Host;
use tokio::sync::{Notify, Semaphore, watch};

use super::leases::{self, Leases};
use super::spool::Spool;
use super::system::{Followed, Job, Report, System};
use super::{BatchSettings, Placement, Seen, Territory, Tools, User, on_disk};
use crate::capabilities::Capabilities;

/// Commands at once, so that a burst of jobs does not flood the controller.
const MOST_CALLS: usize = 8;
/// So many jobs with different inputs are written to the spool at once.
const MOST_COPIES: usize = 4;
/// A wrapper that has recorded its outcome gets so long to leave. Cancelling it would falsify the batch system's accounts.
const LEAVES_WITHIN: Duration = Duration::from_secs(15);

pub(super) struct Batch {
    pub(super) system: Arc<dyn System>,
    pub(super) spool: Spool,
    pub(super) program: String,
    pub(super) host: Host,
    pub(super) tools: Tools,
    /// The last survey that was answered, with when it was begun.
    pub(super) latest: watch::Sender<Option<(Instant, Arc<Report>)>>,
    pub(super) wanted: Notify,
    pub(super) line: super::turns::Line,
    calls: Semaphore,
    copies: Semaphore,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) leases: Leases,
    pub(super) followed: BTreeMap<Hash, Followed>,
    pub(super) wishes: BTreeMap<Hash, watch::Sender<Wish>>,
    /// When the users' own scripts that have no contract were last all looked at.
    pub(super) inspected: Option<Instant>,
    /// When the wrappers of these contracts were seen to have finished.
    pub(super) finished: BTreeMap<Hash, Instant>,
    /// A lock for each archive of inputs with which jobs are being written to the spool.
    staging: BTreeMap<PathBuf, Weak<tokio::sync::Mutex<()>>>,
}

impl State {
    fn lock_for(&mut self, archive: PathBuf) -> Arc<tokio::sync::Mutex<()>> {
        self.staging.retain(|_, lock| lock.strong_count() > 0);
        let lock = self.staging.get(&archive).and_then(Weak::upgrade).unwrap_or_default();
        self.staging.insert(archive, Arc::downgrade(&lock));
        lock
    }

    pub(super) fn wish(&mut self, contract: Hash) -> &watch::Sender<Wish> {
        self.wishes.entry(contract).or_insert_with(|| watch::Sender::new(Wish::Run))
    }
}

impl Batch {
    pub(super) async fn open(
        system: Arc<dyn System>,
        settings: BatchSettings,
        local: &Host,
    ) -> Result<Arc<Self>> {
        let (site, share) = (local.site.clone(), local.share.clone());
        let open = move || {
            let BatchSettings { tools, spool, accounts, .. } = settings;
            let (spool, program) =
                Spool::open(&spool).with_context(|| format!("cannot use the spool {}", spool.display()))?;
            for user in accounts.iter().chain([&tools.user]).filter(|user| user.uid != User::own().uid) {
                leases::probe(&tools, user, &spool.path().join(&program), &site)?;
            }
            let hidden = system.secrets().into_iter().chain([spool.path().into()]).collect();
            let leases = Leases::recover(accounts, &spool)?;
            Ok(Arc::new(Self {
                host: Host { site, share, hidden, gpus: 0, cgroups: vec![], starter: system.starter() },
                state: Mutex::new(State {
                    leases,
                    followed: BTreeMap::new(),
                    wishes: BTreeMap::new(),
                    inspected: None,
                    finished: BTreeMap::new(),
                    staging: BTreeMap::new(),
                }),
                tools,
                latest: watch::Sender::new(None),
                wanted: Notify::new(),
                line: Default::default(),
                calls: Semaphore::new(MOST_CALLS),
                copies: Semaphore::new(MOST_COPIES),
                system,
                spool,
                program,
            }))
        };
        tokio::task::spawn_blocking(open).await?
    }

    pub(super) fn capabilities(&self) -> &Capabilities {
        &self.system.manner().capabilities
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    pub(super) async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn System) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (_turn, system) = (self.calls.acquire().await?, self.system.clone());
        tokio::task::spawn_blocking(move || call(&*system)).await?
    }

    /// Makes a job's folder in the spool. Jobs with the same inputs take turns, so that only the first copies them.
    pub(super) async fn stage(&self, job: &Arc<Job>) -> io::Result<()> {
        let tree = job.order.input_tree.as_ref().map(|inputs| &inputs.tree).or(job.order.trees.first());
        let shared = tree.map(|tree| &tree.path).or(job.order.inputs.as_ref());
        let (lock, host) = (shared.map(|path| self.state().lock_for(path.clone())), self.host.clone());
        let is_copied = self.capabilities().transfers_files;
        let _turn = match &lock {
            Some(lock) => Some((lock.lock().await, self.copies.acquire().await)),
            None => None,
        };
        on_disk(job, move |job| job.spool.create(&job.user, &host, &job.order, is_copied)).await
    }

    pub(super) async fn survey(&self, pools: Vec<Territory>) -> Result<Seen> {
        let (begun, booked, system) = (Instant::now(), self.state().followed.clone(), self.system.clone());
        let mut report = tokio::task::spawn_blocking(move || system.survey(&pools, &booked)).await??;
        let live = report
            .jobs
            .iter()
            .filter_map(|(contract, all)| Some((contract, all.iter().find(|one| one.is_live())?)));
        let reasons = live
            .chain(&report.scripts)
            .filter_map(|(contract, record)| Some((*contract, record.why_idle()?)));
        let reasons = reasons.collect();
        let (load, nodes) = (std::mem::take(&mut report.load), std::mem::take(&mut report.nodes));
        let (seen, trespassers) =
            (Seen { load, reasons, nodes, rest: report.rest }, report.trespassers.clone());
        self.latest.send_replace(Some((begun, Arc::new(report))));
        if !trespassers.is_empty() {
            tracing::warn!(
                "cancelling {trespassers:?}, which a leased account has submitted outside its contract"
            );
            self.ask(move |system| system.cancel(None, &trespassers)).await.ok();
        }
        Ok(seen)
    }

    /// Why the batch system would not start such a job. `None` if it would, or cannot tell.
    pub(super) async fn judge(&self, placement: Placement, is_sandboxed: bool) -> Option<Refusal> {
        let unfit = self.system.manner().unfit.refusal(&placement.booking, is_sandboxed);
        if let Some(refusal) = unfit.filter(|refusal| refusal.outlook == Outlook::Never) {
            return Some(refusal);
        }
        loop {
            let leased =
                placement.is_leased.then(|| self.state().leases.usable().into_iter().next()).flatten();
            let user = leased.or(placement.user.clone()).unwrap_or(self.tools.user.clone());
            let (uid, asked) = (user.uid, placement.clone());
            let refusal = self.ask(move |system| system.judge(&user, &asked, is_sandboxed)).await.ok()??;
            if !placement.is_leased || !self.bars_account(uid, &refusal) {
                return Some(refusal);
            }
        }
    }

    /// Whether the refusal concerns only this leased account, so that another may still serve.
    pub(super) fn bars_account(&self, uid: u32, refusal: &Refusal) -> bool {
        self.system.blames_account(refusal) && self.state().leases.bar(uid)
    }

    pub(super) fn stop(&self, contract: Hash, even_if_started: bool) {
        let wish = if even_if_started { Wish::Cancel } else { Wish::Withdraw };
        self.state()
            .wish(contract)
            .send_modify(|earlier| *earlier = if *earlier == Wish::Cancel { *earlier } else { wish });
    }

    pub(super) fn report(&self) -> Arc<Report> {
        self.latest.borrow().as_ref().map(|(_, report)| report.clone()).unwrap_or_default()
    }

    pub(super) fn with_jobs(&self) -> BTreeSet<Hash> {
        let report = self.report();
        let live = report.jobs.iter().filter(|(_, records)| records.iter().any(|record| record.is_live()));
        live.map(|(contract, _)| *contract).chain(self.spool.contracts().unwrap_or_default()).collect()
    }

    pub(super) fn strays(&self) -> Vec<Hash> {
        let mut all = self.with_jobs();
        all.extend(&self.report().reservations);
        let state = self.state();
        all.into_iter().filter(|contract| !state.followed.contains_key(contract)).collect()
    }

    /// What fails here is found again by a later survey.
    pub(super) async fn dismiss(&self, contract: Hash) {
        let report = self.report();
        let live = report.jobs.get(&contract).into_iter().flatten().filter(|record| record.is_live());
        let (ids, is_reserved): (Vec<_>, _) =
            (live.map(|record| record.id.clone()).collect(), report.reservations.contains(&contract));
        if !ids.is_empty() {
            if self.state().finished.get(&contract).is_none_or(|since| since.elapsed() > LEAVES_WITHIN) {
                self.ask(move |system| system.cancel(None, &ids)).await.ok();
            }
            return;
        }
        if is_reserved {
            self.ask(move |system| system.unreserve(contract)).await.ok();
        }
        if let Err(error) = on_disk(&self.spool.of(contract), |folder| folder.remove()).await {
            tracing::warn!("cannot remove the spool of contract {}: {error}", contract.short());
        }
        let mut state = self.state();
        state.leases.give_back(contract);
        state.wishes.remove(&contract);
        state.finished.remove(&contract);
    }
}
