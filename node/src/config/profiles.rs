//! `[[resource]]` and `[[profile]]`.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;

use intertie_core::{Hooks, MOST_VALUES, Naming, Profile, ProfileExtra, Supply};
use intertie_policy::{Kind, Phase, Resource};
use intertie_protocol::{Charges, Credits, Label, Name, Rates, Size, Span};
use serde::Deserialize;
use toml::Spanned;

use super::values::one_of;
use super::{Config, Names, Typed, UserAt};

/// Of profiles, of resources, and of a profile's hooks for one phase.
const MOST: usize = 64;
const DEFAULT_PAD: Span = Span::minutes(1);

type Fault = (Range<usize>, String);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResourceConfig {
    name: Spanned<Typed<Name>>,
    count: Option<u64>,
    size: Option<Typed<Size>>,
    ids: Option<Typed<Ids>>,
    names: Option<Typed<Names>>,
    addresses: Option<Typed<Subnet>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProfileConfig {
    name: Spanned<Typed<Name>>,
    start_pad: Option<Spanned<Typed<Span>>>,
    end_pad: Option<Spanned<Typed<Span>>>,
    #[serde(default)]
    attributes: Vec<Typed<Name>>,
    vos: Option<Vec<Typed<Label>>>,
    sites: Option<Vec<Typed<Label>>>,
    users: Option<Vec<Typed<UserAt>>>,
    fee: Option<Typed<Credits>>,
    price: Option<Typed<Rates>>,
    #[serde(default)]
    needs: Vec<NeedConfig>,
    #[serde(default)]
    setup: Vec<Spanned<Vec<String>>>,
    #[serde(default)]
    teardown: Vec<Spanned<Vec<String>>>,
    netns: Option<Spanned<bool>>,
    scratch: Option<Spanned<PathBuf>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct NeedConfig {
    resource: Spanned<Typed<Name>>,
    count: Option<u64>,
    size: Option<Typed<Size>>,
    #[serde(default)]
    per_node: bool,
    during: Option<Typed<During>>,
}

/// `100-199`.
#[derive(Clone, Debug)]
struct Ids(Range<u64>);

impl FromStr for Ids {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match [first, last].map(|number| number.trim().parse::<u32>().map(u64::from)) {
            [Ok(first), Ok(last)] if first <= last => Ok(Self(first..last + 1)),
            _ => Err(format!("{text:?} is no range of ids: write the first and the last, like \"100-199\"")),
        }
    }
}

/// `10.77.0.0/16`, without its first and last address.
#[derive(Clone, Debug)]
struct Subnet(Range<u64>, u8);

impl FromStr for Subnet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = || {
            let (address, prefix) = text.split_once('/')?;
            let prefix: u8 = prefix.trim().parse().ok().filter(|prefix| (8..=30).contains(prefix))?;
            let (first, size) =
                (u64::from(address.trim().parse::<Ipv4Addr>().ok()?.to_bits()), 1 << (32 - prefix));
            first.is_multiple_of(size).then_some(Self(first + 1..first + size - 1, prefix))
        };
        read().ok_or_else(|| {
            format!("{text:?} is no IPv4 network of /8 to /30: write it like \"10.77.0.0/16\"")
        })
    }
}

#[derive(Clone, Copy, Debug)]
struct During(Phase);

impl FromStr for During {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        use Phase::{Always, Run, Setup, Teardown};
        one_of(text, &[("setup", Setup), ("run", Run), ("teardown", Teardown), ("always", Always)]).map(Self)
    }
}

fn require<T>(place: &Spanned<T>, holds: bool, otherwise: &str) -> Result<(), Fault> {
    holds.then_some(()).ok_or_else(|| (place.span(), otherwise.into()))
}

/// As in a variable's name.
fn spelled(name: &Spanned<Typed<Name>>) -> String {
    name.get_ref().0.as_str().to_lowercase().replace(['-', '.'], "_")
}

impl ResourceConfig {
    fn supply(&self) -> Result<Supply, Fault> {
        let counted = self.count.into_iter().chain(self.size.map(|size| size.0.0));
        let mut given =
            (counted.map(|units| (0..units, Kind::Counted, Naming::Numbers)))
                .chain(self.ids.clone().map(|ids| (ids.0.0, Kind::Named, Naming::Numbers)))
                .chain(
                    self.names.clone().map(|Typed(Names(names))| {
                        (0..names.len() as u64, Kind::Named, Naming::Names(names))
                    }),
                )
                .chain(self.addresses.clone().map(|Typed(Subnet(units, prefix))| {
                    (units, Kind::Contiguous, Naming::Addresses(prefix))
                }));
        let (Some((units, kind, naming)), None) = (given.next(), given.next()) else {
            return Err((
                self.name.span(),
                "give a resource one of `count`, `size`, `ids`, `names` and `addresses`".into(),
            ));
        };
        Ok(Supply { resource: Resource { name: self.name.get_ref().0.clone(), units, kind }, naming })
    }
}

