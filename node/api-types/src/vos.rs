//! The JSON for VOs, quotas and the site's policy. Fields may be added, never changed.

use std::collections::BTreeMap;

use intertie_protocol::{Measure, Span, Tally};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::states::VoStatus;

/// As a limit, a part that is null is unlimited.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tallies {
    cpus: Option<u64>,
    memory_bytes: Option<u64>,
    gpus: Option<u64>,
    jobs: Option<u64>,
    cpu_hours: Option<f64>,
    gpu_hours: Option<f64>,
}

const HOUR: f64 = Span::hours(1).0 as f64;

impl From<Tally> for Tallies {
    fn from(tally: Tally) -> Self {
        let [cpus, memory_bytes, gpus, jobs, cpu, gpu] =
            Measure::ALL.map(|measure| Some(tally[measure]).filter(|part| *part != u64::MAX));
        let [cpu_hours, gpu_hours] = [cpu, gpu].map(|time| time.map(|time| time as f64 / HOUR));
        Self { cpus, memory_bytes, gpus, jobs, cpu_hours, gpu_hours }
    }
}

impl From<Tallies> for Tally {
    fn from(of: Tallies) -> Self {
        let [cpu, gpu] =
            [of.cpu_hours, of.gpu_hours].map(|hours| hours.map(|hours| (hours * HOUR).round() as u64));
        Self([of.cpus, of.memory_bytes, of.gpus, of.jobs, cpu, gpu].map(|part| part.unwrap_or(u64::MAX)))
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVo {
    pub name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct VoView {
    pub id: String,
    pub name: String,
    /// What to type for it here.
    pub label: String,
    #[schemars(with = "String")]
    pub state: VoStatus,
    pub version: u64,
    pub keeper: String,
    pub sites: Vec<String>,
    pub lease_s: u64,
    pub groups: Vec<GroupView>,
    /// Whether the caller may see its people. Otherwise the groups list none.
    pub shows_people: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GroupView {
    pub group: String,
    pub members: Vec<String>,
    pub managers: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct QuotaView {
    pub group: String,
    pub vo_id: String,
    pub mode: String,
    pub limit: Tallies,
    pub borrow: Tallies,
    pub lend: Tallies,
    pub period_s: u64,
    /// Changes whenever one of those five does.
    pub revision: String,
    pub share: u32,
    /// Over the sites whose usage is known here.
    pub used: Tallies,
    pub waiting_cpus: u64,
    /// Empty unless the quota is split.
    pub allowances: Vec<AllowanceView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AllowanceView {
    pub site: String,
    pub allowance: Tallies,
    /// Whether it may still be using more than that.
    pub releasing: bool,
    pub expires: Option<String>,
    /// Known to that site and to the keeper.
    pub used: Option<Tallies>,
    pub waiting_cpus: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Amendment {
    pub group: String,
    pub change: ChangeView,
}

/// A person is `USER` at this site, or `USER@SITE`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ChangeView {
    AddGroup,
    RemoveGroup,
    AddMember(String),
    RemoveMember(String),
    AddManager(String),
    RemoveManager(String),
    AddSite(String),
    RemoveSite(String),
    SetQuota(Box<NewQuota>),
    SetShare(u32),
    Split(BTreeMap<String, u32>),
    Rebalance,
    SetLeaseS(u64),
    Dissolve,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewQuota {
    pub limit: Tallies,
    pub mode: Option<String>,
    pub borrow: Option<Tallies>,
    pub lend: Option<Tallies>,
    pub period_s: Option<u64>,
    /// With this, the change is refused unless the group exists and its quota still has this `revision`.
    pub replaces: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PolicyView {
    pub version: String,
    pub loaded: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// Whether the daemon is root, which decides what a config may ask for.
    pub as_root: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PolicyChange {
    pub version: String,
    pub changes: Vec<Difference>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Difference {
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
    pub needs_restart: bool,
}
