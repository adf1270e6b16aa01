//! What an Intertie site decides: who fits where, and when. Nothing here has a clock, a disk or a socket.
//!
//! This is a part of the `intertie` program, and promises no interface of its own.

#![doc(hidden)]

mod admission;
mod allowances;
mod bargain;
mod batch_queue;
mod broker;
mod calendar;
mod choice;
mod demand;
mod division;
mod fair;
mod forecast;
mod gauge;
mod governance;
mod hours;
mod lending;
mod load;
mod needs;
mod opportunism;
mod order;
mod planner;
mod planted;
mod portions;
mod queued;
mod quotas;
mod reclaim;
mod reliability;
mod rooms;
mod rules;
mod stock;
mod succession;
mod targets;
mod traits;
mod vacancy;
mod wording;

pub use admission::{check_guest, check_inputs, check_pool, check_terms, guest_caps, guest_share};
pub use allowances::{Heard, LEASE_MARGIN, reallocate};
pub use bargain::{Bounds, Deal, Reply, narrow, prices};
pub use batch_queue::{BatchQueue, Unlent};
pub use broker::{Allocation, Broker, Strategy, Venue, Wanted};
pub use calendar::{Calendar, Cap, Fit, Slot};
pub use choice::{Candidate, Choice, favour, head_start};
pub use demand::{Demand, Spread, check_confinement, check_firm};
pub use fair::{Jobs, Rank, fair_order};
pub use forecast::{Forecaster, Prediction};
pub use governance::{amend, check_manager};
pub use hours::{Hours, Weekly};
pub use jiff::tz::TimeZone;
pub use lending::with_memory;
pub use load::{BusyGpus, Load, Taken};
pub use opportunism::{USUAL_NOTICE, check_yields, notice_in, opportunistic, to_evict};
pub use order::Order;
pub use planner::{Need, Planner};
pub use planted::{Bug, is_planted};
pub use portions::{Portions, gpu_kinds, step};
pub use queued::{Candidates, Queued, Tasks, Way};
pub use quotas::{Account, Denial, Quotas};
pub use reclaim::fewest;
pub use reliability::Suspicion;
pub use rooms::closed;
pub use rules::{check_rule, check_welcome, rates, rule_for};
pub use stock::{Claim, Kind, Phase, Resource, Schedule, Stock};
pub use succession::{LEAP, may_sign, recover, recoverable_at};
pub use traits::Traits;
pub use vacancy::{limit_to, room_after, subtract};
