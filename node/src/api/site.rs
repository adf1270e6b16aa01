//! The site itself, and its peers.

use std::ops::Range;
use std::sync::atomic::Ordering;

use axum::Json;
use intertie_api_types::site::{DrainView, Enforced, PeerView, PoolView, Status, Waiting};
use intertie_api_types::vos::{PolicyChange, PolicyView};
use intertie_core::{Drain, PeerState, Site, command};
use intertie_host::clock::now;
use intertie_protocol::{Card, Name, Signed, Span, Time};
use jiff::Timestamp;

use super::access::Who;
use super::reservations::instant;
use super::{Answer, Failure, Given, State, audit};
use crate::config::Loaded;
use crate::tokens::Right;

/// A submission needs its limits, so a token that may not read gets all but what names partners.
pub(super) async fn status(daemon: State, caller: Who) -> Json<Status> {
    daemon.freshen().await;
    let whole = whole_status(daemon).await;
    Json(match caller.may(Right::Read) {
        Ok(()) => whole,
        Err(_) => Status { inbox: vec![], recovering: vec![], unlimited: vec![], warnings: vec![], ..whole },
    })
}

pub(super) async fn whole_status(daemon: State) -> Status {
    let (abilities, drops) = (daemon.abilities.clone(), &daemon.engine.drops);
    let enforced = Enforced {
        sandbox: abilities.sandbox.is_ok(),
        sandbox_problem: abilities.sandbox.err(),
        memory: abilities.memory,
        cpu: abilities.cpu,
        processes: abilities.processes,
    };
    let dropped =
        drops.by_kind().map(|(kind, count)| (kind.to_owned(), count.load(Ordering::Relaxed))).into();
    let (loaded, readings) = (daemon.loaded(), daemon.readings.borrow().clone());
    let (policy, started, strangers) =
        (policy_view(&loaded), daemon.started.to_string(), daemon.net.warnings());
    let home_bound = intertie_runner::deputy::check_service(daemon.folder.path()).err().map(|_| {
        let user = intertie_backend::User::own().name;
        format!(
            "this site runs home-bound jobs only for {user}, since its daemon is not root and \
             no deputy runs; root can start one with `intertie deputy`"
        )
    });
    let faults: Vec<_> =
        loaded.config.pools.iter().flat_map(|pool| daemon.backend.faults_of(pool.listed_hosts())).collect();
    let (tried, own) = (daemon.trials_passed(), daemon.0.clone());
    let read = move |site: &Site| {
        // The pools may have changed meanwhile.
        let loaded = own.loaded();
        let pools = site.pools().zip(&loaded.config.pools).map(|((pool, held), config)| {
            let (hosts, read) = (
                config.territory().hosts,
                crate::daemon::readings_of(config, readings.as_deref().unwrap_or_default()),
            );
            let list = |is_in: &dyn Fn(u32) -> bool| {
                let chosen = (0..).zip(&hosts).filter(|(node, _)| is_in(*node)).map(|(_, host)| host);
                Some(intertie_slurm_syntax::hostlist::compress(chosen)).filter(|list| !list.is_empty())
            };
            let is_monitored = loaded.config.monitor.ganglia.is_some() && readings.is_ok();
            PoolView {
                in_use: Some(held.into()),
                tried: tried.get(&pool.name).map(ToString::to_string),
                isolation: Some(config.isolation().word().into()),
                leases_several_nodes: config.leases_several_nodes(),
                unusable: list(&|node| site.survey().load.unusable.contains(&(pool.name.clone(), node))),
                unmonitored: list(&|node| {
                    is_monitored && read.binary_search_by_key(&node, |host| host.0).is_err()
                }),
                load: read.iter().filter_map(|(_, host)| host.load).reduce(|sum, load| sum + load),
                pace_mhz: site.survey().paces.get(&pool.name).copied(),
                ..PoolView::of(pool)
            }
        });
        let (waiting_jobs, running_jobs) = site.count_jobs();

        let partners: Vec<_> = site.peers().filter(|(_, state)| state.agreements > 0).collect();
        let waiting = site.inbox().map(|(offer, reason)| Waiting {
            id: offer.id().to_string(),
            partner: site.name_of(offer.signer()),
            reason,
        });
        let requests = site.pleas().filter(|plea| plea.rejection.is_none()).map(|plea| Waiting {
            id: plea.id().to_string(),
            partner: site.name_of(plea.home),
            reason: super::agreements::requests::in_short(site, plea),
        });
        Status {
            name: site.name_of(site.id()),
            id: site.id().to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            addresses: site.config().addresses.clone(),
            pools: pools.collect(),
            backend: loaded.config.backend.kind().word.into(),
            backend_problem: site.survey().outage.clone(),
            monitor_problem: readings.as_ref().as_ref().err().cloned(),
            members: site.members().count(),
            inbox: waiting.chain(requests).collect(),
            drains: drains(site),
            partners: partners.len(),
            connected: partners.iter().filter(|(_, state)| state.connected).count(),
            waiting_jobs,
            running_jobs,
            running_guests: site.running_guests(),
            input_limit_bytes: site.config().input_limit,
            policy,
            enforced,
            dropped,
            started,
            key_serial: site.key_serial(),
            recovering: site.unheard().map(|partner| site.name_of(partner)).collect(),
            clock_jump_ms: intertie_host::clock::jump(),
            home_bound_problem: home_bound,
            unlimited: site
                .lending_without_limit()
                .map(|offer| format!("{} with {}", offer.id().short(), site.name_of(offer.other(site.id()))))
                .collect(),
            warnings: [warnings(site), super::vos::warnings::of_site(site), strangers, faults].concat(),
        }
    };
    daemon.engine.query(read).await
}

