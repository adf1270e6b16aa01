//! CPUs, memory and GPUs.

use std::fmt;
use std::ops::{Add, Mul, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::ParseError;

/// So much of each resource. As a limit, a part that is `u64::MAX` is unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Amount {
    pub cpus: u64,
    /// In bytes.
    pub memory: u64,
    pub gpus: u64,
}

impl Amount {
    pub const ZERO: Self = Self { cpus: 0, memory: 0, gpus: 0 };
    pub const UNLIMITED: Self = Self { cpus: u64::MAX, memory: u64::MAX, gpus: u64::MAX };

    #[inline]
    pub fn within(self, limit: Self) -> bool {
        self.cpus <= limit.cpus && self.memory <= limit.memory && self.gpus <= limit.gpus
    }

    /// Applies `f` to each resource of the two amounts.
    #[inline]
    pub fn zip(self, other: Self, f: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            cpus: f(self.cpus, other.cpus),
            memory: f(self.memory, other.memory),
            gpus: f(self.gpus, other.gpus),
        }
    }
}

impl Add for Amount {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Amount {
    type Output = Self;
    #[inline]
    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

impl Mul<u64> for Amount {
    type Output = Self;
    #[inline]
    fn mul(self, factor: u64) -> Self {
        self.zip(self, |part, _| part.saturating_mul(factor))
    }
}

/// `cpus=8,memory=32G,gpus=1`, exactly, and without the unlimited parts.
impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            (self.cpus, format!("cpus={}", self.cpus)),
            (self.memory, format!("memory={:#}", Size(self.memory))),
            (self.gpus, format!("gpus={}", self.gpus)),
        ];
        let named: Vec<_> = parts.into_iter().filter(|part| part.0 != u64::MAX).map(|part| part.1).collect();
        if named.is_empty() { f.write_str("unlimited") } else { f.write_str(&named.join(",")) }
    }
}

impl Amount {
    /// Reads `cpus=8,memory=32G,gpus=1`; a resource that the text does not name is taken from `unnamed`.
    pub fn parse(text: &str, unnamed: Self) -> Result<Self, ParseError> {
        let wrong = |hint: &str| ParseError::new(text, "an amount", hint);
        let example = "write it like cpus=8,memory=32G,gpus=1";
        let is_open = |value: &str| value.trim().eq_ignore_ascii_case("unlimited");
        let count = |value: &str| match value.trim().parse() {
            Err(_) if is_open(value) => Ok(u64::MAX),
            parsed => parsed.map_err(|_| wrong("CPUs and GPUs are whole numbers")),
        };
        if is_open(text) {
            return Ok(Self::UNLIMITED);
        }
        let (mut cpus, mut memory, mut gpus) = (None, None, None);
        for part in text.trim().trim_end_matches(',').split(',') {
            let (key, value) = part.split_once('=').ok_or_else(|| wrong(example))?;
            let earlier = match key.trim().to_ascii_lowercase().as_str() {
                "cpus" | "cpu" => cpus.replace(count(value)?),
                "memory" | "mem" if is_open(value) => memory.replace(u64::MAX),
                "memory" | "mem" => memory.replace(value.parse::<Size>()?.0),
                "gpus" | "gpu" => gpus.replace(count(value)?),
                _ => return Err(wrong(example)),
            };
            if earlier.is_some() {
                return Err(wrong("name each resource once"));
            }
        }
        Ok(Self {
            cpus: cpus.unwrap_or(unnamed.cpus),
            memory: memory.unwrap_or(unnamed.memory),
            gpus: gpus.unwrap_or(unnamed.gpus),
        })
    }
}

/// The same amount on each of some nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub nodes: u32,
    pub each: Amount,
}

impl Shape {
    #[inline]
    pub fn total(self) -> Amount {
        self.each * u64::from(self.nodes)
    }
}

/// A number of bytes as people type it. Every unit is a power of 1024, as in Slurm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

impl Size {
    /// A file of up to so many bytes is written as long as it can be, so that a nearly full site can finish its jobs.
    #[doc(hidden)]
    pub const SMALL_FILE: u64 = 256 << 10;

    /// A size for a message, rounded up to whole mebibytes or kibibytes.
    #[doc(hidden)]
    pub fn roughly(bytes: u64) -> Self {
        let unit = if bytes > 1 << 20 { 1 << 20 } else { 1024 };
        Self(bytes.checked_next_multiple_of(unit).unwrap_or(bytes))
    }
}

const UNITS: [&str; 6] = ["B", "K", "M", "G", "T", "P"];

/// Rounded to two decimals. With `{:#}` it takes a smaller unit where that would change it.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let scaled = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let rounded = format!("{}{}", (scaled * 100.0).round() / 100.0, UNITS[power]);
        if !f.alternate() || rounded.parse().is_ok_and(|read: Self| read == *self) {
            return f.write_str(&rounded);
        }
        let whole = (self.0.trailing_zeros() as usize / 10).min(power);
        write!(f, "{}{}", self.0 >> (10 * whole), UNITS[whole])
    }
}

/// Reads `4G`, `4GB`, `4 GiB` and `1.5g`. A bare number is mebibytes, as in Slurm.
impl FromStr for Size {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let wrong = |hint| ParseError::new(text, "a size", hint);
        let example = "write it like 512M, 4G or 1.5TiB; a bare number is mebibytes";
        let clean = text.trim().to_ascii_uppercase();
        let (number, unit) = clean.split_at(clean.find(char::is_alphabetic).unwrap_or(clean.len()));
        let unit = match unit {
            "" => "M",
            "B" => "B",
            _ => unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(unit),
        };
        let power = UNITS.iter().position(|known| *known == unit).ok_or_else(|| wrong(example))?;
        let number = number.trim().parse::<f64>().ok().filter(|n| *n >= 0.0).ok_or_else(|| wrong(example))?;
        let bytes = number * (1u64 << (10 * power)) as f64;
        if bytes > (1u64 << 60) as f64 {
            return Err(wrong("the largest is 1024P; a bare number is mebibytes"));
        }
        Ok(Self(bytes.round() as u64))
    }
}
