//! The names under which `intertie-backup/1` wrote the protocol's types. Nothing here may change.
//!
//! The golden vectors fix the bytes of those types, but not the names of their fields. So JSON is read into these
//! copies, which have the same bytes, and the protocol's own type is then decoded from the bytes.

use std::marker::PhantomData;

use intertie_protocol::{
    self as protocol, Acceptance, Certificate, Decline, Endorsement, Grant, Hash, Name, Offer, Permit,
    Proposal, Receipt, Received, Signed, SiteId, Span, Statement, Termination, Time, VoId, codec,
};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::layout::layout;

/// A value of the protocol's type `T` within a record. In JSON it has the names of `Names`.
pub(super) struct Embedded<T, Names>(pub(super) T, pub(super) PhantomData<Names>);

impl<T: Serialize, Names> Serialize for Embedded<T, Names> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(to)
    }
}

impl<'de, T: DeserializeOwned, Names: Serialize + DeserializeOwned> Deserialize<'de> for Embedded<T, Names> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = if from.is_human_readable() {
            codec::decode(&codec::encode(&Names::deserialize(from)?)).map_err(D::Error::custom)?
        } else {
            T::deserialize(from)?
        };
        Ok(Self(value, PhantomData))
    }
}

// Jobs and their contracts.
layout! {
    struct Amount { cpus: u64, memory: u64, gpus: u64 }
    struct Shape { nodes: u32, each: Amount }
    struct Blob { hash: Hash, size: u64 }
    struct Task {
        salt: [u8; 16], command: Vec<String>, env: Vec<(String, String)>, outputs: Vec<String>,
        parts: Vec<Ranks>, is_virtual: bool,
    }
    struct Ranks { count: u32, cpus: u32, nodes: u32 }
    enum Ending {
        NotStarted, Exited(u8), Signalled(u8), TimedOut, OutOfMemory, OutputLimit, Cancelled, Preempted, Lost,
        Elapsed, Amended,
    }
    struct Outcome {
        ending: Ending, note: String, started: Option<Time>, ended: Time, cpu_time: Span, peak_memory: u64,
        stdout: Option<Blob>, stderr: Option<Blob>, outputs: Option<Blob>,
    }
    enum Wish { Run, Withdraw, Cancel, Reclaim }
    struct Contract {
        proposal: Signed<Proposal>, grant: Signed<Grant>, onward: Vec<Leg>, wholes: Vec<Leg>,
        permit: Option<Signed<Permit>>, original: Option<Signed<Receipt>>, receipt: Option<Signed<Receipt>>,
        received: Option<Signed<Received>>,
    }
    struct Leg { proposal: Signed<Proposal>, grant: Signed<Grant> }
}

// What two sites have signed about their relationship.
layout! {
    enum Paper {
        Offer(Signed<Offer>), Agreement(Agreement), Decline(Signed<Decline>),
        Termination(Signed<Termination>), Settlement(Settlement),
    }
    struct Agreement { offer: Signed<Offer>, acceptance: Signed<Acceptance> }
    struct Settlement { statement: Signed<Statement>, endorsement: Signed<Endorsement> }
    struct Totals { contracts: u64, cpu_ms: u64, gpu_ms: u64, cost: u64, digest: [u8; 32] }
}

// What a site says of itself.
layout! {
    struct Listing { certificate: Signed<Certificate>, card: Signed<protocol::Card> }
    struct About { card: Signed<protocol::Card>, revision: u64, rules: Vec<Rule>, reach: Vec<Reach> }
    struct Rule {
        vo: Label, welcome: bool, banned_groups: Vec<String>, banned_users: Vec<String>,
        pools: Option<Vec<Name>>, cap: Amount, longest: Span, price: Rates, hours: [u8; 21],
    }
    struct Label { name: Option<Name>, digits: String }
    struct Reach {
        via: Vec<(SiteId, Name)>, card: Card, rules: Vec<Rule>, terms: Terms, range: (Rates, Rates),
        expires: Time,
    }
    struct Card {
        issued: Time, configured: Time, version: Name, partners: Vec<SiteId>, relays: bool, vo: VoId,
        addresses: Vec<String>, pools: Vec<Pool>, input_limit: u64, output_limit: u64,
    }
    struct Pool {
        name: Name, nodes: u32, node: Amount, attributes: Vec<Name>, speed: u32, longest: Span,
        guests: Guests, queue: Option<Queue>, is_networked: bool,
    }
    enum Guests { Refused(String), Welcome(Protection) }
    struct Protection { keep: Amount, lend: Amount, recall: Span }
    struct Queue { reserves: bool, spans: bool, spans_confined: bool }
    struct Terms {
        vos: Vec<VoId>, at_once: Amount, longest: Span, open_contracts: u32, budget: Option<Budget>,
        credit: Option<u64>, rates: Rates, top_rates: Rates, preemptible: bool, transit: bool,
    }
    struct Budget { period: Span, cpu_hours: u64, gpu_hours: u64 }
    struct Rates { cpu_hour: u64, gpu_hour: u64 }
}
