//! The JSON of a month's report. Hours are what was booked, for the time that it was held within the month.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ReportView {
    pub site: String,
    /// Such as `2026-12`.
    pub month: String,
    /// The site's time zone, in which the month and its days begin.
    pub time_zone: String,
    pub from: String,
    /// The month's end, or the present moment if the month is not over.
    pub until: String,
    pub is_over: bool,
    /// The CPUs that the site's pools have now.
    pub cpus: u64,
    /// Every day of the month. One that has not begun has no hours.
    pub days: Vec<DayView>,
    /// The partners with which hours were lent or borrowed, those with the most CPU-hours first.
    pub partners: Vec<ExchangeView>,
    /// The same hours, by the VO that used them.
    pub vos: Vec<ExchangeView>,
    pub waiting: WaitingView,
    pub balances: Vec<ClosingBalance>,
}

/// The use of the site's own nodes on one day. A batch system's own jobs are not counted.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DayView {
    pub date: String,
    /// The present CPUs, times the hours of the day that have passed.
    pub available_cpu_hours: f64,
    pub home_cpu_hours: f64,
    pub guest_cpu_hours: f64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ExchangeView {
    /// The name of the partner or the VO.
    pub name: String,
    pub lent: HoursView,
    pub borrowed: HoursView,
}

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
pub struct HoursView {
    pub cpu_hours: f64,
    pub gpu_hours: f64,
}

/// The home jobs that started at a partner in the month.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct WaitingView {
    /// How many of them had a planned start at home.
    pub jobs: u64,
    /// The sum of how much later that start was. It is an upper estimate, since the plan goes by time limits.
    pub saved_ms: u64,
    /// How many were too far back in the queue to have a planned start.
    pub unplanned: u64,
    /// How many could never have run at home.
    pub impossible: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct ClosingBalance {
    pub partner: String,
    pub partner_id: String,
    /// What the partner owed at the report's `until`, in millionths of a credit. Below zero, it was owed.
    pub balance: i128,
}
