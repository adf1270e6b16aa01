//! What Intertie sites say and sign, and how to check it offline. `docs/protocol.md` is the specification.

mod agreement;
mod appointment;
mod card;
mod change;
mod charter;
pub mod codec;
mod contract;
mod evidence;
mod ids;
mod keys;
mod message;
mod paper;
mod quota;
mod reach;
mod recovery;
mod refusal;
mod resources;
mod rules;
mod signed;
mod statement;
mod task;
mod terms;
mod time;
mod work;

pub use agreement::{Acceptance, Agreement, Invitation, Offer};
pub use appointment::{Amendment, Appointment, Charges, Fellow, Quote, Room, Sublease};
pub use card::{Advert, Card, Guests, Listing, Pool, Protection, Queue, Step, Vacancy};
pub use change::{Change, Petition};
pub use charter::{Allowance, Charter, Group, Holder, Person, Release, Usage};
pub use contract::{Contract, Grade, Grant, Leg, Permit, Proposal, Receipt, Received, Work};
pub use evidence::Evidence;
pub use ids::{Hash, JobId, Name, SiteId, VoId};
pub use keys::{Certificate, Keyring, Revocation, RootKey, WorkingKey};
pub use message::{
    About, Delivery, Fingerprint, Forecast, Message, Opening, Progress, Status, WIRE_VERSION, Want, Wish,
};
pub use paper::{Decline, Paper, Termination};
pub use quota::{Measure, Mode, Quota, Tally};
pub use reach::Reach;
pub use recovery::{Place, Recollection};
pub use refusal::{Outlook, Refusal};
pub use resources::{Amount, Shape, Size};
pub use rules::{Label, Rule, Week};
pub use signed::{Document, Invalid, Signed};
pub use statement::{Endorsement, Seal, Settlement, Statement, Totals};
pub use task::{Ranks, Task};
pub use terms::{Budget, Credits, Rates, Terms};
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
