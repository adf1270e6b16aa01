//! `[backend]` and `[monitor]`.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use intertie_backend::{BatchSettings, Capabilities, Kind, User};
use intertie_core::Leases;
use intertie_protocol::{Queue, Span};
use intertie_slurm_syntax::hostlist;
use serde::Deserialize;
use toml::Spanned;

use super::{Address, Config, Isolation, Typed, Word, unwritten};

impl FromStr for Word<Kind> {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let words: Vec<_> = Kind::ALL.iter().map(|kind| (kind.word, *kind)).collect();
        super::values::one_of(text, &words).map(Self)
    }
}

/// Returns the message for a key that only backends with this capability take.
fn needs(capability: fn(&Capabilities) -> bool) -> String {
    let able =
        Kind::ALL.iter().filter(|kind| capability(kind)).map(|kind| format!("`kind = {:?}`", kind.word));
    format!("this needs {} under [backend]", able.collect::<Vec<_>>().join(" or "))
}

/// Names as Slurm lists hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names(pub Vec<String>);

impl FromStr for Names {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let names = hostlist::expand(text)?;
        let mut seen = std::collections::BTreeSet::new();
        match names.iter().find(|name| !seen.insert(*name)) {
            Some(name) => Err(format!("{name} is named twice")),
            None => Ok(Self(names)),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BackendConfig {
    kind: Spanned<Typed<Word<Kind>>>,
    config: Option<Spanned<PathBuf>>,
    spool: Option<Spanned<PathBuf>>,
    user: Option<Spanned<String>>,
    accounts: Option<Spanned<Typed<Names>>>,
    reservations: Option<Spanned<bool>>,
    pub(crate) poll: Spanned<Typed<Span>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Monitor {
    pub ganglia: Option<Typed<Address>>,
}

impl Default for BackendConfig {
    fn default() -> Self {
        let (config, spool, user, accounts, reservations) = Default::default();
        Self {
            kind: unwritten(Typed(Word(Kind::LOCAL))),
            config,
            spool,
            user,
            accounts,
            reservations,
            poll: unwritten(Typed(Span::seconds(2))),
        }
    }
}

type Fault = (Range<usize>, String);

fn refuse<T>(value: Option<&Spanned<T>>, when: bool, message: &str) -> Result<(), Fault> {
    value.filter(|_| when).map_or(Ok(()), |value| Err((value.span(), message.into())))
}

impl BackendConfig {
    pub(crate) fn kind(&self) -> Kind {
        self.kind.get_ref().0.0
    }

    fn accounts(&self) -> &[String] {
        self.accounts.as_ref().map_or(&[], |names| &names.get_ref().0.0)
    }

    /// `may_leave_sandbox` says whether a guest of several nodes may run in the pool without one.
    pub(super) fn queue(&self, may_leave_sandbox: bool) -> Option<Queue> {
        let spans = self.kind().spans_nodes;
        let reserves = self.kind().reserves && self.reservations.as_ref().is_none_or(|flag| *flag.get_ref());
        let spans_confined = spans && may_leave_sandbox;
        self.kind().is_batch().then_some(Queue { reserves, spans, spans_confined })
    }

    /// Looks the users up. `is_root` says whether the daemon is.
    pub(super) fn settings(&self, site: &Path, is_root: bool) -> Result<BatchSettings, Fault> {
        let find = |name: &String, place: Range<usize>| match User::named(name) {
            None => Err((
                place,
                format!("this machine has no user {name}; make it with `useradd --system`, on the nodes too"),
            )),
            Some(user) if user.uid == 0 => Err((place, "name another user than root".into())),
            Some(_) if !is_root => {
                Err((place, "only a daemon that runs as root can submit as another user".into()))
            }
            Some(user) => Ok(user),
        };
        let user = self
            .user
            .as_ref()
            .map(|name| find(name.get_ref(), name.span()))
            .transpose()?
            .unwrap_or_else(User::own);
        let place = || self.accounts.as_ref().map_or(0..0, Spanned::span);
        let accounts =
            self.accounts().iter().map(|name| find(name, place())).collect::<Result<Vec<_>, _>>()?;
        refuse(
            self.accounts.as_ref(),
            accounts.iter().any(|one| one.uid == user.uid),
            "`user` cannot be leased too",
        )?;
        let needs_user = self.kind().refuses_root && user.uid == 0 && is_root;
        let name = self.kind().name();
        refuse(
            Some(&self.kind),
            needs_user,
            &format!("{name} takes no jobs from root; add `user = \"nobody\"`"),
        )?;
        let path = |path: &Option<Spanned<PathBuf>>| path.as_ref().map(|path| site.join(path.get_ref()));
        let tools = self.kind().tools(path(&self.config), user);
        Ok(BatchSettings {
            kind: self.kind(),
            tools,
            spool: path(&self.spool).unwrap_or(site.join("spool")),
            accounts,
        })
    }
}

impl Config {
    pub(super) fn leases(&self) -> Leases {
        let always = self.pools.iter().filter(|pool| pool.isolation() == Isolation::Account);
        Leases {
            accounts: self.backend.accounts().len() as u64,
            always: always.map(|pool| pool.name.get_ref().0.clone()).collect(),
        }
    }

    pub(super) fn check_backend(&self) -> Result<(), Fault> {
        let (backend, kind) = (&self.backend, self.backend.kind());
        let is_local = !kind.is_batch();
        let needs_batch = "this needs a batch system as `kind` under [backend]";
        refuse(backend.config.as_ref().or(backend.spool.as_ref()), is_local, needs_batch)?;
        refuse(backend.user.as_ref(), is_local, needs_batch)?;
        refuse(Some(&backend.poll), is_local && !backend.poll.span().is_empty(), needs_batch)?;
        refuse(backend.accounts.as_ref(), !kind.leases_accounts, &needs(|kind| kind.leases_accounts))?;
        refuse(
            backend.accounts.as_ref(),
            backend.accounts().len() > 1024,
            "a site leases at most 1024 accounts",
        )?;
        refuse(backend.reservations.as_ref(), !kind.reserves, &needs(|kind| kind.reserves))?;
        let is_odd = !(Span::seconds(1)..=Span::seconds(30)).contains(&backend.poll.get_ref().0);
        refuse(Some(&backend.poll), is_odd, "write \"1s\" to \"30s\"; a bare number is minutes")?;
        let mut seen = std::collections::BTreeSet::new();
        for pool in &self.pools {
            let hosts = pool.hosts.as_ref().map_or(&[][..], |hosts| &hosts.get_ref().0.0);
            refuse(
                Some(&pool.name),
                hosts.is_empty() && !is_local,
                "a batch system's pool needs `hosts`, such as \"node[01-16]\"",
            )?;
            refuse(pool.hosts.as_ref(), hosts.is_empty(), "name at least one host")?;
            refuse(
                pool.hosts.as_ref(),
                !is_local && !hosts.iter().all(|host| seen.insert(host)),
                "an earlier pool has one of these hosts; give each host to one",
            )?;
            refuse(
                pool.nodes.as_ref(),
                pool.hosts.is_some(),
                "`hosts` gives the number of nodes; remove `nodes`",
            )?;
            refuse(pool.partition.as_ref(), !kind.has_partitions, &needs(|kind| kind.has_partitions))?;
            refuse(pool.follow.as_ref(), is_local, needs_batch)?;
            let lacks_accounts = pool.isolation() == Isolation::Account && backend.accounts().is_empty();
            refuse(
                Some(&pool.name),
                lacks_accounts,
                "`isolation = \"account\"` needs Slurm, and `accounts` under [backend]",
            )?;
            refuse(
                pool.several_nodes.as_ref(),
                !pool.is_sandboxed() || pool.leases_several_nodes() && backend.accounts().is_empty(),
                "this needs `isolation = \"sandbox\"`, and to lease it needs Slurm and `accounts` under [backend]",
            )?;
            refuse(
                pool.speed.as_ref(),
                !(1..=100_000).contains(&pool.speed()),
                "a speed is 1 to 100000 MHz",
            )?;
            refuse(
                pool.notice.as_ref(),
                !pool.opportunistic,
                "only a pool with `opportunistic = true` gives notice",
            )?;
            refuse(
                pool.notice.as_ref(),
                !(Span::seconds(1)..=Span::minutes(5)).contains(&pool.notice()),
                "write \"1s\" to \"5m\"; a bare number is minutes",
            )?;
            refuse(
                Some(&pool.name),
                pool.opportunistic && !is_local && !kind.has_partitions,
                "`opportunistic` needs the local backend or Slurm, whose waiting jobs Intertie can see",
            )?;
            refuse(pool.attributes.get(63), true, "a pool has at most 63 attributes")?;
        }
        for (vo, billing) in self.vos.iter().filter_map(|vo| Some((vo, vo.batch.as_ref()?))) {
            let is_vague =
                billing.get_ref().partition.is_some() && vo.pools.is_none() && self.pools.len() > 1;
            refuse(
                Some(billing),
                is_vague,
                "add `pools` to this rule, with those whose nodes are in that partition",
            )?;
            let (names, names_partition) =
                (billing.get_ref(), billing.get_ref().partition.is_some() || billing.get_ref().qos.is_some());
            let is_plain = |name: &String| {
                !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_.".contains(&b))
            };
            refuse(Some(billing), is_local, needs_batch)?;
            refuse(
                Some(billing),
                !kind.has_partitions && names_partition,
                &format!("{} has no partitions or QOS; keep only `account`", kind.name()),
            )?;
            let is_odd = ![&names.account, &names.partition, &names.qos].into_iter().flatten().all(is_plain);
            refuse(Some(billing), is_odd, "these names have only letters, digits, `-`, `_` and `.`")?;
        }
        Ok(())
    }
}
