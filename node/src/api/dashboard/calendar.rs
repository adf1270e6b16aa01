//! Each pool's bookings as a timeline, with the guests and reservations that lie ahead.

use std::collections::BTreeSet;

use axum::Json;
use intertie_api_types::reservations::ReservationView;
use intertie_protocol::{Measure, Span, Time};
use jiff::Timestamp;
use maud::{Markup, html};
use serde::Deserialize;

use super::parts::{Shown, frame, gather, state, table, tabs, text, time};
use super::tenants::{self, Tenant};
use crate::api::access::Who;
use crate::api::calendar::{self, CalendarStep, PoolCalendar, Reach};
use crate::api::{Failure, Params, State, reservations};
use crate::charts::{key, level, mark, percent};
use crate::screen::short;

/// The most guests and reservations that get a bar of their own beneath a pool's plot.
const MOST_LANES: usize = 12;
/// The coordinates of the areas, which are stretched to the size of the plot.
const WIDTH: f64 = 1080.0;
const HEIGHT: f64 = 180.0;
const KINDS: [(&str, &str); 4] = [
    ("home", "Home jobs"),
    ("guests", "Guests"),
    ("reserved", "Reserved"),
    ("other", "The batch system's own jobs, and nodes that are down"),
];
/// Each with the time between its marks.
const REACHES: [(&str, Span); 5] = [
    ("1h", Span::minutes(10)),
    ("6h", Span::hours(1)),
    ("1d", Span::hours(3)),
    ("7d", Span::days(1)),
    ("30d", Span::days(4)),
];

#[derive(Deserialize)]
pub(super) struct Asked {
    ahead: Option<String>,
}

fn cpus(step: &CalendarStep) -> [u64; 4] {
    [step.home, step.guests, step.reserved, step.other]
}

/// Names the pool's guests and reservations in this time, each with a bar on the plot's axis.
fn lanes(pool: &PoolCalendar, tenants: &[Tenant], span: Span) -> Markup {
    let from = pool.steps[0].from;
    let share = |time: Time| ((time.max(from) - from).0 as f64 / span.0 as f64).min(1.0);
    let is_shown = |one: &&Tenant| one.pool == pool.pool && !one.is_within && one.start < from + span;
    let shown: Vec<_> = tenants.iter().filter(is_shown).collect();
    html! {
        @for one in shown.iter().take(MOST_LANES) {
            .lane {
                (one.in_words())
                svg aria-hidden="true" {
                    rect.track width="100%" height="100%" {}
                    rect class=(if one.is_reservation { "reserved" } else { "guests" }) x=(percent(share(one.start)))
                        width=(percent((share(one.end) - share(one.start)).max(0.005))) height="100%" {}
                }
            }
        }
        @if shown.len() > MOST_LANES { p.lane.faint { (shown.len() - MOST_LANES) " more have no bar here." } }
    }
}

