//! `[federation]` and `[[standing]]`: how the site deals with others.

use std::ops::Range;
use std::str::FromStr;

use intertie_api_types::agreements::Lent;
use intertie_core::{Discovery, Federation, StandingRule};
use intertie_policy::{Choice, Strategy};
use intertie_protocol::{Amount, Budget, Card, Credits, Label, Proposal, Rates, Span, Terms};
use serde::Deserialize;
use toml::Spanned;

use super::Typed;
use super::values::one_of;

pub(crate) const DEFAULT_NOTICE: Span = Span::minutes(5);
const MOST_RULES: usize = 256;
const OPEN: Rates = Rates { cpu_hour: u64::MAX, gpu_hour: u64::MAX };

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FederationConfig {
    discovery: Option<Typed<Discovering>>,
    relay: Option<bool>,
    hops: Option<Spanned<usize>>,
    choice: Option<Typed<Chosen>>,
    broker: Option<Typed<Brokering>>,
    favour_lenders: Option<bool>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StandingConfig {
    sites: Spanned<Vec<Typed<Label>>>,
    #[serde(default)]
    except: Vec<Typed<Label>>,
    approach: Option<Approach>,
    give: Option<Typed<Lent>>,
    take: Option<Typed<Lent>>,
    least_take: Option<Spanned<Typed<Least>>>,
    #[serde(default)]
    vos: Vec<Typed<Label>>,
    own_vos: Option<bool>,
    give_price: Option<Typed<Prices>>,
    take_price: Option<Typed<Prices>>,
    longest: Option<Typed<Span>>,
    budget: Option<Typed<Budget>>,
    credit: Option<Typed<Credits>>,
    #[serde(rename = "for")]
    lasts: Option<Spanned<Typed<Span>>>,
    #[serde(default)]
    transit: bool,
    #[serde(default)]
    preemptible: bool,
    notice: Option<Typed<Span>>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "write true, false, or the number of partners to stop at")]
enum Approach {
    All(bool),
    Until(usize),
}

impl FederationConfig {
    pub(super) fn check(&self, rules: &[StandingConfig]) -> Result<(), (Range<usize>, String)> {
        if let Some(hops) =
            self.hops.as_ref().filter(|hops| !(1..=Proposal::MOST_HOPS).contains(hops.get_ref()))
        {
            return Err((hops.span(), "a job makes 1 to 8 hops".into()));
        }
        if let Some(extra) = rules.get(MOST_RULES) {
            return Err((extra.sites.span(), "a site has at most 256 standing rules".into()));
        }
        if let Some(index) = rules.iter().position(StandingConfig::names_all)
            && let Some(later) = rules.get(index + 1)
        {
            let why =
                "the first rule that names a site applies, and an earlier one names all; move this one up";
            return Err((later.sites.span(), why.into()));
        }
        rules.iter().try_for_each(StandingConfig::check)
    }

    pub(super) fn with(&self, rules: &[StandingConfig]) -> Federation {
        let default = Federation::default();
        Federation {
            discovery: self.discovery.map_or(default.discovery, |discovery| discovery.0.0),
            relays: self.relay.unwrap_or(default.relays),
            hops: self.hops.as_ref().map_or(default.hops, |hops| *hops.get_ref()),
            choice: self.choice.map_or(default.choice, |choice| choice.0.0),
            broker: self.broker.map_or(default.broker, |broker| broker.0.0),
            favour_lenders: self.favour_lenders.unwrap_or(default.favour_lenders),
            standing: rules.iter().map(StandingConfig::rule).collect(),
        }
    }
}

impl StandingConfig {
    /// The sites and the VOs that it names.
    pub(crate) fn labels(&self) -> (Vec<Label>, Vec<Label>) {
        let StandingRule { sites, except, vos, .. } = self.rule();
        ([sites, except].concat(), vos)
    }

    fn names_all(&self) -> bool {
        self.except.is_empty() && self.sites.get_ref().iter().any(|site| site.0.precision() == 0)
    }

