//! `intertie status` and `intertie peers`.

use anyhow::Result;
use intertie_protocol::{Amount, Size};

use super::client::Client;
use super::screen::{Screen, fields, or_dash, short, table, when};
use crate::api::types::{PeerView, PoolView, Status};

pub(super) fn status(client: &Client, screen: Screen) -> Result<()> {
    screen.show(&client.get(&["status"], &[])?, |status: &Status| {
        let enforced = &status.enforced;
        let how = |means: &Option<String>| {
            Some(means.as_ref().map_or("not enforced".into(), |means| format!("enforced: {means}")))
        };
        let dropped: Vec<_> = status.dropped.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        let site = fields([
            ("site", Some(status.name.clone())),
            ("id", Some(status.id.clone())),
            ("version", Some(status.version.clone())),
            (
                "policy",
                Some(format!("{}, in force since {}", status.policy.version, when(&status.policy.loaded))),
            ),
            ("addresses", Some(status.addresses.join(", "))),
            ("partners", Some(format!("{}, {} connected", status.partners, status.connected))),
            ("home jobs", Some(format!("{} running, {} waiting", status.running_jobs, status.waiting_jobs))),
            ("guests", Some(format!("{} running", status.running_guests))),
            (
                "sandbox",
                Some(
                    enforced
                        .sandbox_problem
                        .as_ref()
                        .map_or("works".into(), |problem| format!("none: {problem}")),
                ),
            ),
            ("memory limit", how(&enforced.memory)),
            ("CPU limit", how(&enforced.cpu)),
            ("process tree", how(&enforced.processes)),
            ("dropped messages", Some(dropped.join(", "))),
        ]);
        let row = |pool: &PoolView| {
            let used = pool.in_use.map_or(Amount::ZERO, Amount::from);
            let guests = match (&pool.no_guests, &pool.isolation) {
                (Some(why), _) => format!("refused: {why}"),
                (None, isolation) => format!("welcome, isolation {}", or_dash(isolation.as_ref())),
            };
            let (cpus, gpus) =
                (format!("{}/{}", used.cpus, pool.cpus), format!("{}/{}", used.gpus, pool.gpus));
            let memory = format!("{}/{}", Size(used.memory), Size(pool.memory_bytes));
            vec![pool.name.clone(), pool.nodes.to_string(), cpus, memory, gpus, guests]
        };
        format!(
            "{site}\n\n{}",
            table(&["pool", "nodes", "cpus", "memory", "gpus", "guests"], status.pools.iter().map(row))
        )
    })
}

pub(super) fn peers(client: &Client, screen: Screen) -> Result<()> {
    screen.show(&client.get(&["peers"], &[])?, |peers: &Vec<PeerView>| {
        if peers.is_empty() {
            return "No partners yet. Make one with `intertie invite`, or with `intertie join` if you hold an invitation.".into();
        }
        let row = |peer: &PeerView| {
            vec![
                peer.name.clone(),
                short(&peer.id),
                if peer.connected { "yes" } else { "no" }.into(),
                peer.pools.iter().map(|pool| pool.cpus).sum::<u64>().to_string(),
                or_dash(peer.free.and_then(|free| free.cpus)),
                peer.addresses.join(", "),
            ]
        };
        table(&["name", "id", "connected", "cpus", "offered now", "addresses"], peers.iter().map(row))
    })
}
