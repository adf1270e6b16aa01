//! Carrying out the state machine's outputs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use intertie_protocol::{Hash, JobId, Refusal, SiteId};
use tokio::sync::{broadcast, watch};
use tokio::task::AbortHandle;

use super::{Daemon, Results};
use intertie_core::{Availability, Effects, Event, Output, Record};

/// News for API calls that are waiting.
#[derive(Clone, Debug)]
pub(crate) enum Notice {
    Job(JobId),
    Joined(Hash, Result<Hash, Refusal>),
    Answered((SiteId, u64), Option<Refusal>),
    Booked(JobId, Result<(), Vec<(SiteId, Refusal)>>),
    Availability(JobId, Box<Availability>),
}

/// For each question, the site's yes or no, if it came in time. `notices` must be from before they were asked.
pub(crate) async fn answers(
    mut notices: broadcast::Receiver<Notice>,
    asked: &[(SiteId, u64)],
    within: Duration,
) -> Vec<Option<Result<(), Refusal>>> {
    let mut answers = vec![None; asked.len()];
    let gather = async {
        while answers.contains(&None) {
            if let Ok(Notice::Answered(question, refusal)) = notices.recv().await
                && let Some(index) = asked.iter().position(|known| *known == question)
            {
                answers[index] = Some(refusal.map_or(Ok(()), Err));
            }
        }
    };
    tokio::time::timeout(within, gather).await.ok();
    answers
}

pub(crate) struct Dispatcher {
    pub(crate) notices: broadcast::Sender<Notice>,
    transfers: Mutex<HashMap<Hash, AbortHandle>>,
    /// For those who wait long for one job, and would be woken in vain by most notices.
    followed: Mutex<HashMap<JobId, watch::Sender<()>>>,
}

impl Dispatcher {
    pub(super) fn new() -> Self {
        Self { notices: broadcast::channel(1024).0, transfers: Mutex::default(), followed: Mutex::default() }
    }

    /// The receiver is told whenever the job's record is written.
    pub(crate) fn follow(&self, job: JobId) -> watch::Receiver<()> {
        let mut followed = self.followed();
        if followed.len() == followed.capacity() {
            // Nothing else removes the entry of a job that was over when it was followed.
            followed.retain(|_, followers| !followers.is_closed());
            let kept = followed.len();
            followed.reserve(kept);
        }
        followed.entry(job).or_default().subscribe()
    }

    fn followed(&self) -> std::sync::MutexGuard<'_, HashMap<JobId, watch::Sender<()>>> {
        self.followed.lock().expect("a panic ends the process")
    }

    fn tell_followers(&self, job: &intertie_core::Job) {
        let mut followed = self.followed();
        // Dropping the sender tells them too.
        if !job.is_live() || followed.get(&job.id).is_some_and(|followers| followers.send(()).is_err()) {
            followed.remove(&job.id);
        }
    }

    pub(super) fn is_one_transfer(&self) -> bool {
        self.transfers().len() == 1
    }

    fn transfers(&self) -> std::sync::MutexGuard<'_, HashMap<Hash, AbortHandle>> {
        self.transfers.lock().expect("a panic ends the process")
    }
}

impl Daemon {
    pub(super) fn carry_out(self: &Arc<Self>, effects: Effects) {
        effects.outputs.into_iter().for_each(|output| self.output(output));
        for record in effects.records {
            if let Record::Job(job) = record {
                self.dispatcher.notices.send(Notice::Job(job.id)).ok();
                self.dispatcher.tell_followers(&job);
                // The members of a bundle that is over have their own files.
                if let Some((journal, _)) =
                    Results::of(&job).filter(|_| job.bundle().is_some() && !job.is_live())
                {
                    let files = self.files.clone();
                    tokio::task::spawn_blocking(move || files.delete_results(journal, false));
                }
            }
        }
    }

