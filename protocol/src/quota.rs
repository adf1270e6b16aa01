//! What a group may hold and spend.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Amount, Invalid, ParseError, Size, Span, Time};

/// One thing that a quota counts. The first four are held at an instant, the last two spent over a period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Cpus,
    Memory,
    Gpus,
    Jobs,
    /// In milliseconds.
    CpuTime,
    GpuTime,
}

const HOUR: f64 = Span::hours(1).0 as f64;

impl Measure {
    pub const ALL: [Self; 6] =
        [Self::Cpus, Self::Memory, Self::Gpus, Self::Jobs, Self::CpuTime, Self::GpuTime];

    pub fn is_spent(self) -> bool {
        matches!(self, Self::CpuTime | Self::GpuTime)
    }

    fn key(self) -> &'static str {
        ["cpus", "memory", "gpus", "jobs", "cpu-hours", "gpu-hours"][self as usize]
    }

    fn number(self, value: u64) -> String {
        match self {
            Self::Memory => Size(value).to_string(),
            _ if self.is_spent() => ((value as f64 / HOUR * 1000.0).round() / 1000.0).to_string(),
            _ => value.to_string(),
        }
    }

    /// Such as `4 CPUs`.
    pub fn words(self, value: u64) -> String {
        let (number, noun) =
            (self.number(value), ["CPU", "of memory", "GPU", "job", "CPU-hour", "GPU-hour"][self as usize]);
        format!("{number} {noun}{}", if number == "1" || self == Self::Memory { "" } else { "s" })
    }
}

/// So much of each [`Measure`]. As a limit, `u64::MAX` is unlimited. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally(pub [u64; 6]);

impl std::ops::Index<Measure> for Tally {
    type Output = u64;
    fn index(&self, measure: Measure) -> &u64 {
        &self.0[measure as usize]
    }
}

impl std::ops::IndexMut<Measure> for Tally {
    fn index_mut(&mut self, measure: Measure) -> &mut u64 {
        &mut self.0[measure as usize]
    }
}

impl std::ops::Add for Tally {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self::from_fn(|measure| self[measure].saturating_add(other[measure]))
    }
}

impl std::ops::Sub for Tally {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self::from_fn(|measure| self[measure].saturating_sub(other[measure]))
    }
}

impl Tally {
    pub const ZERO: Self = Self([0; 6]);
    pub const UNLIMITED: Self = Self([u64::MAX; 6]);

    pub fn from_fn(f: impl FnMut(Measure) -> u64) -> Self {
        Self(Measure::ALL.map(f))
    }

    /// What one job holds.
    pub fn holding(amount: Amount) -> Self {
        Self([amount.cpus, amount.memory, amount.gpus, 1, 0, 0])
    }

    /// What holding `amount` for `span` spends.
    pub fn spending(amount: Amount, span: Span) -> Self {
        Self([0, 0, 0, 0, (span * amount.cpus).0, (span * amount.gpus).0])
    }

    /// Only what is held at an instant.
    pub fn held(self) -> Self {
        Self::from_fn(|measure| if measure.is_spent() { 0 } else { self[measure] })
    }

    /// Makes each part that is zero unlimited, so that it is left out when the tally is written.
    pub fn without_zeros(self) -> Self {
        Self::from_fn(|measure| if self[measure] == 0 { u64::MAX } else { self[measure] })
    }

    pub fn amount(self) -> Amount {
        Amount { cpus: self[Measure::Cpus], memory: self[Measure::Memory], gpus: self[Measure::Gpus] }
    }

    /// Reads `cpus=8,memory=32G,gpus=1,jobs=4,cpu-hours=1000,gpu-hours=10`. What is not named is unlimited.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let wrong = |hint: &str| ParseError::new(text, "a quota", hint);
        let example = "write it like cpus=8,memory=32G,gpus=1,jobs=4,cpu-hours=1000,gpu-hours=10";
        let mut tally = Self::UNLIMITED;
        if text.trim().eq_ignore_ascii_case("unlimited") {
            return Ok(tally);
        }
        for part in text.trim().trim_end_matches(',').split(',') {
            let (key, value) = part.split_once('=').ok_or_else(|| wrong(example))?;
            let key = key.trim().to_ascii_lowercase().replace('_', "-");
            let named = |measure: &Measure| {
                [key.clone(), format!("{key}s"), format!("{key}ory")].iter().any(|key| key == measure.key())
            };
            let measure = Measure::ALL.into_iter().find(named).ok_or_else(|| wrong(example))?;
            let hours = || value.trim().parse().ok().filter(|hours| (0.0..=1e12).contains(hours));
            let value = match measure {
                Measure::Memory => value.parse::<Size>()?.0,
                _ if measure.is_spent() => hours()
                    .map(|hours: f64| (hours * HOUR).round() as u64)
                    .ok_or_else(|| wrong("hours are a number from 0 to 1e12"))?,
                _ => value
                    .trim()
                    .parse::<u32>()
                    .map_err(|_| wrong("CPUs, GPUs and jobs are whole numbers up to 4294967295"))?
                    .into(),
            };
            if std::mem::replace(&mut tally[measure], value) != u64::MAX {
                return Err(wrong("name each thing once"));
            }
        }
        Ok(tally)
    }
}

