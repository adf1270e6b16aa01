//! Where the daemon keeps its users' [mandates](intertie_runner::mandate). One stays for as long as its jobs' results do, since
//! `job fetch` and `job logs` need it. Its proof is removed a little after its jobs are over.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use intertie_core::{Job, Request, Site, SlurmId};
use intertie_host::files::{make_private, sync};
use intertie_protocol::{Hash, Span};
use intertie_runner::deputy;
use intertie_runner::deputy::{Absent, Errand, Proxy};
use intertie_runner::mandate::{Mandate, Numbers};

use super::files::UNUSED_FOR;
use crate::folder::Folder;

#[derive(Clone)]
pub(crate) struct Mandates {
    site: PathBuf,
    folder: PathBuf,
}

/// Those of the jobs that the site still looks after, or whose last contract may yet bring results.
pub(super) fn in_use(site: &Site) -> BTreeSet<Hash> {
    let open = site.live_entries().filter(|entry| entry.contract.consumer() == site.id());
    let late = open.filter_map(|entry| site.job(entry.contract.proposal.job)?.request.mandate());
    site.jobs_in_care().filter_map(|job| job.request.mandate()).chain(late).collect()
}

impl Mandates {
    pub(super) fn new(site: &Folder) -> io::Result<Self> {
        let folder = site.path().join("mandates");
        make_private(&folder).map(|()| Self { site: site.path().into(), folder })
    }

    pub(crate) fn path(&self, hash: Hash) -> PathBuf {
        self.folder.join(hash.to_string())
    }

    pub(crate) fn read(&self, hash: Hash) -> Result<Mandate> {
        Ok(Mandate::read(&File::open(self.path(hash)).context("the job's mandate is no longer kept")?)?.0)
    }

    /// Keeps one that has been uploaded. An empty file beside it names the user whose proof the deputy holds.
    pub(crate) fn adopt(&self, uploaded: &Path, hash: Hash, uid: Option<u32>) -> io::Result<()> {
        let path = self.path(hash);
        if path.exists() {
            return File::open(path)?.set_modified(SystemTime::now());
        }
        if let Some(uid) = uid.filter(|uid| !deputy::is_direct(*uid)) {
            File::create(path.with_extension(uid.to_string()))?;
        }
        match fs::hard_link(uploaded, &path) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                intertie_host::files::replace(&path, &fs::read(uploaded)?)
            }
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
            _ => sync(&self.folder),
        }
    }

    /// Says whether the site can still act as the job's user, and keeps the job's mandate from the next sweep.
    pub(crate) fn renew(&self, request: &Request) -> bool {
        let Some(path) = request.mandate().map(|hash| self.path(hash)) else { return true };
        let has_proof = |uid: u32| deputy::is_direct(uid) || path.with_extension(uid.to_string()).exists();
        super::Files::renew(&path).is_ok() && request.uid().is_none_or(has_proof)
    }

    /// The means to act as the job's user, if the site does that for this job.
    pub(super) fn proxy(&self, request: &Request) -> Option<Proxy> {
        let mandate = request.mandate().map(|hash| self.path(hash));
        Some(Proxy { site: self.site.clone(), uid: request.uid()?, mandate })
    }

    pub(super) fn sweep(&self, in_use: &BTreeSet<Hash>, keep: Span) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            let Some(hash) = path.file_stem().and_then(|name| name.to_str()?.parse().ok()) else { continue };
            let mandate = self.path(hash);
            let unused =
                mandate.metadata().and_then(|about| about.modified()).ok().and_then(|at| at.elapsed().ok());
            let is_older = |age: Duration| unused.map_or(!mandate.exists(), |unused| unused > age);
            match path.extension().and_then(|uid| uid.to_str()?.parse().ok()) {
                _ if in_use.contains(&hash) => File::open(&mandate)?.set_modified(SystemTime::now())?,
                Some(uid) if is_older(UNUSED_FOR) => {
                    let proxy = Proxy { site: self.site.clone(), uid, mandate: Some(mandate) };
                    if !proxy.call::<()>(&Errand::Retire, &[]).is_err_and(|error| error.is::<Absent>()) {
                        fs::remove_file(path)?;
                    }
                }
                None if is_older(Duration::from(keep) + UNUSED_FOR * 2) => fs::remove_file(path)?,
                _ => {}
            }
        }
        Ok(())
    }
}

/// Returns the numbers that the names of this job's files may hold.
pub(crate) fn numbers_of(job: &Job) -> Numbers {
    let array = job.request.slurm_id().and_then(SlurmId::array);
    Numbers { own: job.request.number, slurms: job.batch_id, array }
}
