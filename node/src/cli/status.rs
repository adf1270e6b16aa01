//! `intertie status` and `peers`.

use anyhow::Result;
use intertie_api_types::site::{PeerView, PoolView, Status, Waiting};
use intertie_backend::Kind;
use intertie_protocol::{Amount, Size};

use super::client::Client;
use super::drain::in_words;
use crate::screen::{Screen, fields, or_dash, short, table, when};

/// The daemon tries the sandbox on its own machine. Only a trial job tells of a batch system's nodes.
fn where_it_works(status: &Status) -> String {
    let sandboxed = status.pools.iter().filter(|pool| pool.isolation.as_deref() == Some("sandbox"));
    let untried: Vec<_> =
        sandboxed.filter(|pool| pool.tried.is_none()).map(|pool| pool.name.as_str()).collect();
    if !Kind::is_batch_word(&status.backend) {
        "works".into()
    } else if untried.is_empty() {
        "works on this machine, and on a node of each pool".into()
    } else {
        format!("works on this machine; `intertie doctor` tries it in the pool {}", untried.join(", "))
    }
}

/// Returns the words for a limit on CPUs that only the batch system knows of.
fn cpu_limit(status: &Status) -> Option<String> {
    let kind = Kind::named(&status.backend).filter(|kind| kind.cpu_limit_remedy.is_none())?;
    Some(format!("left to {}", kind.name()))
}

pub(super) fn status(client: &Client, screen: Screen) -> Result<()> {
    screen.show(&client.get(&["status"], &[])?, |status: &Status| {
        let enforced = &status.enforced;
        let how = |means: &Option<String>| {
            Some(means.as_ref().map_or("not enforced".into(), |means| format!("enforced: {means}")))
        };
        let dropped: Vec<_> = status.dropped.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        let hosts = |of: fn(&PoolView) -> &Option<String>| {
            status.pools.iter().filter_map(|pool| of(pool).clone()).reduce(|all, more| all + "," + &more)
        };
        let site = fields(
            [
                ("site", Some(status.name.clone())),
                ("id", Some(status.id.clone())),
                ("version", Some(status.version.clone())),
                (
                    "policy",
                    Some(format!(
                        "{}, in force since {}",
                        status.policy.version,
                        when(&status.policy.loaded)
                    )),
                ),
                ("addresses", Some(status.addresses.join(", "))),
                ("other members", Some(status.members.to_string())),
                ("partners", Some(format!("{}, {} connected", status.partners, status.connected))),
                (
                    "backend",
                    Some(status.backend_problem.as_ref().map_or(status.backend.clone(), |why| {
                        format!("{}, which does not answer: {why}", status.backend)
                    })),
                ),
                (
                    "ganglia",
                    status
                        .monitor_problem
                        .clone()
                        .or(hosts(|pool| &pool.unmonitored).map(|hosts| format!("lacks {hosts}"))),
                ),
                (
                    "unusable",
                    hosts(|pool| &pool.unusable)
                        .map(|hosts| format!("{hosts}: down, drained, or not found as site.toml names them")),
                ),
                ("drained", in_words(&status.drains, false)),
                ("maintenance", in_words(&status.drains, true)),
                (
                    "home jobs",
                    Some(format!("{} running, {} waiting", status.running_jobs, status.waiting_jobs)),
                ),
                ("guests", Some(format!("{} running", status.running_guests))),
                (
                    "sandbox",
                    Some(
                        enforced
                            .sandbox_problem
                            .as_ref()
                            .map_or_else(|| where_it_works(status), |problem| format!("none: {problem}")),
                    ),
                ),
                ("other users", status.home_bound_problem.clone()),
                ("memory limit", how(&enforced.memory)),
                ("CPU limit", cpu_limit(status).or_else(|| how(&enforced.cpu))),
                ("process tree", how(&enforced.processes)),
                ("dropped messages", Some(dropped.join(", "))),
                (
                    "unlimited",
                    (!status.unlimited.is_empty()).then(|| {
                        format!(
                            "agreement {}; `intertie agreement amend` can set a limit",
                            status.unlimited.join(", ")
                        )
                    }),
                ),
                ("catching up with", (!status.recovering.is_empty()).then(|| status.recovering.join(", "))),
            ]
            .into_iter()
            .chain(status.warnings.iter().map(|warning| ("warning", Some(warning.clone())))),
        );
        let row = |pool: &PoolView| {
            let used = pool.in_use.map_or(Amount::ZERO, Amount::from);
            let guests = match (&pool.no_guests, &pool.isolation) {
                (Some(why), _) => format!("refused: {why}"),
                (None, isolation) if let Some(notice) = pool.notice_s => {
                    format!(
                        "on idle nodes, evicted with {notice}s of notice, isolation {}",
                        or_dash(isolation.as_ref())
                    )
                }
                (None, _) if pool.leases_several_nodes => {
                    "welcome, in the sandbox on one node and outside it on several".into()
                }
                (None, isolation) => format!("welcome, isolation {}", or_dash(isolation.as_ref())),
            };
            let guests =
                guests + &pool.guest_cpus.map_or(String::new(), |most| format!(", at most {most} CPUs"));
            let (cpus, gpus) =
                (format!("{}/{}", used.cpus, pool.cpus), format!("{}/{}", used.gpus, pool.gpus));
            let memory = format!("{}/{}", Size(used.memory), Size(pool.memory_bytes));
            let nodes = pool.nodes.to_string();
            let load = or_dash(pool.load.map(|load| format!("{load:.1}")));
            vec![pool.name.clone(), nodes, cpus, memory, gpus, load, or_dash(pool.pace_mhz), guests]
        };
        let pools = table(
            &["pool", "nodes", "cpus", "memory", "gpus", "load", "mhz", "guests"],
            status.pools.iter().map(row),
        );
        let row = |offer: &Waiting| vec![short(&offer.id), offer.partner.clone(), offer.reason.clone()];
        let inbox = table(&["offer", "from", "why it waits for you"], status.inbox.iter().map(row));
        let parts = [(site, false), (pools, status.pools.is_empty()), (inbox, status.inbox.is_empty())];
        parts
            .into_iter()
            .filter_map(|(text, is_empty)| (!is_empty).then_some(text))
            .collect::<Vec<_>>()
            .join("\n\n")
    })
}

