//! A job's standard input on its way from the user's command to the job's folder. At home it is one file of frames that
//! only grows, and the host copies that file by offset, as it does any other.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use intertie_core::Source;
use intertie_host::disk::{Disk, Whose};
use intertie_protocol::{Hash, JobId, Part, SiteId, Size};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep};

use super::Daemon;
use super::files::open_from;
use super::transfer::{FOLLOW_FOR, copy, fetch};

/// The most bytes in one frame, and so in one call of the API.
pub(crate) const FRAME: usize = 1 << 20;
const LOOK_EVERY: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_millis(200);

/// The name of a job's file among the inputs.
pub(super) fn name(job: JobId) -> String {
    format!("stdin-{job}")
}

/// Where the whole frames of a file end, how many bytes they hold, and whether the last of them is the empty one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Extent {
    end: u64,
    pub(crate) bytes: u64,
    pub(crate) is_ended: bool,
}

impl Daemon {
    fn stdin_path(&self, job: JobId) -> PathBuf {
        self.files.inputs_folder().join(name(job))
    }

    /// It is kept in a file of its own, which is written last. So a frame that a crash has torn is never passed on.
    pub(crate) fn stdin_extent(&self, job: JobId) -> Extent {
        let mut record = [0; 17];
        let read = File::open(self.stdin_path(job).with_extension("part"))
            .and_then(|file| file.read_exact_at(&mut record, 0));
        let number = |at: usize| u64::from_le_bytes(*record[at..].first_chunk().expect("it is long enough"));
        read.map_or(Extent::default(), |()| Extent {
            end: number(0),
            bytes: number(8),
            is_ended: record[16] != 0,
        })
    }

    /// Adds a frame, and an empty one ends the input. Only one that begins where the input now ends is taken, so a call
    /// is safe to repeat.
    pub(crate) async fn append_stdin(&self, job: JobId, offset: u64, bytes: Vec<u8>) -> io::Result<Extent> {
        let path = self.stdin_path(job);
        let (_only_writer, before) = (self.files.exclusive(&path).await, self.stdin_extent(job));
        if before.is_ended || before.bytes != offset {
            return Ok(before);
        }
        let length = bytes.len() as u64;
        self.files.await_room(offset, length).await?;
        let after = Extent { end: before.end + 4 + length, bytes: offset + length, is_ended: length == 0 };
        let append = move || {
            let open = |path| File::options().write(true).create(true).truncate(false).open(path);
            let frames = open(path.clone())?;
            frames.write_all_at(&[&(length as u32).to_le_bytes(), &bytes[..]].concat(), before.end)?;
            frames.sync_data()?;
            let mut record = open(path.with_extension("part"))?;
            record.write_all(
                &[&after.end.to_le_bytes()[..], &after.bytes.to_le_bytes(), &[after.is_ended.into()]]
                    .concat(),
            )?;
            record.sync_data().map(|()| after)
        };
        tokio::task::spawn_blocking(append).await?
    }

    /// The frames beyond `offset`, for which it waits a while. `None` once there will be no more.
    pub(super) async fn stdin_beyond(
        &self,
        job: JobId,
        offset: u64,
    ) -> io::Result<Option<tokio::io::Take<tokio::fs::File>>> {
        let until = Instant::now() + FOLLOW_FOR;
        loop {
            match self.stdin_extent(job) {
                Extent { end, .. } if end > offset => {
                    let mut frames = open_from(File::open(self.stdin_path(job)), offset).await?;
                    frames.set_limit(end - offset);
                    return Ok(Some(frames));
                }
                Extent { is_ended: true, .. } => return Ok(None),
                _ if Instant::now() >= until => return open_from(File::open("/dev/null"), 0).await.map(Some),
                _ => sleep(LOOK_EVERY).await,
            }
        }
    }

    /// At the host: copies the job's standard input into its folder, and then waits for ever.
    pub(super) async fn feed(&self, contract: Hash, consumer: SiteId) -> std::convert::Infallible {
        loop {
            match self.feed_more(contract, consumer).await {
                Ok(true) => {}
                // A site that has just started anew may not know the contract yet, and says the same as at the end.
                Ok(false) => sleep(FOLLOW_FOR * 5).await,
                Err(error) if error.kind() == ErrorKind::NotFound => sleep(LOOK_EVERY).await,
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    /// Says whether there may be more.
    async fn feed_more(&self, contract: Hash, consumer: SiteId) -> io::Result<bool> {
        let mut file = tokio::fs::File::from_std(self.backend.stdin(contract)?);
        let (offset, me) = (file.metadata().await?.len(), self.net.id());
        if consumer == me {
            let source = self.engine.query(move |site| site.file_for(me, contract, Part::Stdin)).await;
            let Some(Source::Stdin(job)) = source else { return Ok(false) };
            let Some(mut frames) = self.stdin_beyond(job, offset).await? else { return Ok(false) };
            copy(&mut frames, &mut file).await?;
        } else {
            self.net.until_connected(consumer).await;
            let Some(mut frames) =
                fetch(&self.net, consumer, contract, Part::Stdin, offset, intertie_net::Purpose::Follow)
                    .await?
            else {
                return Ok(false);
            };
            let room = self.loaded().config.files.input_limit().saturating_sub(offset);
            if frames.limit() > room {
                tracing::warn!(
                    "the job of contract {} is ended: its standard input exceeds `input_limit`",
                    contract.short()
                );
                self.backend.stop(contract, true).await;
                return Ok(false);
            }
            // The job waits for its input while the disk has no room.
            if offset + frames.limit() > Size::SMALL_FILE {
                Disk::holding(&file).require(frames.limit(), Whose::Guest)?;
            }
            copy(&mut frames, &mut file).await?;
        }
        file.flush().await.map(|()| true)
    }
}