fn warnings(site: &Site) -> Vec<String> {
    let skews = site.peers().filter_map(|(partner, _)| site.check_skew(partner).err());
    let refusals = site.check_disk().err().into_iter().chain(skews).map(|refusal| refusal.reason);
    let held = site.clusters_held_back();
    let held = (held > 0)
        .then(|| format!("the nodes of {held} clusters are held back; see `intertie cluster list`"));
    let banned = site.guests().filter(|entry| site.is_banned(&entry.contract.proposal)).count();
    let banned = (banned > 0).then(|| {
        format!(
            "{banned} guests that the rules now ban are still here; \
             `intertie guest cancel --banned` ends them"
        )
    });
    let late = site.running_into_maintenance();
    let late = (late > 0).then(|| {
        format!(
            "{late} jobs or reservations had their contract before the maintenance was planned, and may run into it; \
             `intertie guests`, `intertie jobs` and `intertie cluster list` show them"
        )
    });
    refusals.chain(late).chain(crate::daemon::words_on_jump()).chain(held).chain(banned).collect()
}

pub(super) async fn peers(daemon: State) -> Json<Vec<PeerView>> {
    let net = daemon.net.clone();
    let read = move |site: &Site| {
        let view = |(id, PeerState { connected, agreements, contact, free }), card: Signed<Card>| PeerView {
            name: site.name_of(id),
            id: format!("{id}"),
            connected,
            addresses: card.addresses.clone(),
            pools: card.pools.iter().map(PoolView::of).collect(),
            free: free.map(Into::into),
            agreements,
            version: card.version.to_string(),
            transport: net.transport_to(id).map(Into::into),
            round_trip_ms: contact.and_then(|contact| Some(contact.round_trip? as f64 / 1000.0)),
            clock_offset_ms: contact.and_then(|contact| contact.offset),
            last_contact: contact.map(|contact| contact.last.to_string()),
            maintenance: site
                .maintenance_of(id, now())
                .map(|one| drain_view(&one.pool, false, Some(one.from..one.until)))
                .collect(),
            backed_off_until: site.backed_off_until(id).map(|time| time.to_string()),
        };
        site.peers().filter_map(|(id, state)| Some(view((id, state), site.card_of(id)?))).collect::<Vec<_>>()
    };
    let mut peers = daemon.engine.query(read).await;
    peers.sort_by(|one, other| one.name.cmp(&other.name));
    Json(peers)
}

fn drain_view(pool: &Option<Name>, guests_only: bool, window: Option<Range<Time>>) -> DrainView {
    let stamp = |time: Time| {
        Timestamp::from_millisecond(time.0.try_into().unwrap_or(i64::MAX)).unwrap_or(Timestamp::MAX)
    };
    let (from, until) = window.map(|window| (stamp(window.start), stamp(window.end))).unzip();
    DrainView { pool: pool.as_ref().map(Name::to_string), guests_only, from, until }
}

fn drains(site: &Site) -> Vec<DrainView> {
    site.drains()
        .iter()
        .map(|drain| drain_view(&drain.pool, drain.guests_only, drain.window.clone()))
        .collect()
}

