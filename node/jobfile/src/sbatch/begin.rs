//! The times that `--begin` takes, such as `now+1hour`, `16:00`, `teatime` or `2027-03-01T09:00`.

use jiff::civil::{Date, Time};
use jiff::{SignedDuration, Timestamp, Zoned};

const HOURS: [(&str, i8); 5] =
    [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
const UNITS: [(&str, i64); 5] =
    [("second", 1), ("minute", 60), ("hour", 3600), ("day", 86_400), ("week", 604_800)];

/// A day whose year may be left open.
type Day = (Option<i16>, i8, i8);

/// Reads a time in the zone of `now`. A time without a day, or a day without a year, means its next occurrence.
pub(super) fn read(text: &str, now: &Zoned) -> Result<Timestamp, &'static str> {
    instant(&text.trim().to_ascii_lowercase(), now)
        .ok_or("write a time like now+1hour, 16:00, 4pm, tomorrow, 03/01/27 or 2027-03-01T09:00")
}

fn instant(mut rest: &str, now: &Zoned) -> Option<Timestamp> {
    if let Some(seconds) = rest.strip_prefix("uts") {
        return Timestamp::from_second(seconds.parse().ok()?).ok();
    }
    if let Some(offset) = rest.strip_prefix("now") {
        return Timestamp::from_second(
            now.timestamp().as_second().checked_add(seconds(offset.trim_start())?)?,
        )
        .ok();
    }
    let whole = |date: Date| (Some(date.year()), date.month(), date.day());
    let tomorrow = now.checked_add(SignedDuration::from_hours(24)).ok()?.date();
    let (mut day, mut time) = (None, None);
    while !rest.is_empty() {
        let after_digits = rest.trim_start_matches(|c: char| c.is_ascii_digit());
        if let Some((_, hour)) = HOURS.into_iter().find(|(word, _)| skip(&mut rest, word)) {
            time = Time::new(hour, 0, 0, 0).ok();
        } else if skip(&mut rest, "today") {
            day = Some(whole(now.date()));
        } else if skip(&mut rest, "tomorrow") {
            day = Some(whole(tomorrow));
        } else if let Some(more) = rest.strip_prefix([' ', '\t', '-', 't']) {
            rest = more;
        } else if rest.len() - after_digits.len() <= 2
            && after_digits.trim_start().starts_with([':', 'a', 'p'])
        {
            time = Some(clock(&mut rest)?);
        } else {
            day = Some(date(&mut rest)?);
        }
    }
    // Slurm compares whole minutes when it looks for the next such time.
    let at = time.unwrap_or(Time::midnight());
    let is_ahead = |month, day| {
        (month, day, at.hour(), at.minute()) > (now.month(), now.day(), now.hour(), now.minute())
    };
    let (year, month, day) = match day {
        Some(day) => day,
        None => time.map(|_| whole(if is_ahead(now.month(), now.day()) { now.date() } else { tomorrow }))?,
    };
    let year = year.unwrap_or(now.year() + i16::from(!is_ahead(month, day)));
    // As in Slurm, a day past the end of its month runs on into the next month.
    let date = Date::new(year, month, 1).ok()?.checked_add(jiff::Span::new().days(day - 1)).ok()?;
    now.time_zone().to_timestamp(date.to_datetime(at)).ok()
}

fn skip(rest: &mut &str, word: &str) -> bool {
    rest.strip_prefix(word).map(|more| *rest = more).is_some()
}

/// Takes a number of at least `least` and at most `most` digits.
fn digits<T: std::str::FromStr>(rest: &mut &str, least: usize, most: usize) -> Option<T> {
    let (number, more) = rest.split_at(rest.bytes().take(most).take_while(u8::is_ascii_digit).count());
    *rest = more;
    number.parse().ok().filter(|_| number.len() >= least)
}

/// Reads what follows `now`, such as `+90minutes`. A number without a unit is seconds.
fn seconds(offset: &str) -> Option<i64> {
    if offset.is_empty() {
        return Some(0);
    }
    let mut rest = offset.strip_prefix(['+', '-'])?.trim_start();
    let number: i64 = digits(&mut rest, 1, 12)?;
    let unit = match rest.trim_start() {
        "" => 1,
        unit => UNITS.into_iter().find(|(name, _)| unit.strip_suffix('s').unwrap_or(unit) == *name)?.1,
    };
    Some(number * unit * if offset.starts_with('-') { -1 } else { 1 })
}

fn clock(rest: &mut &str) -> Option<Time> {
    let hour: i8 = digits(rest, 1, 2)?;
    let mut field = || if skip(rest, ":") { digits(rest, 2, 2) } else { Some(0) };
    let (minute, second) = (field()?, field()?);
    *rest = rest.trim_start();
    let hour = match ["am", "pm"].into_iter().find(|half| skip(rest, half)) {
        Some(_) if hour > 12 => return None,
        Some(half) => hour % 12 + if half == "pm" { 12 } else { 0 },
        None => hour,
    };
    Time::new(hour, minute, second, 0).ok()
}

/// Reads `YYYY-MM-DD`, `MM/DD[/YY]`, `MM.DD[.YY]` or `MMDD[YY]`.
fn date(rest: &mut &str) -> Option<Day> {
    let is_iso = [4, 7].into_iter().all(|at| rest.as_bytes().get(at) == Some(&b'-'));
    let mut field = |least, most| {
        let number: i16 = digits(rest, least, most)?;
        *rest = rest.strip_prefix(if is_iso { &['-'][..] } else { &['/', '.'] }).unwrap_or(rest);
        Some(number)
    };
    let year = if is_iso { Some(field(4, 4)?) } else { None };
    let (month, day) = (field(1, 2)?, field(1, 2)?);
    let year = match year {
        None if rest.starts_with(|c: char| c.is_ascii_digit()) => Some(2000 + digits::<i16>(rest, 2, 2)?),
        year => year,
    };
    (1..=31).contains(&day).then_some((year, month as i8, day as i8))
}
