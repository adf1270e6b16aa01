//! The minutes of a week in which a site is open, as an admin types them.

use std::ops::Range;
use std::str::FromStr;

use intertie_protocol::Span;

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
const DAY: i64 = 24 * 60;
const WEEK: i64 = 7 * DAY;

/// The open stretches in order, in minutes from Monday 00:00. The last may end in the next week.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Weekly(Vec<Range<i64>>);

impl Weekly {
    fn from_fn(is_open: impl Fn(i64) -> bool) -> Self {
        let is_open = |minute: i64| is_open(minute.rem_euclid(WEEK));
        if (0..WEEK).all(is_open) {
            return Self(Vec::from_iter(Some(0..WEEK)));
        }
        let starts = (0..WEEK).filter(|minute| is_open(*minute) && !is_open(minute - 1));
        Self(
            starts
                .map(|start| start..start + (start..).take_while(|minute| is_open(*minute)).count() as i64)
                .collect(),
        )
    }

    pub(super) fn stretches(&self) -> impl Iterator<Item = &Range<i64>> {
        self.0.iter()
    }

    pub(super) fn is_open(&self, minute: i64) -> bool {
        let minute = minute.rem_euclid(WEEK);
        self.0.iter().any(|open| open.contains(&minute) || open.contains(&(minute + WEEK)))
    }

    pub(super) fn and(&self, other: &Self) -> Self {
        Self::from_fn(|minute| self.is_open(minute) && other.is_open(minute))
    }

    /// The longest stretch. A week that never closes has [`Span::LONGEST`].
    pub(super) fn longest(&self) -> Span {
        match self.0.iter().map(|open| open.end - open.start).max().unwrap_or(0) {
            WEEK => Span::LONGEST,
            minutes => Span::minutes(minutes as u64),
        }
    }
}

fn day_of(text: &str) -> Option<i64> {
    DAYS.iter().position(|day| text.len() >= 3 && day.starts_with(text)).map(|day| day as i64)
}

fn minute_of(text: &str) -> Option<i64> {
    let (hour, minute) = text.split_once(':').unwrap_or((text, "00"));
    let (hour, minute): (u8, u8) = (hour.parse().ok()?, minute.parse().ok().filter(|_| minute.len() == 2)?);
    Some(i64::from(hour) * 60 + i64::from(minute)).filter(|all| minute < 60 && *all <= DAY)
}

/// Reads `Mon-Fri 18:30-08:00, Sat-Sun`. Hours that pass midnight run into the next day. They also include the morning
/// of their first day if the evening before it is open, so that a weekend lasts until Monday morning.
impl FromStr for Weekly {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut open, mut first_mornings) = (vec![false; WEEK as usize], Vec::new());
        let mut add = |part: &str| {
            let (days, hours) = part.split_at(part.find(|c: char| c.is_ascii_digit()).unwrap_or(part.len()));
            let (first, last) =
                days.split_once('-').unwrap_or(if days.is_empty() { ("mon", "sun") } else { (days, days) });
            let (from, until) =
                if hours.is_empty() && !days.is_empty() { ("0", "24") } else { hours.split_once('-')? };
            let (first, last, from, until) =
                (day_of(first)?, day_of(last)?, minute_of(from)?, minute_of(until)?);
            first_mornings.extend((until < from).then_some(first * DAY..first * DAY + until));
            for day in first..=first + (last + 7 - first) % 7 {
                for minute in from..if until > from { until } else { until + DAY } {
                    open[((day * DAY + minute) % WEEK) as usize] = true;
                }
            }
            Some(())
        };
        let clean: String = text.to_ascii_lowercase().replace('\u{2013}', "-").split_whitespace().collect();
        if clean.trim_end_matches(',').split(',').try_for_each(&mut add).is_none() {
            return Err(format!(
                "{text:?} is not a set of hours: write it like \"Mon-Fri 18:30-08:00, Sat-Sun\""
            ));
        }
        first_mornings.retain(|morning| open[(morning.start - 1).rem_euclid(WEEK) as usize]);
        Ok(Self::from_fn(|minute| {
            open[minute as usize] || first_mornings.iter().any(|morning| morning.contains(&minute))
        }))
    }
}