    fn output(self: &Arc<Self>, output: Output) {
        let daemon = self.clone();
        match output {
            Output::Send(site, message) => self.net.send(site, message),
            Output::Dial(site, addresses) => self.net.keep_dialling(site, addresses),
            Output::RolledBack(..) => unreachable!("the daemon has started anew"),
            // The audit log has it.
            Output::Petitioned { .. } | Output::DeclinedByRule(..) | Output::EndedByRule(..) => {}
            Output::HangUp(site) => self.net.hang_up(site),
            Output::Member(site, listing) => self.net.set_member(site, listing),
            Output::Joined { invitation, result } => {
                drop(self.dispatcher.notices.send(Notice::Joined(invitation, result)))
            }
            Output::Answered { from, id, refusal } => {
                drop(self.dispatcher.notices.send(Notice::Answered((from, id), refusal)))
            }
            Output::Booked(job, result) => drop(self.dispatcher.notices.send(Notice::Booked(job, result))),
            Output::Availability(id, found) => {
                drop(self.dispatcher.notices.send(Notice::Availability(id, found)))
            }
            Output::Probe(site, bytes) => drop(tokio::spawn(async move {
                daemon.engine.event(Event::Probed(site, daemon.probe(site, bytes).await)).await
            })),
            Output::SetUp(reservation) => self.transfer(reservation.id, async move {
                Event::SetUp(
                    reservation.id,
                    daemon.set_up(&reservation).await.map_err(|error| format!("{error:#}")),
                )
            }),
            Output::TearDown(reservation) => {
                self.output(Output::Abandon(reservation.id));
                tokio::spawn(async move {
                    let result = daemon.tear_down(&reservation).await.map_err(|error| format!("{error:#}"));
                    daemon.engine.event(Event::TornDown(reservation.id, result)).await
                });
            }
            Output::Stage(proposal) => self.transfer(proposal.id(), async move {
                Event::Staged(proposal.id(), daemon.stage(&proposal).await)
            }),
            Output::Collect { contract, from, outcome } => self.transfer(contract, async move {
                Event::Collected(contract, daemon.collect(contract, from, &outcome).await)
            }),
            Output::Abandon(contract) => {
                self.dispatcher.transfers().remove(&contract).iter().for_each(AbortHandle::abort);
                tokio::task::spawn_blocking(move || daemon.files.delete_results(contract.into(), true));
            }
            Output::DropResults { contract, position } => drop(tokio::task::spawn_blocking(move || {
                daemon.files.delete_results(contract.into(), false)?;
                daemon.files.delete_results(Results { contract, position }, false)
            })),
            Output::Gather(job) => drop(tokio::spawn(async move {
                let gathered = daemon.gather(&job).await.map_err(|error| format!("{error:#}"));
                daemon.engine.event(Event::Gathered(job.id, gathered)).await
            })),
            Output::Peek { contract, from, members } => drop(tokio::spawn(async move {
                // The site asks again if this fails.
                if let Ok(Some(kept)) = daemon.peek(contract, from, members).await {
                    daemon.engine.event(Event::HandedBack(contract, kept)).await
                }
            })),
            Output::Launch(launch) => {
                // Launches overtake each other from here on, so a script's turn is taken now.
                let turn = launch.own.as_ref().and_then(|job| self.backend.line_up(job.request.slurm_id()?));
                tokio::spawn(async move { daemon.launch(launch, turn).await });
            }
            Output::Judge(question) => drop(tokio::spawn(async move { daemon.judge(question, None).await })),
            Output::Reserve(proposal, slot) => {
                drop(tokio::spawn(async move { daemon.reserve(proposal, slot).await }))
            }
            Output::Withdraw(contract) => {
                drop(tokio::spawn(async move { daemon.backend.stop(contract, false).await }))
            }
            Output::Stop { contract, withdraws_first } => drop(tokio::spawn(async move {
                if withdraws_first {
                    daemon.backend.stop(contract, false).await;
                }
                daemon.backend.stop(contract, true).await
            })),
            Output::Discard(job) => drop(tokio::spawn(async move { daemon.discard(&job).await })),
            Output::Purge(contract) => {
                tokio::spawn(async move {
                    daemon.backend.purge(contract).await;
                    daemon.launches.remove(contract);
                });
            }
        }
    }

    fn transfer(self: &Arc<Self>, contract: Hash, transfer: impl Future<Output = Event> + Send + 'static) {
        let daemon = self.clone();
        let mut transfers = self.dispatcher.transfers();
        let task = tokio::spawn(async move {
            let event = transfer.await;
            daemon.dispatcher.transfers().remove(&contract);
            daemon.engine.event(event).await;
        });
        transfers.insert(contract, task.abort_handle());
    }
}
