//! The larger values that events and outputs carry.

use std::collections::BTreeMap;

use intertie_policy::Load;
use intertie_protocol::{Hash, Name, Proposal, Refusal, Shape, SiteId, Span, Time};

use crate::config::Billing;

/// What the site's machines and its batch system say of themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    pub load: Load,
    /// Why the batch system could not be asked. `load` is then the last that was known.
    pub outage: Option<String>,
    /// By pool: the speed that a job would get.
    pub paces: BTreeMap<Name, u32>,
    /// By contract: the batch system's words for why its job waits, or has been suspended.
    pub reasons: BTreeMap<Hash, String>,
}

/// The bytes of the disk that may still be filled, as the driver last saw them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskRoom {
    /// By the archives of guests' inputs.
    pub inputs: u64,
    /// By the working folders of guests, and by those of the site's own jobs.
    pub guests: u64,
    pub home: u64,
}

impl DiskRoom {
    pub const ENDLESS: Self = Self { inputs: u64::MAX, guests: u64::MAX, home: u64::MAX };
}

/// Asks whether the batch system would run a job of this kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Question {
    pub pool: Name,
    pub shape: Shape,
    pub duration: Span,
    pub gpu_kind: Option<Name>,
    pub billing: Billing,
    pub submitter: Submitter,
    pub is_confined: bool,
}

/// Says under whose name a job goes into the batch system.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Submitter {
    /// The `user` of the site's config.
    Site,
    Leased,
    /// The account that the site's rule gives the VO.
    Account(u32),
    /// The job's own user, with the options for `sbatch` that this user has given.
    User(u32, Vec<String>),
}

/// The broker's choice, as proposals that lack only their jobs.
#[derive(Clone, Debug)]
pub struct Plan {
    pub start: Time,
    /// As it is expected.
    pub finish: Time,
    pub parts: Vec<Proposal>,
}

impl Plan {
    pub fn price(&self) -> u64 {
        self.parts.iter().fold(0, |sum, part| sum.saturating_add(part.price(part.duration)))
    }
}

/// What one pool could do for a request.
#[derive(Clone, Debug)]
pub struct Vista {
    pub site: SiteId,
    pub pool: intertie_protocol::Name,
    /// The CPUs that it could book, for each start until the next.
    pub steps: Vec<(Time, u64)>,
    /// If it could serve all of the request.
    pub alone: Option<Plan>,
}

/// The answer to a dry run.
#[derive(Clone, Debug)]
pub struct Availability {
    /// What would be booked.
    pub plan: Option<Plan>,
    pub vistas: Vec<Vista>,
    pub refusals: Vec<(SiteId, Refusal)>,
}
