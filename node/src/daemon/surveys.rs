//! Keeping the site told of what its batch system holds. The surveys come often while a job depends on them, and ever
//! more seldom otherwise.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use intertie_backend::{Backend, Found, Seen};
use intertie_core::{Event, Site, Survey};
use intertie_host::clock::now;
use tokio::sync::watch;

use super::Daemon;
use super::monitor::{self, HOSTS_EVERY, Readings};
use crate::config::{Config, Loaded, PoolConfig};

/// Between two surveys, however many jobs want one.
const LEAST_GAP: Duration = Duration::from_millis(200);
/// Between two surveys of an idle site.
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// How long whoever needs a fresh survey waits for it.
const FRESH_WITHIN: Duration = Duration::from_secs(2);

pub(super) struct Surveys {
    /// Until when the survey that the state machine has counts as fresh.
    fresh_until: watch::Sender<Instant>,
    state: Mutex<State>,
}

struct State {
    nodes: Arc<Vec<Found>>,
    /// Until then a job may be taken at any moment.
    alert_until: Instant,
    /// Whether the next survey is further off than at a busy site.
    is_pausing: bool,
}

impl Surveys {
    pub(super) fn new(nodes: Vec<Found>) -> Self {
        let state = State { nodes: nodes.into(), alert_until: Instant::now(), is_pausing: false };
        Self { fresh_until: watch::Sender::new(Instant::now()), state: Mutex::new(state) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic ends the process")
    }

    /// The batch system's nodes, as of the last survey that it has answered.
    pub(super) fn nodes(&self) -> Arc<Vec<Found>> {
        self.state().nodes.clone()
    }
}

impl Daemon {
    /// Returns once the state machine's survey is no older than those of a busy site, or after a short while.
    pub(crate) async fn freshen(&self) {
        let (mut fresh_until, asked) = (self.surveys.fresh_until.subscribe(), Instant::now());
        if self.loaded().config.backend.kind().is_batch() && *fresh_until.borrow() < asked {
            self.backend.want_survey();
            tokio::time::timeout(FRESH_WITHIN, fresh_until.wait_for(|until| *until >= asked)).await.ok();
        }
    }

