//! Putting a changed `site.toml` in force: all of it, or none.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use intertie_protocol::Card;

use super::{Daemon, now};
use crate::config::{Config, Difference, Loaded};

impl Daemon {
    pub(crate) fn loaded(&self) -> Arc<Loaded> {
        self.loaded.borrow().clone()
    }

    pub(crate) async fn reload(self: &Arc<Self>) -> Result<(String, Vec<Difference>)> {
        let _one_at_a_time = self.reloading.lock().await;
        let (path, old) = (self.folder.config(), self.loaded());
        let new = tokio::task::spawn_blocking(move || {
            Loaded::read(&path, rustix::process::geteuid().is_root(), now())
        })
        .await??;
        let changes = new.since(&old.text)?;
        if let Some(change) = changes.iter().find(|change| change.needs_restart) {
            bail!("`{}` changes only with a restart, which running jobs survive", change.key);
        }
        let (policy, version, daemon) = (
            new.config.policy(addresses(&new.config)?, &self.abilities.sandbox),
            new.version(),
            self.clone(),
        );
        let apply = move |site: &mut crate::site::Site| {
            site.reload(now(), policy);
            daemon.loaded.send_replace(Arc::new(new));
        };
        self.engine.call(apply).await;
        tracing::info!("policy {version} is in force, with {} keys changed", changes.len());
        Ok((version, changes))
    }
}

/// Where partners are told to reach this site.
pub(super) fn addresses(config: &Config) -> Result<Vec<String>> {
    let listen = config.network.listen.0.0;
    if !config.network.advertise.is_empty() {
        return Ok(config.network.advertise.iter().map(|address| address.get_ref().0.to_string()).collect());
    }
    if !listen.ip().is_unspecified() {
        return Ok(vec![listen.to_string()]);
    }
    let mut interfaces =
        if_addrs::get_if_addrs().context("cannot list this machine's addresses; set `advertise`")?;
    interfaces.retain(|interface| interface.ip().is_ipv4() == listen.is_ipv4() && !interface.is_link_local());
    // A partner on this machine is reached without touching the network.
    interfaces.sort_by_key(|interface| !interface.is_loopback());
    let numeric = interfaces
        .iter()
        .map(|interface| std::net::SocketAddr::new(interface.ip(), listen.port()).to_string());
    let host = format!("{}:{}", rustix::system::uname().nodename().to_string_lossy(), listen.port());
    let named = host.parse::<crate::config::Address>().is_ok().then_some(host);
    Ok(numeric.take(Card::MOST_ADDRESSES - 1).chain(named).collect())
}
