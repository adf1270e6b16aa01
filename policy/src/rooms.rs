//! What a calendar could still book, by the time of the start; and what a request can make of that.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use intertie_protocol::{Amount, Quote, Room, Shape, Span, Time};

use crate::calendar::{Calendar, Fit};

/// Half of what a quote may hold, which leaves room for a profile's own times.
const MOST_TIMES: usize = Quote::MOST_ROOMS / 2;

impl Calendar {
    /// For bookings of `span` in the pool, under the caps and hours of `fit`, that start in `from..=until`. Where
    /// the calendar changes too often to tell it all, some room is left out, and none is made up.
    pub fn rooms(&self, fit: &Fit, span: Span, from: Time, until: Time) -> Vec<Room> {
        let (nodes, caps) = self.gauges(fit);
        let mut changes = fit.hours.changes(from, until + span);
        caps.iter().for_each(|gauge| changes.extend(gauge.changes(from, until + span)));
        // Room comes when a booking is over, and goes when one would begin before the end.
        let times =
            changes.into_iter().flat_map(|(at, frees)| frees.then_some(at).or(Some(at - span + Span(1))));
        let mut times: Vec<_> = times.filter(|time| (from..=until).contains(time)).chain([from]).collect();
        times.sort();
        times.dedup();
        let (last, stride) = (times.len() - 1, times.len().div_ceil(MOST_TIMES / 2 - 1));
        let is_kept = |index: usize| index < MOST_TIMES / 2 || index.is_multiple_of(stride) || index == last;
        let times: Vec<_> = (0..=last).filter(|index| is_kept(*index)).map(|index| times[index]).collect();

        let mut rooms: Vec<Room> = Vec::new();
        for (index, &start) in times.iter().enumerate() {
            let end = times.get(index + 1).map_or(until, |next| *next - Span(1)) + span;
            let free = |gauge: &crate::gauge::Gauge| gauge.limit - gauge.peak(start, end);
            let most = caps.iter().fold(Amount::UNLIMITED, |most, gauge| most.zip(free(gauge), u64::min));
            let room = match most.cpus > 0 && fit.hours.earliest(start, end - start) == Some(start) {
                true => Room { from: start, most, nodes: kinds(nodes.iter().map(free)) },
                false => closed(start),
            };
            if rooms.last().is_none_or(|last| (last.most, &last.nodes) != (room.most, &room.nodes)) {
                rooms.push(room);
            }
        }
        rooms
    }
}

/// No room from then on.
pub fn closed(from: Time) -> Room {
    Room { from, most: Amount::ZERO, nodes: vec![] }
}

/// The widest first. Where there are too many, neighbours are counted as the lesser of the two.
fn kinds(free: impl Iterator<Item = Amount>) -> Vec<Shape> {
    let mut counts = BTreeMap::<_, u32>::new();
    free.filter(|each| each.cpus > 0).for_each(|each| *counts.entry(Reverse(each)).or_default() += 1);
    let mut kinds: Vec<_> = counts.into_iter().map(|(Reverse(each), nodes)| Shape { nodes, each }).collect();
    while kinds.len() > Quote::MOST_KINDS {
        let join = |one: Shape, other: Shape| Shape {
            nodes: one.nodes + other.nodes,
            each: one.each.zip(other.each, u64::min),
        };
        let rest = kinds[1..].chunks(2).filter_map(|pair| pair.iter().copied().reduce(join));
        kinds = [kinds[0]].into_iter().chain(rest).collect();
    }
    kinds
}

pub(crate) fn holds(room: &Room, shape: Shape) -> bool {
    let wide = room.nodes.iter().filter(|kind| shape.each.within(kind.each));
    shape.total().within(room.most)
        && wide.map(|kind| u64::from(kind.nodes)).sum::<u64>() >= shape.nodes.into()
}

/// What is sure to be left beside a shape that it holds, whichever nodes that gets.
pub(crate) fn beside(room: &Room, shape: Shape) -> Room {
    let (mut nodes, mut left) = (Vec::new(), shape.nodes);
    for kind in &room.nodes {
        let taken = if shape.each.within(kind.each) { left.min(kind.nodes) } else { 0 };
        left -= taken;
        nodes.push(Shape { nodes: kind.nodes - taken, ..*kind });
        nodes.push(Shape { nodes: taken, each: kind.each - shape.each });
    }
    nodes.retain(|kind| kind.nodes > 0);
    Room { from: room.from, most: room.most - shape.total(), nodes }
}
