//! Keeping the site told of its machines: which hosts are down, and how fast the rest are.

use std::sync::Arc;
use std::time::Duration;

use intertie_core::Survey;

use super::Daemon;
use crate::config::{Config, PoolConfig};
use crate::ganglia::{self, Reading};

pub(super) const HOSTS_EVERY: Duration = Duration::from_secs(15);

/// What Ganglia or the operating system last said; nothing if that failed.
pub(crate) type Readings = Result<Vec<Reading>, String>;

pub(super) async fn read_hosts(config: &Config) -> Readings {
    let Some(address) = config.monitor.ganglia.as_ref().map(|address| address.0.to_string()) else {
        return Ok(Vec::from_iter((!config.backend.kind().is_batch()).then(ganglia::this_machine)));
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

pub(super) fn add_readings(survey: &mut Survey, config: &Config, readings: &Readings) {
    for pool in &config.pools {
        let (hosts, name) =
            (readings_of(pool, readings.as_deref().unwrap_or_default()), &pool.name.get_ref().0);
        let down = hosts.iter().filter(|(_, host)| host.up == 0);
        survey.load.unusable.extend(down.map(|(node, _)| (name.clone(), *node)));
        survey.paces.extend(pace(&hosts, pool.speed()).map(|pace| (name.clone(), pace)));
    }
}

pub(super) async fn watch_hosts(daemon: Arc<Daemon>) {
    loop {
        tokio::time::sleep(HOSTS_EVERY).await;
        let readings = read_hosts(&daemon.loaded().config).await;
        if let (Err(error), true) = (&readings, daemon.readings.borrow().is_ok()) {
            tracing::warn!("all hosts are taken to be up: {error:?}");
        }
        let down = |all: &Readings| all.iter().flatten().filter(|host| host.up == 0).count();
        if down(&readings) != down(&daemon.readings.send_replace(Arc::new(readings.clone()))) {
            daemon.backend.want_survey();
        }
    }
}
