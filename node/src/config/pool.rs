//! `[[pool]]`.

use intertie_backend::Territory;
use intertie_policy::{USUAL_NOTICE, opportunistic};
use intertie_protocol::{Amount, Guests, Name, Pool, Protection, Size, Span};
use serde::Deserialize;
use toml::Spanned;

use super::site::SiteWide;
use super::{BackendConfig, Isolation, Names, Portion, Typed};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolConfig {
    pub name: Spanned<Typed<Name>>,
    pub nodes: Option<Spanned<u32>>,
    pub hosts: Option<Spanned<Typed<Names>>>,
    pub partition: Option<Spanned<String>>,
    pub follow: Option<Spanned<bool>>,
    pub cpus: Spanned<u64>,
    pub memory: Spanned<Typed<Size>>,
    pub gpus: Option<Spanned<u64>>,
    #[serde(default)]
    pub attributes: Vec<Spanned<Typed<Name>>>,
    #[serde(default)]
    pub modules: Vec<Spanned<Typed<super::Selector>>>,
    pub speed: Option<Spanned<u32>>,
    pub longest: Option<Typed<Span>>,
    pub guests: Option<bool>,
    pub isolation: Option<Typed<Isolation>>,
    #[serde(default)]
    pub split_network: bool,
    pub several_nodes: Option<Spanned<Typed<SeveralNodes>>>,
    pub keep: Option<Typed<Portion>>,
    pub lend: Option<Typed<Portion>>,
    pub recall: Option<Typed<Span>>,
    #[serde(default)]
    pub opportunistic: bool,
    pub notice: Option<Spanned<Typed<Span>>>,
    /// These two are as the batch system has them. The first says in which portions it hands out the nodes, and the
    /// second whether it keeps the partition for some of its users.
    #[serde(skip)]
    pub(super) portions: Vec<Name>,
    #[serde(skip)]
    pub(super) is_restricted: bool,
}

/// What becomes of a guest that needs several nodes of a Slurm pool, which no sandbox can span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum SeveralNodes {
    /// It is refused
    Refuse,
    /// It runs outside the sandbox, under a leased account
    Account,
}

impl std::str::FromStr for SeveralNodes {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        super::values::one_of(text, &[("refuse", Self::Refuse), ("account", Self::Account)])
    }
}

impl PoolConfig {
    const KEEP: Portion = Portion::Percent(0.0);
    const LEND: Portion = Portion::Percent(50.0);
    const RECALL: Span = Span::hours(4);

    pub(crate) fn name(&self) -> &Name {
        &self.name.get_ref().0
    }

    pub(crate) fn partition(&self) -> Option<String> {
        self.partition.as_ref().map(|name| name.get_ref().clone())
    }

    pub(crate) fn listed_hosts(&self) -> &[String] {
        self.hosts.as_ref().map_or(&[], |hosts| &hosts.get_ref().0.0)
    }

    /// Whether it gains and loses nodes as the cluster does.
    pub(super) fn follows(&self) -> bool {
        self.follow.as_ref().is_none_or(|flag| *flag.get_ref())
    }

    pub(crate) fn isolation(&self) -> Isolation {
        self.isolation.map_or(Isolation::Sandbox, |isolation| isolation.0)
    }

    pub(crate) fn is_sandboxed(&self) -> bool {
        self.isolation() == Isolation::Sandbox
    }

    pub(crate) fn leases_several_nodes(&self) -> bool {
        self.is_sandboxed()
            && self.several_nodes.as_ref().is_some_and(|choice| choice.get_ref().0 == SeveralNodes::Account)
    }

    pub(crate) fn is_networked(&self) -> bool {
        self.split_network || !self.is_sandboxed()
    }

    pub(crate) fn node(&self) -> Amount {
        let gpus = self.gpus.as_ref().map_or(0, |gpus| *gpus.get_ref());
        Amount { cpus: *self.cpus.get_ref(), memory: self.memory.get_ref().0.0, gpus }
    }

    pub(crate) fn speed(&self) -> u32 {
        self.speed.as_ref().map_or(1000, |speed| *speed.get_ref())
    }

    /// The time that an evicted guest has to end.
    pub(crate) fn notice(&self) -> Span {
        self.notice.as_ref().map_or(USUAL_NOTICE, |notice| notice.get_ref().0)
    }

    pub(super) fn longest(&self) -> Span {
        self.longest.map_or(Span::days(7), |longest| longest.0)
    }

    pub(crate) fn territory(&self) -> Territory {
        Territory {
            name: self.name.get_ref().0.clone(),
            node: self.node(),
            partition: self.partition(),
            hosts: self.listed_hosts().into(),
            longest: self.longest(),
            is_opportunistic: self.opportunistic,
        }
    }

    pub(super) fn pool(
        &self,
        site: &SiteWide,
        backend: &BackendConfig,
        sandbox: &Result<(), String>,
    ) -> Pool {
        let listed = self.hosts.as_ref().map(|hosts| hosts.get_ref().0.0.len() as u32);
        let nodes = listed.or(self.nodes.as_ref().map(|nodes| *nodes.get_ref())).unwrap_or(1);
        let total = self.node() * u64::from(nodes);
        let guests = match sandbox {
            _ if self.guests == Some(false) => Guests::Refused("its admin has set `guests = false`".into()),
            _ if self.guests.is_none() && self.is_restricted => Guests::Refused(
                "Slurm keeps its partition for some users, so it is lent \
                     only if its admin sets `guests = true`"
                    .into(),
            ),
            Err(cause) if self.is_sandboxed() => {
                Guests::Refused(cause[..cause.floor_char_boundary(1024)].into())
            }
            _ => Guests::Welcome(Protection {
                keep: self
                    .keep
                    .as_ref()
                    .map_or(&Self::KEEP, |keep| &keep.0)
                    .of(total, Amount::ZERO)
                    .zip(total - site.guest_share(total), u64::max),
                lend: self.lend.as_ref().map_or(&Self::LEND, |lend| &lend.0).of(total, Amount::UNLIMITED),
                recall: self.recall.map_or(Self::RECALL, |recall| recall.0),
            }),
        };
        // Every node runs this binary as its wrapper, and so has its architecture. It is taken to have the same system too.
        let given = self.portions.iter().take(16).chain(&*crate::system::ATTRIBUTES).cloned();
        let given = given.chain(self.opportunistic.then(|| opportunistic(self.notice())));
        let named = self.attributes.iter().map(|name| name.get_ref().0.clone());
        let attributes = named.take(64 - given.clone().count()).chain(given);
        Pool {
            name: self.name.get_ref().0.clone(),
            nodes,
            node: self.node(),
            attributes: attributes.collect(),
            speed: self.speed(),
            longest: self.longest(),
            guests,
            queue: backend.queue(!self.is_sandboxed() || self.leases_several_nodes()),
            is_networked: self.is_networked(),
        }
    }
}
