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

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const HOUR: u64 = Span::hours(1).0;

impl Week {
    pub const ALWAYS: Self = Self([0xff; 21]);

    /// The hours that are in both.
    pub fn and(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] & other.0[index]))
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

/// Reads `Mon-Fri 18:00-08:00, Sat-Sun`. Hours that pass midnight run into the next day. They also include the morning
/// of their first day if the evening before it is open, so that a weekend lasts until Monday morning.
impl FromStr for Week {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let day = |text: &str| DAYS.iter().position(|day| text.len() >= 3 && day.starts_with(text));
        let hour = |text: &str| {
            text.strip_suffix(":00").unwrap_or(text).parse().ok().filter(|hour: &usize| *hour <= 24)
        };
        let mut week = Self([0; 21]);
        let mut first_mornings = Vec::new();
        let mut add = |part: &str| {
            let (days, hours) = part.split_at(part.find(|c: char| c.is_ascii_digit()).unwrap_or(part.len()));
            let (first, last) =
                days.split_once('-').unwrap_or(if days.is_empty() { ("mon", "sun") } else { (days, days) });
            let (from, until) =
                if hours.is_empty() && !days.is_empty() { ("0", "24") } else { hours.split_once('-')? };
            let (first, last, from, until) = (day(first)?, day(last)?, hour(from)?, hour(until)?);
            first_mornings.extend((until < from).then_some((first * 24, until)));
            for day in first..=first + (last + 7 - first) % 7 {
                let hours = from..if until > from { until } else { until + 24 };
                hours
                    .map(|hour| (day * 24 + hour) % 168)
                    .for_each(|hour| week.0[hour / 8] |= 1 << (hour % 8));
            }
            Some(())
        };
        let clean: String = text.to_ascii_lowercase().split_whitespace().collect();
        let read = clean.trim_end_matches(',').split(',').try_for_each(&mut add);
        let given = week;
        for (midnight, until) in first_mornings {
            let eve = (midnight + 167) % 168;
            for hour in (midnight..midnight + until).filter(|_| given.0[eve / 8] >> (eve % 8) & 1 == 1) {
                week.0[hour / 8] |= 1 << (hour % 8);
            }
        }
        let hint = "write whole hours in UTC, like \"Mon-Fri 18:00-08:00, Sat-Sun\"";
        read.map(|()| week).ok_or_else(|| ParseError::new(text, "a set of hours", hint))
    }
}
