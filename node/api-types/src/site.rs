//! The JSON that the API takes and gives, which `--json` prints as it is. Fields may be added, never changed.

use std::collections::BTreeMap;
use std::fmt;

use intertie_protocol::{Amount, Guests, Name, Outlook, Pool, Refusal, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::plain;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    pub error: Problem,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub code: String,
    pub message: String,
    pub refusals: Vec<RefusalView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RefusalView {
    pub site: String,
    /// `later` or `never`.
    pub fits: String,
    pub rule: String,
    pub reason: String,
    pub earliest_start: Option<String>,
}

impl RefusalView {
    pub fn of(site: String, Refusal { rule, reason, outlook }: Refusal) -> Self {
        let (fits, earliest) = match outlook {
            Outlook::Never => ("never", None),
            Outlook::Later(earliest) => ("later", earliest),
        };
        Self { site, fits: fits.into(), rule, reason, earliest_start: earliest.map(|time| time.to_string()) }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct VerdictView {
    pub site: String,
    /// `now`, `later` or `never`.
    pub fits: String,
    pub rule: Option<String>,
    pub reason: String,
    pub earliest_start: Option<String>,
}

impl VerdictView {
    pub fn of(site: String, refusal: Option<Refusal>, now: Time) -> Self {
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
pub struct Page<T> {
    pub items: Vec<T>,
    pub next: Option<String>,
    /// Whether `recent` leaves anything out.
    pub partial: bool,
}

/// A part that is null is unlimited.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Amounts {
    pub cpus: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub gpus: Option<u64>,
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
pub struct Status {
    pub name: String,
    pub id: String,
    pub version: String,
    pub addresses: Vec<String>,
    pub pools: Vec<PoolView>,
    pub backend: String,
    /// Why the batch system, or Ganglia, could not be asked.
    pub backend_problem: Option<String>,
    pub monitor_problem: Option<String>,
    /// Of the federation, besides this site.
    pub members: usize,
    /// With an agreement in force, and how many of those have a link.
    pub partners: usize,
    pub connected: usize,
    /// Offers that wait for an admin.
    pub inbox: Vec<Waiting>,
    pub drains: Vec<DrainView>,
    pub waiting_jobs: usize,
    pub running_jobs: usize,
    pub running_guests: usize,
    pub input_limit_bytes: u64,
    pub policy: crate::vos::PolicyView,
    pub enforced: Enforced,
    pub dropped: BTreeMap<String, u64>,
    pub started: String,
    pub key_serial: u32,
    /// The partners that it has yet to catch up with, after a restore or a revocation.
    pub recovering: Vec<String>,
    /// By which the system's clock has jumped ahead of the site's own time.
    pub clock_jump_ms: Option<i64>,
    /// Why the site cannot run jobs as their users.
    pub home_bound_problem: Option<String>,
    pub warnings: Vec<String>,
    /// The agreements under which this site lends CPUs, memory or GPUs without a limit.
    pub unlimited: Vec<String>,
}

/// How each limit is enforced; null where it is not.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Enforced {
    pub sandbox: bool,
    pub sandbox_problem: Option<String>,
    pub memory: Option<String>,
    pub cpu: Option<String>,
    pub processes: Option<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct PoolView {
    pub name: String,
    pub nodes: u32,
    /// Over all nodes.
    pub cpus: u64,
    pub memory_bytes: u64,
    pub gpus: u64,
    /// Why it takes no guests.
    pub no_guests: Option<String>,
    #[schemars(with = "Vec<String>")]
    pub attributes: Vec<Name>,
    pub speed_mhz: u32,
    /// `firm`, `best-effort` or `either`.
    pub grade: String,
    /// Lists of hosts: those that are down, drained or unknown to the batch system, and those that Ganglia lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unusable: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unmonitored: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pace_mhz: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_use: Option<Amounts>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub isolation: Option<String>,
    /// When a trial job has last run on one of its nodes, since the daemon's start. Only a batch system's pools have trials.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tried: Option<String>,
    /// Whether a guest of several nodes runs outside the sandbox, under a leased account.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leases_several_nodes: bool,
    /// The CPUs that guests may hold together, if that is not all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest_cpus: Option<u64>,
    /// The seconds that an evicted guest has to end. Only an opportunistic pool has this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice_s: Option<u64>,
}

impl PoolView {
    pub fn of(pool: &Pool) -> Self {
        let Amount { cpus, memory, gpus } = pool.total();
        let no_guests = if let Guests::Refused(why) = &pool.guests { Some(why.clone()) } else { None };
        let (name, nodes) = (pool.name.to_string(), pool.nodes);
        let grade =
            pool.queue.map_or("firm", |queue| if queue.reserves { "either" } else { "best-effort" }).into();
        let (unusable, unmonitored, load, pace_mhz, in_use, isolation) = Default::default();
        let (attributes, speed_mhz) = (pool.attributes.clone(), pool.speed);
        Self {
            leases_several_nodes: false,
            guest_cpus: match &pool.guests {
                Guests::Welcome(protection) if protection.keep.cpus > 0 => {
                    Some(cpus.saturating_sub(protection.keep.cpus))
                }
                _ => None,
            },
            notice_s: intertie_policy::notice_in(pool).map(|notice| notice.0 / 1000),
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
pub struct PeerView {
    pub name: String,
    pub id: String,
    pub connected: bool,
    pub addresses: Vec<String>,
    pub pools: Vec<PoolView>,
    /// What it advertises to this site now.
    pub free: Option<Amounts>,
    /// Those in force.
    pub agreements: usize,
    pub version: String,
    /// `tcp`, `quic` or `relay`.
    pub transport: Option<String>,
    pub round_trip_ms: Option<f64>,
    /// By which its clock is ahead.
    pub clock_offset_ms: Option<i64>,
    /// Since the daemon started.
    pub last_contact: Option<String>,
    /// When it gets a job again, if it has swallowed one.
    pub backed_off_until: Option<String>,
    /// The times for which it has announced that it runs no guests.
    #[serde(default)]
    pub maintenance: Vec<DrainView>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Waiting {
    pub id: String,
    pub partner: String,
    /// Why no standing rule has answered it.
    pub reason: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DrainView {
    /// Null is the whole site.
    pub pool: Option<String>,
    pub guests_only: bool,
    /// The beginning of planned maintenance. In a request it needs `until`, and is by default now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<jiff::Timestamp>,
    /// Its end. Without one, the drain lasts until it is lifted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<jiff::Timestamp>,
}

impl fmt::Display for DrainView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pool {
            Some(pool) => write!(f, "pool {pool}")?,
            None => f.write_str("the whole site")?,
        }
        f.write_str(if self.guests_only { ", for guests" } else { "" })?;
        self.from
            .zip(self.until)
            .map_or(Ok(()), |(from, until)| write!(f, ", from {from:.0} until {until:.0}"))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message.lines().map(plain).collect::<Vec<_>>().join("\n"))?;
        let mut further = self.refusals.iter().filter(|refusal| refusal.reason != self.message);
        further.try_for_each(|refusal| {
            write!(f, "\n  {}: {} [{}]", refusal.site, plain(&refusal.reason), plain(&refusal.rule))
        })
    }
}

impl std::error::Error for Problem {}
