//! Which trees each host is taken to hold, and so how long a job's files would take to reach it. A host does not say what it has
//! in its cache, so this goes by the jobs that it has staged. A wrong guess costs only time, and so nothing of it is stored.

use std::collections::BTreeMap;

use intertie_protocol::{Blob, Proposal, SiteId, Span, Time};

use crate::base::Base;
use crate::eligibility::RemotePool;
use crate::links::Links;
use crate::records::Request;

/// How long a host is taken to keep a tree that no job uses.
const KEPT_FOR: Span = Span::days(7);
/// So many trees are remembered of one user at one host. A host compares a new tree with as many.
const MOST_TREES: usize = 16;
const MOST_SHELVES: usize = 4096;

#[derive(Default)]
pub(super) struct Holdings {
    /// By the host and the user, each tree with the time of its last use. The newest comes last.
    shelves: BTreeMap<(SiteId, String), Vec<(Blob, Time)>>,
}

impl Holdings {
    /// Notes that a job's host has all its files.
    pub(super) fn note(&mut self, proposal: &Proposal, now: Time) {
        for tree in proposal.all_trees() {
            let shelf = self.shelves.entry((proposal.host(), proposal.user.clone())).or_default();
            shelf.retain(|(other, _)| *other != tree);
            shelf.push((tree, now));
            shelf.drain(..shelf.len().saturating_sub(MOST_TREES));
        }
        if self.shelves.len() > MOST_SHELVES {
            let oldest = self.shelves.iter().min_by_key(|(_, shelf)| shelf.last().map(|(_, used)| *used));
            oldest.map(|(key, _)| key.clone()).and_then(|key| self.shelves.remove(&key));
        }
    }

    /// The bytes that would have to travel to a host. A tree whose size is within a hundredth of one that the host has is
    /// taken for a version of it, of which a tenth travels.
    fn lacking(&self, host: SiteId, request: &Request, now: Time) -> u64 {
        let shelf = request.all_trees().next().and_then(|_| self.shelves.get(&(host, request.user.clone())));
        let held =
            || shelf.into_iter().flatten().filter(|(_, used)| *used + KEPT_FOR > now).map(|(tree, _)| *tree);
        let lacking = |tree: Blob| match tree.size {
            _ if held().any(|other| other == tree) => 0,
            size if held().any(|other| other.size.abs_diff(size) <= size / 100) => size / 10,
            size => size,
        };
        request
            .all_trees()
            .map(lacking)
            .chain(request.inputs.map(|archive| archive.size))
            .fold(0, u64::saturating_add)
    }

    /// How long the job's files would take to reach a pool, over the slowest link on the way.
    pub(super) fn staging(&self, base: &Base, links: &Links, request: &Request, pool: &RemotePool) -> Span {
        let bytes = self.lacking(pool.host, request, base.cx.now);
        if bytes == 0 {
            return Span::ZERO;
        }
        let way: Vec<_> = [base.cx.me, pool.site].into_iter().chain(pool.path(base).onward()).collect();
        let rate = way
            .windows(2)
            .map(|link| links.bandwidth(&base.cx, link[0], link[1], bytes))
            .fold(u64::MAX, u64::min);
        Span(bytes.saturating_mul(1000) / rate)
    }
}
