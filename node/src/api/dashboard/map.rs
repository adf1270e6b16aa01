//! The federation as a picture: this site in the middle, its partners around it, and other members further out.

use std::collections::{BTreeMap, BTreeSet};
use std::f64::consts::{PI, TAU};

use intertie_protocol::{Measure, SiteId};
use maud::{Markup, html};

use crate::charts::{key, percent};

/// On the inner ring, and on the outer.
const MOST_DRAWN: [usize; 2] = [12, 24];
const LONGEST_LABEL: usize = 18;
/// With more other sites than this, the map is wider than a phone, which scrolls it sideways.
const MOST_ON_A_PHONE: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tie {
    Partner,
    Offered,
    Member,
}

pub(super) struct Place {
    pub(super) id: SiteId,
    pub(super) name: String,
    pub(super) cpus: u64,
    pub(super) tie: Tie,
    pub(super) is_linked: bool,
    pub(super) free: Option<u64>,
    pub(super) round_trip: Option<u64>,
    pub(super) partners: Vec<SiteId>,
    /// CPUs under permits that are open now.
    pub(super) lent: u64,
    pub(super) borrowed: u64,
}

/// A share of the map's width, and one of its height. Text and circles are measured in pixels, and keep their size.
type Point = (f64, f64);

fn line(class: &str, from: Point, to: Point, width: f64, is_arrow: bool) -> Markup {
    html! {
        line class=(class) x1=(percent(from.0)) y1=(percent(from.1)) x2=(percent(to.0)) y2=(percent(to.1)) stroke-width=(width)
            marker-end=[is_arrow.then(|| format!("url(#{class}-tip)"))] {}
    }
}

/// An arrow in the way that the jobs go, beside the line of the agreement.
fn flow(class: &str, cpus: u64, from: Point, to: Point) -> Markup {
    let (x, y) = (to.0 - from.0, to.1 - from.1);
    let at = |along: f64| (from.0 + x * along, from.1 + y * along);
    let aside = (-y / x.hypot(y), x / x.hypot(y));
    let anchor = if aside.0 < 0.0 { "end" } else { "start" };
    html! {
        @if cpus > 0 {
            g transform=(format!("translate({:.0} {:.0})", aside.0 * 10.0, aside.1 * 10.0)) {
                (line(class, at(0.28), at(0.68), f64::from(2 + cpus.ilog2().min(12) / 2), true))
                text class=(class) x=(percent(at(0.4).0)) y=(percent(at(0.4).1)) text-anchor=(anchor)
                    dx=((aside.0 * 10.0).round()) dy=((aside.1 * 14.0 + 4.0).round()) { (Measure::Cpus.words(cpus)) }
            }
        }
    }
}

fn node(class: &str, (x, y): Point, is_label_above: bool, name: &str, cpus: u64) -> Markup {
    let (radius, short) =
        (10 + cpus.max(1).ilog2().min(12) as i32, &name[..name.floor_char_boundary(LONGEST_LABEL)]);
    let top = if is_label_above { -radius - 22 } else { radius + 17 };
    // A name near the edge runs inwards, so that it is not cut off.
    let (anchor, shift) = match x {
        ..0.25 => ("start", -radius),
        0.75.. => ("end", radius),
        _ => ("middle", 0),
    };
    let (x, y) = (percent(x), percent(y));
    html! {
        circle class=(class) cx=(x) cy=(y) r=(radius) { title { (name) } }
        text x=(x) y=(y) dx=(shift) dy=(top) text-anchor=(anchor) font-weight="600" { (short) @if short != name { "…" } }
        text.faint x=(x) y=(y) dx=(shift) dy=(top + 15) text-anchor=(anchor) { (Measure::Cpus.words(cpus)) }
    }
}

/// A ring has an odd number of seats. No two sites then face each other, so the line between them passes by this site.
fn ring(places: &[Place], radius: f64, turned_by: f64) -> impl Iterator<Item = (SiteId, Point)> {
    let seats = (places.len() | 1).max(3) as f64;
    places.iter().enumerate().map(move |(index, place)| {
        // The first two seats leave room between them for the name beneath this site.
        let angle = PI / 2.0 + TAU * (index as f64 - 0.5 + turned_by) / seats;
        (place.id, (angle.cos() * radius, angle.sin() * radius))
    })
}

/// Returns where this site and the others stand, spread over the whole map.
fn lay_out(inner: &[Place], outer: &[Place]) -> (Point, BTreeMap<SiteId, Point>) {
    let points: Vec<_> = ring(inner, 1.0, 0.0).chain(ring(outer, 1.6, -0.3)).collect();
    let share = |value: f64, axis: fn(&Point) -> f64| {
        let all = || points.iter().map(|(_, point)| axis(point));
        let (least, most) = (all().fold(0.0, f64::min), all().fold(0.0, f64::max));
        0.08 + 0.84 * (value - least) / (most - least).max(f64::EPSILON)
    };
    let fit = |(x, y): Point| (share(x, |point| point.0), share(y, |point| point.1));
    (fit((0.0, 0.0)), points.iter().map(|(id, point)| (*id, fit(*point))).collect())
}

pub(super) fn draw(name: &str, cpus: u64, places: &[Place]) -> Markup {
    let near = places.iter().take(MOST_DRAWN[0]).take_while(|place| place.tie != Tie::Member).count();
    let places_drawn = &places[..places.len().min(near + MOST_DRAWN[1])];
    let (centre, points) = lay_out(&places_drawn[..near], &places_drawn[near..]);
    let drawn = || places_drawn.iter().map(|place| (place, points[&place.id]));
    // One site's card may be older than the other's, so either is enough to show their agreement.
    let pairs = places_drawn
        .iter()
        .flat_map(|one| one.partners.iter().map(|other| (one.id.min(*other), one.id.max(*other))));
    let foreign: BTreeSet<_> = pairs.collect();
    html! {
        .wide {
            svg.map.few[points.len() < 3].many[points.len() > MOST_ON_A_PHONE] role="img"
                aria-label="The federation's agreements and flows. The table below has the same figures." {
                defs {
                    @for class in ["home", "guests"] {
                        marker id={ (class) "-tip" } viewBox="0 0 2 2" refX="0.5" refY="1" markerWidth="14" markerHeight="14"
                            markerUnits="userSpaceOnUse" orient="auto" { path class=(class) d="M0 0L2 1L0 2z" {} }
                    }
                }
                @for (one, other) in foreign.iter().filter_map(|(one, other)| points.get(one).zip(points.get(other))) {
                    (line("foreign", *one, *other, 1.5, false))
                }
                @for (place, point) in drawn().filter(|(place, _)| place.tie != Tie::Member) {
                    (line(if place.tie == Tie::Offered { "offered" } else { "agreed" }, centre, point, 2.0, false))
                }
                @for (place, point) in drawn() {
                    (flow("home", place.borrowed, centre, point))
                    (flow("guests", place.lent, point, centre))
                }
                @for (place, point) in drawn() {
                    @let link = if place.is_linked { "linked" } else { "away" };
                    (node(if place.tie == Tie::Partner { link } else { "" }, point, point.1 < centre.1, &place.name, place.cpus))
                }
                (node("own", centre, centre.1 < 0.35, name, cpus))
            }
        }
        (key(&[
            ("home", "This site's jobs at a partner"),
            ("guests", "A partner's jobs here"),
            ("other", "An agreement; dashed, an offer; pale, between other sites"),
        ]))
        @if points.len() < places.len() { p.faint { "The map has room for " (points.len()) " sites." } }
    }
}
