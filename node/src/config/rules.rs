//! `[[vo]]`, `[access]` and `[[issuer]]`: who may use the site, and on what terms.

use std::path::PathBuf;
use std::str::FromStr;

use intertie_protocol::{Amount, Label, Name, ParseError, Rates, Rule, Span, Week};
use serde::Deserialize;
use toml::Spanned;

use super::Typed;
use crate::site::SiteRule;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VoConfig {
    pub name: Spanned<Typed<Label>>,
    welcome: Option<bool>,
    #[serde(default)]
    ban_groups: Vec<Typed<GroupPath>>,
    #[serde(default)]
    ban_users: Vec<Typed<UserAt>>,
    #[serde(default)]
    ban_sites: Vec<Typed<Label>>,
    pub pools: Option<Vec<Spanned<Typed<Name>>>>,
    cap: Option<Typed<Limit>>,
    longest: Option<Typed<Span>>,
    priority: Option<i32>,
    share: Option<std::num::NonZeroU32>,
    price: Option<Typed<Rates>>,
    hours: Option<Typed<Week>>,
    pub account: Option<Spanned<String>>,
    forward: Option<Forward>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "write true, false, or a list of sites such as [\"south\"]")]
enum Forward {
    All(bool),
    To(Vec<Typed<Label>>),
}

impl VoConfig {
    /// What it leaves out comes from the rule for `*`, and bans add up.
    pub(super) fn rule(&self, all: Option<&Self>) -> SiteRule {
        let layers = || [self].into_iter().chain(all.filter(|all| !std::ptr::eq(*all, self)));
        let forward = |forward: &Forward| match forward {
            Forward::All(all) => (!all).then(Vec::new),
            Forward::To(sites) => Some(sites.iter().map(|site| site.0.clone()).collect()),
        };
        let account = layers()
            .find_map(|vo| vo.account.as_ref())
            .and_then(|name| uzers::get_user_by_name(name.get_ref()));
        let pools = layers().find_map(|vo| vo.pools.as_ref());
        let rule = Rule {
            vo: self.name.get_ref().0.clone(),
            welcome: layers().find_map(|vo| vo.welcome).unwrap_or(true),
            banned_groups: layers().flat_map(|vo| &vo.ban_groups).map(|group| group.0.0.clone()).collect(),
            banned_users: vec![],
            pools: pools.map(|pools| pools.iter().map(|name| name.get_ref().0.clone()).collect()),
            cap: layers().find_map(|vo| vo.cap).map_or(Amount::UNLIMITED, |cap| cap.0.0),
            longest: layers().find_map(|vo| vo.longest).map_or(Span::LONGEST, |longest| longest.0),
            price: layers().find_map(|vo| vo.price).map(|price| price.0).unwrap_or_default(),
            hours: layers().find_map(|vo| vo.hours).map_or(Week::ALWAYS, |hours| hours.0),
        };
        SiteRule {
            rule,
            banned_sites: layers().flat_map(|vo| &vo.ban_sites).map(|site| site.0.clone()).collect(),
            banned_users: layers()
                .flat_map(|vo| &vo.ban_users)
                .map(|user| (user.0.user.clone(), user.0.site.clone()))
                .collect(),
            priority: layers().find_map(|vo| vo.priority).unwrap_or(0),
            share: layers().find_map(|vo| vo.share).map_or(1, u32::from),
            account: account.map(|user| (user.uid(), user.primary_group_id())),
            forward: layers().find_map(|vo| vo.forward.as_ref()).and_then(forward),
        }
    }
}

/// Unix users by name, groups as `@name`, and everyone as `*`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    pub users: Vec<String>,
    pub admins: Vec<String>,
}

impl Default for Access {
    fn default() -> Self {
        Self { users: vec!["*".into()], admins: vec![] }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IssuerConfig {
    pub url: Spanned<String>,
    pub vo: Typed<Label>,
    pub audience: Vec<String>,
    pub keys: Option<Spanned<PathBuf>>,
}

/// Amounts, of which those that are not named are unlimited.
#[derive(Clone, Copy, Debug)]
pub struct Limit(pub Amount);

impl FromStr for Limit {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Amount::parse(text, Amount::UNLIMITED).map(Self)
    }
}

/// With its leading slash.
#[derive(Clone, Debug)]
struct GroupPath(String);

impl FromStr for GroupPath {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let names =
            text.trim_matches('/').split('/').map(|name| name.parse::<Name>().map(|name| format!("/{name}")));
        names.collect::<Result<_, _>>().map(Self)
    }
}

/// `alice`, or `alice@north` for that site's. A token's user, `ISSUER#SUBJECT`, may hold any `@`.
#[derive(Clone, Debug)]
pub struct UserAt {
    pub user: String,
    pub site: Option<Label>,
}

impl FromStr for UserAt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (user, site) = text
            .split_once('@')
            .filter(|_| !text.contains('#'))
            .map_or((text, None), |(user, site)| (user, Some(site)));
        if !(1..=255).contains(&user.len()) {
            return Err("a user's name has 1 to 255 bytes".into());
        }
        Ok(Self {
            user: user.into(),
            site: site.map(str::parse).transpose().map_err(|error| format!("{error}"))?,
        })
    }
}