    /// Keeps the surveys frequent for so long, since a job may go to the batch system at any moment.
    pub(super) fn stay_alert(&self, time: Duration) {
        let mut state = self.surveys.state();
        state.alert_until = state.alert_until.max(Instant::now() + time);
        if state.is_pausing {
            self.backend.want_survey();
        }
    }
}

/// `last` is what the batch system last said.
async fn survey(backend: &Backend, config: &Config, readings: &Readings, last: &mut Seen) -> Survey {
    let answer = backend.survey(config.pools.iter().map(PoolConfig::territory).collect()).await;
    let outage = answer.map(|seen| *last = seen).err().map(|error| format!("{error:#}"));
    let mut survey =
        Survey { load: last.load.clone(), reasons: last.reasons.clone(), outage, ..Survey::default() };
    monitor::add_readings(&mut survey, config, readings);
    survey
}

/// The survey with which the site starts, and its config with the pools as they are then.
pub(super) async fn first(
    backend: &Backend,
    site: &std::path::Path,
    loaded: Loaded,
    readings: &Readings,
) -> anyhow::Result<(Loaded, Survey, Seen)> {
    let (stored, mut last) = (crate::config::Roster::read(site)?, Seen::default());
    let loaded = loaded.with(stored.following(&loaded.written.pools, &[], false));
    let found = survey(backend, &loaded.config, readings, &mut last).await;
    let roster = loaded.roster.following(&loaded.written.pools, &last.nodes, false);
    if roster == stored {
        return Ok((loaded, found, last));
    }
    roster.write(site)?;
    let loaded = loaded.with(roster);
    let found = survey(backend, &loaded.config, readings, &mut last).await;
    Ok((loaded, found, last))
}

/// Whether any job waits or runs, and whether any booking depends on the places that nodes have in their pools.
fn business(site: &Site) -> (bool, bool) {
    let mut open = site
        .live_entries()
        .filter(|entry| entry.contract.receipt.is_none() && entry.contract.proposal.host() == site.id());
    let has_bookings = open.next().is_some() || site.reservations().next().is_some();
    let has_jobs = site.live_jobs().any(|job| job.state == intertie_core::JobState::Waiting);
    (has_jobs, has_bookings)
}

pub(super) async fn watch(daemon: Arc<Daemon>, mut last: Seen) {
    let (mut was_down, mut gap) = (false, Duration::ZERO);
    loop {
        let (loaded, readings, begun) = (daemon.loaded(), daemon.readings.borrow().clone(), Instant::now());
        let survey = survey(&daemon.backend, &loaded.config, &readings, &mut last).await;
        match (std::mem::replace(&mut was_down, survey.outage.is_some()), &survey.outage) {
            (false, Some(why)) => {
                tracing::warn!("nothing new starts until the batch system answers: {why:?}")
            }
            (true, None) => tracing::info!("the batch system answers again"),
            _ => {}
        }
        // A large cluster's controller spends at most a fifth of its time on these queries.
        let rest = if was_down { LEAST_GAP } else { LEAST_GAP.max(begun.elapsed() * 4) }.max(last.rest);
        let backend = &loaded.config.backend;
        if !backend.kind().is_batch() {
            daemon.engine.event(Event::Surveyed(survey)).await;
            tokio::time::sleep(HOSTS_EVERY).await;
            continue;
        }
        let (has_jobs, has_bookings) = daemon
            .engine
            .call(move |site| (site.handle(now(), Event::Surveyed(survey)), business(site)).1)
            .await;
        if !was_down {
            daemon.surveys.state().nodes = std::mem::take(&mut last.nodes).into();
            match daemon.follow_cluster(!has_bookings).await {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) => tracing::warn!("the pools cannot follow the cluster: {error:#}"),
            }
        }
        let poll = Duration::from(backend.poll.get_ref().0).max(rest);
        daemon.surveys.fresh_until.send_replace(Instant::now() + poll);
        if !was_down {
            dismiss_strays(&daemon).await;
        }
        let is_busy = has_jobs || daemon.backend.is_busy();
        {
            let mut state = daemon.surveys.state();
            state.is_pausing = !is_busy && state.alert_until <= Instant::now();
            gap = if state.is_pausing { (gap * 2).min(LONGEST_GAP).max(poll) } else { poll };
        }
        tokio::time::sleep(rest).await;
        tokio::time::timeout(gap - rest, daemon.backend.survey_wanted()).await.ok();
    }
}

/// Takes from the batch system whatever belongs to no open contract: what has ended, and what a crash has left.
async fn dismiss_strays(daemon: &Daemon) {
    let mut strays = daemon.backend.strays();
    if strays.is_empty() {
        return;
    }
    let keep = daemon.loaded().config.files.keep_results.0;
    let (with_jobs, day) = (daemon.backend.with_jobs(), intertie_protocol::Span::days(1));
    let closed = move |site: &intertie_core::Site| {
        // A partner may yet bring back the contract of a reservation. A job that a restored site does not know is left to
        // run, and its folder stays for as long as results do.
        let is_catching_up =
            site.unheard().next().is_some() || site.recovery().is_some_and(|one| one.heard.is_empty());
        let is_within =
            |span| site.recovery().is_some_and(|one| intertie_host::clock::now() < one.since + span);
        let is_spared =
            |contract| is_catching_up && is_within(day) || with_jobs.contains(&contract) && is_within(keep);
        strays.retain(|contract| !is_spared(*contract) || site.entry(*contract).is_some());
        strays.retain(|contract| site.reservation(*contract).is_none());
        strays.retain(|contract| site.entry(*contract).is_none_or(|entry| entry.contract.receipt.is_some()));
        strays
    };
    let dismissals =
        daemon.engine.query(closed).await.into_iter().map(|contract| daemon.backend.dismiss(contract));
    futures::future::join_all(dismissals).await;
}
