//! A real job that shows whether a pool can run the site's jobs.

use std::sync::Arc;

use intertie_core::Billing;
use intertie_host::clock::now;
use intertie_protocol::{Amount, Ending, Hash, Outlook, Shape, Span, Time};
use intertie_runner::order::{KILL_GRACE, Order};

use super::batch::Batch;
use super::{Booking, Placement, Territory, follower};

/// How long a trial waits in the batch system's queue.
const STARTS_WITHIN: Span = Span::seconds(20);
const TAKES: Span = Span::minutes(1);

/// What has come of a trial, with the batch system's or the node's words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tried {
    Ran,
    /// The pool was too busy.
    Waited(String),
    Failed(String),
}

/// The least that a job can have of a pool, on any of its nodes.
pub fn smallest_job(pool: Territory, billing: Billing, gpus: u64) -> Placement {
    let shape = Shape { nodes: 1, each: Amount { cpus: 1, memory: pool.node.memory.min(128 << 20), gpus } };
    Placement::unplanned(
        Booking { pool, shape, hosts: vec![], nodes: vec![], start: now(), end: now() + TAKES },
        billing,
    )
}

/// The caller purges the contract afterwards.
pub(super) async fn run(
    batch: &Arc<Batch>,
    contract: Hash,
    placement: Placement,
    is_sandboxed: bool,
) -> Tried {
    // The admin may have mended them since.
    batch.system.manner().unfit.forget(&placement.booking.pool.hosts);
    let order = Order {
        trees: vec![],
        input_tree: None,
        modules: None,
        outbound: None,
        forbids_images: false,
        yields: false,
        command: vec!["true".into()],
        env: vec![],
        inputs: None,
        outputs: vec![],
        output_limit: 1 << 20,
        amount: placement.booking.shape.each,
        not_before: Time(0),
        start_by: now() + STARTS_WITHIN,
        duration: TAKES,
        sandbox: is_sandboxed,
        run_as: None,
        parts: vec![],
        is_one_node: true,
        is_virtual: false,
        is_networked: false,
        cluster: None,
        clock: intertie_host::clock::Anchor::present(),
        grace: KILL_GRACE,
        extras: vec![],
        personal: None,
        disk: Default::default(),
    };
    let (start_by, hosts) = (order.start_by, placement.booking.pool.hosts.clone());
    batch.wanted.notify_one();
    let outcome = follower::follow(batch, contract, order, placement, drop).await;
    let faults = batch.system.manner().unfit.in_words(&hosts, is_sandboxed);
    match (outcome.ending, outcome.refusal()) {
        (Ending::Exited(0), _) => Tried::Ran,
        _ if !faults.is_empty() => Tried::Failed(faults.join("; ")),
        (_, Some(refusal)) if refusal.outlook == Outlook::Never => Tried::Failed(refusal.reason),
        (_, Some(refusal)) => Tried::Waited(refusal.reason),
        (Ending::NotStarted, None) if outcome.ended > start_by => Tried::Waited(outcome.note),
        (Ending::NotStarted, None) => Tried::Failed(outcome.note),
        (ending, None) => Tried::Failed(format!("it ended as {}. {}", ending.name(), outcome.note)),
    }
}
