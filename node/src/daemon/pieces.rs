//! Moving a large file of a contract in pieces, so that only the chunks cross the wire which the receiver lacks.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use intertie_core::{Site, Source};
use intertie_host::disk::{self, Whose};
use intertie_net::{Purpose, Stream, read_value, write_value};
use intertie_protocol::{Blob, Feature, Hash, Opening, Part, SiteId, Size};
use intertie_trees::{Owner, Pieces, Wanted, Writer};
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::Daemon;
use super::bridge::{pump, reading, reading_with, writing};
use super::cache::owner_of;
use super::probes::Timed;
use super::transfer::{STALL, UNREAD};

/// The bounds on the files that are remembered: how many, and their pieces in all.
const MOST_FILES: usize = 256;
const MOST_PIECES: usize = 1 << 19;
/// A new file is compared with so many of the newest that have come the same way.
const MOST_COMPARED: usize = 8;
/// A smaller file within an archive is cut together with its neighbours.
const SMALLEST_INNER: u64 = 4096;

/// Whose file it is, the site that has sent it, and the host of its job. Those sites know all files that have the same.
type Way = (Owner, SiteId, SiteId);

/// The files that have come in pieces since the daemon started, the newest last. Some may have been deleted since.
#[derive(Default)]
pub(super) struct Fetched(Mutex<VecDeque<(Way, PathBuf, Pieces)>>);

impl Fetched {
    fn like(&self, way: &Way) -> Vec<(PathBuf, Pieces)> {
        let all = self.0.lock().expect("a panic ends the process");
        let same = all.iter().rev().filter(|(other, path, _)| other == way && path.exists());
        same.take(MOST_COMPARED).map(|(_, path, pieces)| (path.clone(), pieces.clone())).collect()
    }

    fn add(&self, way: Way, path: &Path, pieces: Pieces) {
        let mut all = self.0.lock().expect("a panic ends the process");
        all.push_back((way, path.into(), pieces));
        while all.len() > MOST_FILES
            || all.iter().map(|(.., pieces)| pieces.count()).sum::<usize>() > MOST_PIECES
        {
            all.pop_front();
        }
    }
}

/// Where the files lie within a tar archive, as far as it can be read.
fn inner_files(archive: &File) -> Vec<Range<u64>> {
    let mut archive = tar::Archive::new(archive);
    // Raw entries are not interpreted, so no long name is read into memory.
    let entries = archive.entries_with_seek().into_iter().flat_map(|all| all.raw(true)).map_while(Result::ok);
    let files =
        entries.filter(|entry| entry.header().entry_type().is_file() && entry.size() >= SMALLEST_INNER);
    let place = |entry: tar::Entry<_>| {
        entry.raw_file_position()..entry.raw_file_position().saturating_add(entry.size())
    };
    files.map(place).take(Pieces::MOST_INNER).collect()
}

impl Daemon {
    /// It gives `None` if the site does not give the file in pieces.
    async fn ask_for_pieces(
        &self,
        site: SiteId,
        contract: Hash,
        part: Part,
        purpose: Purpose,
    ) -> io::Result<Option<Stream>> {
        if !self.engine.query(move |own| own.has_feature(site, Feature::Trees)).await {
            return Ok(None);
        }
        let mut stream = self.net.open(site, purpose).await?;
        write_value(&mut stream, &Opening::Pieces { contract, part }).await?;
        Ok(timeout(STALL, read_value::<bool>(&mut stream)).await??.then_some(stream))
    }

    /// Completes the `.part` file beside `path`, and says whether it did. A small file is not worth a second round trip.
    pub(super) async fn fetch_pieces(
        &self,
        (from, contract): (SiteId, Hash),
        (part, blob): (Part, Blob),
        (path, whose): (&Path, Whose),
    ) -> io::Result<bool> {
        if !(Size::SMALL_FILE + 1..=Pieces::LARGEST_FILE).contains(&blob.size) {
            return Ok(false);
        }
        let proposal =
            self.engine.query(move |site: &Site| Some(site.entry(contract)?.contract.proposal)).await;
        let Some(proposal) = proposal else { return Ok(false) };
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path.with_extension("part"))?;
        let file =
            spawn_blocking(move || disk::allot(&file, blob.size, whose).map(|()| Arc::new(file))).await??;
        let Some(mut stream) = self.ask_for_pieces(from, contract, part, Purpose::Bytes(blob.size)).await?
        else {
            return Ok(false);
        };
        let pieces = reading(&mut stream, move |from| Pieces::read(from, blob.size)).await?;
        // The sender learns which chunks are here, so they are looked for only among files that it has had.
        let (way, shelf) =
            ((owner_of(&proposal), from, proposal.host()), self.cache.shelf(owner_of(&proposal)));
        let (trees, singles): (Vec<_>, _) =
            (proposal.all_trees().map(|tree| shelf.tree(tree.hash)).collect(), self.fetched.like(&way));
        let (own, into) = (pieces.clone(), file.clone());
        let (wanted, bytes) = spawn_blocking(move || own.gather(&into, &trees, &singles)).await??;
        let (own, bits, was_alone) = (pieces.clone(), wanted.0.clone(), self.dispatcher.is_one_transfer());
        writing(&mut stream, move |to| Writer::new(to, true)?.blocks(&bits[..])).await?;
        let mut stream = Timed::new(stream, bytes);
        reading(&mut stream, move |from| own.fill(&file, &wanted, from)).await?;
        self.note_speed((from, contract), stream.watch.bandwidth().filter(|_| was_alone)).await;
        self.fetched.add(way, path, pieces);
        Ok(true)
    }

    pub(super) async fn serve_pieces(
        &self,
        (site, contract): (SiteId, Hash),
        part: Part,
        mut stream: Stream,
    ) -> io::Result<()> {
        let file = match self.engine.query(move |own| own.file_for(site, contract, part)).await {
            Some(Source::Inputs(hash)) => File::open(self.files.inputs(self.net.id(), hash)).ok(),
            Some(Source::Backend) => self.backend.open(contract, part).ok(),
            // Nothing is stored on the way. A break anywhere makes the asker resume.
            Some(Source::Onward(next, further)) => {
                let answer =
                    timeout(STALL, self.ask_for_pieces(next, further, part, Purpose::Other)).await??;
                write_value(&mut stream, &answer.is_some()).await?;
                let Some(answer) = answer else { return Ok(()) };
                let ((mut from_asker, mut to_asker), (mut from_next, mut to_next)) =
                    (tokio::io::split(stream), tokio::io::split(answer));
                let asking = async { pump(&mut from_asker, &mut to_next, std::time::Duration::MAX).await };
                tokio::select! {
                    _ = asking => return Ok(()),
                    answered = pump(&mut from_next, &mut to_asker, UNREAD) => answered?,
                }
                return timeout(UNREAD, to_asker.shutdown()).await?;
            }
            Some(Source::Stdin(_)) | None => None,
        };
        write_value(&mut stream, &file.is_some()).await?;
        let Some(file) = file else { return Ok(()) };
        let offer = move |to| {
            let inner =
                if matches!(part, Part::Inputs | Part::Outputs) { inner_files(&file) } else { vec![] };
            Ok((Pieces::offer(&file, &inner, &mut Writer::new(to, true)?)?, file))
        };
        let (pieces, file) = writing(&mut stream, offer).await?;
        // The asker first copies and checks what it has.
        let wanted = reading_with(&mut stream, UNREAD, Wanted::read).await?;
        writing(&mut stream, move |to| pieces.send(&file, &wanted, &mut Writer::new(to, true)?)).await?;
        timeout(UNREAD, stream.shutdown()).await?
    }
}
