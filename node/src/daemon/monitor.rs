//! Keeping the site told of its machines: what the batch system holds, which hosts are down, and how fast the rest are.

use std::sync::Arc;
use std::time::{Duration, Instant};

use intertie_policy::Load;

use super::Daemon;
use crate::backend::Backend;
use crate::config::{Config, Kind, PoolConfig};
use crate::ganglia::{self, Reading};
use crate::site::{Event, Survey};

const HOSTS_EVERY: Duration = Duration::from_secs(15);
/// Between two surveys, however many jobs want one.
const LEAST_GAP: Duration = Duration::from_millis(200);

/// What Ganglia or the operating system last said; nothing if that failed.
pub(crate) type Readings = Result<Vec<Reading>, String>;

pub(super) async fn read_hosts(config: &Config) -> Readings {
    let Some(address) = config.monitor.ganglia.as_ref().map(|address| address.0.to_string()) else {
        return Ok(Vec::from_iter((config.backend.kind() == Kind::Local).then(ganglia::this_machine)));
    };
    let fetched = tokio::task::spawn_blocking(move || ganglia::fetch(&address)).await;
    fetched.map_err(Into::into).flatten().map_err(|error| format!("{error:#}"))
}

/// The readings of a pool's nodes, by their index. A pool that names no hosts is this machine.
pub(crate) fn readings_of<'a>(pool: &PoolConfig, readings: &'a [Reading]) -> Vec<(u32, &'a Reading)> {
    let own = || vec![rustix::system::uname().nodename().to_string_lossy().into_owned()];
    let (hosts, find) =
        (pool.hosts.as_ref().map_or_else(own, |hosts| hosts.get_ref().0.0.clone()), ganglia::index(readings));
    (0..).zip(&hosts).filter_map(|(node, host)| Some((node, find(host)?))).collect()
}

/// The mean speed of the hosts that are up, less on those that are overloaded. It is coarse, since each change is sent
/// to every partner.
fn pace(readings: &[(u32, &Reading)], nominal: u32) -> Option<u32> {
    let of_host = |host: &Reading| {
        let crowding =
            host.load.zip(host.cpus).map_or(1.0, |(load, cpus)| load / cpus.max(1) as f64).max(1.0);
        host.speed_mhz.map_or(nominal.into(), |speed| speed as f64) / crowding
    };
    let up: Vec<_> = readings.iter().filter(|(_, host)| host.up > 0).map(|(_, host)| of_host(host)).collect();
    (!up.is_empty()).then(|| {
        ((up.iter().sum::<f64>() / up.len() as f64 / 250.0).round() as u32).saturating_mul(250).max(100)
    })
}

/// `last` is what the batch system last said.
pub(super) async fn survey(
    backend: &Backend,
    config: &Config,
    readings: &Readings,
    last: &mut Load,
) -> Survey {
    let answer = backend.survey(config.pools.iter().map(PoolConfig::territory).collect()).await;
    let outage = answer.map(|load| *last = load).err().map(|error| format!("{error:#}"));
    let mut survey = Survey { load: last.clone(), outage, ..Survey::default() };
    for pool in &config.pools {
        let (hosts, name) =
            (readings_of(pool, readings.as_deref().unwrap_or_default()), &pool.name.get_ref().0);
        let down = hosts.iter().filter(|(_, host)| host.up == 0);
        survey.load.unusable.extend(down.map(|(node, _)| (name.clone(), *node)));
        survey.paces.extend(pace(&hosts, pool.speed()).map(|pace| (name.clone(), pace)));
    }
    survey
}

pub(super) async fn watch_hosts(daemon: Arc<Daemon>) {
    loop {
        tokio::time::sleep(HOSTS_EVERY).await;
        let readings = read_hosts(&daemon.loaded().config).await;
        if let (Err(error), true) = (&readings, daemon.readings.borrow().is_ok()) {
            tracing::warn!("all hosts are taken to be up: {error:?}");
        }
        daemon.readings.send_replace(Arc::new(readings));
    }
}

pub(super) async fn watch_load(daemon: Arc<Daemon>, mut last: Load) {
    let mut was_down = false;
    loop {
        let (loaded, readings, begun) = (daemon.loaded(), daemon.readings.borrow().clone(), Instant::now());
        let survey = survey(&daemon.backend, &loaded.config, &readings, &mut last).await;
        match (std::mem::replace(&mut was_down, survey.outage.is_some()), &survey.outage) {
            (false, Some(why)) => {
                tracing::warn!("nothing new starts until the batch system answers: {why:?}")
            }
            (true, None) => tracing::info!("the batch system answers again"),
            _ => {}
        }
        // A large cluster's controller spends at most a fifth of its time on these queries.
        let rest = if was_down { LEAST_GAP } else { LEAST_GAP.max(begun.elapsed() * 4) };
        daemon.engine.event(Event::Surveyed(survey)).await;
        if !was_down {
            dismiss_strays(&daemon).await;
        }
        let backend = &loaded.config.backend;
        let poll = if backend.kind() == Kind::Local { HOSTS_EVERY } else { backend.poll.get_ref().0.into() };
        tokio::time::sleep(rest).await;
        tokio::time::timeout(poll.saturating_sub(rest), daemon.backend.survey_wanted()).await.ok();
    }
}

/// Takes from the batch system whatever belongs to no open contract: what has ended, and what a crash has left.
async fn dismiss_strays(daemon: &Daemon) {
    let mut strays = daemon.backend.strays();
    if strays.is_empty() {
        return;
    }
    let keep = daemon.loaded().config.files.keep_results.0;
    let (with_jobs, day) = (daemon.backend.with_jobs(), intertie_protocol::Span::days(1));
    let closed = move |site: &mut crate::site::Site| {
        // A partner may yet bring back the contract of a reservation. A job that a restored site does not know is left to
        // run, and its folder stays for as long as results do.
        let is_catching_up =
            site.unheard().next().is_some() || site.recovery().is_some_and(|one| one.heard.is_empty());
        let is_within = |span| site.recovery().is_some_and(|one| crate::clock::now() < one.since + span);
        let is_spared =
            |contract| is_catching_up && is_within(day) || with_jobs.contains(&contract) && is_within(keep);
        strays.retain(|contract| !is_spared(*contract) || site.entry(*contract).is_some());
        strays.retain(|contract| site.tenancy(*contract).is_none());
        strays.retain(|contract| site.entry(*contract).is_none_or(|entry| entry.contract.receipt.is_some()));
        strays
    };
    let dismissals =
        daemon.engine.call(closed).await.into_iter().map(|contract| daemon.backend.dismiss(contract));
    futures::future::join_all(dismissals).await;
}
