//! The JSON for VOs, quotas and the site's policy. Fields may be added, never changed.

use std::collections::BTreeMap;

use intertie_protocol::{Measure, Span, Tally};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::Difference;

/// As a limit, a part that is null is unlimited.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tallies {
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
pub(crate) struct NewVo {
    pub(crate) name: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct VoView {
    pub(crate) id: String,
    pub(crate) name: String,
    /// What to type for it here.
    pub(crate) label: String,
    pub(crate) state: String,
    pub(crate) version: u64,
    pub(crate) keeper: String,
    pub(crate) sites: Vec<String>,
    pub(crate) lease_s: u64,
    pub(crate) groups: Vec<GroupView>,
    /// Whether the caller may see its people. Otherwise the groups list none.
    pub(crate) shows_people: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct GroupView {
    pub(crate) group: String,
    pub(crate) members: Vec<String>,
    pub(crate) managers: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct QuotaView {
    pub(crate) group: String,
    pub(crate) vo_id: String,
    pub(crate) mode: String,
    pub(crate) limit: Tallies,
    pub(crate) borrow: Tallies,
    pub(crate) lend: Tallies,
    pub(crate) period_s: u64,
    /// Changes whenever one of those five does.
    pub(crate) revision: String,
    pub(crate) share: u32,
    /// Over the sites whose usage is known here.
    pub(crate) used: Tallies,
    pub(crate) waiting_cpus: u64,
    /// Empty unless the quota is split.
    pub(crate) allowances: Vec<AllowanceView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct AllowanceView {
    pub(crate) site: String,
    pub(crate) allowance: Tallies,
    /// Whether it may still be using more than that.
    pub(crate) releasing: bool,
    pub(crate) expires: Option<String>,
    /// Known to that site and to the keeper.
    pub(crate) used: Option<Tallies>,
    pub(crate) waiting_cpus: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Amendment {
    pub(crate) group: String,
    pub(crate) change: ChangeView,
}

/// A person is `USER` at this site, or `USER@SITE`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum ChangeView {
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
pub(crate) struct NewQuota {
    pub(crate) limit: Tallies,
    pub(crate) mode: Option<String>,
    pub(crate) borrow: Option<Tallies>,
    pub(crate) lend: Option<Tallies>,
    pub(crate) period_s: Option<u64>,
    /// With this, the change is refused unless the group exists and its quota still has this `revision`.
    pub(crate) replaces: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct PolicyView {
    pub(crate) version: String,
    pub(crate) loaded: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) text: Option<String>,
    /// Whether the daemon is root, which decides what a config may ask for.
    pub(crate) as_root: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct PolicyChange {
    pub(crate) version: String,
    pub(crate) changes: Vec<Difference>,
}
