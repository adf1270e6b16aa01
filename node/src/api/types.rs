//! The JSON that the API takes and gives, which `--json` prints as it is. Fields may be added, never changed.

use std::collections::BTreeMap;

use intertie_protocol::{Amount, Guests, Name, Outlook, Pool, Refusal, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ErrorBody {
    pub(crate) error: Problem,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Problem {
    pub(crate) code: String,
    pub(crate) message: String,
    pub(crate) refusals: Vec<RefusalView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub(crate) struct RefusalView {
    pub(crate) site: String,
    /// `later` or `never`.
    pub(crate) fits: String,
    pub(crate) rule: String,
    pub(crate) reason: String,
    pub(crate) earliest_start: Option<String>,
}

impl RefusalView {
    pub(crate) fn of(site: String, Refusal { rule, reason, outlook }: Refusal) -> Self {
        let (fits, earliest) = match outlook {
            Outlook::Never => ("never", None),
            Outlook::Later(earliest) => ("later", earliest),
        };
        Self { site, fits: fits.into(), rule, reason, earliest_start: earliest.map(|time| time.to_string()) }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct VerdictView {
    pub(crate) site: String,
    /// `now`, `later` or `never`.
    pub(crate) fits: String,
    pub(crate) rule: Option<String>,
    pub(crate) reason: String,
    pub(crate) earliest_start: Option<String>,
}

impl VerdictView {
    pub(crate) fn of(site: String, refusal: Option<Refusal>, now: Time) -> Self {
        let Some(refusal) = refusal else {
            return Self {
                site,
                fits: "now".into(),
                rule: None,
                reason: "nothing stands in its way".into(),
                earliest_start: Some(now.to_string()),
            };
        };
        let RefusalView { site, fits, rule, reason, earliest_start } = RefusalView::of(site, refusal);
        Self { site, fits, rule: Some(rule), reason, earliest_start }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Page<T> {
    pub(crate) items: Vec<T>,
    pub(crate) next: Option<String>,
    /// Whether `recent` leaves anything out.
    pub(crate) partial: bool,
}

/// A part that is null is unlimited.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Amounts {
    pub(crate) cpus: Option<u64>,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) gpus: Option<u64>,
}

impl From<Amount> for Amounts {
    fn from(amount: Amount) -> Self {
        let limited = |part| (part != u64::MAX).then_some(part);
        Self { cpus: limited(amount.cpus), memory_bytes: limited(amount.memory), gpus: limited(amount.gpus) }
    }
}

impl From<Amounts> for Amount {
    fn from(amounts: Amounts) -> Self {
        let [cpus, memory, gpus] =
            [amounts.cpus, amounts.memory_bytes, amounts.gpus].map(|part| part.unwrap_or(u64::MAX));
        Self { cpus, memory, gpus }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Status {
    pub(crate) name: String,
    pub(crate) id: String,
    pub(crate) version: String,
    pub(crate) addresses: Vec<String>,
    pub(crate) pools: Vec<PoolView>,
    pub(crate) backend: String,
    /// Why the batch system, or Ganglia, could not be asked.
    pub(crate) backend_problem: Option<String>,
    pub(crate) monitor_problem: Option<String>,
    /// Of the federation, besides this site.
    pub(crate) members: usize,
    /// With an agreement in force, and how many of those have a link.
    pub(crate) partners: usize,
    pub(crate) connected: usize,
    /// Offers that wait for an admin.
    pub(crate) inbox: Vec<Waiting>,
    pub(crate) drains: Vec<DrainView>,
    pub(crate) waiting_jobs: usize,
    pub(crate) running_jobs: usize,
    pub(crate) running_guests: usize,
    pub(crate) input_limit_bytes: u64,
    pub(crate) policy: super::vo_types::PolicyView,
    pub(crate) enforced: Enforced,
    pub(crate) dropped: BTreeMap<String, u64>,
    pub(crate) started: String,
    pub(crate) key_serial: u32,
    /// The partners that it has yet to catch up with, after a restore or a revocation.
    pub(crate) recovering: Vec<String>,
    /// By which the system's clock has jumped ahead of the site's own time.
    pub(crate) clock_jump_ms: Option<i64>,
    /// Why the site cannot run jobs as their users.
    pub(crate) home_bound_problem: Option<String>,
    pub(crate) warnings: Vec<String>,
    /// The agreements under which this site lends CPUs, memory or GPUs without a limit.
    pub(crate) unlimited: Vec<String>,
}

/// How each limit is enforced; null where it is not.
#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Enforced {
    pub(crate) sandbox: bool,
    pub(crate) sandbox_problem: Option<String>,
    pub(crate) memory: Option<String>,
    pub(crate) cpu: Option<String>,
    pub(crate) processes: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct PoolView {
    pub(crate) name: String,
    pub(crate) nodes: u32,
    /// Over all nodes.
    pub(crate) cpus: u64,
    pub(crate) memory_bytes: u64,
    pub(crate) gpus: u64,
    /// Why it takes no guests.
    pub(crate) no_guests: Option<String>,
    #[schemars(with = "Vec<String>")]
    pub(crate) attributes: Vec<Name>,
    pub(crate) speed_mhz: u32,
    /// `firm`, `best-effort` or `either`.
    pub(crate) grade: String,
    /// Lists of hosts: those that are down, drained or unknown to the batch system, and those that Ganglia lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unusable: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unmonitored: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) load: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) pace_mhz: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) in_use: Option<Amounts>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) isolation: Option<String>,
    /// When a trial job has last run on one of its nodes, since the daemon's start. Only a batch system's pools have trials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) tried: Option<String>,
    /// Whether a guest of several nodes runs outside the sandbox, under a leased account.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) leases_several_nodes: bool,
}

impl PoolView {
    pub(crate) fn of(pool: &Pool) -> Self {
        let Amount { cpus, memory, gpus } = pool.total();
        let no_guests = if let Guests::Refused(why) = &pool.guests { Some(why.clone()) } else { None };
        let (name, nodes) = (pool.name.to_string(), pool.nodes);
        let grade =
            pool.queue.map_or("firm", |queue| if queue.reserves { "either" } else { "best-effort" }).into();
        let (unusable, unmonitored, load, pace_mhz, in_use, isolation) = Default::default();
        let (attributes, speed_mhz) = (pool.attributes.clone(), pool.speed);
        Self {
            leases_several_nodes: false,
            tried: None,
            name,
            nodes,
            cpus,
            memory_bytes: memory,
            gpus,
            no_guests,
            attributes,
            speed_mhz,
            grade,
            unusable,
            unmonitored,
            load,
            pace_mhz,
            in_use,
            isolation,
        }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct PeerView {
    pub(crate) name: String,
    pub(crate) id: String,
    pub(crate) connected: bool,
    pub(crate) addresses: Vec<String>,
    pub(crate) pools: Vec<PoolView>,
    /// What it advertises to this site now.
    pub(crate) free: Option<Amounts>,
    /// Those in force.
    pub(crate) agreements: usize,
    pub(crate) version: String,
    /// `tcp`, `quic` or `relay`.
    pub(crate) transport: Option<String>,
    pub(crate) round_trip_ms: Option<f64>,
    /// By which its clock is ahead.
    pub(crate) clock_offset_ms: Option<i64>,
    /// Since the daemon started.
    pub(crate) last_contact: Option<String>,
    /// When it gets a job again, if it has swallowed one.
    pub(crate) backed_off_until: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Waiting {
    pub(crate) id: String,
    pub(crate) partner: String,
    /// Why no standing rule has answered it.
    pub(crate) reason: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct DrainView {
    /// Null is the whole site.
    pub(crate) pool: Option<String>,
    pub(crate) guests_only: bool,
}
