//! An instant as people type it.

use std::str::FromStr;

use intertie_protocol::Span;
use jiff::civil::{DateTime, Time};
use jiff::{SignedDuration, Timestamp, Zoned};

#[derive(Clone, Copy, Debug)]
pub(super) struct Moment(pub(super) Timestamp);

/// What names no offset is in the zone of `now`. A time of day alone is the next such.
fn read(text: &str, now: &Zoned) -> Option<Timestamp> {
    let clean = text.trim().to_ascii_lowercase();
    let after = |span: &str| {
        let span: Span = span.parse().ok()?;
        now.timestamp().checked_add(SignedDuration::from_millis(span.0 as i64)).ok()
    };
    // A wall-clock time that a change of the clocks skips or repeats is refused.
    let local = |time: DateTime| now.time_zone().to_ambiguous_timestamp(time).unambiguous().ok();
    let on = |days: i64, clock: &str| {
        let clock = clock.trim().trim_start_matches("at ");
        let clock: Time = format!("{clock:0>5}").parse().ok().filter(|_| clock.contains(':'))?;
        local(now.date().checked_add(jiff::Span::new().days(days)).ok()?.to_datetime(clock))
    };
    let relative = clean.strip_prefix("now").unwrap_or(&clean).trim_start();
    match relative.strip_prefix('+').or(clean.strip_prefix("in ")) {
        _ if clean == "now" => Some(now.timestamp()),
        Some(span) => after(span),
        None if clean.starts_with("today") => on(0, &clean["today".len()..]),
        None if clean.starts_with("tomorrow") => on(1, &clean["tomorrow".len()..]),
        None if clean.len() <= 8 => {
            on(0, &clean).filter(|time| *time > now.timestamp()).or_else(|| on(1, &clean))
        }
        None => clean.parse().ok().or_else(|| local(clean.parse().ok()?)),
    }
}

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let hint = "write now, +2h, 09:00, \"tomorrow 09:00\", \"2027-03-01 09:00\" or 2027-03-01T09:00Z; \
                    where the clocks change, give the offset";
        // Finding the local zone reads the system's list of them all.
        text.parse()
            .or_else(|_| intertie_host::clock::read_locally(|now| read(text, now).ok_or(hint)))
            .map(Self)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_are_read_in_the_callers_zone() {
        let zone = jiff::tz::TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2027-03-27T11:00Z".parse::<jiff::Timestamp>().unwrap().to_zoned(zone);
        let read = |text| super::read(text, &now).map(|time| time.to_string());
        for (text, utc) in [
            (" NOW ", "27T11:00"),
            ("now + 90m", "27T12:30"),
            ("in 2 hours", "27T13:00"),
            ("17:00", "27T16:00"),
            ("9:00", "28T07:00"),
            ("Tomorrow at 09:00", "28T07:00"),
            ("2027-03-29 09:00", "29T07:00"),
            ("2027-03-29T09:00:00Z", "29T09:00"),
            ("2027-03-29T09:00-05:00", "29T14:00"),
        ] {
            assert_eq!(read(text), Some(format!("2027-03-{utc}:00Z")), "{text}");
        }
        assert_eq!(["tomorrow 02:30", "tomorrow", "9", "2h", "", "é"].map(read), [const { None }; 6]);
    }
}
