//! Lists of numbers as in `--array=0-15:4,20`.

use crate::text::quoted;

/// The most numbers that [`read`] gives, and the most jobs that a JSDL sweep may have.
pub const MOST_JOBS: u64 = 250_000;

/// A list as it was written. Each item has its first index, its last, and the step between them.
#[derive(Clone, Debug, Default)]
pub struct Indices(pub(crate) Vec<(u32, u32, u32)>);

impl Indices {
    pub fn parse(list: &str) -> Result<Self, String> {
        let run = |item: &str| {
            let (range, step) = item.split_once(':').unwrap_or((item, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let [first, last, step] = [first, last, step].map(|number| number.trim().parse::<u32>().ok());
            Some((first?, last?, step?)).filter(|(first, last, step)| first <= last && *step > 0)
        };
        let runs = list.trim_matches(['[', ']', ',']).split(',').map(run).collect::<Option<_>>();
        runs.map(Self).ok_or_else(|| {
            format!("{} is no list of indices: write it like 1-100, 0-15:4 or 1,3,7", quoted(list))
        })
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|(first, last, step)| u64::from((last - first) / step) + 1).sum()
    }

    pub fn contains(&self, index: u32) -> bool {
        let has = |&(first, last, step): &_| {
            (first..=last).contains(&index) && u32::is_multiple_of(index - first, step)
        };
        self.0.iter().any(has)
    }
}

/// Reads a list and returns its indices in rising order, without duplicates.
pub fn read(list: &str) -> Result<Vec<u32>, String> {
    let indices = Indices::parse(list)?;
    let count = indices.count();
    if count > MOST_JOBS {
        return Err(format!("the list has {count} numbers, and the most is {MOST_JOBS}; split it"));
    }
    let mut all: Vec<_> =
        indices.0.into_iter().flat_map(|(first, last, step)| (first..=last).step_by(step as usize)).collect();
    all.sort_unstable();
    all.dedup();
    Ok(all)
}
