//! The indices of an array's tasks, kept as runs so that a million of them take a few bytes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::indices::Indices;
use crate::text::quoted;

/// The most tasks that one array may have. It is the most that Slurm can be set to allow.
pub const MOST_TASKS: u32 = 4_000_001;
/// The most ranges or single numbers that an array's list of indices may need.
const MOST_RUNS: usize = 20_000;

/// A run has its first index, its last index, and the step between them.
type Run = (u32, u32, u32);

/// At least one index, in rising order. A task's *position* is its place in that order, counted from 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Run>", into = "Vec<Run>")]
pub struct TaskIndices(Vec<Run>);

fn length((first, last, step): Run) -> u32 {
    ((last - first) / step).saturating_add(1)
}

impl TaskIndices {
    /// The indices from 1 to `count`.
    pub fn counting(count: u32) -> Result<Self, String> {
        Self::try_from(vec![(1, count, 1)])
    }

    pub fn count(&self) -> u32 {
        self.0.iter().copied().map(length).sum()
    }

    pub fn get(&self, mut position: u32) -> Option<u32> {
        for &run in &self.0 {
            match position.checked_sub(length(run)) {
                Some(further) => position = further,
                None => return Some(run.0 + position * run.2),
            }
        }
        None
    }

    pub fn position_of(&self, index: u32) -> Option<u32> {
        let at = self.0.partition_point(|(_, last, _)| *last < index);
        let (first, _, step) = *self.0.get(at)?;
        let offset = index.checked_sub(first).filter(|offset| offset.is_multiple_of(step))?;
        Some(self.0[..at].iter().copied().map(length).sum::<u32>() + offset / step)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|&(first, last, step)| (first..=last).step_by(step as usize))
    }
}

impl TryFrom<Vec<Run>> for TaskIndices {
    type Error = String;

    /// Takes runs in any order. They may overlap.
    fn try_from(mut runs: Vec<Run>) -> Result<Self, String> {
        if runs.is_empty() || runs.iter().any(|(first, last, step)| first > last || *step == 0) {
            return Err("an array needs at least one task".into());
        }
        let count: u64 = runs.iter().map(|run| u64::from(length(*run))).sum();
        if count > MOST_TASKS.into() {
            return Err(format!("the array has {count} tasks, and the most is {MOST_TASKS}; split it"));
        }
        for run in &mut runs {
            run.1 = run.0 + (length(*run) - 1) * run.2;
        }
        if runs.len() > 1 {
            let mut all: Vec<_> = Self(runs).iter().collect();
            all.sort_unstable();
            all.dedup();
            runs = into_runs(all);
        }
        if runs.len() > MOST_RUNS {
            return Err(format!("the array's indices make more than {MOST_RUNS} ranges; use --each-line"));
        }
        Ok(Self(runs))
    }
}

fn into_runs(rising: Vec<u32>) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for index in rising {
        match runs.last_mut() {
            Some((first, last, step)) if first == last || index - *last == *step => {
                (*step, *last) = (index - *last, index)
            }
            _ => runs.push((index, index, 1)),
        }
    }
    runs
}

impl From<TaskIndices> for Vec<Run> {
    fn from(indices: TaskIndices) -> Self {
        indices.0
    }
}

/// Writes the list as `--array` takes it.
impl fmt::Display for TaskIndices {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        let written = self.0.iter().map(|run| match *run {
            (first, last, _) if first == last => first.to_string(),
            (first, last, 1) => format!("{first}-{last}"),
            (first, last, step) => format!("{first}-{last}:{step}"),
        });
        to.write_str(&written.collect::<Vec<_>>().join(","))
    }
}

/// Reads the value of `--array`. It gives the indices, and the most tasks that may run at once if `%N` sets that.
/// Slurm allows such a limit after any item of the list, and takes `%0` for no limit.
pub fn read(value: &str) -> Result<(TaskIndices, Option<u32>), String> {
    let items = value.split(',').filter(|item| !item.is_empty());
    let (items, limits): (Vec<_>, Vec<_>) = items
        .map(|item| item.split_once('%').map_or((item, None), |(item, most)| (item, Some(most))))
        .unzip();
    if let Some(item) = items.iter().find(|item| item.contains(':') && !item.contains('-')) {
        return Err(format!("{} has a step but no range: write it like 0-15:4", quoted(item)));
    }
    let number = |most: &str| {
        most.trim_end_matches(']')
            .trim()
            .parse()
            .map_err(|_| format!("{} is no limit: write it like 1-100%4", quoted(most)))
    };
    let limit = limits.into_iter().flatten().next().map(number).transpose()?;
    Ok((Indices::parse(&items.join(","))?.0.try_into()?, limit.filter(|most| *most > 0)))
}

/// Rounds a job's number down, so that the numbers of so many tasks differ from it only in its last digits. The array can
/// then be found from the number of any of its tasks.
pub fn first_number(number: u32, tasks: u32) -> u32 {
    number - number % 10u32.pow(tasks.saturating_sub(1).checked_ilog10().map_or(0, |digits| digits + 1))
}

/// The numbers that the array of a task with this number may have, from the highest to the lowest.
pub fn possible_firsts(number: u32) -> Vec<u32> {
    let mut firsts: Vec<_> =
        (0..=MOST_TASKS.ilog10() + 1).map(|digits| number - number % 10u32.pow(digits)).collect();
    firsts.dedup();
    firsts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_and_indices_lead_to_each_other_in_any_list() {
        for (list, indices) in [
            ("7", vec![7]),
            ("0-15:4", vec![0, 4, 8, 12]),
            ("9,1-3,2-5%2,20-25:5", vec![1, 2, 3, 4, 5, 9, 20, 25]),
            ("4294967294-4294967295", vec![u32::MAX - 1, u32::MAX]),
        ] {
            let read_back = |list: &str| read(list).unwrap().0;
            let found = read_back(&read_back(list).to_string());
            assert_eq!(found.iter().collect::<Vec<_>>(), indices);
            assert_eq!((found.count() as usize, found.get(found.count())), (indices.len(), None));
            for (position, index) in (0..).zip(&indices) {
                assert_eq!((found.get(position), found.position_of(*index)), (Some(*index), Some(position)));
            }
            assert_eq!([6, 19, 21, 26].map(|index| found.position_of(index)), [None; 4]);
        }
    }

    #[test]
    fn a_limit_is_read_and_a_list_that_is_too_long_is_refused() {
        assert_eq!(
            ["1-9%4", "1%2,5", "1-9%0", "1-9"].map(|list| read(list).unwrap().1),
            [Some(4), Some(2), None, None]
        );
        assert!(read("1-9%x").unwrap_err().contains("is no limit"));
        assert!(read("0-4294967295").unwrap_err().contains("the most is 4000001"));
    }

    #[test]
    fn an_array_is_found_from_the_number_of_its_last_task() {
        for tasks in [1, 2, 10, 11, 1_000_000, MOST_TASKS] {
            let first = first_number(987_654_321, tasks);
            assert!(possible_firsts(first + tasks - 1).contains(&first), "{tasks}");
        }
    }
}
