//! `[[vo]]`, `[access]` and `[[issuer]]`: who may use the site, and on what terms.

use std::path::PathBuf;
use std::str::FromStr;

use intertie_core::SiteRule;
use intertie_host::clock::now;
use intertie_policy::{Hours, Weekly};
use intertie_protocol::{Amount, Label, Name, ParseError, Rates, Rule, Span, Week};
use jiff::tz::TimeZone;
use serde::Deserialize;
use toml::Spanned;

use super::Typed;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VoConfig {
    pub name: Spanned<Typed<Label>>,
    welcome: Option<bool>,
    #[serde(default)]
    ban_groups: Vec<Spanned<Typed<GroupPath>>>,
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
    hours: Option<Typed<Weekly>>,
    guest_hours: Option<Typed<Weekly>>,
    pub account: Option<Spanned<String>>,
    pub batch: Option<Spanned<intertie_core::Billing>>,
    forward: Option<Forward>,
    pub internet: Option<Spanned<bool>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "write true, false, or a list of sites such as [\"south\"]")]
enum Forward {
    All(bool),
    To(Vec<Typed<Label>>),
}

impl VoConfig {
    /// What would be accepted and then do nothing, or too much.
    pub(super) fn check(&self) -> Result<(), (std::ops::Range<usize>, String)> {
        let label = &self.name.get_ref().0;
        for group in &self.ban_groups {
            let top = group.get_ref().0.0.split('/').nth(1).unwrap_or_default();
            if let Some(name) = label.name().filter(|name| !name.matches(top)) {
                return Err((
                    group.span(),
                    format!("write the group's whole path, which begins with /{name}"),
                ));
            }
        }
        match &self.account {
            Some(account) if (1..12).contains(&label.precision()) => {
                let why = "any partner can give a VO this name, so a rule with an account needs its id";
                Err((
                    account.span(),
                    format!("{why}: write the name as NAME@ID, with 12 digits from `intertie vo list`"),
                ))
            }
            _ => Ok(()),
        }
    }

    /// The sites that it names.
    pub(crate) fn sites(&self) -> impl Iterator<Item = &Label> {
        let forward = if let Some(Forward::To(sites)) = &self.forward { sites.as_slice() } else { &[] };
        let users = self.ban_users.iter().filter_map(|user| user.0.site.as_ref());
        self.ban_sites.iter().chain(forward).map(|site| &site.0).chain(users)
    }

    pub(super) fn rule(&self, all: Option<&Self>, zone: &TimeZone) -> SiteRule {
        let (own, label) = (self.over(all, zone), &self.name.get_ref().0);
        let others = all.map_or_else(|| SiteRule::open(label.clone()), |all| all.over(None, zone));
        let namesakes = least_of(&own, &others);
        let is_by_name = label.precision() > 0 && !label.is_exact();
        SiteRule { namesakes: (is_by_name && namesakes != own).then(|| namesakes.into()), ..own }
    }

    /// What it leaves out comes from the rule for `*`, and bans add up.
    fn over(&self, all: Option<&Self>, zone: &TimeZone) -> SiteRule {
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
            banned_groups: layers()
                .flat_map(|vo| &vo.ban_groups)
                .map(|group| group.get_ref().0.0.clone())
                .collect(),
            banned_users: vec![],
            pools: pools.map(|pools| pools.iter().map(|name| name.get_ref().0.clone()).collect()),
            cap: layers().find_map(|vo| vo.cap).map_or(Amount::UNLIMITED, |cap| cap.0.0),
            longest: layers().find_map(|vo| vo.longest).map_or(Span::LONGEST, |longest| longest.0),
            price: layers().find_map(|vo| vo.price).map(|price| price.0).unwrap_or_default(),
            hours: Week::ALWAYS,
        };
        let [hours, guest_hours] =
            [layers().find_map(|vo| vo.hours.as_ref()), layers().find_map(|vo| vo.guest_hours.as_ref())].map(
                |typed| typed.map_or(Hours::ALWAYS, |weekly| Hours::weekly(weekly.0.clone(), zone, now())),
            );
        SiteRule {
            rule,
            guest_hours: hours.and(&guest_hours),
            hours,
            banned_sites: layers().flat_map(|vo| &vo.ban_sites).map(|site| site.0.clone()).collect(),
            banned_users: layers()
                .flat_map(|vo| &vo.ban_users)
                .map(|user| (user.0.user.clone(), user.0.site.clone()))
                .collect(),
            priority: layers().find_map(|vo| vo.priority).unwrap_or(0),
            share: layers().find_map(|vo| vo.share).map_or(1, u32::from),
            account: account.map(|user| (user.uid(), user.primary_group_id())),
            billing: layers()
                .find_map(|vo| vo.batch.as_ref())
                .map(|billing| billing.get_ref().clone())
                .unwrap_or_default(),
            forward: layers().find_map(|vo| vo.forward.as_ref()).and_then(forward),
            allows_outbound: layers()
                .find_map(|vo| vo.internet.as_ref())
                .is_some_and(|allowed| *allowed.get_ref()),
            namesakes: None,
        }
    }
}

/// The first rule, without all that it grants beyond the second. Its bans include the second's already.
fn least_of(named: &SiteRule, all: &SiteRule) -> SiteRule {
    fn common<T: Clone + PartialEq>(one: &Option<Vec<T>>, other: &Option<Vec<T>>) -> Option<Vec<T>> {
        let Some((one, other)) = one.as_ref().zip(other.as_ref()) else {
            return one.clone().or(other.clone());
        };
        Some(one.iter().filter(|item| other.contains(item)).cloned().collect())
    }
    let (one, other) = (&named.rule, &all.rule);
    let rule = Rule {
        welcome: one.welcome && other.welcome,
        pools: common(&one.pools, &other.pools),
        cap: one.cap.zip(other.cap, u64::min),
        longest: one.longest.min(other.longest),
        price: one.price.zip(other.price, u64::max),
        ..one.clone()
    };
    SiteRule {
        rule,
        hours: named.hours.and(&all.hours),
        guest_hours: named.guest_hours.and(&all.guest_hours),
        priority: named.priority.min(all.priority),
        share: named.share.min(all.share),
        account: all.account,
        billing: all.billing.clone(),
        forward: common(&named.forward, &all.forward),
        allows_outbound: named.allows_outbound && all.allows_outbound,
        ..named.clone()
    }
}

/// Unix users by name, groups as `@name`, and everyone but system accounts as `*`.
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
        if !(1..=255).contains(&user.len()) || !user.contains('#') && user.contains([',', ' ']) {
            return Err(format!(
                "{text:?} is not one user: write USER or USER@SITE, of up to 255 bytes; Unix groups do not count here"
            ));
        }
        Ok(Self {
            user: user.into(),
            site: site.map(str::parse).transpose().map_err(|error| format!("{error}"))?,
        })
    }
}
