//! Moving files between sites. The site that needs a file fetches it, on a stream of its own, and resumes where it
//! has stopped.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use intertie_core::{Arrival, Event, Source};
use intertie_host::disk;
use intertie_host::disk::Whose;
use intertie_net::{Asked, Net, Purpose, Stream, read_value, write_value};
use intertie_protocol::{Blob, Delivery, Hash, Opening, Outcome, Part, Proposal, Signed, SiteId};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Take};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::Daemon;
use super::files::{BUFFER, Files, ROOM_WITHIN, inputs_owner, measure, open_from, publish};
use super::probes::Stopwatch;

/// A transfer that moves nothing for this long is started again.
pub(super) const STALL: Duration = Duration::from_secs(30);
/// A reader on a slow link asks for more only now and then. One that has gone loses its whole link much sooner.
pub(super) const UNREAD: Duration = Duration::from_secs(600);
const PASS_ON_AFTER: Duration = Duration::from_secs(1);
pub(super) const FOLLOW_FOR: Duration = Duration::from_secs(2);
const ROOM_EVERY: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// What the site has of a file beyond `offset`; `None` if it says that the file is missing.
pub(crate) async fn fetch(
    net: &Net,
    site: SiteId,
    contract: Hash,
    part: Part,
    offset: u64,
    purpose: Purpose,
) -> io::Result<Option<Take<Stream>>> {
    let (mut stream, follow) = (net.open(site, purpose).await?, purpose == Purpose::Follow);
    write_value(&mut stream, &Opening::Fetch { contract, part, offset, follow }).await?;
    match timeout(STALL, read_value(&mut stream)).await?? {
        Delivery::Bytes(count) => Ok(Some(stream.take(count))),
        Delivery::Missing => Ok(None),
    }
}

pub(super) async fn copy(
    from: &mut Take<impl AsyncRead + Unpin>,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<Stopwatch> {
    // Small enough for a short transfer to be timed.
    let (mut buffer, mut watch) =
        (vec![0; (from.limit() / 16).clamp(4096, BUFFER as u64) as usize], Stopwatch::new(from.limit()));
    while from.limit() > 0 {
        // On a slow link the buffer may take minutes to fill, so what has come is passed on in the meantime.
        let (begun, mut length, mut read) = (Instant::now(), 0, Ok(()));
        while read.is_ok() && length < buffer.len() && from.limit() > 0 && begun.elapsed() < PASS_ON_AFTER {
            match timeout(STALL, from.read(&mut buffer[length..]))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(0) => read = Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(count) => length += count,
                Err(error) => read = Err(error),
            }
        }
        watch.see(length);
        timeout(UNREAD, to.write_all(&buffer[..length])).await??;
        read?;
    }
    timeout(UNREAD, to.flush()).await?.map(|()| watch)
}

/// Opens a file that is to grow to `size`, once the disk has given it the room.
async fn open_partial(path: &Path, size: u64, whose: Whose) -> io::Result<tokio::fs::File> {
    let file = std::fs::File::options().create(true).append(true).open(path)?;
    tokio::task::spawn_blocking(move || disk::allot(&file, size, whose).map(|()| file.into())).await?
}

pub(super) async fn serve(daemon: Arc<Daemon>, mut requests: mpsc::Receiver<Asked>) {
    while let Some(asked) = requests.recv().await {
        let daemon = daemon.clone();
        // The asker sees a failure, and asks again.
        tokio::spawn(async move { daemon.deliver(asked).await.ok() });
    }
}

impl Daemon {
    async fn deliver(&self, Asked { site, opening, mut stream }: Asked) -> io::Result<()> {
        let Opening::Fetch { contract, part, offset, follow } = opening else {
            return match opening {
                Opening::Probe { bytes } => self.serve_probe(site, bytes, stream).await,
                Opening::Manifest { contract, tree } => {
                    self.serve_tree((site, contract), tree, false, stream).await
                }
                Opening::Chunks { contract, tree } => {
                    self.serve_tree((site, contract), tree, true, stream).await
                }
                Opening::Pieces { contract, part } => self.serve_pieces((site, contract), part, stream).await,
                Opening::Look { contract, look } => self.serve_look((site, contract), look, stream).await,
                Opening::Census { vo, during } => self.serve_census(site, vo, during, stream).await,
                Opening::Ledger { since } => self.list_ledger(site, since, stream).await,
                _ => Ok(()),
            };
        };
        let file = match self.engine.query(move |own| own.file_for(site, contract, part)).await {
            Some(Source::Inputs(hash)) => {
                open_from(std::fs::File::open(self.files.inputs(self.net.id(), hash)), offset).await
            }
            Some(Source::Backend) => {
                open_from(self.open_output(contract, part, follow.then_some(offset)).await, offset).await
            }
            Some(Source::Stdin(job)) => self
                .stdin_beyond(job, offset)
                .await
                .and_then(|more| more.ok_or(io::ErrorKind::NotFound.into())),
            // Nothing is stored on the way. A break anywhere makes the asker resume.
            Some(Source::Onward(next, further)) => {
                let Some(mut bytes) =
                    timeout(STALL, fetch(&self.net, next, further, part, offset, Purpose::of(follow)))
                        .await??
                else {
                    return write_value(&mut stream, &Delivery::Missing).await;
                };
                write_value(&mut stream, &Delivery::Bytes(bytes.limit())).await?;
                copy(&mut bytes, &mut stream).await?;
                return timeout(UNREAD, stream.shutdown()).await?;
            }
            None => return write_value(&mut stream, &Delivery::Missing).await,
        };
        match file {
            Ok(mut file) => {
                write_value(&mut stream, &Delivery::Bytes(file.limit())).await?;
                copy(&mut file, &mut stream).await?;
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                write_value(&mut stream, &Delivery::Missing).await?
            }
            Err(error) => return Err(error),
        }
        timeout(UNREAD, stream.shutdown()).await?
    }

