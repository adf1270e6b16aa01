//! `intertie availability`.

use anyhow::Result;
use intertie_api_types::reservations::{AvailabilityView, PlanView, VistaView};
use intertie_protocol::Span;
use jiff::{SignedDuration, Timestamp};

use super::client::Client;
use super::reservation::credits;
use super::reserve::Wanted;
use crate::screen::{Screen, or_dash, plain, table, when};

const COLUMNS: i32 = 48;
/// The shortest that shows the last change is taken.
const SCALES: [Span; 9] = [
    Span::minutes(1),
    Span::minutes(5),
    Span::minutes(15),
    Span::minutes(30),
    Span::hours(1),
    Span::hours(3),
    Span::hours(6),
    Span::hours(12),
    Span::days(1),
];

pub(super) fn show(wanted: Wanted, client: &Client, screen: Screen) -> Result<()> {
    let asked = wanted.request();
    let cpus = asked
        .cpus
        .unwrap_or_else(|| asked.parts.iter().fold(0, |sum, part| sum.saturating_add(part.all_cpus())));
    screen.show(&client.post(&["availability"], &asked)?, |found: &AvailabilityView| {
        let mut blocks = vec![found.best.as_ref().map_or("It would not be booked.".into(), best)];
        blocks.extend((!found.pools.is_empty()).then(|| pools(&found.pools, cpus)));
        let refusals =
            found.refusals.iter().map(|one| plain(&format!("{}: {} [{}]", one.site, one.reason, one.rule)));
        blocks.extend(refusals.reduce(|lines, line| format!("{lines}\n{line}")));
        blocks.join("\n\n")
    })
}

fn best(plan: &PlanView) -> String {
    let parts: Vec<_> =
        plan.parts.iter().map(|part| format!("{} CPUs at {}", part.size.cpus, part.site)).collect();
    let (start, end, price) = (when(&plan.start), when(&plan.end), credits(plan.price));
    plain(&format!("It would be booked from {start} to {end} for {price} credits: {}.", parts.join(", ")))
}

fn pools(pools: &[VistaView], cpus: u64) -> String {
    // The last step only says where the answer ends.
    let changes = || pools.iter().flat_map(|pool| pool.timeline.iter().rev().skip(1)).map(|step| step.from);
    let (first, last) = (changes().min().unwrap_or(Timestamp::now()), changes().max().unwrap_or_default());
    let width = |scale: Span| SignedDuration::from_millis(scale.0 as i64);
    let shows_all = |scale: &Span| last.duration_since(first) < width(*scale) * (COLUMNS - 1);
    let scale = SCALES.into_iter().find(shows_all).unwrap_or(Span::days(1));
    let row = |pool: &VistaView| {
        let mark = |column: i32| {
            let at = first.saturating_add(width(scale) * column).unwrap_or(first);
            match pool.timeline.iter().rfind(|step| step.from <= at).map_or(0, |step| step.cpus) {
                0 => '.',
                free if free >= cpus => '#',
                free => char::from_digit((u128::from(free) * 10 / u128::from(cpus)).max(1) as u32, 10)
                    .unwrap_or('9'),
            }
        };
        let (start, price) = pool.alone.as_ref().map(|plan| (when(&plan.start), credits(plan.price))).unzip();
        vec![
            pool.site.clone(),
            pool.pool.to_string(),
            or_dash(start),
            or_dash(price),
            (0..COLUMNS).map(mark).collect(),
        ]
    };
    let legend = format!(
        "Each mark is a start, {scale} apart from {first:.0}: # all of it fits, 1-9 so many tenths, . none."
    );
    format!(
        "{}\n{legend}",
        table(&["site", "pool", "alone from", "credits", "timeline"], pools.iter().map(row))
    )
}
