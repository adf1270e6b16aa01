//! The archived contracts, in a form from which `usage` can read any stretch without checking signatures again.
//!
//! Each ledger file under `archive/` has an *extract* in `archive/extracts`: its contracts that no earlier extract has,
//! each as a length (`u32`) and a stored record. An extract stays when its ledger file is moved to another machine.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use intertie_core::{Archived, Entry, Record, StoreReader};
use intertie_host::files::make_private;
use intertie_protocol::{Contract, Time, Totals};
use intertie_store::{Store, format};

use crate::export::ledger;

/// The number of an extract, and the offset of a contract in it.
pub(crate) type Cursor = (usize, u64);

/// The extracts, oldest first.
pub(crate) struct Past(Vec<PathBuf>);

fn ledger_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ledger-")));
    files.sort();
    Ok(files)
}

/// Hands over each archived contract that the store lacks. `totals` is what the site knows that it has archived. This fails if
/// contracts are missing that may have ended `since`.
pub(crate) fn each_archived(
    (folder, store, totals): (&Path, &Store, &[Archived]),
    since: Time,
    mut each: impl FnMut(&Contract),
) -> Result<()> {
    let mut found = 0;
    Past::open(folder)?.read((0, 0), usize::MAX, |contract| {
        found += Totals::of(&contract).contracts;
        if store.entry(contract.id()).is_none() {
            each(&contract);
        }
    })?;
    let wanted: u64 = totals.iter().map(|one| one.lent.contracts + one.borrowed.contracts).sum();
    let line = totals.iter().map(|one| one.before).max().unwrap_or_default();
    ensure!(
        found >= wanted || since >= line,
        "{} archived contracts are not in {}; put their ledger files back, or ask only for the time since {line}",
        wanted - found,
        folder.display()
    );
    Ok(())
}

impl Past {
    /// Makes the extracts that are missing.
    pub(crate) fn open(archive: &Path) -> Result<Self> {
        if !archive.exists() {
            return Ok(Self(vec![]));
        }
        let folder = archive.join("extracts");
        make_private(&folder)?;
        let mut known = None;
        for path in ledger_files(archive)?.iter().filter(|path| path.extension() == Some("json".as_ref())) {
            let extract = folder.join(path.file_stem().unwrap_or_default());
            if extract.exists() {
                continue;
            }
            let known = match &mut known {
                Some(known) => known,
                None => known.insert(Self(ledger_files(&folder)?).ids()?),
            };
            let mut draft = BufWriter::new(tempfile::NamedTempFile::new_in(&folder)?);
            ledger::read(BufReader::new(File::open(path)?), &mut |evidence| {
                if known.insert(evidence.contract.id()) {
                    let bytes = format::encode(&Record::Entry(Entry::new(evidence.contract)));
                    draft.write_all(&[&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat())?;
                }
                Ok(())
            })
            .with_context(|| format!("cannot read the archive {}", path.display()))?;
            let draft = draft.into_inner()?;
            draft.as_file().sync_all()?;
            draft.persist(extract)?;
        }
        Ok(Self(ledger_files(&folder)?))
    }

    fn ids(&self) -> Result<HashSet<intertie_protocol::Hash>> {
        let mut ids = HashSet::new();
        self.read((0, 0), usize::MAX, |contract| _ = ids.insert(contract.id()))?;
        Ok(ids)
    }

    /// Hands over at most `most` contracts, and says where to go on unless those were the last.
    pub(crate) fn read(
        &self,
        from: Cursor,
        most: usize,
        mut each: impl FnMut(Contract),
    ) -> Result<Option<Cursor>> {
        let mut count = 0;
        for (number, path) in self.0.iter().enumerate().skip(from.0) {
            let mut file = BufReader::new(File::open(path)?);
            file.seek(SeekFrom::Start(if number == from.0 { from.1 } else { 0 }))?;
            while !file.fill_buf()?.is_empty() {
                if count == most {
                    return Ok(Some((number, file.stream_position()?)));
                }
                let (mut length, mut bytes) = ([0; 4], Vec::new());
                file.read_exact(&mut length)?;
                (&mut file).take(u32::from_le_bytes(length).min(2 << 20).into()).read_to_end(&mut bytes)?;
                let Ok(Record::Entry(entry)) = format::decode(&bytes) else {
                    bail!(
                        "{} is damaged; delete it, and it is made again from its ledger file",
                        path.display()
                    )
                };
                each(entry.contract);
                count += 1;
            }
        }
        Ok(None)
    }
}
