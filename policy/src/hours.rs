//! When a job may run: within a site's weekly hours, which follow its own clocks, and outside its planned maintenance.

mod weekly;

use std::ops::Range;
use std::sync::Arc;

use intertie_protocol::{Refusal, RuleName, Span, Time, Week};
use jiff::Timestamp;
use jiff::tz::TimeZone;

pub use self::weekly::Weekly;

const MINUTE: i64 = 60_000;
const DAY: i64 = 24 * 60 * MINUTE;
const WEEK: i64 = 7 * DAY;
/// A stretch that fits in most weeks may be an hour too short in a week in which the clocks change.
const WEEKS_SEARCHED: i64 = 4;

/// The times within which the whole of a job must run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hours {
    weekly: Option<Arc<Zoned>>,
    maintenance: Vec<Range<Time>>,
}

#[derive(Debug, PartialEq, Eq)]
struct Zoned {
    weekly: Weekly,
    zone: TimeZone,
    /// The offsets from UTC that the zone has in a year, in minutes.
    offsets: Vec<i64>,
    /// What partners are told.
    outline: Week,
}

fn stamp(milliseconds: i64) -> Timestamp {
    Timestamp::from_millisecond(milliseconds).unwrap_or(Timestamp::MAX)
}

impl Zoned {
    fn new(weekly: Weekly, zone: TimeZone, offsets: Vec<i64>) -> Arc<Self> {
        let is_open = |minute: i64| offsets.iter().any(|offset| weekly.is_open(minute + offset));
        let outline = Week::from_fn(|hour| (0..60).any(|minute| is_open(hour as i64 * 60 + minute)));
        Arc::new(Self { weekly, zone, offsets, outline })
    }

    /// The first and the last instant that a time on the site's clocks may mean. They differ only for a time that a change
    /// of the clocks skips or repeats.
    fn instants(&self, local: i64) -> (i64, i64) {
        let meant = self.zone.to_ambiguous_timestamp(TimeZone::UTC.to_datetime(stamp(local)));
        let earlier = meant.earlier().ok().filter(|_| stamp(local) != Timestamp::MAX);
        earlier
            .zip(meant.later().ok())
            .map_or((local, local), |(one, other)| (one.as_millisecond(), other.as_millisecond()))
    }

    fn earliest(&self, from: Time, duration: Span) -> Option<Time> {
        let from = i64::try_from(from.0)
            .ok()
            .filter(|from| *from < i64::MAX / 2 && duration <= self.weekly.longest())?;
        // 1970 began on a Thursday. The search begins early enough for any offset, and for a stretch that spans two weeks.
        let monday = from - DAY - (from + 2 * DAY).rem_euclid(WEEK) - WEEK;
        let weeks = (0..=WEEKS_SEARCHED + 2).map(|week| monday + week * WEEK);
        let stretches = weeks.flat_map(|week| {
            self.weekly
                .stretches()
                .map(move |minutes| (week + minutes.start * MINUTE, week + minutes.end * MINUTE))
        });
        stretches.filter(|(_, closes)| closes + DAY > from).find_map(|(opens, closes)| {
            // Where a time is in doubt, the site opens late and closes early.
            let start = self.instants(opens).1.max(from);
            (start + duration.0.max(1) as i64 <= self.instants(closes).0).then_some(Time(start as u64))
        })
    }
}

impl Hours {
    pub const ALWAYS: Self = Self { weekly: None, maintenance: Vec::new() };

    /// These hours of each week, by the clocks of the zone.
    pub fn weekly(weekly: Weekly, zone: &TimeZone, now: Time) -> Self {
        let offset = |week| i64::from(zone.to_offset(stamp(now.0 as i64 + week * WEEK)).seconds() / 60);
        let mut offsets: Vec<_> = (0..=53).map(offset).collect();
        offsets.sort_unstable();
        offsets.dedup();
        let weekly = Some(weekly).filter(|weekly| weekly.longest() < Span::LONGEST);
        Self { weekly: weekly.map(|weekly| Zoned::new(weekly, zone.clone(), offsets)), ..Self::ALWAYS }
    }

