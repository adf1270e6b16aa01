//! The site itself, and its peers.

use std::sync::atomic::Ordering;

use axum::Json;

use super::types::{Enforced, PeerView, PoolView, Status};
use super::vo_types::{PolicyChange, PolicyView};
use super::{Answer, Failure, State};
use crate::config::Loaded;
use crate::site::{PeerState, Site};

pub(super) async fn status(daemon: State) -> Json<Status> {
    let (abilities, drops) = (daemon.abilities.clone(), &daemon.engine.drops);
    let enforced = Enforced {
        sandbox: abilities.sandbox.is_ok(),
        sandbox_problem: abilities.sandbox.err(),
        memory: abilities.memory,
        cpu: abilities.cpu,
        processes: abilities.processes,
    };
    let dropped = [
        ("malformed", &drops.malformed),
        ("oversized", &drops.oversized),
        ("unauthorised", &drops.unauthorised),
    ];
    let dropped = dropped.map(|(kind, count)| (kind.to_owned(), count.load(Ordering::Relaxed))).into();
    let sandboxed: Vec<_> = daemon.loaded().config.pools.iter().map(|pool| pool.is_sandboxed()).collect();
    let policy = policy_view(&daemon.loaded());
    let read = move |site: &mut Site| {
        let pools = site.pools().zip(sandboxed).map(|((pool, held), sandboxed)| PoolView {
            in_use: Some(held.into()),
            isolation: Some(if sandboxed { "sandbox" } else { "none" }.into()),
            ..PoolView::of(pool)
        });
        let running_jobs = site.live_jobs().filter(|job| job.is_running()).count();
        let guests = site.live_entries().filter(|entry| entry.contract.consumer() != site.id());
        Status {
            name: site.name_of(site.id()),
            id: site.id().to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            addresses: site.policy().addresses.clone(),
            pools: pools.collect(),
            partners: site.peers().count(),
            connected: site.peers().filter(|(_, state)| state.connected).count(),
            waiting_jobs: site.live_jobs().count() - running_jobs,
            running_jobs,
            running_guests: guests
                .filter(|entry| entry.slot.is_some() && entry.contract.receipt.is_none())
                .count(),
            input_limit_bytes: site.policy().input_limit,
            policy,
            enforced,
            dropped,
        }
    };
    Json(daemon.engine.call(read).await)
}

pub(super) async fn peers(daemon: State) -> Json<Vec<PeerView>> {
    let read = |site: &mut Site| {
        let view = |(id, PeerState { peer, connected, free })| PeerView {
            name: site.name_of(id),
            id: format!("{id}"),
            connected,
            addresses: peer.about.card.addresses.clone(),
            pools: peer.about.card.pools.iter().map(PoolView::of).collect(),
            free: free.map(Into::into),
        };
        site.peers().map(view).collect::<Vec<_>>()
    };
    let mut peers = daemon.engine.call(read).await;
    peers.sort_by(|one, other| one.name.cmp(&other.name));
    Json(peers)
}

fn policy_view(loaded: &Loaded) -> PolicyView {
    let as_root = rustix::process::geteuid().is_root();
    PolicyView { version: loaded.version(), loaded: loaded.at.to_string(), text: None, as_root }
}

pub(super) async fn policy(daemon: State) -> Json<PolicyView> {
    let loaded = daemon.loaded();
    Json(PolicyView { text: Some(loaded.text.clone()), ..policy_view(&loaded) })
}

pub(super) async fn reload(daemon: State) -> Answer<PolicyChange> {
    let kept = |error| {
        Failure::invalid(format!(
            "nothing has changed, and policy {} stays in force: {error:#}",
            daemon.loaded().version()
        ))
    };
    let (version, changes) = daemon.reload().await.map_err(kept)?;
    Ok(Json(PolicyChange { version, changes }))
}
