//! What Intertie sites say and sign, and how to check it offline. `docs/protocol.md` is the specification.

mod agreement;
mod card;
mod change;
mod charter;
pub mod codec;
mod contract;
mod evidence;
mod ids;
mod keys;
mod message;
mod quota;
mod refusal;
mod resources;
mod rules;
mod signed;
mod task;
mod time;
mod work;

pub use agreement::{Acceptance, Agreement, Budget, Invitation, Offer, Rates, Terms};
pub use card::{Advert, Card, Guests, Pool, Protection, Step, Vacancy};
pub use change::{Change, Petition};
pub use charter::{Allowance, Charter, Group, Holder, Person, Release, Usage};
pub use contract::{Contract, Grade, Grant, Permit, Proposal, Receipt, Received, Work};
pub use evidence::Evidence;
pub use ids::{Hash, JobId, Name, SiteId, VoId};
pub use keys::{Certificate, Keyring, RootKey, WorkingKey};
pub use message::{About, Delivery, Message, Opening, Progress, Status, WIRE_VERSION, Want, Wish};
pub use quota::{Measure, Mode, Quota, Tally};
pub use refusal::{Outlook, Refusal};
pub use resources::{Amount, Shape, Size};
pub use rules::{Label, Rule, Week};
pub use signed::{Document, Invalid, Signed};
pub use task::Task;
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