    /// The weekly hours that are in both. The two must be in one zone.
    pub fn and(&self, other: &Self) -> Self {
        let weekly = match (&self.weekly, &other.weekly) {
            (Some(one), Some(other)) => {
                Some(Zoned::new(one.weekly.and(&other.weekly), one.zone.clone(), one.offsets.clone()))
            }
            (one, other) => one.clone().or(other.clone()),
        };
        Self { weekly, ..Self::ALWAYS }
    }

    /// The same weekly hours, without these times of maintenance.
    pub fn except(&self, maintenance: Vec<Range<Time>>) -> Self {
        Self { weekly: self.weekly.clone(), maintenance }
    }

    pub fn is_always(&self) -> bool {
        self.weekly.is_none() && self.maintenance.is_empty()
    }

    pub fn is_weekly(&self) -> bool {
        self.weekly.is_some()
    }

    /// Every hour of the week in UTC that is open at least in part, at some time of the year.
    pub fn outline(&self) -> Week {
        self.weekly.as_ref().map_or(Week::ALWAYS, |zoned| zoned.outline)
    }

    /// The longest job that ever fits.
    pub fn longest(&self) -> Span {
        self.weekly.as_ref().map_or(Span::LONGEST, |zoned| zoned.weekly.longest())
    }

    fn maintenance_during(&self, start: Time, duration: Span) -> Option<&Range<Time>> {
        self.maintenance
            .iter()
            .find(|closed| start < closed.end && closed.start < start + duration.max(Span(1)))
    }

    /// The first start from `from` on at which all of `duration` is within the hours.
    pub fn earliest(&self, mut from: Time, duration: Span) -> Option<Time> {
        loop {
            let start = self.weekly.as_ref().map_or(Some(from), |zoned| zoned.earliest(from, duration))?;
            match self.maintenance_during(start, duration) {
                Some(closed) => from = closed.end,
                None => return Some(start),
            }
        }
    }

    /// Refuses a start at which not all of `duration` is within the hours. `earliest` is the start to tell the user.
    pub fn check(&self, start: Time, duration: Span, earliest: Option<Time>) -> Result<(), Refusal> {
        if let Some(Range { start, end }) = self.maintenance_during(start, duration) {
            let reason =
                format!("the job would run into the site's maintenance, from {start:.0} until {end:.0}");
            return Err(Refusal::later(RuleName::SiteDrained, reason, earliest));
        }
        let Some(open) = self.earliest(start, duration).filter(|open| *open > start) else { return Ok(()) };
        Err(Refusal::later(
            RuleName::SiteHours,
            format!("the VO's hours at the site next hold it from {open:.0}"),
            earliest,
        ))
    }

    /// The instants after `from` at which the site opens, each with `true`, and those at which it closes. The weekly hours
    /// are followed for nine days.
    pub(crate) fn changes(&self, from: Time, until: Time) -> Vec<(Time, bool)> {
        let mut changes: Vec<_> =
            self.maintenance.iter().flat_map(|closed| [(closed.start, false), (closed.end, true)]).collect();
        if let Some(zoned) = self.weekly.as_ref().filter(|_| from.0 < u64::MAX / 4) {
            let (first, horizon) = (from.0 as i64, from + Span::days(9));
            let monday = first - (first + 3 * DAY).rem_euclid(WEEK);
            for week in (-2..=2).map(|week| monday + week * WEEK) {
                for minutes in zoned.weekly.stretches() {
                    let opens = zoned.instants(week + minutes.start * MINUTE).1;
                    let closes = zoned.instants(week + minutes.end * MINUTE).0;
                    let both =
                        [(opens, true), (closes, false)].map(|(at, opens)| (Time(at.max(0) as u64), opens));
                    changes.extend(both.into_iter().filter(|(at, _)| *at <= horizon));
                }
            }
        }
        changes.retain(|(at, _)| from < *at && *at <= until);
        changes
    }
}
