//! The federation as a picture: this site in the middle, its partners around it, and other members further out.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use intertie_protocol::SiteId;
use maud::{Markup, html};

use super::parts::key;

/// On the inner ring, and on the outer.
const MOST_DRAWN: [usize; 2] = [12, 24];
const LONGEST_LABEL: usize = 18;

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

type Point = (f64, f64);

fn line(class: &str, from: Point, to: Point, width: f64, is_arrow: bool) -> Markup {
    html! {
        line class=(class) x1=(from.0.round()) y1=(from.1.round()) x2=(to.0.round()) y2=(to.1.round()) stroke-width=(width)
            marker-end=[is_arrow.then(|| format!("url(#{class}-tip)"))] {}
    }
}

/// An arrow in the way that the jobs go, beside the line of the agreement.
fn flow(class: &str, cpus: u64, from: Point, to: Point) -> Markup {
    let length = (to.0 - from.0).hypot(to.1 - from.1);
    let (x, y) = ((to.0 - from.0) / length, (to.1 - from.1) / length);
    let at = |along: f64, aside: f64| (from.0 + x * along - y * aside, from.1 + y * along + x * aside);
    let label = at(length / 2.0, 30.0);
    html! {
        @if cpus > 0 {
            (line(class, at(48.0, 10.0), at(length - 58.0, 10.0), f64::from(2 + cpus.ilog2().min(12) / 2), true))
            text class=(class) x=(label.0.round()) y=(label.1.round() + 4.0) { (cpus) @if cpus == 1 { " CPU" } @else { " CPUs" } }
        }
    }
}

fn node(class: &str, (x, y): Point, name: &str, cpus: u64) -> Markup {
    let (x, y, radius) = (x.round(), y.round(), f64::from(10 + cpus.max(1).ilog2().min(12)));
    let (short, top) = (
        &name[..name.floor_char_boundary(LONGEST_LABEL)],
        if y < 0.0 { y - radius - 22.0 } else { y + radius + 17.0 },
    );
    html! {
        circle class=(class) cx=(x) cy=(y) r=(radius) { title { (name) } }
        text x=(x) y=(top) font-weight="600" { (short) @if short != name { "…" } }
        text.faint x=(x) y=(top + 15.0) { (cpus) @if cpus == 1 { " CPU" } @else { " CPUs" } }
    }
}

pub(super) fn draw(name: &str, cpus: u64, places: &[Place]) -> Markup {
    let near = places.iter().take(MOST_DRAWN[0]).take_while(|place| place.tie != Tie::Member).count();
    let (inner, outer) = (&places[..near], &places[near..places.len().min(near + MOST_DRAWN[1])]);
    let ring = |ring: &[Place], (width, height): Point, first: f64| {
        let angle = |index: usize| first + TAU * index as f64 / ring.len() as f64;
        let point = |(index, place): (usize, &Place)| {
            (place.id, (angle(index).cos() * width, angle(index).sin() * height))
        };
        ring.iter().enumerate().map(point).collect::<Vec<_>>()
    };
    let inner_size = if outer.is_empty() { (380.0, 175.0) } else { (290.0, 145.0) };
    let points: BTreeMap<_, _> =
        [ring(inner, inner_size, -0.45), ring(outer, (490.0, 205.0), 0.3)].concat().into_iter().collect();
    let drawn = || inner.iter().chain(outer).map(|place| (place, points[&place.id]));
    let centre = (0.0, 0.0);
    html! {
        svg.map viewBox="-570 -255 1140 510" role="img" aria-label="The federation's agreements and flows. The table below has the same figures." {
            defs {
                @for class in ["home", "guests"] {
                    marker id={ (class) "-tip" } viewBox="0 0 2 2" refX="0.5" refY="1" markerWidth="14" markerHeight="14"
                        markerUnits="userSpaceOnUse" orient="auto" { path class=(class) d="M0 0L2 1L0 2z" {} }
                }
            }
            @for (place, point) in drawn() {
                @for other in place.partners.iter().filter(|other| **other < place.id).filter_map(|other| points.get(other)) {
                    (line("foreign", point, *other, 1.5, false))
                }
            }
            @for (place, point) in drawn().filter(|(place, _)| place.tie != Tie::Member) {
                (line(if place.tie == Tie::Offered { "offered" } else { "agreed" }, centre, point, 1.5, false))
                (flow("home", place.borrowed, centre, point))
                (flow("guests", place.lent, point, centre))
            }
            @for (place, point) in drawn() {
                @let link = if place.is_linked { "linked" } else { "away" };
                (node(if place.tie == Tie::Partner { link } else { "" }, point, &place.name, place.cpus))
            }
            (node("own", centre, name, cpus))
        }
        (key(&[
            ("home", "This site's jobs at a partner"),
            ("guests", "A partner's jobs here"),
            ("other", "An agreement; dashed, an offer; pale, between other sites"),
        ]))
        @if points.len() < places.len() { p.faint { "The map has room for " (points.len()) " sites." } }
    }
}
