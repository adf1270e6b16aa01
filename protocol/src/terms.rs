//! What one site lends to another, and at what price.

use serde::{Deserialize, Serialize};

use crate::signed::require;
use crate::{Amount, Invalid, ParseError, Span, VoId};

/// What one site lends to the other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// Whose jobs are covered.
    pub vos: Vec<VoId>,
    pub at_once: Amount,
    /// The longest job.
    pub longest: Span,
    /// The most contracts that may be granted and not yet started.
    pub open_contracts: u32,
    pub budget: Option<Budget>,
    /// The most that the borrower may owe the lender, in millionths of a credit.
    pub credit: Option<u64>,
    /// The lender's price for a contract is from `rates` to `top_rates`.
    pub rates: Rates,
    pub top_rates: Rates,
    /// Whether a job that runs on borrowed quota may be ended after the notice.
    pub preemptible: bool,
    /// Whether the lender may pass jobs on to its own partners, and takes jobs of any VO that the borrower passes on.
    pub transit: bool,
}

/// The most that may be used in each period.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    pub period: Span,
    pub cpu_hours: u64,
    pub gpu_hours: u64,
}

/// `cpu-hours=5000,gpu-hours=100,period=30d`, without the unlimited parts.
impl std::fmt::Display for Budget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [("cpu-hours", self.cpu_hours), ("gpu-hours", self.gpu_hours)];
        let mut named = parts.into_iter().filter(|(_, hours)| *hours != u64::MAX);
        named.try_for_each(|(name, hours)| write!(f, "{name}={hours},"))?;
        write!(f, "period={}", self.period)
    }
}

/// What is not named is unlimited, and the period is 30 days.
impl std::str::FromStr for Budget {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let add = |budget: Self, part: &str| {
            let (key, value) = part.split_once('=')?;
            match key.trim().to_ascii_lowercase().replace('_', "-").trim_end_matches('s') {
                "cpu-hour" => Some(Self { cpu_hours: value.trim().parse().ok()?, ..budget }),
                "gpu-hour" => Some(Self { gpu_hours: value.trim().parse().ok()?, ..budget }),
                "period" => Some(Self { period: value.parse().ok()?, ..budget }),
                _ => None,
            }
        };
        let open = Self { period: Span::days(30), cpu_hours: u64::MAX, gpu_hours: u64::MAX };
        let hint =
            "write whole hours and a period of at least 1h, like cpu-hours=5000,gpu-hours=100,period=30d";
        let budget = text.split(',').try_fold(open, add).filter(|budget| budget.period >= Span::hours(1));
        budget.ok_or_else(|| ParseError::new(text, "a budget", hint))
    }
}

/// A sum in millionths of a credit, as people type it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credits(pub i128);

impl std::fmt::Display for Credits {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (sign, sum) = (if self.0 < 0 { "-" } else { "" }, self.0.unsigned_abs());
        let text = format!("{sign}{}.{:06}", sum / 1_000_000, sum % 1_000_000);
        f.write_str(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl std::str::FromStr for Credits {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let credits = text.trim().parse().ok().filter(|credits| (0.0..=1e9).contains(credits));
        let wrong = || ParseError::new(text, "a sum of credits", "write 0 to 1000000000, like 250 or 0.5");
        credits.map(|credits: f64| Self((credits * 1e6).round() as i128)).ok_or_else(wrong)
    }
}

/// Prices in millionths of a credit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rates {
    pub cpu_hour: u64,
    pub gpu_hour: u64,
}

/// `cpu-hour=0.02,gpu-hour=1.5`, in credits.
impl std::fmt::Display for Rates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cpu-hour={},gpu-hour={}", self.cpu_hour as f64 / 1e6, self.gpu_hour as f64 / 1e6)
    }
}

/// A bare number is the price of a CPU-hour.
impl std::str::FromStr for Rates {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let add = |rates: Self, (index, part): (usize, &str)| {
            // In `0,05` the comma would otherwise part two prices.
            let (key, value) = part.split_once('=').or((index == 0).then_some(("cpu-hour", part)))?;
            let credits = value.trim().parse().ok().filter(|credits| (0.0..=1e6).contains(credits));
            let price = credits.map(|credits: f64| (credits * 1e6).round() as u64)?;
            match key.trim().to_ascii_lowercase().replace('_', "-").trim_end_matches('s') {
                "cpu-hour" => Some(Self { cpu_hour: price, ..rates }),
                "gpu-hour" => Some(Self { gpu_hour: price, ..rates }),
                _ => None,
            }
        };
        let hint =
            "write up to 1000000 credits, with a decimal point, like 0.02 or cpu-hour=0.02,gpu-hour=1.5";
        text.split(',')
            .enumerate()
            .try_fold(Self::default(), add)
            .ok_or_else(|| ParseError::new(text, "a price", hint))
    }
}

impl Rates {
    /// Applies `f` to each price of the two.
    pub fn zip(self, other: Self, f: impl Fn(u64, u64) -> u64) -> Self {
        Self { cpu_hour: f(self.cpu_hour, other.cpu_hour), gpu_hour: f(self.gpu_hour, other.gpu_hour) }
    }

    pub fn within(self, top: Self) -> bool {
        self.cpu_hour <= top.cpu_hour && self.gpu_hour <= top.gpu_hour
    }

    /// The price of holding `amount` for `span`, rounded down.
    pub fn price(self, amount: Amount, span: Span) -> u64 {
        let times = |rate: u64, count: u64| u128::from(rate) * u128::from(count);
        let hourly = times(self.cpu_hour, amount.cpus).saturating_add(times(self.gpu_hour, amount.gpus));
        (hourly.saturating_mul(span.0.into()) / u128::from(Span::hours(1).0)).try_into().unwrap_or(u64::MAX)
    }
}

impl Terms {
    pub const MOST_VOS: usize = 256;
    /// Stands for the memory that the joining site lends under an invitation, which its offer replaces with a figure.
    pub const MEMORY_IN_PROPORTION: u64 = u64::MAX - 1;

    /// Free of charge, and limited only in what is held at once.
    pub fn lending(at_once: Amount, vos: Vec<VoId>) -> Self {
        Self {
            vos,
            at_once,
            longest: Span::LONGEST,
            open_contracts: 1024,
            budget: None,
            credit: None,
            rates: Rates::default(),
            top_rates: Rates::default(),
            preemptible: false,
            transit: false,
        }
    }

    /// Whether a contract's price and preemption are within these terms.
    pub fn allow(&self, rates: Rates, preemptible: bool) -> bool {
        self.rates.within(rates) && rates.within(self.top_rates) && (self.preemptible || !preemptible)
    }

    /// `forwarded` is whether the borrower passes the job on for another site.
    pub fn covers(&self, vo: VoId, forwarded: bool) -> bool {
        if forwarded { self.transit } else { self.vos.contains(&vo) }
    }

    pub fn check(&self) -> Result<(), Invalid> {
        require(self.rates.within(self.top_rates), "a range of prices is empty")?;
        let lasting = self.budget.is_none_or(|budget| budget.period >= Span::hours(1));
        require(lasting, "a budget's period is shorter than an hour")?;
        require(self.vos.len() <= Self::MOST_VOS, "terms cover more than 256 VOs")
    }
}
