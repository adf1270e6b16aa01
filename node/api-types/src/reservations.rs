//! The JSON of reservations, availability, clusters and the network. Fields may be added, never changed.

use std::collections::BTreeMap;

use intertie_protocol::{Name, Shape};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::component::Component;
use crate::site::RefusalView;
use crate::states::{BookingStatus, ClusterStatus};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewReservation {
    pub key: Option<String>,
    pub name: Option<String>,
    pub vo: Option<String>,
    pub cpus: Option<u64>,
    /// The fewest that will do.
    pub least_cpus: Option<u64>,
    pub nodes: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub gpus: Option<u64>,
    /// In place of those five.
    pub parts: Vec<Component>,
    #[schemars(with = "Vec<Vec<String>>")]
    pub constraint: Vec<Vec<Name>>,
    pub time_s: Option<u64>,
    /// Alone, it is the only start that will do.
    pub start: Option<jiff::Timestamp>,
    pub start_by: Option<jiff::Timestamp>,
    pub at: Option<String>,
    pub split: bool,
    pub transit: bool,
    pub max_price: Option<u64>,
    #[schemars(with = "Option<String>")]
    pub profile: Option<Name>,
    /// A reservation of which it is to be a part, for the members of `vo`.
    pub within: Option<String>,
    /// Another site's, which gives the size and the times.
    pub sublease: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct Dimensions {
    pub nodes: u32,
    /// Over all nodes.
    pub cpus: u64,
    pub memory_bytes: u64,
    pub gpus: u64,
}

impl From<Shape> for Dimensions {
    fn from(shape: Shape) -> Self {
        let total = shape.total();
        Self { nodes: shape.nodes, cpus: total.cpus, memory_bytes: total.memory, gpus: total.gpus }
    }
}

/// One contract of a reservation or a split job.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PortionView {
    /// Of a job of its own, which has its output.
    pub id: String,
    pub site: String,
    #[schemars(with = "String")]
    pub pool: Name,
    #[serde(flatten)]
    pub size: Dimensions,
    #[schemars(with = "String")]
    pub state: BookingStatus,
    pub start: String,
    pub end: String,
    pub started: Option<String>,
    pub exit_code: Option<u8>,
    pub contract: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReservationView {
    pub id: String,
    pub name: Option<String>,
    pub user: String,
    pub group: String,
    /// `booking`, `booked`, `open`, `closing`, `over`, `cancelled`, `failed` or `lost`.
    #[schemars(with = "String")]
    pub state: BookingStatus,
    pub reason: Option<String>,
    pub start: Option<String>,
    pub end: Option<String>,
    pub cpus: u64,
    /// What it has cost and will cost, in millionths of a credit.
    pub price: u64,
    #[schemars(with = "Option<String>")]
    pub profile: Option<Name>,
    /// The reservation here that it is a part of, or the site that has sublet it.
    pub within: Option<String>,
    pub sublet_by: Option<String>,
    pub parts: Vec<PortionView>,
    /// The parts that are offered to other sites.
    #[serde(default)]
    pub subleases: Vec<SubleaseView>,
}

impl ReservationView {
    pub fn is_over(&self) -> bool {
        use BookingStatus::{Booked, Booking, Closing, Open};
        !matches!(self.state, Booking | Booked | Open | Closing)
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resize {
    pub by_s: Option<u64>,
    /// Only to shrink.
    pub cpus: Option<u64>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSublease {
    pub to: String,
    pub size: Component,
    pub start: Option<jiff::Timestamp>,
    pub time_s: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct SubleaseView {
    pub id: String,
    pub revoked: bool,
    /// Whether its partner holds a reservation under it now.
    pub taken_up: bool,
    pub sublease: String,
    pub to: String,
    #[serde(flatten)]
    pub size: Dimensions,
    pub start: String,
    pub end: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AvailabilityView {
    /// What `reserve` would book now.
    pub best: Option<PlanView>,
    pub pools: Vec<VistaView>,
    pub refusals: Vec<RefusalView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PlanView {
    pub start: String,
    pub end: String,
    pub price: u64,
    pub parts: Vec<PlannedPart>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PlannedPart {
    pub site: String,
    #[schemars(with = "String")]
    pub pool: Name,
    #[serde(flatten)]
    pub size: Dimensions,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct VistaView {
    pub site: String,
    #[schemars(with = "String")]
    pub pool: Name,
    /// If it could serve all of the request.
    pub alone: Option<PlanView>,
    pub timeline: Vec<TimelineStep>,
}

/// The CPUs that could be booked, for any start until the next step.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TimelineStep {
    pub from: jiff::Timestamp,
    pub cpus: u64,
}

/// A reservation at the site that has its nodes.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ClusterView {
    pub id: String,
    pub home: String,
    pub user: String,
    #[schemars(with = "String")]
    pub pool: Name,
    #[serde(flatten)]
    pub size: Dimensions,
    /// `granted`, `booked`, `setting-up`, `ready`, `open`, `closing`, `tearing-down` or `held-back`.
    #[schemars(with = "String")]
    pub state: ClusterStatus,
    pub reason: Option<String>,
    pub setup: Option<String>,
    pub start: String,
    pub end: String,
    #[schemars(with = "Option<String>")]
    pub profile: Option<Name>,
    /// As its hooks know it.
    pub name: Option<String>,
    #[schemars(with = "BTreeMap<String, Vec<String>>")]
    pub resources: BTreeMap<Name, Vec<String>>,
    pub within: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Release {
    /// Whether the teardown is skipped.
    pub clean: bool,
}

/// One way of one link.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LinkView {
    pub from: String,
    /// The site that has measured it.
    pub to: String,
    pub bytes_per_s: Option<u64>,
    pub round_trip_ms: Option<f64>,
    /// Of the bandwidth, where `to` is this site.
    pub samples: Option<u64>,
    pub predictor: Option<String>,
    /// That predictor's mean error so far, as a part of the samples.
    pub error: Option<f64>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Revoking {
    /// The beginning of a sublease's id, the partner that it is for, or its line. Without it, all are revoked.
    pub sublease: Option<String>,
    /// Whether what has been taken up is ended too.
    pub now: bool,
}
