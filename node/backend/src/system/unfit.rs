//! Nodes on which one of the site's jobs could not start, through a fault of the node. Jobs keep away from them for a while.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use intertie_protocol::{Refusal, RuleName};
use intertie_slurm_syntax::hostlist;

use super::Booking;

/// After this time a job tries the node again.
const AVOIDED_FOR: Duration = Duration::from_secs(600);

struct Fault {
    since: Instant,
    cause: String,
    /// Whether it concerns only the jobs that need a sandbox.
    is_of_sandbox: bool,
}

#[derive(Default)]
pub(crate) struct Unfit(Mutex<BTreeMap<String, Fault>>);

impl Unfit {
    fn faults(&self) -> MutexGuard<'_, BTreeMap<String, Fault>> {
        self.0.lock().expect("a panic ends the process")
    }

    pub(crate) fn mark(&self, host: Option<&String>, cause: &str, is_of_sandbox: bool) {
        let cause = cause[..cause.floor_char_boundary(600)].to_owned();
        if let Some(host) = host {
            tracing::warn!("jobs keep away from {host} for 10 minutes: {cause:?}");
            self.faults().insert(host.clone(), Fault { since: Instant::now(), cause, is_of_sandbox });
        }
    }

    pub(crate) fn forget(&self, hosts: &[String]) {
        self.faults().retain(|host, _| !hosts.contains(host));
    }

    /// Why such a job should keep away from this node.
    pub(crate) fn cause(&self, host: &str, is_sandboxed: bool) -> Option<String> {
        let applies =
            |fault: &&Fault| fault.since.elapsed() < AVOIDED_FOR && (is_sandboxed || !fault.is_of_sandbox);
        self.faults().get(host).filter(applies).map(|fault| fault.cause.clone())
    }

    /// A sentence for each cause that some of these hosts have.
    pub(crate) fn in_words(&self, hosts: &[String], is_sandboxed: bool) -> Vec<String> {
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for host in hosts {
            self.cause(host, is_sandboxed)
                .into_iter()
                .for_each(|cause| by_cause.entry(cause).or_default().push(host));
        }
        by_cause
            .into_iter()
            .map(|(cause, hosts)| format!("the node {} {cause}", hostlist::compress(hosts)))
            .collect()
    }

    /// What some of the pool's nodes lack, if any does. That is final if too few others are left for the job.
    pub(crate) fn refusal(
        &self,
        Booking { pool, shape, .. }: &Booking,
        is_sandboxed: bool,
    ) -> Option<Refusal> {
        let reason = self.in_words(&pool.hosts, is_sandboxed).into_iter().next()?;
        let fit = pool.hosts.iter().filter(|host| self.cause(host, is_sandboxed).is_none()).count();
        Some(match fit < shape.nodes as usize {
            true => Refusal::never(RuleName::BatchRefused, reason),
            false => Refusal::later(RuleName::BatchLater, reason, None),
        })
    }
}