fn plot(pool: &PoolCalendar, tenants: &[Tenant], span: Span, gap: Span) -> Markup {
    let (from, steps) = (pool.steps[0].from, &pool.steps);
    let top = steps.iter().map(|step| cpus(step).iter().sum()).fold(pool.cpus.max(1), u64::max);
    let x = |time: Time| ((time - from).0 as f64 / span.0 as f64 * WIDTH).min(WIDTH).round();
    let y = |cpus: u64| (HEIGHT - cpus as f64 / top as f64 * HEIGHT).round();
    // Each area is that of its kind and those before it, and is drawn behind theirs.
    let area = |kinds: usize| {
        let edge = |step: &CalendarStep| {
            format!(
                "H{}V{}",
                x(step.from).max(2.0 * f64::from(u8::from(step.from > from))),
                y(cpus(step)[..kinds].iter().sum())
            )
        };
        format!("M0 {HEIGHT}{}H{WIDTH}V{HEIGHT}z", steps.iter().map(edge).collect::<String>())
    };
    let marks =
        (from.0 / gap.0 + 1..).map(|count| Time(count * gap.0)).take_while(|mark| *mark < from + span);
    let label = |mark: Time| {
        let pattern = if mark.0.is_multiple_of(Span::days(1).0) { "%-d %b" } else { "%H:%M" };
        Timestamp::from_millisecond(mark.0 as i64).unwrap_or_default().strftime(pattern).to_string()
    };
    let [home, guests, reserved, other] = cpus(&steps[0]);
    let summary =
        format!("Now: {home} for home jobs, {guests} for guests, {reserved} reserved, {other} otherwise.");
    html! {
        section.card {
            h2 { "Pool " (pool.pool) span.faint { ", " (Measure::Cpus.words(pool.cpus)) } }
            svg.chart role="img" aria-label=(summary) {
                @for cpus in BTreeSet::from([0, pool.cpus / 2, pool.cpus]) { (level(cpus as f64 / top as f64, cpus as f64)) }
                @for (number, time) in marks.enumerate() {
                    @let share = x(time) / WIDTH;
                    line.grid x1=(percent(share)) x2=(percent(share)) y1="0" y2="100%" {}
                    (mark(number, share, &label(time)))
                }
                svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } preserveAspectRatio="none" {
                    @for (index, (class, meaning)) in KINDS.iter().enumerate().rev() {
                        @if steps.iter().any(|step| cpus(step)[index] > 0) {
                            path class=(class) d=(area(index + 1)) { title { (meaning) } }
                        }
                    }
                }
            }
            (lanes(pool, tenants, span))
            p.faint {
                @if steps.iter().all(|step| cpus(step) == [0; 4]) { "Nothing is booked in this time." } @else { (summary) }
            }
        }
    }
}

fn row(one: &ReservationView) -> Markup {
    let sites: Vec<_> = one.parts.iter().map(|part| part.site.as_str()).collect();
    html! {
        td { code { (short(&one.id)) } } td { (text(one.name.as_deref().unwrap_or_default())) } td { (text(&one.user)) }
        td { (state(one.state.as_str())) } td { (sites.join(", ")) } td { (one.cpus) }
        @for moment in [&one.start, &one.end] { td { @if let Some(moment) = moment { (time(moment)) } } }
    }
}

pub(super) async fn show(daemon: State, caller: Who, Params(asked): Params<Asked>) -> Shown {
    let chosen = REACHES.into_iter().find(|reach| Some(reach.0) == asked.ahead.as_deref());
    let (ahead, gap) = chosen.unwrap_or(REACHES[1]);
    let span: Span = ahead.parse().map_err(Failure::failed)?;
    let Json(pools) = calendar::show(daemon.clone(), Params(Reach { for_s: Some(span.0 / 1000) })).await?;
    let read = |paging| reservations::list(daemon.clone(), caller.clone(), Params(paging));
    let (mut booked, more) = gather(None, |one: &ReservationView| !one.is_over(), read).await?;
    booked.sort_by(|one, other| one.start.cmp(&other.start));
    let who = caller.0.clone();
    let tenants = daemon.engine.query(move |site| tenants::all(site, &who)).await;
    let headings = ["Reservation", "Name", "User", "State", "At", "CPUs", "From", "Until"];
    let none = html! { "None lies ahead. Book one with " code { "intertie reserve --cpus 2 --time 1h --start +2h" } "." };
    let body = html! {
        (tabs("Time ahead", "#/calendar?ahead=", REACHES.map(|reach| reach.0), ahead))
        @if pools.is_empty() { p.empty { "This site has no pool, so its jobs run at partners. Add a " code { "[[pool]]" } " to site.toml." } }
        @for pool in &pools { (plot(pool, &tenants, span, gap)) }
        @if !pools.is_empty() { (key(&KINDS)) p.faint { "Times are in UTC. A job is shown for its whole time limit, and a waiting one where it is planned." } }
        @if !pools.is_empty() { h2 { "Guests and reservations on this site's nodes" } (tenants::listing(&tenants)) }
        h2 { @if caller.is_admin { "Reservations made by this site's users" } @else { "Your reservations" } }
        (table(&headings, booked.iter().map(row), none))
        @if more.is_some() { p.faint { "These are the newest; " code { "intertie reservation list" } " has all." } }
    };
    frame(&daemon, &caller, "calendar", "Calendar", body)
}
