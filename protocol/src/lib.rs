//! What Intertie sites say and sign, and how to check it offline. `docs/reference/protocol.md` is the specification.
//!
//! Start with [`Evidence`]. The hidden items are shared with Intertie's other crates, and are no part of the interface.

mod agreement;
mod bundle;
mod card;
mod change;
mod charter;
pub mod codec;
mod contract;
mod demand;
mod evidence;
mod feature;
mod gossip;
mod ids;
mod keys;
mod look;
mod message;
mod modules;
mod paper;
mod places;
mod plea;
mod quota;
mod reach;
mod recovery;
mod refusal;
mod resources;
mod rules;
mod signed;
mod statement;
mod task;
mod terminal;
mod terms;
mod time;
mod tree;
mod work;

pub use agreement::{Acceptance, Agreement, Offer};
pub use charter::{Allowance, Charter, Group, Holder, Person};
pub use contract::appointment::{Amendment, Appointment, Charges, Fellow, Sublease};
pub use contract::{Contract, Grade, Grant, Leg, Permit, Proposal, Receipt, Received, Work};
pub use evidence::Evidence;
pub use ids::{Hash, JobId, Name, SiteId, VoId};
pub use keys::{Certificate, Keyring};
pub use quota::{Mode, Quota, Tally};
pub use resources::{Amount, Shape};
pub use signed::{Document, Invalid, Signed};
pub use terms::{Budget, Rates, Terms};
pub use time::{Span, Time};
pub use work::{Blob, Ending, Outcome};
#[doc(hidden)]
pub use {
    agreement::Invitation,
    bundle::{Bundle, Member},
    card::{Advert, Card, Guests, Listing, Pool, Protection, Queue, Step, Vacancy},
    change::{Change, Edit, Petition},
    charter::{Heir, Release, Usage},
    contract::Place,
    contract::appointment::{Quote, Room},
    demand::{Census, Consumption, Line, Overview, Report},
    feature::Feature,
    gossip::{Gossip, Mark, Prefix, Revision, Sector, Sketch, Supplied},
    keys::{Revocation, RootKey, WorkingKey},
    look::{Look, Seen, Sight},
    message::{
        About, Delivery, Fingerprint, Forecast, Message, Opening, Progress, Status, WIRE_VERSION, Want, Wish,
    },
    modules::Modules,
    paper::{Decline, Paper, Termination},
    places::Places,
    plea::Plea,
    quota::Measure,
    reach::{Features, Maintenance, Reach},
    recovery::Recollection,
    refusal::{Outlook, Refusal, RuleName},
    resources::Size,
    rules::{Label, Rule, Week},
    statement::{Endorsement, Seal, Settlement, Statement, Totals},
    task::{Extra, Ranks, SubmitFolder, Task, Warning},
    terminal::Typed,
    terms::Credits,
    tree::{Image, InputTree, Mount, Piece, TreeRecord},
    work::Part,
};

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
