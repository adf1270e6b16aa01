//! What a site that has lost part of its store is told by its partners. It believes only what is signed.

use serde::{Deserialize, Serialize};

use crate::{Evidence, Place};

/// The contracts between two sites, from one stretch of the sender's ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recollection {
    /// As in the question.
    pub id: u64,
    pub after: Option<Place>,
    pub contracts: Vec<Evidence>,
    /// Where the stretch ends; `None` at the end of the ledger.
    pub last: Option<Place>,
}

impl Recollection {
    pub const MOST_CONTRACTS: usize = 64;
}
