//! Which trees the site keeps. It keeps all that a job needs, and of the others the most recently used that fit.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use intertie_core::{Job, Site};
use intertie_host::disk::{Disk, Whose};
use intertie_protocol::{Hash, Proposal, SiteId};
use intertie_trees::{Held, Owner, Shelf};
use tokio::task::spawn_blocking;

use super::Daemon;
use super::files::UNUSED_FOR;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Whoever takes a tree into use renews it first, and may then be so far ahead of the state machine.
const LEAD: Duration = Duration::from_secs(3);

pub(super) fn owner_of(proposal: &Proposal) -> Owner {
    Owner { sender: proposal.consumer(), home: proposal.path[0], user: proposal.user.clone() }
}

fn own_user(me: SiteId, user: &str) -> Owner {
    Owner { sender: me, home: me, user: user.into() }
}

/// The trees that jobs need.
pub(crate) struct InUse(BTreeSet<(Owner, Hash)>);

impl InUse {
    pub(crate) fn at(site: &Site) -> Self {
        let of_jobs = site.live_jobs().flat_map(|job| {
            job.request.all_trees().map(|tree| (own_user(site.id(), &job.request.user), tree.hash))
        });
        let unended = site.live_entries().map(|entry| &entry.contract).filter(|one| one.receipt.is_none());
        let of_contracts =
            unended.flat_map(|one| one.proposal.all_trees().map(|tree| (owner_of(&one.proposal), tree.hash)));
        Self(of_jobs.chain(of_contracts).collect())
    }

    pub(crate) fn has(&self, held: &Held) -> bool {
        self.0.contains(&(held.owner.clone(), held.tree.hash))
    }
}

pub(crate) fn is_fresh(held: &Held) -> bool {
    held.used.elapsed().is_ok_and(|age| age < UNUSED_FOR)
}

fn bytes_of(trees: &[Held]) -> u64 {
    trees.iter().fold(0, |sum, held| sum.saturating_add(held.tree.size))
}

impl Daemon {
    pub(crate) fn shelf_of(&self, user: &str) -> Shelf {
        self.cache.shelf(own_user(self.net.id(), user))
    }

    /// Evicts of these trees, in their order, until they take at most `most` bytes. `spares` may keep more than jobs need.
    pub(crate) async fn trim_cache(
        &self,
        trees: Vec<Held>,
        most: u64,
        spares: impl Fn(&Held) -> bool + Send + 'static,
    ) -> io::Result<()> {
        // A tree that has just been used is not spared for that, if no job has named it after this wait.
        tokio::time::sleep(
            trees
                .iter()
                .filter_map(|held| LEAD.checked_sub(held.used.elapsed().ok()?))
                .max()
                .unwrap_or_default(),
        )
        .await;
        let (in_use, cache) = (self.engine.query(InUse::at).await, self.cache.clone());
        let evict = move || {
            let mut bytes = bytes_of(&trees);
            for held in trees.iter().filter(|held| !in_use.has(held) && !spares(held)) {
                if (bytes > most || most == 0) && cache.evict(held)? {
                    bytes -= held.tree.size;
                }
            }
            Ok(())
        };
        spawn_blocking(evict).await?
    }
}

/// Puts the trees last that a failed job would need in order to be retried.
fn with_retries_last(daemon: &Daemon, mut trees: Vec<Held>) -> Vec<Held> {
    let (me, mut needed) = (daemon.net.id(), InUse(BTreeSet::new()));
    for Job { request, .. } in super::sweep::worth_retrying(daemon) {
        needed.0.extend(request.all_trees().map(|tree| (own_user(me, &request.user), tree.hash)));
    }
    trees.sort_by_cached_key(|held| needed.has(held));
    trees
}

/// Keeps the cache within its limit, and free of trees that have been unused for as long as results are kept. It also
/// gives way as the disk fills, so that it never has more than is still free.
pub(super) async fn keep_bounded(daemon: Arc<Daemon>) {
    let me = daemon.net.id();
    loop {
        let (begun, cache) = (Instant::now(), daemon.cache.clone());
        let look =
            move || (cache.sweep(UNUSED_FOR).ok(), cache.list(), Disk::of(cache.path()).room(Whose::Guest));
        let Ok((_, trees, room)) = spawn_blocking(look).await else { return };
        let (bytes, mut pause) = (bytes_of(&trees), LOOK_EVERY.max(begun.elapsed() * 20));
        let most = daemon.loaded().config.files.cache_limit().min(bytes.midpoint(room));
        // A user's upload waits for the job that will name it.
        let is_awaited = move |held: &Held| held.owner.sender == me && is_fresh(held);
        let keep = Duration::from(daemon.loaded().config.files.keep_results.0).max(UNUSED_FOR);
        let is_stale = |held: &Held| held.used.elapsed().is_ok_and(|age| age > keep);
        let trimmed = if bytes > most {
            let own = daemon.clone();
            let Ok(trees) = spawn_blocking(move || with_retries_last(&own, trees)).await else { return };
            pause = pause.max(begun.elapsed() * 20);
            daemon.trim_cache(trees, most, is_awaited).await
        } else if trees.first().is_some_and(is_stale) && intertie_host::clock::jump().is_none() {
            daemon.trim_cache(trees.into_iter().filter(is_stale).collect(), 0, |_| false).await
        } else {
            Ok(())
        };
        if let Err(error) = trimmed {
            tracing::warn!("the cache could not be trimmed: {error}");
        }
        tokio::time::sleep(pause).await;
    }
}
