//! Other sites' jobs and reservations, as a site's admins see them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::states::GuestStatus;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GuestView {
    pub contract: String,
    /// `job` or `reservation`.
    pub kind: String,
    /// As its home names them.
    pub user: String,
    /// Its home.
    pub site: String,
    /// The partner that has passed it on, if that is another.
    pub via: Option<String>,
    pub vo: String,
    pub group: String,
    /// `booked`, `running`, `ending` once it has been told to end, or `ended` while its results wait for its home.
    #[schemars(with = "String")]
    pub state: GuestStatus,
    pub pool: String,
    pub nodes: u32,
    /// The names of those nodes, where the pool has names for them.
    pub hosts: Option<String>,
    pub cpus: u64,
    pub memory_bytes: u64,
    pub gpus: u64,
    /// The room that it has booked on the disk, or that its results take once it has ended.
    pub disk_bytes: Option<u64>,
    /// Its id in the batch system.
    pub batch_job: Option<String>,
    /// When it started, or is planned to.
    pub start: Option<String>,
    pub time_s: u64,
    pub agreement: Option<String>,
    /// Whether the site's rules would now refuse it.
    pub banned: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Dismissal {
    /// For the guest's user, in up to 512 bytes.
    pub reason: Option<String>,
}