    /// With an offset, it first waits a while for a running job to write beyond that.
    pub(crate) async fn open_output(
        &self,
        contract: Hash,
        part: Part,
        beyond: Option<u64>,
    ) -> io::Result<std::fs::File> {
        let until = Instant::now() + FOLLOW_FOR;
        loop {
            let file = self.backend.open(contract, part);
            let length = file.as_ref().ok().and_then(|file| file.metadata().ok()).map(|about| about.len());
            if beyond.is_none() || length > beyond || Instant::now() >= until {
                return file;
            }
            sleep(LOOK_EVERY).await;
        }
    }

    pub(super) async fn stage(&self, proposal: &Signed<Proposal>) -> Result<(), String> {
        // The archive may have chunks of the trees.
        self.stage_trees(proposal).await?;
        if let Some(inputs) = proposal.work.and_then(|work| work.inputs) {
            let path = self.files.inputs(inputs_owner(proposal.consumer(), proposal.path[0]), inputs.hash);
            self.obtain(proposal.consumer(), proposal.id(), Part::Inputs, inputs, &path).await?;
        }
        Ok(())
    }

    pub(super) async fn collect(
        &self,
        contract: Hash,
        from: SiteId,
        outcome: &Outcome,
    ) -> Result<Arrival, String> {
        let obtain = async |(part, blob)| {
            self.obtain(from, contract, part, blob, &self.files.result(contract, part)).await
        };
        futures::future::join_all(outcome.files().map(obtain))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        self.receive(contract, outcome).await
    }

    /// Tries until the file is here, or the other site shows that it cannot give it.
    async fn obtain(
        &self,
        from: SiteId,
        contract: Hash,
        part: Part,
        blob: Blob,
        path: &Path,
    ) -> Result<(), String> {
        let _only_writer = self.files.exclusive(path).await;
        let what = format!("{part:?}").to_lowercase();
        let (mut pause, mut lacks_room_since) = (Duration::from_millis(100), None);
        loop {
            let attempt = match Files::renew(path) {
                Ok(size) => Ok(size == blob.size),
                Err(_) if from == self.net.id() => self.adopt(contract, part, blob, path).await,
                Err(_) => self.download(from, contract, part, blob, path).await,
            };
            match attempt {
                Ok(true) => return Ok(()),
                Ok(false) => return Err(format!("its {what} went missing or did not match the signed hash")),
                Err(error) if disk::is_full(&error) => {
                    let waited = lacks_room_since.get_or_insert_with(Instant::now).elapsed();
                    if part == Part::Inputs && waited > ROOM_WITHIN {
                        tokio::fs::remove_file(path.with_extension("part")).await.ok();
                        return Err(format!("the site has no room for its inputs: {error}"));
                    } else if part != Part::Inputs && waited > ROOM_EVERY * 3 {
                        self.engine.event(Event::Stalled(contract, error.to_string())).await;
                    }
                    sleep(ROOM_EVERY).await;
                    continue;
                }
                Err(error) => tracing::warn!(
                    "the {what} of contract {} will be fetched again: {error}",
                    contract.short()
                ),
            }
            sleep(pause).await;
            pause = (pause * 2).min(STALL);
        }
    }

    /// Takes over a file of a job that ran here.
    async fn adopt(&self, contract: Hash, part: Part, blob: Blob, path: &Path) -> io::Result<bool> {
        let left = self.backend.file(contract, part);
        match publish(&left, path).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            // The jobs' folders are on a file system of their own.
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                let partial = path.with_extension("part");
                tokio::fs::remove_file(&partial).await.ok();
                let mut file = open_partial(&partial, blob.size, Whose::Arriving).await?;
                copy(&mut open_from(std::fs::File::open(left), 0).await?, &mut file).await?;
                publish(&partial, path).await?;
            }
            moved => moved?,
        }
        Files::renew(path).map(|_| true)
    }

    async fn download(
        &self,
        from: SiteId,
        contract: Hash,
        part: Part,
        blob: Blob,
        path: &Path,
    ) -> io::Result<bool> {
        self.net.until_connected(from).await;
        let partial = path.with_extension("part");
        let whose = if part == Part::Inputs { Whose::Guest } else { Whose::Arriving };
        let offset = std::fs::File::options().create(true).append(true).open(&partial)?.metadata()?.len();
        let is_in_pieces = match self.fetch_pieces((from, contract), (part, blob), (path, whose)).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return tokio::fs::remove_file(&partial).await.map(|()| false);
            }
            fetched => fetched?,
        };
        if !is_in_pieces && offset < blob.size {
            let mut file = open_partial(&partial, blob.size, whose).await?;
            match fetch(&self.net, from, contract, part, offset, Purpose::Bytes(blob.size - offset)).await? {
                Some(mut bytes) if bytes.limit() == blob.size - offset => {
                    let (was_alone, copied) =
                        (self.dispatcher.is_one_transfer(), copy(&mut bytes, &mut file).await);
                    let bandwidth = file.flush().await.and(copied)?.bandwidth();
                    self.note_speed((from, contract), bandwidth.filter(|_| was_alone)).await;
                }
                _ => return Ok(false),
            }
        }
        if measure(&partial).await? == blob {
            return publish(&partial, path).await.map(|()| true);
        }
        tokio::fs::remove_file(&partial).await?;
        // The part from before may have been torn by a power cut, which is not the sender's fault.
        if offset > 0 { Err(io::Error::other("a resumed file did not match its hash")) } else { Ok(false) }
    }
}
