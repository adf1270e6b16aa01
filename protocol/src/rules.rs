//! A site's own terms for each VO. It tells each partner those that concern it, so that both judge alike.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Amount, Invalid, Name, ParseError, Rates, Span, Time, VoId};

/// A VO or a site as people name it: `atlas`, or `atlas@1f2e` with the beginning of its id, or its whole id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    name: Option<Name>,
    digits: String,
}

impl Label {
    pub fn matches(&self, name: &Name, id: &[u8; 32]) -> bool {
        let named = self.name.as_ref().is_none_or(|own| own.matches(name.as_str()));
        named && (self.digits.is_empty() || hex::encode(id).starts_with(&self.digits))
    }

    /// Of two that match, the one with more of the id counts.
    pub fn precision(&self) -> usize {
        self.digits.len() + usize::from(self.name.is_some())
    }

    pub fn name(&self) -> Option<&Name> {
        self.name.as_ref()
    }

    /// Whether it has so much of an id that nobody could make another key that matches.
    pub fn is_exact(&self) -> bool {
        self.digits.len() >= 12
    }

    pub fn with_id(&self, id: VoId) -> Self {
        Self { name: self.name.clone(), digits: id.to_string() }
    }

    pub fn whole_id(&self) -> Option<VoId> {
        self.digits.parse().ok()
    }
}

/// `*` matches all.
impl FromStr for Label {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (name, digits) = match text.trim().trim_start_matches('/') {
            "*" => (None, ""),
            id if id.parse::<VoId>().is_ok() => (None, id),
            label => label.split_once('@').map_or((Some(label), ""), |(name, digits)| (Some(name), digits)),
        };
        if digits.len() > 64 || !digits.chars().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(ParseError::new(text, "a name", "after `@` comes the beginning of an id"));
        }
        Ok(Self { name: name.map(str::parse).transpose()?, digits: digits.to_ascii_lowercase() })
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.name, self.digits.as_str()) {
            (None, "") => f.write_str("*"),
            (None, id) => f.write_str(id),
            (Some(name), "") => name.fmt(f),
            (Some(name), digits) => write!(f, "{name}@{digits}"),
        }
    }
}

/// For the jobs of one VO from one home site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub vo: Label,
    pub welcome: bool,
    /// With all beneath them.
    pub banned_groups: Vec<String>,
    pub banned_users: Vec<String>,
    /// `None` is all.
    pub pools: Option<Vec<Name>>,
    /// What all the VO's jobs together may hold at the site.
    pub cap: Amount,
    pub longest: Span,
    /// The least that guests pay.
    pub price: Rates,
    /// The hours in which the VO's jobs may ever run. The site itself knows them to the minute.
    pub hours: Week,
}

impl Rule {
    pub const MOST: usize = 256;

    /// For a VO that no rule names.
    pub const OPEN: &'static Self = &Self {
        vo: Label { name: None, digits: String::new() },
        welcome: true,
        banned_groups: vec![],
        banned_users: vec![],
        pools: None,
        cap: Amount::UNLIMITED,
        longest: Span::LONGEST,
        price: Rates { cpu_hour: 0, gpu_hour: 0 },
        hours: Week::ALWAYS,
    };

    pub fn check_all(rules: &[Self]) -> Result<(), Invalid> {
        require(
            rules.len() <= Self::MOST && crate::codec::encode(&rules).len() <= 256 << 10,
            "a site has more than 256 rules, or 256K of them",
        )
    }
}

/// A bit for each hour of the week in UTC, from Monday 00:00.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Week([u8; 21]);

const HOUR: u64 = Span::hours(1).0;

impl Week {
    pub const ALWAYS: Self = Self([0xff; 21]);

    /// `is_open` is asked about each hour of the week, counted from Monday 00:00.
    pub fn from_fn(is_open: impl Fn(usize) -> bool) -> Self {
        Self(std::array::from_fn(|byte| (0..8).map(|bit| u8::from(is_open(byte * 8 + bit)) << bit).sum()))
    }

    /// `hour` counts from 1970, which began on a Thursday.
    fn is_open(&self, hour: u64) -> bool {
        let hour = (hour + 3 * 24) % 168;
        self.0[hour as usize / 8] >> (hour % 8) & 1 == 1
    }

    /// The first start from `from` on at which all of `duration` is within the hours.
    pub fn earliest(&self, from: Time, duration: Span) -> Option<Time> {
        if *self == Self::ALWAYS {
            return Some(from);
        }
        let mut start = from;
        for hour in from.0 / HOUR..from.0 / HOUR + 2 * 168 + 1 {
            let end = Time((hour + 1).saturating_mul(HOUR));
            match self.is_open(hour) {
                true if start + duration <= end => return Some(start),
                true => {}
                false => start = end,
            }
        }
        None
    }
}
