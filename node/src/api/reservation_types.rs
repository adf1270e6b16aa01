//! The JSON of reservations, availability, clusters and the network. Fields may be added, never changed.

use std::collections::BTreeMap;

use intertie_protocol::{Name, Shape};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::part::Part;
use super::types::RefusalView;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NewReservation {
    pub(crate) key: Option<String>,
    pub(crate) name: Option<String>,
    pub(crate) vo: Option<String>,
    pub(crate) cpus: Option<u64>,
    /// The fewest that will do.
    pub(crate) least_cpus: Option<u64>,
    pub(crate) nodes: Option<u32>,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) gpus: Option<u64>,
    /// In place of those five.
    pub(crate) parts: Vec<Part>,
    #[schemars(with = "Vec<Vec<String>>")]
    pub(crate) constraint: Vec<Vec<Name>>,
    pub(crate) time_s: Option<u64>,
    /// Alone, it is the only start that will do.
    pub(crate) start: Option<jiff::Timestamp>,
    pub(crate) start_by: Option<jiff::Timestamp>,
    pub(crate) at: Option<String>,
    pub(crate) split: bool,
    pub(crate) transit: bool,
    pub(crate) max_price: Option<u64>,
    #[schemars(with = "Option<String>")]
    pub(crate) profile: Option<Name>,
    /// A reservation of which it is to be a part, for the members of `vo`.
    pub(crate) within: Option<String>,
    /// Another site's, which gives the size and the times.
    pub(crate) sublease: Option<String>,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Dimensions {
    pub(crate) nodes: u32,
    /// Over all nodes.
    pub(crate) cpus: u64,
    pub(crate) memory_bytes: u64,
    pub(crate) gpus: u64,
}

impl From<Shape> for Dimensions {
    fn from(shape: Shape) -> Self {
        let total = shape.total();
        Self { nodes: shape.nodes, cpus: total.cpus, memory_bytes: total.memory, gpus: total.gpus }
    }
}

/// One contract of a reservation or a split job.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct PortionView {
    /// Of a job of its own, which has its output.
    pub(crate) id: String,
    pub(crate) site: String,
    #[schemars(with = "String")]
    pub(crate) pool: Name,
    #[serde(flatten)]
    pub(crate) size: Dimensions,
    pub(crate) state: String,
    pub(crate) start: String,
    pub(crate) end: String,
    pub(crate) started: Option<String>,
    pub(crate) exit_code: Option<u8>,
    pub(crate) contract: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct ReservationView {
    pub(crate) id: String,
    pub(crate) name: Option<String>,
    pub(crate) user: String,
    pub(crate) group: String,
    /// `booking`, `booked`, `open`, `closing`, `over`, `cancelled`, `failed` or `lost`.
    pub(crate) state: String,
    pub(crate) reason: Option<String>,
    pub(crate) start: Option<String>,
    pub(crate) end: Option<String>,
    pub(crate) cpus: u64,
    /// What it has cost and will cost, in millionths of a credit.
    pub(crate) price: u64,
    #[schemars(with = "Option<String>")]
    pub(crate) profile: Option<Name>,
    /// The reservation here that it is a part of, or the site that has sublet it.
    pub(crate) within: Option<String>,
    pub(crate) sublet_by: Option<String>,
    pub(crate) parts: Vec<PortionView>,
}

impl ReservationView {
    pub(crate) fn is_over(&self) -> bool {
        !matches!(self.state.as_str(), "booking" | "booked" | "open" | "closing")
    }
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Resize {
    pub(crate) by_s: Option<u64>,
    /// Only to shrink.
    pub(crate) cpus: Option<u64>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NewSublease {
    pub(crate) to: String,
    pub(crate) size: Part,
    pub(crate) start: Option<jiff::Timestamp>,
    pub(crate) time_s: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct SubleaseView {
    pub(crate) sublease: String,
    pub(crate) to: String,
    #[serde(flatten)]
    pub(crate) size: Dimensions,
    pub(crate) start: String,
    pub(crate) end: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct AvailabilityView {
    /// What `reserve` would book now.
    pub(crate) best: Option<PlanView>,
    pub(crate) pools: Vec<VistaView>,
    pub(crate) refusals: Vec<RefusalView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct PlanView {
    pub(crate) start: String,
    pub(crate) end: String,
    pub(crate) price: u64,
    pub(crate) parts: Vec<PlannedPart>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct PlannedPart {
    pub(crate) site: String,
    #[schemars(with = "String")]
    pub(crate) pool: Name,
    #[serde(flatten)]
    pub(crate) size: Dimensions,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct VistaView {
    pub(crate) site: String,
    #[schemars(with = "String")]
    pub(crate) pool: Name,
    /// If it could serve all of the request.
    pub(crate) alone: Option<PlanView>,
    pub(crate) timeline: Vec<TimelineStep>,
}

/// The CPUs that could be booked, for any start until the next step.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct TimelineStep {
    pub(crate) from: jiff::Timestamp,
    pub(crate) cpus: u64,
}

/// A reservation at the site that has its nodes.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct ClusterView {
    pub(crate) id: String,
    pub(crate) home: String,
    pub(crate) user: String,
    #[schemars(with = "String")]
    pub(crate) pool: Name,
    #[serde(flatten)]
    pub(crate) size: Dimensions,
    /// `granted`, `booked`, `setting-up`, `ready`, `open`, `closing`, `tearing-down` or `held-back`.
    pub(crate) state: String,
    pub(crate) reason: Option<String>,
    pub(crate) setup: Option<String>,
    pub(crate) start: String,
    pub(crate) end: String,
    #[schemars(with = "Option<String>")]
    pub(crate) profile: Option<Name>,
    /// As its hooks know it.
    pub(crate) name: Option<String>,
    #[schemars(with = "BTreeMap<String, Vec<String>>")]
    pub(crate) resources: BTreeMap<Name, Vec<String>>,
    pub(crate) within: Option<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Release {
    /// Whether the teardown is skipped.
    pub(crate) clean: bool,
}

/// One way of one link.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct LinkView {
    pub(crate) from: String,
    /// The site that has measured it.
    pub(crate) to: String,
    pub(crate) bytes_per_s: Option<u64>,
    pub(crate) round_trip_ms: Option<f64>,
    /// Of the bandwidth, where `to` is this site.
    pub(crate) samples: Option<u64>,
    pub(crate) predictor: Option<String>,
    /// That predictor's mean error so far, as a part of the samples.
    pub(crate) error: Option<f64>,
}
