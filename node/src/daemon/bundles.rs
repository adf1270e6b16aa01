//! Reading the journal of a bundle at its home, while the bundle runs and once it is over.

use std::fs::File;
use std::io::{self, BufReader};
use std::time::Duration;

use intertie_core::{Arrival, Event, Job, Site};
use intertie_host::disk;
use intertie_net::Purpose;
use intertie_protocol::{Ending, Hash, Outcome, Part, SiteId};
use intertie_runner::journal;
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;

use super::transfer::STALL;
use super::{Daemon, Results, fetch};

const ROOM_EVERY: Duration = Duration::from_secs(1);

impl Daemon {
    /// Finds how many members a running bundle keeps, if its host has handed back the rest.
    pub(super) async fn peek(
        &self,
        contract: Hash,
        from: SiteId,
        members: usize,
    ) -> io::Result<Option<usize>> {
        let _alone = self.files.exclusive(&self.files.result(contract, Part::Stdin)).await;
        if from == self.net.id() {
            let file = BufReader::new(self.backend.open(contract, Part::Stdout)?);
            return spawn_blocking(move || journal::handed_back(file, members)).await?;
        }
        let asked = tokio::time::timeout(
            STALL,
            fetch(&self.net, from, contract, Part::Stdout, 0, Purpose::of(false)),
        );
        let Some(bytes) = asked.await?? else { return Ok(None) };
        let bytes = BufReader::new(SyncIoBridge::new(bytes));
        spawn_blocking(move || journal::handed_back(bytes, members)).await?
    }

    /// Writes each member's files under their own names, and gives each member's outcome.
    async fn split(&self, contract: Hash, bundle: &Job, outcome: &Outcome) -> io::Result<Vec<Outcome>> {
        let (files, members) = (self.files.clone(), bundle.task.bundle().map_or(0, |own| own.members.len()));
        let positions = bundle.bundle().map(|own| own.positions.clone()).unwrap_or_default();
        let (has_journal, is_whole) = (outcome.stdout.is_some(), outcome.ending == Ending::Lost);
        spawn_blocking(move || {
            if !has_journal {
                return Ok(vec![]);
            }
            let open = |member: usize, part| match positions.get(member) {
                Some(position) => {
                    File::create(files.result(Results { contract, position: Some(*position) }, part))
                }
                // It has been handed back, so whatever the host says of it is of no use.
                None => File::options().write(true).open("/dev/null"),
            };
            let journal =
                BufReader::with_capacity(64 << 10, File::open(files.result(contract, Part::Stdout))?);
            let outcomes = journal::split(journal, members, is_whole, open)?;
            if outcomes.iter().any(|outcome| outcome.files().next().is_some()) {
                files.sync_results()?;
            }
            Ok(outcomes)
        })
        .await?
    }

    /// Does for each member what is done for a job whose files have come home.
    pub(super) async fn receive_bundle(
        &self,
        contract: Hash,
        bundle: &Job,
        outcome: &Outcome,
    ) -> Result<Arrival, String> {
        let outcomes = loop {
            match self.split(contract, bundle, outcome).await {
                Err(error) if disk::is_full(&error) => {
                    self.engine.event(Event::Stalled(contract, error.to_string())).await
                }
                split => {
                    break split
                        .map_err(|error| format!("the files of its bundle could not be read: {error}"))?;
                }
            }
            tokio::time::sleep(ROOM_EVERY).await;
        };
        let (Some(own), mut members) = (bundle.bundle(), Vec::new()) else { return Ok(Arrival::default()) };
        let (array, is_delivered) =
            (own.array, bundle.request.personal.as_ref().is_some_and(|one| one.is_delivered));
        for (&position, outcome) in own.positions.iter().zip(outcomes) {
            let needs_care =
                outcome.started.is_some() && (is_delivered || outcome.ending != Ending::Exited(0));
            let task = match needs_care {
                true => self.engine.query(move |site: &Site| site.task(&site.job(array)?, position)).await,
                false => None,
            };
            let arrival = match task {
                Some(task) => {
                    self.receive_job(Results { contract, position: Some(position) }, &task, &outcome, 0).await
                }
                None => Ok(Arrival::default()),
            };
            members.push((outcome, arrival));
        }
        Ok(Arrival { members, ..Arrival::default() })
    }
}
