//! The accounts that jobs run under, one job at a time. A lease is the ownership of a job's folder, so it outlasts
//! the daemon.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use intertie_protocol::Hash;

use super::spool::Spool;
use super::system::Report;
use super::{Tools, User};

pub(super) struct Leases {
    accounts: Vec<User>,
    held: BTreeMap<u32, Hash>,
    returned: BTreeMap<u32, Instant>,
    /// The accounts whose jobs the batch system has refused for lack of an association, and when.
    barred: BTreeMap<u32, Instant>,
}

/// After this time such an account is tried again.
const BARRED_FOR: Duration = Duration::from_secs(600);

impl Leases {
    pub(super) fn recover(accounts: Vec<User>, spool: &Spool) -> std::io::Result<Self> {
        let owned = spool
            .contracts()?
            .into_iter()
            .filter_map(|contract| Some((spool.of(contract).owner()?, contract)));
        let held = owned.filter(|(uid, _)| accounts.iter().any(|account| account.uid == *uid)).collect();
        Ok(Self { accounts, held, returned: BTreeMap::new(), barred: BTreeMap::new() })
    }

    /// The accounts that are not barred, or all if none is left.
    pub(super) fn usable(&self) -> Vec<User> {
        let is_open =
            |account: &&User| self.barred.get(&account.uid).is_none_or(|since| since.elapsed() > BARRED_FOR);
        let open: Vec<_> = self.accounts.iter().filter(is_open).cloned().collect();
        if open.is_empty() { self.accounts.clone() } else { open }
    }

    /// Says whether other accounts are left.
    pub(super) fn bar(&mut self, uid: u32) -> bool {
        self.barred.insert(uid, Instant::now());
        self.usable().iter().all(|account| account.uid != uid)
    }

    /// The contract's own, or one that has had no job since it was returned. `report` was begun at `since`.
    pub(super) fn take(&mut self, contract: Hash, survey: Option<(Instant, &Report)>) -> Option<User> {
        let is_free = |account: &&User| {
            let is_quiet = |(since, report): (_, &Report)| {
                self.returned.get(&account.uid).is_none_or(|at| *at < since)
                    && !report.busy_accounts.contains(&account.uid)
            };
            !self.held.contains_key(&account.uid) && survey.is_some_and(is_quiet)
        };
        let own = self.accounts.iter().find(|account| self.held.get(&account.uid) == Some(&contract));
        let account = own.cloned().or_else(|| self.usable().iter().find(is_free).cloned())?;
        self.held.insert(account.uid, contract);
        Some(account)
    }

    pub(super) fn give_back(&mut self, contract: Hash) {
        self.returned.extend(
            self.held.extract_if(.., |_, holder| *holder == contract).map(|(uid, _)| (uid, Instant::now())),
        );
    }
}

/// Tries, as that user, to reach the wrapper and the site's secrets.
pub(super) fn probe(tools: &Tools, user: &User, program: &Path, site: &Path) -> Result<()> {
    let test = |flag: &str, path: &Path| tools.run(Some(user), &["test".as_ref(), flag.as_ref(), path], "");
    let (name, spool) = (&user.name, program.parent().unwrap_or(program).display());
    test("-x", program).ok().with_context(|| {
        format!(
            "the user {name} cannot enter {spool}; set `spool` under \
             [backend] to a folder that it and the nodes can reach"
        )
    })?;
    let reached =
        ["keys", "store"].map(|secret| site.join(secret)).into_iter().find(|path| test("-x", path).is_ok());
    reached.map_or(Ok(()), |path| {
        anyhow::bail!("the user {name} can enter {0}; close it with `chmod 700 {0}`", path.display())
    })
}