    fn check(&self) -> Result<(), (Range<usize>, String)> {
        let rule = self.rule();
        let whole = |why: &str| Err((self.sites.span(), why.into()));
        match (&self.least_take, &self.lasts) {
            _ if rule.sites.is_empty() => whole("name a site, or write [\"*\"] for every member"),
            _ if self.give.is_none() && self.take.is_none() => whole(
                "this rule lends and borrows nothing; add `give` or `take`, such as \"cpus=8\" or \"unlimited\"",
            ),
            _ if rule.give.longest < Span::seconds(1) => {
                whole("this rule's `longest` must be at least \"1s\"")
            }
            _ if rule.vos.len() > Terms::MOST_VOS - 2 => whole("a standing rule names at most 254 VOs"),
            _ if rule.vos.iter().any(|vo| vo.precision() == 0) => {
                whole("`vos` names each VO; \"*\" is not one")
            }
            _ if !rule.own_vos && rule.vos.is_empty() && !self.transit => {
                whole("this rule covers no VO; add `vos`")
            }
            (Some(least), _) if !rule.least_take.within(rule.take.at_once) => {
                Err((least.span(), "this is more than `take`".into()))
            }
            (_, Some(lasts)) if lasts.get_ref().0 < Span::hours(1) => {
                Err((lasts.span(), "this must be at least \"1h\"".into()))
            }
            _ => Ok(()),
        }
    }

    fn rule(&self) -> StandingRule {
        let labels = |labels: &[Typed<Label>]| labels.iter().map(|label| label.0.clone()).collect();
        let terms = |at_once: Option<Typed<Lent>>, (rates, top_rates)| Terms {
            rates,
            top_rates,
            transit: self.transit,
            preemptible: self.preemptible,
            ..Terms::lending(at_once.map_or(Amount::ZERO, |limit| limit.0.0), vec![])
        };
        let free = Rates::default();
        let asks = match self.give_price.map_or(Prices::One(free), |prices| prices.0) {
            Prices::One(least) => (least, OPEN),
            Prices::Range(least, top) => (least, top),
        };
        let pays = match self.take_price.map_or(Prices::One(free), |prices| prices.0) {
            Prices::One(top) => (free, top),
            Prices::Range(least, top) => (least, top),
        };
        StandingRule {
            sites: labels(self.sites.get_ref()),
            except: labels(&self.except),
            approach: match self.approach.unwrap_or(Approach::All(true)) {
                Approach::All(all) => usize::from(all) * Card::MOST_PARTNERS,
                Approach::Until(partners) => partners,
            },
            give: Terms {
                longest: self.longest.map_or(Span::LONGEST, |longest| longest.0),
                budget: self.budget.map(|budget| budget.0),
                credit: self.credit.map(|credit| credit.0.0 as u64),
                ..terms(self.give, asks)
            },
            take: terms(self.take, pays),
            least_take: self.least_take.as_ref().map_or(Amount::ZERO, |least| least.get_ref().0.0),
            own_vos: self.own_vos.unwrap_or(self.vos.is_empty()),
            vos: labels(&self.vos),
            lasts: self.lasts.as_ref().map(|lasts| lasts.get_ref().0),
            notice: self.notice.map_or(DEFAULT_NOTICE, |notice| notice.0),
        }
    }
}

/// Amounts, of which those that are not named are zero.
#[derive(Clone, Copy, Debug)]
struct Least(Amount);

impl FromStr for Least {
    type Err = intertie_protocol::ParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Amount::parse(text, Amount::ZERO).map(Self)
    }
}

/// `0.05`, or `0.02..0.08`.
#[derive(Clone, Copy, Debug)]
pub enum Prices {
    One(Rates),
    Range(Rates, Rates),
}

impl Prices {
    pub fn range(self) -> (Rates, Rates) {
        match self {
            Self::One(price) => (price, price),
            Self::Range(least, top) => (least, top),
        }
    }
}

impl FromStr for Prices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read =
            |price: &str| price.parse::<Rates>().map_err(|error| format!("{error}; a range is LOW..HIGH"));
        let Some((least, top)) = text.split_once("..") else { return read(text).map(Self::One) };
        let (least, top) = (read(least)?, read(top)?);
        let backwards = || format!("{text:?} is an empty range: write the lower price first");
        least.within(top).then_some(Self::Range(least, top)).ok_or_else(backwards)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Discovering(pub Discovery);

impl FromStr for Discovering {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text, &[("on", Discovery::On), ("gateway", Discovery::Gateway), ("off", Discovery::Off)])
            .map(Self)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Chosen(pub Choice);

impl FromStr for Chosen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        use Choice::{Cheapest, Favours, Nearest, Soonest};
        let all = [("soonest", Soonest), ("cheapest", Cheapest), ("nearest", Nearest), ("favours", Favours)];
        one_of(text, &all).map(Self)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Brokering(pub Strategy);

impl FromStr for Brokering {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let all = [
            ("earliest-finish", Strategy::Finish),
            ("worst-fit", Strategy::WorstFit),
            ("cluster-minimisation", Strategy::FewestSites),
            ("close-to-files", Strategy::CloseToFiles),
            ("random", Strategy::Random),
        ];
        one_of(text, &all).map(Self)
    }
}
