//! What Intertie sites say and sign.

mod ids;
mod resources;
mod time;
mod work;

pub use ids::{Hash, JobId, Name, SiteId, VoId};
pub use resources::{Amount, Shape, Size};
pub use time::{Span, Time};
pub use work::{Blob, Ending, Outcome, Part};

/// Typed text that is not what was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}: {hint}")]
pub struct ParseError {
    text: String,
    expected: &'static str,
    hint: String,
}

impl ParseError {
    fn new(text: &str, expected: &'static str, hint: &str) -> Self {
        Self { text: text.chars().take(80).collect(), expected, hint: hint.to_owned() }
    }
}
