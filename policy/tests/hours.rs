//! A site's weekly hours and its maintenance.
#![cfg(test)]

use intertie_policy::{Hours, TimeZone, Weekly};
use intertie_protocol::{Span, Time};

fn at(text: &str) -> Time {
    Time(format!("2027-{text}Z").parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64)
}

fn berlin(text: &str) -> Hours {
    let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
    Hours::weekly(text.parse().unwrap(), &zone, at("01-01T00:00"))
}

#[test]
fn hours_are_read_as_people_type_them() {
    let read = |text: &str| text.parse::<Weekly>();
    assert_eq!(read("mon - FRIDAY 18:00\u{2013}8, Sat-Sun,"), read("Mon-Fri 18:00-08:00, Sat-Sun"));
    for text in ["", "Mo", "Mon 9", "Mon 9-25", "Mon 9:60-10", "Mon 9:5-10", "Mon 23-24:01"] {
        assert!(read(text).is_err(), "{text}");
    }
    assert!(berlin("Mon-Sun").is_always());
}

#[test]
fn a_weekend_lasts_until_monday_morning_only_after_an_open_sunday() {
    let monday = at("01-04T01:00");
    assert_eq!(berlin("Mon-Fri 18:00-08:00, Sat-Sun").earliest(monday, Span::hours(6)), Some(monday));
    assert_eq!(berlin("Mon-Fri 18:00-08:00").earliest(monday, Span::hours(1)), Some(at("01-04T17:00")));
    assert_eq!(berlin("Mon-Fri 18:00-08:00, Sat-Sun").longest(), Span::hours(62));
}

#[test]
fn hours_follow_the_clocks_to_the_minute() {
    let nights = berlin("22:30-06:15");
    let (night, shorter) = (Span::minutes(465), Span::minutes(405));
    assert_eq!(nights.earliest(at("03-26T12:00"), night), Some(at("03-26T21:30")));
    // The night in which the clocks go forward is an hour shorter, and the next begins an hour sooner in UTC.
    assert_eq!(nights.earliest(at("03-27T12:00"), shorter), Some(at("03-27T21:30")));
    assert_eq!(nights.earliest(at("03-27T12:00"), shorter + Span(1)), Some(at("03-28T20:30")));
    assert_eq!(nights.earliest(at("10-31T05:14"), Span::minutes(1)), Some(at("10-31T05:14")));
    assert_eq!(nights.earliest(at("10-31T05:15"), Span::minutes(1)), Some(at("10-31T21:30")));
    assert_eq!(nights.earliest(at("01-01T00:00"), night + Span(1)), None);
}

#[test]
fn partners_are_told_every_hour_that_is_ever_open() {
    let hours = berlin("Mon-Fri 18:30-07:45, Sun 01:00-02:30");
    for minute in (0..366 * 24 * 60).step_by(53) {
        let time = at("01-01T00:00") + Span::minutes(minute);
        if hours.earliest(time, Span(1)) == Some(time) {
            assert_eq!(hours.outline().earliest(time, Span(1)), Some(time), "{time}");
        }
    }
    assert_eq!(hours.outline().earliest(at("01-04T12:00"), Span(1)), Some(at("01-04T16:00")));
}

#[test]
fn a_job_ends_before_maintenance_or_starts_after_it() {
    let maintenance = vec![at("01-05T20:00")..at("01-06T12:00"), at("01-04T20:00")..at("01-04T21:00")];
    let hours = berlin("18:00-08:00").except(maintenance);
    assert_eq!(hours.earliest(at("01-04T17:00"), Span::hours(3)), Some(at("01-04T17:00")));
    assert_eq!(hours.earliest(at("01-04T17:01"), Span::hours(3)), Some(at("01-04T21:00")));
    assert_eq!(hours.earliest(at("01-04T17:00"), Span::hours(11)), Some(at("01-06T17:00")));
    assert_eq!(hours.check(at("01-04T19:00"), Span::hours(2), None).unwrap_err().rule, "site.drained");
}
