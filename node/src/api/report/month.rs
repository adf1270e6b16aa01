//! A calendar month in the site's time zone.

use std::ops::Range;

use intertie_protocol::Time;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use crate::api::Failure;
use crate::api::reservations::instant;

pub(super) struct Month {
    pub(super) first: Date,
    /// Each day with its time, which is not 24 hours long when the clocks change.
    pub(super) days: Vec<(Date, Range<Time>)>,
    pub(super) time: Range<Time>,
}

impl Month {
    fn beginning_on(first: Date, zone: &TimeZone) -> Result<Self, jiff::Error> {
        let begin = |date: Date| Ok::<_, jiff::Error>(instant(date.to_zoned(zone.clone())?.timestamp()));
        let (mut days, mut date) = (Vec::new(), first);
        while date.month() == first.month() {
            let next = date.tomorrow()?;
            days.push((date, begin(date)?..begin(next)?));
            date = next;
        }
        Ok(Self { first, days, time: begin(first)?..begin(date)? })
    }

    /// Reads `2026-12` or `last`. An empty text is the present month.
    pub(super) fn named(typed: &str, zone: &TimeZone, now: Time) -> Result<Self, Failure> {
        let today =
            zone.to_datetime(Timestamp::from_millisecond(now.0 as i64).map_err(Failure::failed)?).date();
        let day = match typed.trim().to_ascii_lowercase().as_str() {
            "" => Some(today),
            "last" => today.first_of_month().yesterday().ok(),
            month if month.len() == "2026-12".len() => format!("{month}-01").parse().ok(),
            _ => None,
        };
        let wrong = || Failure::invalid(format!("{typed:?} is no month: write one like 2026-12, or last"));
        let first = day.filter(|day| day.year() >= 1970).ok_or_else(wrong)?.first_of_month();
        if first > today {
            return Err(Failure::invalid(format!("the month {} has not begun", first.strftime("%Y-%m"))));
        }
        Self::beginning_on(first, zone).map_err(Failure::failed)
    }
}
