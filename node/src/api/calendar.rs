//! What is booked in each pool, from now on.

use axum::Json;
use intertie_core::{Booked, Site};
use intertie_host::clock::now;
use intertie_protocol::{Pool, Span, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Params, State, terms};

/// More would not show in a picture.
const MOST_STEPS: u64 = 512;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Reach {
    /// How far ahead; by default a day.
    pub(super) for_s: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct PoolCalendar {
    pub(super) pool: String,
    pub(super) cpus: u64,
    /// Where over 512 would be needed, each stands for the fullest moment of its time.
    pub(super) steps: Vec<CalendarStep>,
}

/// The CPUs that are booked until the next step.
#[derive(Serialize, JsonSchema)]
pub(super) struct CalendarStep {
    #[serde(serialize_with = "as_text")]
    #[schemars(with = "String")]
    pub(super) from: Time,
    pub(super) home: u64,
    pub(super) guests: u64,
    pub(super) reserved: u64,
    /// What a batch system holds or plans for its own users, and nodes that are down.
    pub(super) other: u64,
}

fn as_text<S: serde::Serializer>(time: &Time, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(time)
}

/// Cuts the time into equal stretches, and keeps the fullest step of each.
fn thin(steps: &[(Time, Booked)], span: Span) -> Vec<(Time, Booked)> {
    let stretch = Span(span.0.div_ceil(MOST_STEPS));
    let fullest = |from: Time| {
        let first = steps.partition_point(|step| step.0 <= from) - 1;
        let within = steps[first..].iter().take_while(|step| step.0 < from + stretch).map(|step| step.1);
        (from, within.max_by_key(|cpus| cpus.iter().sum::<u64>()).unwrap_or_default())
    };
    (0..MOST_STEPS).map(|index| fullest(steps[0].0 + stretch * index)).collect()
}

pub(super) async fn show(daemon: State, Params(reach): Params<Reach>) -> Answer<Vec<PoolCalendar>> {
    let span = reach.for_s.map_or(Ok(Span::days(1)), |seconds| terms::span(seconds, "`for_s`"))?;
    let read = move |site: &Site| (site.timelines(now(), span), site.config().pools.clone());
    let (timelines, pools) = daemon.engine.query(read).await;
    let step = |(from, [home, guests, reserved, other]): (Time, Booked)| CalendarStep {
        from,
        home,
        guests,
        reserved,
        other,
    };
    let calendar = |(steps, pool): (Vec<_>, Pool)| {
        let steps = if steps.len() > MOST_STEPS as usize { thin(&steps, span) } else { steps };
        let (cpus, steps) = (pool.total().cpus, steps.into_iter().map(step).collect());
        PoolCalendar { pool: pool.name.to_string(), cpus, steps }
    };
    Ok(Json(timelines.into_iter().zip(pools).map(calendar).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_a_short_peak_and_the_quiet_after_it() {
        let steps = [(Time(0), [1, 0, 0, 0]), (Time(1500), [1, 7, 0, 0]), (Time(1501), [0; 4])];
        let thinned = thin(&steps, Span::seconds(MOST_STEPS));
        assert_eq!(thinned[..3], [(Time(0), steps[0].1), (Time(1000), steps[1].1), (Time(2000), [0; 4])]);
    }
}
