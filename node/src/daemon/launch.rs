//! From a contract to what the backend needs to know of it.

use intertie_policy::Slot;
use intertie_protocol::{Grade, Proposal, Ranks, Signed};

use super::Daemon;
use super::files::inputs_owner;
use crate::backend::{Booking, Placement, Territory};
use crate::config::{Isolation, PoolConfig};
use crate::site::{Event, Launch};
use crate::wrapper::Order;

fn booking(pool: Option<&PoolConfig>, proposal: &Proposal, slot: &Slot) -> Booking {
    // A job whose pool has left the config may still be running.
    let gone = || Territory {
        name: proposal.pool.clone(),
        node: proposal.shape.each,
        partition: None,
        hosts: vec![],
        longest: proposal.duration,
    };
    let pool = pool.map_or_else(gone, PoolConfig::territory);
    let hosts = slot.nodes.iter().filter_map(|node| pool.hosts.get(*node as usize)).cloned().collect();
    Booking { pool, shape: proposal.shape, hosts, start: slot.start, end: slot.end }
}

impl Daemon {
    pub(super) async fn reserve(&self, proposal: Signed<Proposal>, slot: Slot) {
        let loaded = self.loaded();
        let pool = loaded.config.pools.iter().find(|pool| pool.name.get_ref().0 == proposal.pool);
        let reserved = self.backend.reserve(proposal.id(), booking(pool, &proposal, &slot)).await;
        let result = reserved.map_err(|error| format!("the batch system made no reservation: {error:#}"));
        self.engine.event(Event::Reserved(proposal.id(), result)).await;
    }

    pub(super) async fn launch(
        &self,
        Launch { proposal, task, confined, account, leased, billing, slot }: Launch,
    ) {
        let (contract, total) = (proposal.id(), proposal.shape.total());
        let work = proposal.work.expect("only jobs are launched");
        let loaded = self.loaded();
        let pool = loaded.config.pools.iter().find(|pool| pool.name.get_ref().0 == proposal.pool);
        let facts = [
            ("INTERTIE_JOB", proposal.job.to_string()),
            ("INTERTIE_CONTRACT", contract.to_string()),
            ("INTERTIE_ATTEMPT", proposal.attempt.to_string()),
            ("INTERTIE_SITE", self.net.name().to_string()),
            ("INTERTIE_GROUP", proposal.group.clone()),
            ("INTERTIE_CPUS", total.cpus.to_string()),
            ("INTERTIE_NODES", proposal.shape.nodes.to_string()),
            ("INTERTIE_MEMORY", total.memory.to_string()),
        ];
        let isolation = pool.map_or(Isolation::Sandbox, PoolConfig::isolation);
        // A sandbox would keep a job from its other nodes.
        let is_one_machine =
            proposal.shape.nodes == 1 || loaded.config.backend.kind() == crate::config::Kind::Local;
        let is_hidden = task.is_virtual
            && is_one_machine
            && isolation == Isolation::Sandbox
            && self.abilities.sandbox.is_ok();
        let order = Order {
            command: task.command.clone(),
            env: task.env.iter().cloned().chain(facts.map(|(name, value)| (name.into(), value))).collect(),
            inputs: work.inputs.map(|inputs| {
                self.files.inputs(inputs_owner(proposal.signer(), proposal.path[0]), inputs.hash)
            }),
            outputs: task.outputs.clone(),
            output_limit: work.output_limit,
            amount: total,
            start_by: proposal.start_by,
            duration: proposal.duration,
            account,
            sandbox: !leased && (is_hidden || confined && isolation != Isolation::None),
            parts: match task.parts[..] {
                [only] => vec![Ranks { nodes: proposal.shape.nodes, ..only }],
                _ => task.parts.clone(),
            },
            is_one_node: false,
            is_virtual: task.is_virtual,
        };
        let vo = proposal.group.split('/').nth(1).unwrap_or_default();
        let placement = Placement {
            booking: booking(pool, &proposal, &slot),
            is_firm: proposal.grade == Grade::Firm,
            is_leased: leased,
            billing,
            vo: vo.parse::<intertie_protocol::Name>().map_or("unknown".into(), |name| name.to_string()),
        };
        let engine = self.engine.clone();
        let started =
            move |at| drop(tokio::spawn(async move { engine.event(Event::Started(contract, at)).await }));
        let outcome = self.backend.run(contract, order, placement, started).await;
        tracing::info!(
            "contract {} for job {} ended: {:?} {:?}",
            contract.short(),
            proposal.job.short(),
            outcome.ending,
            outcome.note
        );
        self.engine.event(Event::Ended(contract, outcome)).await;
    }
}
