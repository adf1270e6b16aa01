//! A config with all that it names on this machine looked up, and how two configs differ.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use intertie_api_types::vos::Difference;
use intertie_backend::BatchSettings;
use intertie_host::disk::Disk;
use intertie_protocol::{Hash, Time};
use intertie_runner::wrapper::TUN;
use toml::Value;

use super::{Config, Mistake, Roster, read};
use crate::tokens::Issuer;

/// What a running daemon cannot change.
const FIXED: [&str; 13] = [
    "api.listen",
    "log.format",
    "log.level",
    "backend.kind",
    "backend.config",
    "backend.spool",
    "backend.user",
    "backend.accounts",
    "network.listen",
    "network.transports",
    "federation.discovery",
    "federation.relay",
    "sandbox.share",
];

#[derive(Clone)]
pub(crate) struct Loaded {
    /// With the pools as the roster has them.
    pub(crate) config: Config,
    pub(crate) written: Config,
    pub(crate) roster: Roster,
    pub(crate) issuers: Arc<[Issuer]>,
    pub(crate) batch: BatchSettings,
    pub(crate) text: String,
    pub(crate) at: Time,
}

impl Loaded {
    /// Adapts [`Config::policy`] to a daemon. One that could submit a guest only as root takes none.
    pub(crate) fn policy(
        &self,
        addresses: Vec<String>,
        sandbox: &Result<(), String>,
    ) -> intertie_core::SiteConfig {
        let mut policy = self.config.policy(addresses, sandbox);
        if self.batch.kind.is_batch() && !self.batch.kind.refuses_root && self.batch.tools.user.uid == 0 {
            let why = "its daemon is root, and submits no guest as root; its admin must name a `user` under [backend]";
            for pool in policy.pools.iter_mut().filter(|pool| !policy.leases.always.contains(&pool.name)) {
                pool.guests = intertie_protocol::Guests::Refused(why.into());
            }
        }
        policy
    }

    /// `is_root` says whether the daemon is.
    pub(crate) fn read(path: &Path, is_root: bool, now: Time) -> Result<Self> {
        Self::parse(read(path)?, path, is_root, now)
    }

    pub(crate) fn parse(text: String, path: &Path, is_root: bool, now: Time) -> Result<Self> {
        let mut config = Config::parse(&text, path)?;
        for account in config.vos.iter().filter_map(|vo| vo.account.as_ref()) {
            let cause = match uzers::get_user_by_name(account.get_ref()) {
                None => "this machine has no such user; make it with `useradd --system`",
                Some(user) if user.uid() == 0 => "jobs may not run as root; name another user",
                Some(_) if !is_root => "only a daemon that runs as root can give jobs another account",
                Some(_) if !config.pools.iter().all(|pool| pool.is_sandboxed()) => {
                    "an account needs `isolation = \"sandbox\"` in every pool"
                }
                Some(_) if config.backend.kind().chooses_account => &format!(
                    "{} chooses the account of its jobs itself; remove this",
                    config.backend.kind().name()
                ),
                Some(_) => continue,
            };
            return Err(Mistake::at(&text, path, account.span(), cause.into()).into());
        }
        let issuer = |issuer: &super::IssuerConfig| {
            let place = issuer.keys.as_ref().map_or(issuer.url.span(), |keys| keys.span());
            let keys = issuer.keys.as_ref().map(|keys| path.parent().unwrap_or(path).join(keys.get_ref()));
            Issuer::new(issuer.url.get_ref().clone(), issuer.vo.0.clone(), issuer.audience.clone(), keys)
                .map_err(|error| Mistake::at(&text, path, place, format!("{error:#}")))
        };
        let issuers = config.issuers.iter().map(issuer).collect::<Result<_, _>>()?;
        let batch = config.backend.settings(path.parent().unwrap_or(path), is_root);
        let batch = batch.map_err(|(place, cause)| Mistake::at(&text, path, place, cause))?;
        let site = path.parent().unwrap_or(path);
        config.find_modules(site).map_err(|(place, cause)| Mistake::at(&text, path, place, cause))?;
        for storage in &mut config.storage {
            storage.read_secret(site).map_err(|(place, cause)| Mistake::at(&text, path, place, cause))?;
        }
        let networked =
            config.vos.iter().filter_map(|vo| vo.internet.as_ref()).find(|allowed| *allowed.get_ref());
        // The nodes of a cluster are other machines, and each job finds out for itself.
        if let Some(allowed) = networked.filter(|_| {
            !config.backend.kind().is_batch() && config.pools.iter().any(|pool| pool.is_sandboxed())
        }) && let Err(error) = std::fs::File::options().read(true).write(true).open(TUN)
        {
            let cause = format!(
                "this needs {TUN}, which the daemon cannot open ({error}); most systems give it the mode 0666"
            );
            return Err(Mistake::at(&text, path, allowed.span(), cause).into());
        }
        config.files.disks = [Disk::of(site), batch.work_disk(site)];
        Ok(Self { written: config.clone(), config, roster: Roster::default(), issuers, batch, text, at: now })
    }

    /// The same config with its pools as this roster has them.
    pub(crate) fn with(&self, roster: Roster) -> Self {
        Self { config: roster.apply(&self.written), roster, ..self.clone() }
    }

    /// The beginning of the file's SHA-256.
    pub(crate) fn version(&self) -> String {
        Hash::of(self.text.as_bytes()).short()
    }

    /// The keys that differ as they are written.
    pub(crate) fn since(&self, old: &str) -> Result<Vec<Difference>> {
        let keys = |text: &str| -> Result<_> {
            let mut keys = BTreeMap::new();
            flatten(
                "",
                &Value::Table(toml::from_str(text).context("the earlier config is unreadable")?),
                &mut keys,
            );
            Ok(keys)
        };
        let (old, new) = (keys(old)?, keys(&self.text)?);
        let names: std::collections::BTreeSet<_> = old.keys().chain(new.keys()).collect();
        let difference = |key: &String| {
            let (old, new) = (old.get(key).cloned(), new.get(key).cloned());
            let gpus = !self.config.backend.kind().is_batch()
                && key.ends_with(".gpus")
                && [&old, &new].into_iter().flatten().any(|count| count != "0");
            Difference { key: key.clone(), old, new, needs_restart: gpus || FIXED.contains(&key.as_str()) }
        };
        Ok(names.into_iter().map(difference).filter(|one| one.old != one.new).collect())
    }
}

/// A heading that repeats is told apart by its name, or else by its number.
fn flatten(prefix: &str, value: &Value, keys: &mut BTreeMap<String, String>) {
    let join = |key: &str| if prefix.is_empty() { key.to_owned() } else { format!("{prefix}.{key}") };
    match value {
        Value::Table(table) => table.iter().for_each(|(key, value)| flatten(&join(key), value, keys)),
        Value::Array(tables) if tables.iter().any(Value::is_table) => {
            for (number, table) in (1..).zip(tables) {
                let name = table.get("name").or(table.get("url")).and_then(Value::as_str);
                flatten(&join(name.unwrap_or(&format!("{number}"))), table, keys);
            }
        }
        value => drop(keys.insert(prefix.into(), value.to_string())),
    }
}
