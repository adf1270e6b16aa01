//! The jobs that one script stands for: their numbers, their variables and the files of their streams.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::array::TaskIndices;
use crate::pattern::expand;

/// One job, or the tasks of an array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub user: String,
    /// The number of the first job, which stands for Slurm's job id. An array's jobs count up from it.
    pub first: u32,
    /// The indices of an array's tasks.
    pub indices: Option<TaskIndices>,
}

impl Series {
    pub fn count(&self) -> u32 {
        self.indices.as_ref().map_or(1, TaskIndices::count)
    }

    /// The variables by which Slurm would tell the job at this position who it is.
    pub fn variables(&self, position: usize) -> Vec<(String, String)> {
        let number = self.first.wrapping_add(position as u32);
        let mut numbers = vec![("JOB_ID", number), ("JOBID", number)];
        let (at, count) = (|position| self.indices.as_ref()?.get(position), self.count());
        if let (Some(least), Some(index), Some(most)) = (at(0), at(position as u32), at(count - 1)) {
            let step = at(1).map(|second| second - least);
            let is_even = |step: &u32| step.checked_mul(count - 1) == Some(most - least);
            numbers.extend([
                ("ARRAY_JOB_ID", self.first),
                ("ARRAY_TASK_ID", index),
                ("ARRAY_TASK_COUNT", count),
                ("ARRAY_TASK_MIN", least),
                ("ARRAY_TASK_MAX", most),
                ("ARRAY_TASK_STEP", step.filter(is_even).unwrap_or(1)),
            ]);
        }
        let numbers = numbers.into_iter().map(|(name, number)| (name, number.to_string()));
        let names = [("JOB_NAME", self.name.clone()), ("JOB_USER", self.user.clone())];
        numbers.chain(names).map(|(name, value)| (format!("SLURM_{name}"), value)).collect()
    }
}

/// Slurm's patterns for the files of a job's streams. A relative one starts from the job's working folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Streams {
    pub input: Option<String>,
    pub output: Option<String>,
    /// Without this, standard error goes where standard output goes.
    pub error: Option<String>,
    pub append: bool,
}

/// A file that one of a job's streams is written to.
pub struct Log {
    /// Whether the file takes standard error. Otherwise it takes standard output.
    pub is_stderr: bool,
    /// The path from the submit folder.
    pub path: String,
    pub append: bool,
}

impl Streams {
    /// The files of standard input, output and error for the job at this position.
    pub fn named(&self, series: &Series, position: usize) -> [Option<String>; 3] {
        let variables = series.variables(position);
        let variable =
            |name: &str| variables.iter().find(|(known, _)| known == name).map(|(_, value)| value.clone());
        [&self.input, &self.output, &self.error]
            .map(|pattern| pattern.as_ref().map(|pattern| expand(pattern, 0, &variable)))
    }

    /// Returns the files of [`Self::named`] as paths from the submit folder. `chdir` is the working folder, if that is another.
    pub fn within(&self, series: &Series, position: usize, chdir: Option<&str>) -> [Option<String>; 3] {
        let within = |name: String| Path::new(chdir.unwrap_or_default()).join(name).display().to_string();
        self.named(series, position).map(|name| name.map(within))
    }

    /// Returns where standard output and standard error are written once they have come back.
    pub fn logs(&self, series: &Series, position: usize, chdir: Option<&str>) -> Vec<Log> {
        let [_, output, error] = self.within(series, position, chdir);
        let error = error.or(output.clone());
        let place = |name: &Option<String>| name.as_ref().map(|name| Path::new(".").join(name));
        let is_shared = place(&error) == place(&output);
        let streams = [(false, output, self.append), (true, error, self.append || is_shared)];
        let log = |(is_stderr, to, append): (_, Option<String>, _)| {
            Some(Log { is_stderr, path: to.filter(|to| to != "/dev/null")?, append })
        };
        streams.into_iter().filter_map(log).collect()
    }
}