fn window(asked: &DrainView) -> Result<Option<Range<Time>>, Failure> {
    let (from, until) = (asked.from.map(instant), asked.until.map(instant));
    match (from.unwrap_or(now()), until) {
        (_, None) if from.is_none() => Ok(None),
        (_, None) => Err(Failure::invalid(
            "maintenance needs an end, so that jobs can be planned after it; add `until`",
        )),
        (from, Some(until)) if until <= from.max(now()) => Err(Failure::invalid(format!(
            "maintenance must end after it begins and after now, and this would end at {until:.0}"
        ))),
        (_, Some(until)) if until > now() + Span::LONGEST => {
            Err(Failure::invalid("maintenance is planned at most 3650d ahead"))
        }
        (from, Some(until)) => Ok(Some(from..until)),
    }
}

/// A drain outlasts a pool that is taken out of the config, and can still be lifted.
fn pool_named(site: &Site, typed: Option<&str>) -> Result<Option<Name>, Failure> {
    let drained = site.drains().iter().filter_map(|drain| drain.pool.as_ref());
    let mut pools = site.config().pools.iter().map(|pool| &pool.name).chain(drained);
    let unknown = |typed| Failure::missing(format!("this site has no pool {typed:?}; see `intertie status`"));
    typed
        .map(|typed| pools.find(|name| name.matches(typed)).cloned().ok_or_else(|| unknown(typed)))
        .transpose()
}

pub(super) async fn drain(
    daemon: State,
    caller: Who,
    Given(asked): Given<DrainView>,
) -> Answer<Vec<DrainView>> {
    let (window, guests_only) = (window(&asked)?, asked.guests_only);
    let time = window
        .iter()
        .map(|window| format!(", from {:.0} until {:.0}", window.start, window.end))
        .collect::<String>();
    let words =
        (scope(&asked.pool), format!("for {}{time}", if guests_only { "guests" } else { "all jobs" }));
    let drain = move |site: &mut Site| {
        let drain = Drain { pool: pool_named(site, asked.pool.as_deref())?, guests_only, window };
        site.execute(now(), drain).map_err(|refusal| Failure::refusal(site.name_of(site.id()), refusal))?;
        Ok(Json(drains(site)))
    };
    audit::change(&daemon, (&caller, "site.drain"), |_| words, drain).await
}

fn scope(pool: &Option<String>) -> String {
    pool.as_ref().map_or("the whole site".into(), |pool| format!("pool {pool}"))
}

#[derive(serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Resume {
    pool: Option<String>,
    /// Take back the maintenance that lies ahead, in place of ending what is in force.
    #[serde(default)]
    planned: bool,
    /// Take back only the maintenance that begins then.
    from: Option<jiff::Timestamp>,
}

pub(super) async fn resume(
    daemon: State,
    caller: Who,
    Given(asked): Given<Resume>,
) -> Answer<Vec<DrainView>> {
    let (planned, from) = (asked.planned, asked.from.map(instant));
    let which = from.map(|from| format!(" from {from:.0}")).unwrap_or_default();
    let words = (scope(&asked.pool), format!("{}{which}", if planned { "planned maintenance" } else { "" }));
    let resume = move |site: &mut Site| {
        let before = site.drains().len();
        site.execute(
            now(),
            command::Resume { pool: pool_named(site, asked.pool.as_deref())?, planned, from },
        );
        if from.is_some() && site.drains().len() == before {
            return Err(Failure::missing(format!(
                "no such maintenance is planned{which}; see `intertie status`"
            )));
        }
        Ok(Json(drains(site)))
    };
    audit::change(&daemon, (&caller, "site.resume"), |_| words, resume).await
}

fn policy_view(loaded: &Loaded) -> PolicyView {
    let as_root = rustix::process::geteuid().is_root();
    PolicyView { version: loaded.version(), loaded: loaded.at.to_string(), text: None, as_root }
}

pub(super) async fn policy(daemon: State) -> Json<PolicyView> {
    let loaded = daemon.loaded();
    Json(PolicyView { text: Some(loaded.text.clone()), ..policy_view(&loaded) })
}

pub(super) async fn reload(daemon: State, caller: Who) -> Answer<PolicyChange> {
    let kept = |error| {
        Failure::invalid(format!(
            "nothing has changed, and policy {} stays in force: {error:#}",
            daemon.loaded().version()
        ))
    };
    let (version, changes) = daemon.reload(caller.actor()).await.map_err(kept)?;
    Ok(Json(PolicyChange { version, changes }))
}
