//! Has a user's command run, or their mail sent, when their job is over. Each such job has an empty file under its id. That file is
//! renamed before the deed is done, so a crash may lose a deed and never repeats one.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use intertie_api_types::states::JobStatus;
use intertie_backend::ErrandLimit;
use intertie_core::{Job, Site};
use intertie_host::files::{make_private, sync};
use intertie_protocol::{Ending, Hash, JobId};
use intertie_runner::at_end::Ended;
use intertie_runner::deputy::{self, Errand};

use super::{Daemon, RETRY_WITHIN};

const DONE: &str = "done";
const DEPUTY_EVERY: Duration = Duration::from_secs(2);
static DEEDS: ErrandLimit = ErrandLimit::new();

fn ended(site: &Site, job: &Job) -> Ended {
    let attempt = job.current_attempt();
    let ending = attempt.and_then(|attempt| attempt.outcome.as_ref()).map(|outcome| outcome.ending);
    let words = [job.last_words.as_str(), job.note.as_str()].into_iter().filter(|words| !words.is_empty());
    Ended {
        job: job.id,
        name: job.request.name.clone().unwrap_or_default(),
        state: JobStatus::of(job.state, false).to_string(),
        exit_code: match ending {
            Some(Ending::Exited(code)) => Some(code),
            Some(Ending::Signalled(signal)) => Some(signal.saturating_add(128)),
            _ => None,
        },
        site: attempt.map(|attempt| site.name_of(attempt.site)).unwrap_or_default(),
        reason: words.collect::<Vec<_>>().join("; "),
    }
}

impl Daemon {
    fn deeds(&self) -> PathBuf {
        self.folder.path().join("at-end")
    }

    /// The jobs whose deeds are still to be done. It also forgets those that are done and can no longer be retried.
    fn due(&self) -> io::Result<Vec<JobId>> {
        let mut due = Vec::new();
        for entry in fs::read_dir(self.deeds())?.flatten() {
            let age =
                entry.metadata().and_then(|about| about.modified()).ok().and_then(|at| at.elapsed().ok());
            match entry.file_name().to_string_lossy().parse() {
                Ok(job) => due.push(job),
                Err(_) if age > Some((RETRY_WITHIN + RETRY_WITHIN).into()) => fs::remove_file(entry.path())?,
                Err(_) => {}
            }
        }
        Ok(due)
    }

    pub(super) fn mandates_of_deeds(&self) -> io::Result<Vec<Hash>> {
        use intertie_core::StoreReader;
        Ok(self.due()?.into_iter().filter_map(|job| self.store.job(job)?.request.mandate()).collect())
    }

    /// Takes up those that an earlier run of the daemon has left.
    pub(super) fn await_ends(self: &Arc<Self>) -> io::Result<()> {
        make_private(&self.deeds())?;
        self.due().map(|due| due.into_iter().for_each(|job| self.attend(job)))
    }

    /// It is safe to repeat.
    pub(crate) async fn await_end_of(self: &Arc<Self>, job: JobId) -> io::Result<()> {
        let (folder, path) = (self.deeds(), self.deeds().join(job.to_string()));
        let _only_writer = self.files.exclusive(&path).await;
        if !path.exists() && !path.with_extension(DONE).exists() {
            tokio::task::spawn_blocking(move || File::create(path).and_then(|_| sync(&folder))).await??;
            self.attend(job);
        }
        Ok(())
    }

    /// Has the deed done again for a job that is retried, if it has one.
    pub(crate) async fn await_next_end_of(self: &Arc<Self>, job: JobId) -> io::Result<()> {
        match fs::remove_file(self.deeds().join(format!("{job}.{DONE}"))) {
            Ok(()) => self.await_end_of(job).await,
            Err(_) => Ok(()),
        }
    }

    fn attend(self: &Arc<Self>, job: JobId) {
        let daemon = self.clone();
        tokio::spawn(async move {
            if let Err(error) = daemon.do_at_end(job).await {
                tracing::warn!("what job {} asks for at its end has failed: {error:#}", job.short());
            }
        });
    }

    async fn do_at_end(&self, id: JobId) -> Result<()> {
        let path = self.deeds().join(id.to_string());
        let over = loop {
            let mut changes = self.dispatcher.follow(id);
            let look =
                move |site: &Site| site.job(id).map(|job| (job.is_live(), ended(site, &job), job.request));
            match self.engine.query(look).await {
                Some((true, ..)) => changes.changed().await.ok(),
                over => {
                    break over.and_then(|(_, ended, request)| Some((ended, self.mandates.proxy(&request)?)));
                }
            };
        };
        let Some((ended, proxy)) = over else { return Ok(fs::remove_file(path)?) };
        let _turn = DEEDS.take(proxy.uid).await?;
        while deputy::check(&proxy.site, proxy.uid).is_err() {
            tokio::time::sleep(DEPUTY_EVERY).await;
        }
        let (only_writer, folder) = (self.files.exclusive(&path).await, self.deeds());
        let deed = move || {
            File::open(&path)?.set_modified(SystemTime::now())?;
            fs::rename(&path, path.with_extension(DONE))
                .and_then(|()| sync(&folder))
                .context("cannot note it")?;
            drop(only_writer);
            proxy.call(&Errand::AtEnd(ended), &[])
        };
        tokio::task::spawn_blocking(deed).await?
    }
}
