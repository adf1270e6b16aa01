//! Every no has a reason.

mod names;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use self::names::RuleName;
use crate::Time;

/// Why a site will not do something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// A stable name for the rule, such as `agreement.at-once`.
    pub rule: String,
    /// A sentence with the numbers.
    pub reason: String,
    pub outlook: Outlook,
}

/// Whether waiting can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outlook {
    Never,
    /// With the earliest start, where it is known.
    Later(Option<Time>),
}

impl Refusal {
    pub fn never(rule: RuleName, reason: impl Into<String>) -> Self {
        Self { rule: rule.as_str().into(), reason: reason.into(), outlook: Outlook::Never }
    }

    pub fn later(rule: RuleName, reason: impl Into<String>, earliest: Option<Time>) -> Self {
        Self { rule: rule.as_str().into(), reason: reason.into(), outlook: Outlook::Later(earliest) }
    }

    pub fn is_by_any(&self, rules: &[RuleName]) -> bool {
        rules.iter().any(|rule| self.rule == *rule)
    }

    /// A further site's refusal, as the site before it tells it.
    pub fn at(self, site: &str) -> Self {
        let mut reason = format!("{site}: {}", self.reason);
        reason.truncate(reason.floor_char_boundary(2048));
        Self { reason, ..self }
    }

    /// Whether a peer's refusal is small enough to keep.
    pub fn is_brief(&self) -> bool {
        self.rule.len() <= 64 && self.reason.len() <= 2048
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}]", self.reason, self.rule)
    }
}
