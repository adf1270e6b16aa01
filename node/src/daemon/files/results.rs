//! The files of results that have come home: their names, and when they are deleted.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use intertie_core::{Attempt, Job, StoreReader};
use intertie_protocol::{Hash, Outcome, Part, Proposal, Span, Time};

use super::{Files, UNUSED_FOR, changed, remove};

/// Names the results of a contract, or those of the task at one position of the bundle that it has run.
#[derive(Clone, Copy)]
pub(crate) struct Results {
    pub(crate) contract: Hash,
    pub(crate) position: Option<u32>,
}

impl From<Hash> for Results {
    fn from(contract: Hash) -> Self {
        Self { contract, position: None }
    }
}

impl Results {
    /// The results that a job has left in its present attempt, with its outcome.
    pub(crate) fn of(job: &Job) -> Option<(Self, &Outcome)> {
        let (attempt, place) = (job.current_attempt()?, job.place().filter(|place| place.is_bundled));
        Some((
            Self { contract: attempt.contract, position: place.map(|place| place.position) },
            attempt.outcome.as_ref()?,
        ))
    }

    /// The results to which a file belongs, by its name.
    fn in_file(path: &Path) -> Option<Self> {
        let mut words = path.file_name()?.to_str()?.split('-');
        Some(Self { contract: words.next()?.parse().ok()?, position: words.next()?.parse().ok() })
    }

    /// Whether no job will ever name these results of a settled contract. It gives `None` if the store cannot tell.
    fn are_unnamed(self, proposal: &Proposal, store: &impl StoreReader) -> Option<bool> {
        let job = store.job(proposal.job)?;
        let is_ours = |attempt: &Attempt| attempt.contract == self.contract;
        match (job.bundle(), self.position) {
            (None, _) => job.attempt.map(|last| last.number > proposal.attempt),
            (Some(_), _) if job.is_live() => None,
            // The members of a bundle that is over have their own files.
            (Some(_), None) => Some(true),
            (Some(bundle), Some(position)) => {
                let task = store.job(store.job(bundle.array)?.task_id(position)?);
                Some(!task.and_then(|task| task.attempt).is_some_and(|last| is_ours(&last)))
            }
        }
    }
}

impl Files {
    pub(crate) fn result(&self, of: impl Into<Results>, part: Part) -> PathBuf {
        let Results { contract, position } = of.into();
        let member = position.map(|position| format!("-{position}")).unwrap_or_default();
        self.results.join(format!("{contract}{member}-{part:?}").to_lowercase())
    }

    /// Makes all the results durable that have been written so far.
    pub(in crate::daemon) fn sync_results(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(fs::File::open(&self.results)?)?)
    }

    /// From when on the time for keeping a job's results counts: its end, or their arrival if that was later. `None`
    /// if none of them is here.
    pub(crate) fn kept_since(&self, of: Results, outcome: &Outcome) -> Option<Time> {
        let arrived = outcome.files().filter_map(|(part, _)| changed(&self.result(of, part))).max()?;
        let arrived = arrived.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Some(outcome.ended.max(Time(arrived.as_millis() as u64)))
    }

    pub(in crate::daemon) fn sweep_results(&self, archive: &impl StoreReader, keep: Span) -> io::Result<()> {
        for file in fs::read_dir(&self.results)? {
            let path = file?.path();
            let since = || {
                let contract = archive.entry(contract_of(&path)?)?.contract;
                let since = self.kept_since(contract.id().into(), &contract.receipt.as_ref()?.outcome);
                // Until the countersignature, the files have yet to be delivered.
                if contract.received.is_some() { since } else { Some(intertie_host::clock::now()) }
            };
            let is_old =
                changed(&path).and_then(|at| at.elapsed().ok()).is_some_and(|age| age > Duration::from(keep));
            if is_old && since().is_none_or(|since| since + keep <= intertie_host::clock::now()) {
                remove(&path)?;
            }
        }
        Ok(())
    }

    /// Deletes the results that no job names, of those that were written at `since` or later. It gives the time from which
    /// the next call must look. Most such results are deleted as their job moves on, but a crash can prevent that.
    pub(in crate::daemon) fn sweep_unnamed(
        &self,
        store: &impl StoreReader,
        since: SystemTime,
    ) -> io::Result<SystemTime> {
        let mut next = SystemTime::now() - UNUSED_FOR;
        for file in fs::read_dir(&self.results)? {
            let path = file?.path();
            let Some((results, written)) = Results::in_file(&path).zip(changed(&path)) else { continue };
            let Some(entry) = (written >= since).then(|| store.entry(results.contract)).flatten() else {
                continue;
            };
            if entry.contract.received.is_none() {
                next = next.min(written);
            } else if results.are_unnamed(&entry.contract.proposal, store) == Some(true) {
                remove(&path)?;
            }
        }
        Ok(next)
    }

    /// Deletes a contract's results, or with `only_unfinished` those that were still being fetched. Gives their bytes.
    pub(crate) fn delete_results(&self, of: Results, only_unfinished: bool) -> io::Result<u64> {
        let mut bytes = 0;
        for path in [Part::Stdout, Part::Stderr, Part::Outputs].map(|part| self.result(of, part)) {
            remove(&path.with_extension("part"))?;
            if !only_unfinished {
                bytes += path.metadata().map_or(0, |about| about.len());
                remove(&path)?;
            }
        }
        Ok(bytes)
    }
}

pub(super) fn contract_of(result: &Path) -> Option<Hash> {
    Results::in_file(result).map(|results| results.contract)
}
