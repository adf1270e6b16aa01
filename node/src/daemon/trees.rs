//! Moving trees between sites. A host fetches a tree's manifest, and then the chunks that it lacks.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::time::Duration;

use intertie_core::TreeSource;
use intertie_host::disk::{self, Whose};
use intertie_net::{Purpose, Stream, read_value, write_value};
use intertie_protocol::{Blob, Hash, Opening, Proposal, Signed, SiteId};
use intertie_trees::{Arrival, MANIFEST, ROOT, Shelf, Wanted, Writer, send_chunks};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout};

use super::Daemon;
use super::bridge::{pump, reading, writing};
use super::cache::owner_of;
use super::files::ROOM_WITHIN;
use super::probes::Timed;
use super::transfer::{STALL, UNREAD};

fn refusal(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

impl Daemon {
    /// Asks for a tree's manifest, or for the `wanted` chunks. It gives `None` if the site says that it lacks the tree.
    async fn ask_for_tree(
        &self,
        (site, contract): (SiteId, Hash),
        tree: Blob,
        wanted: Option<Wanted>,
    ) -> io::Result<Option<Stream>> {
        let (opening, bytes) = match wanted {
            Some(_) => (Opening::Chunks { contract, tree: tree.hash }, tree.size),
            None => (Opening::Manifest { contract, tree: tree.hash }, tree.size / 64),
        };
        let mut stream = self.net.open(site, Purpose::Bytes(bytes)).await?;
        write_value(&mut stream, &opening).await?;
        if let Some(Wanted(bits)) = wanted {
            writing(&mut stream, move |to| Writer::new(to, true)?.blocks(&bits[..])).await?;
        }
        Ok(timeout(STALL, read_value::<bool>(&mut stream)).await??.then_some(stream))
    }

    async fn fetch_tree(&self, from: (SiteId, Hash), shelf: Shelf, tree: Blob) -> io::Result<()> {
        let missing = || refusal("its home no longer has it");
        self.net.until_connected(from.0).await;
        let mut stream = self.ask_for_tree(from, tree, None).await?.ok_or_else(missing)?;
        let admit = move |found| {
            if found == tree { Ok(()) } else { Err(refusal("it is not the one that was signed for")) }
        };
        let arrival =
            reading(&mut stream, move |from| shelf.receive(from, (tree.size, Whose::Guest), admit)).await?;
        drop(stream);
        let draft = match arrival {
            Arrival::Held(found) => return admit(found),
            Arrival::Partial(draft) => draft,
        };
        let stream =
            self.ask_for_tree(from, tree, Some(draft.wanted().clone())).await?.ok_or_else(missing)?;
        let (mut stream, was_alone) =
            (Timed::new(stream, draft.wanted_bytes()), self.dispatcher.is_one_transfer());
        let filled = reading(&mut stream, |from| draft.fill(from)).await?;
        self.note_speed(from, stream.watch.bandwidth().filter(|_| was_alone)).await;
        filled.map(drop).map_err(|_| refusal("its home has left out some of it"))
    }

    /// Tries until the contract's trees are here, or one cannot be had.
    pub(super) async fn stage_trees(&self, proposal: &Signed<Proposal>) -> Result<(), String> {
        let (shelf, from) = (self.cache.shelf(owner_of(proposal)), (proposal.consumer(), proposal.id()));
        for tree in proposal.all_trees() {
            let _only_writer = self.files.exclusive(&shelf.tree(tree.hash)).await;
            let (mut pause, mut lacks_room_since) = (Duration::from_millis(100), None);
            while shelf.renew(tree.hash) != Some(tree) {
                let Err(error) = self.fetch_tree(from, shelf.clone(), tree).await else { break };
                let is_full = disk::is_full(&error);
                if error.kind() == ErrorKind::InvalidData
                    || is_full && lacks_room_since.get_or_insert_with(Instant::now).elapsed() > ROOM_WITHIN
                {
                    return Err(format!("a folder that it brings could not be fetched: {error}"));
                }
                tracing::warn!("a tree of contract {} will be fetched again: {error}", from.1.short());
                sleep(pause).await;
                pause = (pause * 2).min(if is_full { ROOM_WITHIN / 4 } else { STALL });
            }
        }
        Ok(())
    }

    /// Answers a site that asks for a tree's manifest, or with `wants_chunks` for some of its chunks.
    pub(super) async fn serve_tree(
        &self,
        (site, contract): (SiteId, Hash),
        hash: Hash,
        wants_chunks: bool,
        mut stream: Stream,
    ) -> io::Result<()> {
        let Some((tree, source)) = self.engine.query(move |own| own.tree_for(site, contract, hash)).await
        else {
            return write_value(&mut stream, &false).await;
        };
        let wanted = if wants_chunks { Some(reading(&mut stream, Wanted::read).await?) } else { None };
        match source {
            // Nothing is stored on the way. A break anywhere makes the asker resume.
            TreeSource::Onward(next, further) => {
                let answer = timeout(STALL, self.ask_for_tree((next, further), tree, wanted)).await??;
                write_value(&mut stream, &answer.is_some()).await?;
                if let Some(mut answer) = answer {
                    pump(&mut answer, &mut stream, STALL).await?;
                }
            }
            TreeSource::User(user) => {
                let shelf = self.shelf_of(&user);
                let is_here = shelf.renew(hash).is_some();
                write_value(&mut stream, &is_here).await?;
                if is_here {
                    writing(&mut stream, move |to| send(&shelf, hash, wanted, Writer::new(to, true)?))
                        .await?;
                }
            }
        }
        timeout(UNREAD, stream.shutdown()).await?
    }
}

fn send(shelf: &Shelf, hash: Hash, wanted: Option<Wanted>, mut to: Writer<impl io::Write>) -> io::Result<()> {
    let (manifest, root) = (shelf.tree(hash).join(MANIFEST), shelf.tree(hash).join(ROOT));
    let Some(wanted) = wanted else { return to.blocks(File::open(manifest)?) };
    send_chunks((&manifest, |path: &std::path::Path| root.join(path)), &wanted, &mut to, drop)?.or_else(
        |changed| {
            tracing::warn!("{:?} is damaged, so its tree must be uploaded again", root.join(&changed.0));
            shelf.condemn(hash, &changed)
        },
    )
}