pub(super) fn peers(client: &Client, screen: Screen) -> Result<()> {
    screen.show(&client.get(&["peers"], &[])?, |peers: &Vec<PeerView>| {
        if peers.is_empty() {
            return "No partners yet. Make one with `intertie invite`, or with \
                 `intertie join` if you hold an invitation."
                .into();
        }
        let row = |peer: &PeerView| {
            let pools: Vec<_> =
                peer.pools.iter().map(|pool| format!("{}:{}", pool.name, pool.cpus)).collect();
            let offered = peer.free.and_then(|free| free.cpus).map(|cpus| cpus.to_string());
            let backed_off =
                peer.backed_off_until.as_ref().map(|until| format!("backed off until {}", when(until)));
            vec![
                peer.name.clone(),
                short(&peer.id),
                peer.agreements.to_string(),
                or_dash(peer.transport.as_ref().filter(|_| peer.connected)),
                or_dash((!pools.is_empty()).then(|| pools.join(","))),
                or_dash(backed_off.or(offered)),
                peer.version.clone(),
                or_dash(peer.round_trip_ms.map(|time| format!("{time:.1} ms"))),
                or_dash(peer.clock_offset_ms.map(|offset| format!("{offset:+} ms"))),
                or_dash(peer.last_contact.as_deref().map(when)),
            ]
        };
        let headings = [
            "name",
            "id",
            "agreements",
            "link",
            "pools:cpus",
            "offered now",
            "version",
            "round trip",
            "clock",
            "last contact",
        ];
        let planned = peers
            .iter()
            .flat_map(|peer| peer.maintenance.iter().map(|one| vec![peer.name.clone(), one.to_string()]));
        let planned: Vec<_> = planned.collect();
        let planned = (!planned.is_empty())
            .then(|| format!("\n\n{}", table(&["name", "planned maintenance"], planned)));
        table(&headings, peers.iter().map(row)) + &planned.unwrap_or_default()
    })
}
