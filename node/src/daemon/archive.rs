//! Moving old, settled contracts out of the store, into a ledger file that still verifies.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use intertie_core::{Archived, Entry, Job, Lines, Record, Role, Site, StoreReader, command};
use intertie_host::clock::now;
use intertie_host::files::{make_private, sync};
use intertie_protocol::{SiteId, Time};

use super::Daemon;
use super::past::Past;
use crate::export::ledger::{self, Writer};

const PAGE: usize = 200;

#[derive(Default)]
pub(crate) struct Moved {
    pub(crate) file: Option<PathBuf>,
    pub(crate) contracts: u64,
    pub(crate) jobs: u64,
    /// The sites with which older contracts have stayed.
    pub(crate) held_back: Vec<SiteId>,
}

impl Daemon {
    /// For each site, the time up to which its ledger has been seen to be the same as this one's.
    async fn agreed(&self, before: Time) -> BTreeMap<SiteId, Time> {
        let mut agreed = BTreeMap::new();
        for (site, until) in self.engine.query(move |site| site.archivable(before)).await {
            if site == self.net.id() || self.engine.query(move |own| own.write_off_of(site).is_some()).await {
                agreed.insert(site, until);
            } else if let Ok(comparison) = self.compare(site).await {
                agreed.insert(site, comparison.alike_until.map_or(until, |alike| alike.min(until)));
            }
        }
        agreed
    }

    pub(crate) async fn archive(self: &Arc<Self>, before: Time) -> Result<Moved> {
        let agreed = self.agreed(before).await;
        let _alone = (self.archiving.write().await, self.scanning.lock().await);
        let ((mut moved, lines), daemon) = (self.write_archive(before, agreed).await?, self.clone());
        let (store, me) = (&daemon.store, daemon.net.id());
        let is_past = |record: &Record| match record {
            Record::Entry(Entry { contract, .. }) => {
                lines.get(&contract.other(me)).is_some_and(|line| contract.grant.issued < *line)
            }
            // An array's tasks and lines go when the array has gone.
            Record::Job(job) if let Some(array) = job.of_array() => store.job(array).is_none(),
            Record::Lines(lines) => store.job(lines.array).is_none(),
            Record::Job(job) => {
                let is_open =
                    job.attempt.as_ref().is_some_and(|attempt| store.entry(attempt.contract).is_some());
                let waits = job.parts().any(|part| store.entry(part.contract).is_some());
                job.state.ended().is_some_and(|ended| ended < before) && !is_open && !waits
            }
            _ => false,
        };
        tokio::task::block_in_place(|| {
            // Contracts come first, since a job goes only when its own have.
            for kind in [Entry::KIND, Job::RESERVATION, Job::KIND, Job::OF_ARRAY, Lines::KIND] {
                let goes = |record: &Record| !record.is_live() && is_past(record);
                let mut going =
                    store.records_of(kind).filter(|record| record.as_ref().map_or(true, goes)).peekable();
                while going.peek().is_some() {
                    let gone = store.remove(kind, going.by_ref().take(PAGE).collect::<Result<_>>()?);
                    let counts = |record: &&Record| matches!(record, Record::Job(job) if !matches!(job.role, Role::SubJob(_)) && job.array().is_none() && job.bundle().is_none());
                    moved.jobs += gone.iter().filter(counts).count() as u64;
                }
            }
            store.sync()
        })?;
        Ok(moved)
    }

