//! The larger values that events and outputs carry.

use std::collections::BTreeMap;

use intertie_policy::Load;
use intertie_protocol::{Hash, Name, Proposal, Refusal, Shape, SiteId, Span, Time};

use crate::config::Billing;

/// What the site's machines and its batch system say of themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    pub load: Load,
    /// Why the batch system could not be asked, if it could not. `load` is then the last load that was known.
    pub outage: Option<String>,
    /// For each pool, the speed that a job would get there.
    pub paces: BTreeMap<Name, u32>,
    /// For each contract, the batch system's words for why its job waits or has been suspended.
    pub reasons: BTreeMap<Hash, String>,
}

/// The bytes of the disk that may still be filled, as the driver last saw them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskRoom {
    /// The bytes that the archives of guests' inputs may still fill.
    pub inputs: u64,
    /// The bytes that the working folders of guests may still fill. `home` is the same figure for the site's own jobs.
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
    /// The account that the site's config names as `user`.
    Site,
    Leased,
    /// The account that the site's rule gives the VO.
    Account(u32),
    /// The job's own user, with the options for `sbatch` that this user has given.
    User(u32, Vec<String>),
}

/// The broker's choice of where and when to book, with a proposal for each part. The proposals have no sub-jobs yet.
#[derive(Clone, Debug)]
pub struct Plan {
    pub start: Time,
    /// The time at which the broker expects the job to finish.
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
    /// How many CPUs the pool could book, as steps. Each step holds for the starts from its time until the next step.
    pub steps: Vec<(Time, u64)>,
    /// The plan that uses only this pool, if the pool could serve all of the request.
    pub alone: Option<Plan>,
}

/// The answer to a dry run.
#[derive(Clone, Debug)]
pub struct Availability {
    /// The plan that would be booked, or `None` if nothing could be booked.
    pub plan: Option<Plan>,
    pub vistas: Vec<Vista>,
    pub refusals: Vec<(SiteId, Refusal)>,
}
