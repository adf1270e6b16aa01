//! Putting a changed `site.toml` in force: all of it, or none.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use intertie_api_types::vos::Difference;
use intertie_core::command;
use intertie_host::clock::now;
use intertie_host::files::replace;
use intertie_protocol::Card;

use super::{Actor, Daemon};
use crate::config::{Config, Loaded};

impl Daemon {
    pub(crate) fn loaded(&self) -> Arc<Loaded> {
        self.loaded.borrow().clone()
    }

    /// `None` if the API does not listen on TCP.
    pub(crate) fn tls(&self) -> Option<tokio_rustls::TlsAcceptor> {
        self.tls.borrow().clone()
    }

    /// Notes in the audit log how the config differs from the last that was in force, in an earlier run too.
    pub(super) fn note_policy(&self, actor: Actor) {
        let (path, loaded) = (self.folder.path().join("policy.last"), self.loaded());
        let earlier = std::fs::read_to_string(&path).unwrap_or_default();
        if earlier == loaded.text {
            return;
        }
        let words = |Difference { key, old, new, .. }| {
            let [old, new] = [old, new].map(|value| value.unwrap_or("unset".into()));
            format!("{key}: {old} -> {new}")
        };
        let changes: Vec<_> = loaded.since(&earlier).into_iter().flatten().map(words).collect();
        let detail = if earlier.is_empty() { "the first policy".into() } else { changes.join("; ") };
        self.audit.note(actor.did("policy.load", loaded.version(), detail));
        // First, or a crash would leave the change unnoted for good.
        self.audit.write();
        if let Err(error) = replace(&path, loaded.text.as_bytes()) {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
    }

    pub(crate) async fn reload(self: &Arc<Self>, actor: Actor) -> Result<(String, Vec<Difference>)> {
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
        let (nodes, version) = (self.surveys.nodes(), new.version());
        let roster = old.roster.following(&new.written.pools, &nodes, false);
        let tls = crate::tls::prepare(&new.config, &self.folder)?;
        self.put_in_force(new.with(roster), move |daemon| {
            daemon.tls.send_replace(tls);
            daemon.note_policy(actor);
        })
        .await?;
        tracing::info!("policy {version} is in force, with {} keys changed", changes.len());
        Ok((version, changes))
    }

    /// `then` runs before the state machine does anything else.
    async fn put_in_force(
        self: &Arc<Self>,
        new: Loaded,
        then: impl FnOnce(&Self) + Send + 'static,
    ) -> Result<()> {
        let (policy, daemon) = (new.policy(addresses(&new.config)?, &self.abilities.sandbox), self.clone());
        if new.roster != self.loaded().roster {
            new.roster.write(self.folder.path())?;
        }
        let apply = move |site: &mut intertie_core::Site| {
            site.execute(now(), command::Reload(policy));
            daemon.loaded.send_replace(Arc::new(new));
            then(&daemon);
        };
        self.engine.call(apply).await;
        self.backend.want_survey();
        Ok(())
    }

    /// Brings the pools in line with the nodes of the last survey, and says whether that has changed them.
    pub(super) async fn follow_cluster(self: &Arc<Self>, may_renumber: bool) -> Result<bool> {
        let _one_at_a_time = self.reloading.lock().await;
        let old = self.loaded();
        let roster = old.roster.following(&old.written.pools, &self.surveys.nodes(), may_renumber);
        if roster == old.roster {
            return Ok(false);
        }
        let (new, pools) = (old.with(roster), |loaded: &Loaded| {
            let policy = loaded.policy(vec![], &self.abilities.sandbox);
            (policy.pools, policy.hosts)
        });
        let has_changed = pools(&new) != pools(&old);
        if has_changed {
            let sizes: Vec<_> = pools(&new)
                .0
                .iter()
                .map(|pool| format!("{}: {} x {}", pool.name, pool.nodes, pool.node))
                .collect();
            tracing::info!("the pools follow the cluster, and are now {}", sizes.join("; "));
            let deed = Actor::new(self.net.name().as_str(), "rule").did(
                "pools.follow",
                old.version(),
                sizes.join("; "),
            );
            self.put_in_force(new, move |daemon| daemon.audit.note(deed)).await?;
        } else {
            new.roster.write(self.folder.path())?;
            self.loaded.send_replace(Arc::new(new));
        }
        Ok(has_changed)
    }
}

/// Where partners are told to reach this site.
pub(crate) fn addresses(config: &Config) -> Result<Vec<String>> {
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
