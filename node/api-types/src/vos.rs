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
    #[serde(default)]
    pub heir: Option<HeirView>,
    /// Whether this site's admin has stopped vouching for it.
    #[serde(default)]
    pub has_left: bool,
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// The site that may take the VO over if its keeper is gone.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct HeirView {
    pub site: String,
    /// How long the two must have been out of touch.
    pub after_s: u64,
    /// From when it may do so. This is known at the heir, while it cannot reach the keeper.
    pub may_recover: Option<String>,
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
    /// Whether the period is the calendar month in UTC. `period_s` is then the length of this month.
    #[serde(default)]
    pub monthly: bool,
    /// When the hours are next counted from zero, if they are limited.
    #[serde(default)]
    pub renews: Option<String>,
    /// It is given once four fifths of those hours are spent.
    #[serde(default)]
    pub warning: Option<String>,
    /// What each vouching site keeps while it is idle. A part that is null is zero, here and in `borrowed`.
    #[serde(default)]
    pub floor: Tallies,
    /// What it now holds beyond its limit.
    #[serde(default)]
    pub borrowed: Tallies,
    /// The home sites whose part of `used` is old or lacking, since they cannot be reached.
    #[serde(default)]
    pub missing: Vec<String>,
    /// Changes whenever the mode, the limit, `borrow`, `lend` or the period does.
    pub revision: String,
    pub share: u32,
    /// Over all home sites.
    pub used: Tallies,
    pub waiting_cpus: u64,
    /// Empty unless the quota is split.
    pub allowances: Vec<AllowanceView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct AllowanceView {
    pub site: String,
    /// Its weight in the managers' split.
    #[serde(default)]
    pub weight: u32,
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
    /// A part that is null is zero.
    SetFloor(Tallies),
    HandOver(String),
    /// Without `after_s`, the heir waits for 7 days, or for half of the lease if that is shorter.
    NameHeir {
        site: String,
        after_s: Option<u64>,
    },
    DismissHeir,
    /// Removes a site that is gone for good, and frees its allowances at once.
    ForgetSite(String),
    /// At the heir, takes the VO over.
    Recover,
}

/// Changes to one VO, which are all made in one version of its charter or not at all.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    pub amendments: Vec<Amendment>,
}

/// A whole VO, with amounts and durations as they are typed. In TOML it is the file of `intertie vo apply`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VoFile {
    pub name: String,
    /// With this, the file fits no other VO of that name.
    pub id: Option<String>,
    /// The vouching sites. These and the lease stay as they are if they are left out.
    pub sites: Option<Vec<String>>,
    pub lease: Option<String>,
    #[serde(default)]
    pub group: Vec<GroupEntry>,
}

/// Whatever is left out has the value that a new group has.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupEntry {
    pub path: String,
    pub quota: Option<String>,
    pub mode: Option<String>,
    pub borrow: Option<String>,
    pub lend: Option<String>,
    pub period: Option<String>,
    pub floor: Option<String>,
    pub share: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub managers: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub members: Vec<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub split: BTreeMap<String, u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Applying {
    pub file: VoFile,
    /// Whether the changes are only listed.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Applied {
    pub vo: String,
    /// The version of its charter, or 0 for a VO that has yet to be made.
    pub version: u64,
    pub changes: Vec<Made>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Made {
    pub group: String,
    /// In words.
    pub change: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct VoUsage {
    pub rows: Vec<VoUsageRow>,
    /// The home sites whose figures could not be had, or only in part.
    pub missing: Vec<String>,
}

/// It has those of the first four fields that were asked for. A group's row leaves out the groups beneath it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct VoUsageRow {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// As `USER@SITE`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Where the jobs were submitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site: Option<String>,
    /// Where they ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub jobs: u64,
    pub cpu_hours: f64,
    pub gpu_hours: f64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewQuota {
    pub limit: Tallies,
    pub mode: Option<String>,
    pub borrow: Option<Tallies>,
    pub lend: Option<Tallies>,
    pub period_s: Option<u64>,
    /// Whether hours are counted by calendar month in UTC. `period_s` is then not looked at.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub monthly: bool,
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

impl VoUsageRow {
    /// What usage can be summed by, in the order of a row's fields.
    pub const COLUMNS: [&str; 4] = ["group", "user", "site", "host"];
}
