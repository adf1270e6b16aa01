//! Telling a site what it could book here for a set start. Nothing is held meanwhile.

use std::collections::BTreeSet;

use intertie_policy::closed;
use intertie_protocol::{Proposal, Quote, Refusal, Room, RuleName, Span, Time};

use super::Provider;
use super::appointments::Pads;
use super::fits::fit_of_appointment;
use crate::base::Base;

/// The time from a quote to the permit. No set-up can begin before that.
const BOOKING_TAKES: Span = Span::seconds(3);

impl Provider {
    /// The room for this proposal at each start up to `until`.
    pub(crate) fn quote(&self, base: &Base, proposal: &Proposal, until: Time) -> Result<Quote, Refusal> {
        if proposal.appointment.is_none() || proposal.amends().is_some() {
            return Err(Refusal::never(RuleName::RequestQuote, "only a new appointment has a quote"));
        }
        let (profile, config, now) = (self.judge_appointment(base, proposal)?, &base.cx.config, base.cx.now);
        let (fit, Pads { before, after }) =
            (fit_of_appointment(base, proposal), Pads::of(config, proposal, profile));
        let earliest = now + BOOKING_TAKES;
        let from = proposal.not_before.max(profile.map_or(Time(0), |_| earliest + before));
        let until = until.min(now + config.longest_wait * 2).max(from);
        let (span, first) = (before + proposal.duration + after, (from - before).max(now));
        let mut rooms = self.in_calendar(base, proposal, |planner| {
            planner.calendar().rooms(&fit, span, first, (until - before).max(first))
        });
        rooms.iter_mut().for_each(|room| room.from = room.from + before);
        rooms[0].from = from;
        if profile.is_some() {
            // A cluster also needs its other resources, so the room changes too when another cluster gives those back.
            let stock = self.reservations.stock(now, |_| true);
            let freed = stock
                .0
                .iter()
                .map(|(_, held)| held.end + before)
                .filter(|time| (from..=until).contains(time));
            let times: BTreeSet<_> = freed.chain(rooms.iter().map(|room| room.from)).collect();
            let room_at = |from: Time| {
                let then = Proposal { not_before: from, ..proposal.clone() };
                let room = &rooms[rooms.partition_point(|room| room.from <= from) - 1];
                self.place_appointment(base, &then, profile, earliest)
                    .map_or(closed(from), |_| Room { from, ..room.clone() })
            };
            rooms = times.into_iter().take(Quote::MOST_ROOMS - 1).map(room_at).collect();
        }
        rooms.truncate(Quote::MOST_ROOMS - 1);
        rooms.retain(|room| room.from <= until);
        rooms.push(closed(until + Span(1)));
        let nominal = config.pool(&proposal.pool).map_or(1, |(_, pool)| pool.speed);
        Ok(Quote {
            rooms,
            charges: profile.map(|profile| profile.charges).unwrap_or_default(),
            pace: base.capacity.survey().paces.get(&proposal.pool).copied().unwrap_or(nominal),
            obstacle: self.place_appointment(base, proposal, profile, earliest).err(),
        })
    }
}