impl NeedConfig {
    fn extra(&self, resources: &[ResourceConfig]) -> Result<ProfileExtra, Fault> {
        let found = resources.iter().find(|one| spelled(&one.name) == spelled(&self.resource));
        let found = found.ok_or((self.resource.span(), "no [[resource]] has this name".into()))?;
        let is_alike = self.size.is_some() == found.size.is_some() && self.size.and(self.count).is_none();
        require(
            &self.resource,
            is_alike,
            "a resource with a `size` is needed by `size`, and any other by `count`",
        )?;
        let (supply, count) = (found.supply()?, self.size.map_or(self.count.unwrap_or(1), |size| size.0.0));
        let Resource { units, kind, .. } = &supply.resource;
        require(
            &self.resource,
            (1..=units.end - units.start).contains(&count),
            "a profile needs some of it, and at most all",
        )?;
        require(
            &self.resource,
            *kind == Kind::Counted || count <= MOST_VALUES,
            "a cluster has at most 4096 of these",
        )?;
        Ok(ProfileExtra {
            supply,
            count,
            is_per_node: self.per_node,
            phase: self.during.map_or(Phase::Always, |during| during.0.0),
        })
    }
}

impl ProfileConfig {
    fn profile(&self, config: &Config) -> Result<Profile, Fault> {
        let pad = |given: &Option<Spanned<Typed<Span>>>| {
            let Some(pad) = given else { return Ok(DEFAULT_PAD) };
            let is_sane = (Span::seconds(1)..=Span::days(1)).contains(&pad.get_ref().0);
            require(pad, is_sane, "a pad is \"1s\" to \"1d\"; a bare number is minutes")
                .map(|()| pad.get_ref().0)
        };
        let hooks = |all: &[Spanned<Vec<String>>]| {
            let checked = all.iter().enumerate().map(|(index, hook)| {
                let is_sound = hook.get_ref().first().is_some_and(|program| !program.is_empty());
                require(
                    hook,
                    is_sound,
                    "a hook is a program with its arguments, such as [\"profiles/mine\", \"up\"]",
                )?;
                require(hook, index < MOST, "a phase has at most 64 hooks").map(|()| hook.get_ref().clone())
            });
            checked.collect::<Result<_, _>>()
        };
        let mut needed = BTreeSet::new();
        for need in &self.needs {
            require(
                &need.resource,
                needed.insert(spelled(&need.resource)),
                "the profile already needs this resource",
            )?;
        }
        let netns = self.netns.as_ref().filter(|netns| *netns.get_ref());
        let is_local = !config.backend.kind().is_batch();
        netns.iter().try_for_each(|netns| {
            require(netns, is_local, "only the local backend puts jobs in a namespace")
        })?;
        self.scratch.iter().try_for_each(|path| {
            require(path, path.get_ref().is_absolute(), "this needs an absolute path")
        })?;
        let labels = |all: &Vec<Typed<Label>>| all.iter().map(|label| label.0.clone()).collect();
        let users = |all: &Vec<Typed<UserAt>>| {
            all.iter().map(|one| (one.0.user.clone(), one.0.site.clone())).collect()
        };
        Ok(Profile {
            name: self.name.get_ref().0.clone(),
            setup: pad(&self.start_pad)?,
            teardown: pad(&self.end_pad)?,
            attributes: self.attributes.iter().map(|name| name.0.clone()).collect(),
            vos: self.vos.as_ref().map(labels),
            sites: self.sites.as_ref().map(labels),
            users: self.users.as_ref().map(users),
            charges: Charges {
                fee: self.fee.map_or(0, |fee| fee.0.0 as u64),
                rates: self.price.map(|price| price.0).unwrap_or_default(),
            },
            extras: self.needs.iter().map(|need| need.extra(&config.resources)).collect::<Result<_, _>>()?,
            hooks: Hooks {
                setup: hooks(&self.setup)?,
                teardown: hooks(&self.teardown)?,
                netns: netns.is_some(),
                scratch: self.scratch.as_ref().map(|path| path.get_ref().clone()),
            },
        })
    }
}

impl Config {
    pub(super) fn profiles(&self) -> Result<Vec<Profile>, Fault> {
        let resources = self.resources.iter().map(|one| &one.name).collect();
        for names in [resources, self.profiles.iter().map(|one| &one.name).collect::<Vec<_>>()] {
            let mut seen = BTreeSet::new();
            for name in names {
                require(name, seen.insert(spelled(name)), "an earlier one has this name; give each its own")?;
                require(name, seen.len() <= MOST, "a site has at most 64 profiles and 64 resources")?;
            }
        }
        self.resources.iter().try_for_each(|resource| resource.supply().map(drop))?;
        self.profiles.iter().map(|profile| profile.profile(self)).collect()
    }
}
