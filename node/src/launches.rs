//! Notes from which a restore takes back the home jobs that are with the backend. No partner knows of those, and a backup
//! lacks the ones that were submitted after it.
//!
//! `launches/CONTRACT` holds the job, its contract and its charter, from the launch until the contract is purged. A restore
//! renames the notes that it has used, and so tells the daemon that those contracts need not be doubted.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::Result;
use intertie_core::{Record, StoreReader};
use intertie_host::files::make_private;
use intertie_protocol::{Ending, Hash, codec};
use intertie_runner::wrapper::folder;
use intertie_runner::wrapper::folder::Claim;
use intertie_store::{Store, format};

use crate::folder::Folder;

const RESTORED: &str = "restored";

#[derive(Clone)]
pub(crate) struct Launches {
    site: PathBuf,
    folder: PathBuf,
}

impl Launches {
    pub(crate) fn new(site: &Folder) -> io::Result<Self> {
        let folder = site.path().join("launches");
        make_private(&folder).map(|()| Self { site: site.path().into(), folder })
    }

    fn path(&self, contract: Hash) -> PathBuf {
        self.folder.join(contract.to_string())
    }

    fn all(&self, extension: Option<&str>) -> BTreeSet<Hash> {
        let paths = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|file| file.path());
        let alike = paths.filter(|path| path.extension() == extension.map(AsRef::as_ref));
        alike.filter_map(|path| path.file_stem()?.to_str()?.parse().ok()).collect()
    }

    /// Writes what the store has now. A note that a power cut tears is of no use, and does no harm.
    pub(crate) fn note(&self, store: &Store, contract: Hash) -> io::Result<()> {
        let Some(entry) = store.entry(contract) else { return Ok(()) };
        let proposal = &entry.contract.proposal;
        // A job in a reservation ends with it, and a restore ends every reservation.
        let job = store.job(proposal.job).filter(|_| proposal.appointment.is_none() && !entry.is_doubted);
        let Some((job, charter)) = job.zip(store.edition(proposal.charter)) else { return Ok(()) };
        let array = job
            .of_array()
            .and_then(|array| store.job(array))
            .map(|array| format::encode(&Record::Job(array)));
        let records = [Record::Job(job), Record::Entry(entry), Record::Edition(charter)];
        self.remove(contract);
        fs::write(self.path(contract), codec::encode(&(records.each_ref().map(format::encode), array)))
    }

    pub(crate) fn remove(&self, contract: Hash) {
        for path in [self.path(contract), self.path(contract).with_extension(RESTORED)] {
            fs::remove_file(path).ok();
        }
    }

    /// The contracts that the last restore has taken back, and that have not been launched again since.
    pub(crate) fn restored(&self) -> BTreeSet<Hash> {
        self.all(Some(RESTORED))
    }

    /// Whether the backend has the job and has not given it up. Otherwise a later attempt may have run elsewhere.
    fn is_with_backend(&self, contract: Hash) -> io::Result<bool> {
        let folder = folder::Folder::of(&self.site, contract);
        let ending = folder.outcome()?.map(|outcome| outcome.ending);
        let is_given_up = matches!(ending, Some(Ending::NotStarted | Ending::Lost | Ending::Preempted))
            || matches!(folder.claimant()?, Some(Claim::Withdrawn(_)));
        Ok(folder.exists()? && !is_given_up)
    }

    /// Adds the noted jobs to a store that has been made from a backup, or from nothing. Returns how many.
    pub(crate) fn restore(&self, store: &Store) -> Result<usize> {
        let known = |record| if let Record::Charter(charter) = record { Some(charter.vo()) } else { None };
        let mut vos: BTreeSet<_> = store.live_records()?.into_iter().filter_map(known).collect();
        for contract in self.restored() {
            fs::rename(self.path(contract).with_extension(RESTORED), self.path(contract))?;
        }
        let mut count = 0;
        for contract in self.all(None) {
            let (bytes, array) =
                codec::decode::<([Vec<u8>; 3], Option<Vec<u8>>)>(&fs::read(self.path(contract))?)
                    .ok()
                    .unzip();
            let records = bytes.map(|all| all.map(|bytes| format::decode(&bytes)));
            let is_unknown =
                |array: &Record| matches!(array, Record::Job(job) if store.job(job.id).is_none());
            let array = array.flatten().and_then(|bytes| format::decode(&bytes).ok()).filter(is_unknown);
            let Some([Ok(job), Ok(entry), Ok(Record::Edition(charter))]) = records else { continue };
            let has_ended = store.entry(contract).is_some_and(|entry| entry.contract.receipt.is_some());
            if !has_ended && self.is_with_backend(contract)? {
                let newest = vos.insert(charter.vo()).then(|| Record::Charter(charter.clone()));
                store.apply(
                    &[job, entry, Record::Edition(charter)]
                        .into_iter()
                        .chain(newest)
                        .chain(array)
                        .collect::<Vec<_>>(),
                )?;
                fs::rename(self.path(contract), self.path(contract).with_extension(RESTORED))?;
                count += 1;
            }
        }
        Ok(count)
    }

    /// Removes the notes of contracts for which `is_over` holds.
    pub(crate) fn sweep(&self, is_over: impl Fn(Hash) -> bool) {
        self.all(None)
            .into_iter()
            .filter(|contract| is_over(*contract))
            .for_each(|contract| self.remove(contract));
    }
}