    /// The file is durable, and has been checked, before the site notes that it holds the contracts. Returns, for each
    /// site, the time before which it has all that the store has.
    async fn write_archive(
        &self,
        before: Time,
        agreed: BTreeMap<SiteId, Time>,
    ) -> Result<(Moved, BTreeMap<SiteId, Time>)> {
        let (me, folder, mut moved) = (self.net.id(), self.folder.archive(), Moved::default());
        make_private(&folder)?;
        let mut file = BufWriter::new(tempfile::NamedTempFile::with_prefix_in(".draft-", &folder)?);
        let begin = move |site: &Site| {
            let reach = site.archivable(before).into_iter();
            let lines = reach.filter_map(|(partner, until)| {
                Some((partner, (until.min(*agreed.get(&partner)?), site.archived(partner))))
            });
            (lines.collect::<BTreeMap<SiteId, (Time, Archived)>>(), site.all_papers().0)
        };
        let ((mut lines, certificates), mut writer) = (self.engine.query(begin).await, Writer::default());
        file.write_all(writer.head(me, &certificates, &[], &[]).as_bytes())?;
        let mut after = None;
        loop {
            let mut page = StoreReader::contracts(&self.store, after, PAGE);
            page.retain(|contract| contract.grant.issued < before);
            let Some(last) = page.last() else { break };
            after = Some(last.place());
            let mut ids = Vec::new();
            for contract in page {
                let partner = contract.other(me);
                match lines.get_mut(&partner).filter(|(until, _)| contract.grant.issued < *until) {
                    // Left by an archiving that was cut short, or made since one whose clock was ahead.
                    Some((_, archived)) if contract.grant.issued < archived.before => ids.push(contract.id()),
                    Some((_, archived)) => {
                        anyhow::ensure!(
                            contract.received.is_some(),
                            "an old contract has just turned up; try again"
                        );
                        archived.add(&contract);
                        ids.push(contract.id());
                    }
                    None => moved.held_back.extend((!moved.held_back.contains(&partner)).then_some(partner)),
                }
            }
            let gather =
                move |site: &Site| ids.into_iter().map(|id| site.evidence(id)).collect::<Option<Vec<_>>>();
            let page = self
                .engine
                .query(gather)
                .await
                .context("a document of a contract is missing from the store")?;
            moved.contracts += page.len() as u64;
            tokio::task::block_in_place(|| {
                page.iter().try_for_each(|one| anyhow::Ok(file.write_all(writer.contract(one)?.as_bytes())?))
            })?;
        }
        if moved.contracts == 0 {
            return Ok((moved, BTreeMap::new()));
        }
        let reach = lines.iter().map(|(partner, (until, _))| (*partner, *until)).collect();
        let content = writer.content();
        let seal = self.engine.query(move |site| site.seal(now(), content)).await;
        file.write_all(writer.seal(&seal).as_bytes())?;
        let path = folder.join(format!("ledger-{}.json", seal.issued.to_string().replace(':', "")));
        tokio::task::block_in_place(|| {
            let file = file.into_inner()?;
            ledger::verify(std::io::BufReader::new(file.reopen()?))
                .context("the new archive does not verify")?;
            file.persist_noclobber(&path)?.sync_all()?;
            anyhow::Ok(folder.ancestors().take(2).try_for_each(sync)?)
        })?;
        tokio::task::block_in_place(|| Past::open(&folder))?;
        let note = move |site: &mut Site| {
            for (until, archived) in lines.into_values().filter(|(until, archived)| *until > archived.before)
            {
                site.execute(now(), command::NoteArchived(Archived { before: until, ..archived }));
            }
        };
        self.engine.call(note).await;
        Ok((Moved { file: Some(path), ..moved }, reach))
    }

    /// Takes from a ledger file the site's contracts that a restore could not bring back, and returns how many.
    pub(crate) async fn import(&self, file: std::fs::File) -> Result<u64> {
        let (engine, runtime, mut taken) = (self.engine.clone(), tokio::runtime::Handle::current(), 0);
        let read = move |_: &_| {
            let mut page = Vec::new();
            let mut take = |page| {
                taken += runtime.block_on(engine.execute(command::Import(page)))?;
                anyhow::Ok(())
            };
            ledger::read(std::io::BufReader::new(file), &mut |evidence| {
                page.push(evidence);
                if page.len() < PAGE { Ok(()) } else { take(std::mem::take(&mut page)) }
            })?;
            take(page).map(|()| taken)
        };
        self.scan(read).await?
    }
}
