//! Following what a job prints at another site. What has been fetched for a follower is kept as the beginning of the job's file,
//! so it does not cross the wire again when the job is over, nor for a second follower.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use intertie_core::Site;
use intertie_host::disk::{Disk, Whose};
use intertie_net::Purpose;
use intertie_protocol::{Hash, Part, SiteId, Size};
use tokio::io::{AsyncWriteExt, Take};

use super::files::open_from;
use super::transfer::{FOLLOW_FOR, copy};
use super::{Daemon, fetch};

/// How often a follower looks at a file that something else is fetching.
const LOOK_EVERY: Duration = Duration::from_millis(20);

pub(crate) enum Mirrored {
    Bytes(Take<tokio::fs::File>),
    NothingNew,
    /// The site has no room to keep it, so it must be passed on as it comes.
    NotKept,
}

fn length_of(path: &Path) -> u64 {
    path.metadata().map_or(0, |about| about.len())
}

impl Daemon {
    /// Adds what the host has to the file's beginning, and says whether that may be kept.
    async fn extend(&self, (host, contract): (SiteId, Hash), part: Part, limit: u64) -> io::Result<bool> {
        let path = self.files.result(contract, part);
        let (partial, offset) = (path.with_extension("part"), length_of(&path.with_extension("part")));
        let mut bytes = fetch(&self.net, host, contract, part, offset, Purpose::Follow)
            .await?
            .ok_or(io::ErrorKind::NotFound)?;
        // The site's own results need the room more than a job that may print without end.
        let size = offset.saturating_add(bytes.limit());
        if size > limit || size > Size::SMALL_FILE && Disk::of(&path).room(Whose::Guest) < size {
            return Ok(false);
        }
        let Some(_only_writer) = self.files.try_exclusive(&path) else { return Ok(true) };
        if bytes.limit() > 0 && length_of(&partial) == offset && self.running_under(contract).await.is_some()
        {
            let mut file = tokio::fs::File::from(File::options().create(true).append(true).open(partial)?);
            let copied = copy(&mut bytes, &mut file).await;
            file.flush().await.and(copied)?;
        }
        Ok(true)
    }

    /// The provider and the output limit of a contract that has no receipt yet.
    async fn running_under(&self, contract: Hash) -> Option<(SiteId, u64)> {
        let look = move |site: &Site| {
            let contract = site.entry(contract).filter(|entry| entry.contract.receipt.is_none())?.contract;
            Some((contract.provider(), contract.proposal.work?.output_limit))
        };
        self.engine.query(look).await
    }

    /// Gives a follower what a running job has printed beyond `offset`, and waits a moment if that is nothing.
    pub(crate) async fn mirror(
        self: &Arc<Self>,
        contract: Hash,
        part: Part,
        offset: u64,
        follows: bool,
    ) -> io::Result<Mirrored> {
        if !follows {
            return Ok(Mirrored::NotKept);
        }
        let (path, until, mut fetching) =
            (self.files.result(contract, part), Instant::now() + FOLLOW_FOR, None);
        loop {
            // Once the job is over its file arrives in any order, so only a length from before that can be trusted.
            let (partial, length) =
                (File::open(path.with_extension("part")), length_of(&path.with_extension("part")));
            let running = self.running_under(contract).await;
            let (file, length) =
                if running.is_some() { (partial, length) } else { (File::open(&path), length_of(&path)) };
            if length > offset && file.is_ok() {
                let mut bytes = open_from(file, offset).await?;
                bytes.set_limit(length - offset);
                return Ok(Mirrored::Bytes(bytes));
            } else if Instant::now() >= until {
                return Ok(Mirrored::NothingNew);
            }
            if let Some((host, limit)) =
                running.filter(|_| fetching.is_none() && self.files.try_exclusive(&path).is_some())
            {
                // It goes on if the follower leaves, since the host is sending those bytes anyway.
                let own = self.clone();
                fetching = Some(tokio::spawn(async move { own.extend((host, contract), part, limit).await }));
            }
            let Some(task) = &mut fetching else {
                tokio::time::sleep(LOOK_EVERY).await;
                continue;
            };
            if let Ok(ended) = tokio::time::timeout(LOOK_EVERY * 10, task).await {
                if !ended?? {
                    return Ok(Mirrored::NotKept);
                }
                fetching = None;
            }
        }
    }
}