/// As it is typed, without the unlimited parts. With `{:#}` nothing is rounded.
impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limited = Measure::ALL.into_iter().filter(|measure| self[*measure] != u64::MAX);
        let number = |measure: Measure| match self[measure] {
            bytes if f.alternate() && measure == Measure::Memory => format!("{:#}", Size(bytes)),
            spent if f.alternate() && measure.is_spent() => (spent as f64 / HOUR).to_string(),
            value => measure.number(value),
        };
        let parts: Vec<_> = limited.map(|measure| format!("{}={}", measure.key(), number(measure))).collect();
        if parts.is_empty() { f.write_str("unlimited") } else { f.write_str(&parts.join(",")) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    /// Nothing that is held is limited.
    None,
    /// A hard cap.
    Fixed,
    /// It may borrow what others leave idle.
    Extensible,
    /// It may burst, and keeps to its limit on average over the period.
    Commitment,
}

impl Mode {
    pub const ALL: [Self; 4] = [Self::None, Self::Fixed, Self::Extensible, Self::Commitment];

    pub fn name(self) -> &'static str {
        ["none", "fixed", "extensible", "commitment"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub mode: Mode,
    pub limit: Tally,
    /// How far beyond `limit` it may go, if its mode allows that.
    pub borrow: Tally,
    /// How much of `limit` its siblings may use while it does not.
    pub lend: Tally,
    /// Periods are counted from 1970 in UTC, unless this is [`Quota::MONTH`].
    pub period: Span,
}

impl Quota {
    pub const NONE: Self = Self {
        mode: Mode::None,
        limit: Tally::UNLIMITED,
        borrow: Tally::UNLIMITED,
        lend: Tally::UNLIMITED,
        period: Span::days(30),
    };
    pub const LONGEST_PERIOD: Span = Span::days(366);
    /// The period that stands for the calendar month in UTC. It is no whole number of hours, as every other period is.
    pub const MONTH: Span = Span(Span::days(31).0 + 1);

    pub fn is_monthly(&self) -> bool {
        self.period == Self::MONTH
    }

    /// Reads `month`, or a duration.
    pub fn parse_period(text: &str) -> Result<Span, ParseError> {
        if ["month", "monthly"].iter().any(|word| text.trim().eq_ignore_ascii_case(word)) {
            return Ok(Self::MONTH);
        }
        let span = text.parse::<Span>().ok().filter(|span| *span != Self::MONTH);
        span.ok_or_else(|| ParseError::new(text, "a period", "write month, or a duration such as 7d"))
    }

    /// The period as it is typed.
    pub fn period_in_words(&self) -> String {
        if self.is_monthly() { "month".into() } else { self.period.to_string() }
    }

    /// The period in which a time lies.
    pub fn period_around(&self, time: Time) -> Range<Time> {
        let month = || {
            let stamp = jiff::Timestamp::from_millisecond(time.0.try_into().ok()?).ok()?;
            let first = stamp.to_zoned(jiff::tz::TimeZone::UTC).date();
            let start = Time(time.0 - time.0 % Span::days(1).0) - Span::days(first.day() as u64 - 1);
            Some(start..start + Span::days(first.days_in_month() as u64))
        };
        let start = Time(time.0 - time.0 % self.period.0);
        self.is_monthly().then(month).flatten().unwrap_or(start..start + self.period)
    }

    /// Whether the group may hold more than its limit.
    pub fn borrows(&self) -> bool {
        matches!(self.mode, Mode::Extensible | Mode::Commitment)
    }

    /// How much of one site's `part` of the limit the group does not lend to its siblings.
    pub fn kept_of(&self, measure: Measure, part: u64) -> u64 {
        match (part, self.limit[measure]) {
            (u64::MAX, _) | (_, 0) => 0,
            (_, whole) => {
                (u128::from(part) * u128::from(whole.saturating_sub(self.lend[measure])) / u128::from(whole))
                    as u64
            }
        }
    }

    /// What the group may have without borrowing.
    pub fn nominal(&self) -> Tally {
        Tally::from_fn(|measure| {
            if self.mode == Mode::None || measure.is_spent() { u64::MAX } else { self.limit[measure] }
        })
    }

    /// What the group never exceeds, over all sites.
    pub fn cap(&self) -> Tally {
        let average = Tally::spending(self.limit.amount(), self.period);
        Tally::from_fn(|measure| match (self.mode, measure.is_spent()) {
            (Mode::Commitment, true) => self.limit[measure].min(average[measure]),
            (Mode::Fixed, _) | (_, true) => self.limit[measure],
            (Mode::None, false) => u64::MAX,
            (Mode::Extensible | Mode::Commitment, false) => {
                self.limit[measure].saturating_add(self.borrow[measure])
            }
        })
    }

    pub fn check(&self) -> Result<(), Invalid> {
        if self.is_monthly() {
            return require(
                self.mode != Mode::Commitment,
                "a commitment needs a period of one length, such as 30d",
            );
        }
        let whole = self.period.0.is_multiple_of(Span::hours(1).0);
        require(
            whole && (Span::hours(1)..=Self::LONGEST_PERIOD).contains(&self.period),
            "a period is a month, or whole hours from 1h to 366d",
        )
    }

    pub fn limits(&self) -> bool {
        self.cap() != Tally::UNLIMITED || self.nominal() != Tally::UNLIMITED
    }
}
