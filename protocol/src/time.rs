//! Instants and durations, in whole milliseconds. Arithmetic saturates, since peers choose the operands.

use std::fmt;
use std::ops::{Add, Mul, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ParseError;

/// Milliseconds since 1970 in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

/// A duration in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span(pub u64);

impl Time {
    pub const NEVER: Self = Self(u64::MAX);
}

impl Span {
    pub const ZERO: Self = Self(0);
    /// The longest duration that can be typed or booked: ten years.
    pub const LONGEST: Self = Self::days(3650);

    pub const fn seconds(n: u64) -> Self {
        Self(n.saturating_mul(1000))
    }

    pub const fn minutes(n: u64) -> Self {
        Self::seconds(n.saturating_mul(60))
    }

    pub const fn hours(n: u64) -> Self {
        Self::minutes(n.saturating_mul(60))
    }

    pub const fn days(n: u64) -> Self {
        Self::hours(n.saturating_mul(24))
    }

    pub fn as_seconds(self) -> f64 {
        self.0 as f64 / 1000.0
    }
}

impl From<Span> for std::time::Duration {
    fn from(span: Span) -> Self {
        Self::from_millis(span.0)
    }
}

impl Add<Span> for Time {
    type Output = Self;
    #[inline]
    fn add(self, span: Span) -> Self {
        Self(self.0.saturating_add(span.0))
    }
}

impl Sub<Span> for Time {
    type Output = Self;
    #[inline]
    fn sub(self, span: Span) -> Self {
        Self(self.0.saturating_sub(span.0))
    }
}

impl Sub for Time {
    type Output = Span;
    #[inline]
    fn sub(self, earlier: Self) -> Span {
        Span(self.0.saturating_sub(earlier.0))
    }
}

impl Add for Span {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Span {
    type Output = Self;
    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<u64> for Span {
    type Output = Self;
    #[inline]
    fn mul(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

/// RFC 3339 in UTC: to the millisecond, or to the second with `{:.0}`.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stamp = i64::try_from(self.0).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
        write!(f, "{:.*}", f.precision().unwrap_or(3), stamp.unwrap_or(jiff::Timestamp::MAX))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return f.write_str("0s");
        }
        let mut rest = self.0;
        for (unit, size) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)] {
            if rest >= size {
                write!(f, "{}{unit}", rest / size)?;
                rest %= size;
            }
        }
        Ok(())
    }
}

/// Reads `90s`, `1h30m`, `2d`, `1.5 hours`, and Slurm's `30`, `01:30:00` and `1-12:00:00`.
impl FromStr for Span {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let clean = text.trim().to_ascii_lowercase();
        let span = if clean.contains(char::is_alphabetic) { with_units(&clean) } else { as_slurm(&clean) };
        let hint = "write it like 90s, 1h30m, 2d, 01:30:00 or 1-12:00:00; a bare number is minutes";
        match span {
            None => Err(ParseError::new(text, "a duration", hint)),
            Some(span) if span > Self::LONGEST => {
                Err(ParseError::new(text, "a duration", "the longest is 3650d"))
            }
            Some(span) => Ok(span),
        }
    }
}

fn with_units(text: &str) -> Option<Span> {
    static PARSER: jiff::fmt::friendly::SpanParser = jiff::fmt::friendly::SpanParser::new();
    let span = PARSER.parse_span(text).ok()?;
    let duration = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
    duration.as_millis().try_into().ok().map(Span)
}

fn as_slurm(text: &str) -> Option<Span> {
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(Span::days(days.parse().ok()?)), clock),
        None => (None, text),
    };
    let fields: Vec<u64> = clock.split(':').map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let (h, m, s) = match (days, fields.as_slice()) {
        (None, &[m]) => (0, m, 0),
        (None, &[m, s]) => (0, m, s),
        (Some(_), &[h]) => (h, 0, 0),
        (Some(_), &[h, m]) => (h, m, 0),
        (_, &[h, m, s]) => (h, m, s),
        _ => return None,
    };
    Some(days.unwrap_or_default() + Span::hours(h) + Span::minutes(m) + Span::seconds(s))
}
