//! The jobs that one script stands for: their numbers, their variables and the files of their streams.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::component::Component;
use super::notes::Mistake;
use crate::jobfile::pattern::expand;
use crate::jobfile::text;
use intertie_core::{Delivery, Origin};

/// One job, or the tasks of an array.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Series {
    pub(crate) name: String,
    pub(crate) user: String,
    /// The number of the first job, which stands for Slurm's job id. An array's jobs count up from it.
    pub(crate) first: u32,
    /// The indices of an array, in rising order.
    pub(crate) indices: Option<Vec<u32>>,
}

impl Series {
    /// The variables by which Slurm would tell the job at this position who it is.
    pub(crate) fn variables(&self, position: usize) -> Vec<(String, String)> {
        let number = self.first.wrapping_add(position as u32);
        let mut numbers = vec![("JOB_ID", number), ("JOBID", number)];
        let all = self.indices.as_deref().unwrap_or_default();
        if let (Some(&least), Some(&index), Some(&most)) = (all.first(), all.get(position), all.last()) {
            let step = all.get(1).map(|second| second.wrapping_sub(least));
            let is_even = |step: &u32| step.checked_mul(all.len() as u32 - 1) == most.checked_sub(least);
            numbers.extend([
                ("ARRAY_JOB_ID", self.first),
                ("ARRAY_TASK_ID", index),
                ("ARRAY_TASK_COUNT", all.len() as u32),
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
pub(crate) struct Streams {
    pub(crate) input: Option<String>,
    pub(crate) output: Option<String>,
    /// Without this, standard error goes where standard output goes.
    pub(crate) error: Option<String>,
    pub(crate) append: bool,
}

impl Streams {
    pub(super) fn read(given: &Component, is_command: bool, is_array: bool) -> Result<Self, Mistake> {
        let file = |name: &str| {
            if name.eq_ignore_ascii_case("none") { "/dev/null".into() } else { text::readable(name) }
        };
        let [input, output, error] = ["input", "output", "error"]
            .map(|option| given.text(option).filter(|name| !name.is_empty()).map(file));
        let usual = if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        // sbatch looks only at the first letter.
        let append = given.value("open-mode", |mode| match mode.chars().next() {
            Some('a' | 'A') => Ok(true),
            Some('t' | 'T') => Ok(false),
            _ => Err("write append or truncate"),
        })?;
        Ok(Self {
            input,
            output: output.or((!is_command).then(|| usual.into())),
            error,
            append: append == Some(true),
        })
    }

    /// The files of standard input, output and error for the job at this position.
    pub(crate) fn named(&self, series: &Series, position: usize) -> [Option<String>; 3] {
        let variables = series.variables(position);
        let variable =
            |name: &str| variables.iter().find(|(known, _)| known == name).map(|(_, value)| value.clone());
        [&self.input, &self.output, &self.error]
            .map(|pattern| pattern.as_ref().map(|pattern| expand(pattern, 0, &variable)))
    }

    /// The same, as paths from the submit folder. `chdir` is the working folder, if that is another.
    pub(super) fn within(
        &self,
        series: &Series,
        position: usize,
        chdir: Option<&str>,
    ) -> [Option<String>; 3] {
        let within = |name: String| Path::new(chdir.unwrap_or_default()).join(name).display().to_string();
        self.named(series, position).map(|name| name.map(within))
    }

    /// Where standard output and standard error are written once they have come back.
    pub(crate) fn deliveries(&self, series: &Series, position: usize, chdir: Option<&str>) -> Vec<Delivery> {
        let [_, output, error] = self.within(series, position, chdir);
        let error = error.or(output.clone());
        let place = |name: &Option<String>| name.as_ref().map(|name| Path::new(".").join(name));
        let is_shared = place(&error) == place(&output);
        let streams =
            [(Origin::Stdout, output, self.append), (Origin::Stderr, error, self.append || is_shared)];
        let delivery = |(from, to, append): (_, Option<String>, _)| {
            Some(Delivery { from, to: to.filter(|to| to != "/dev/null")?, append, overwrite: true })
        };
        streams.into_iter().filter_map(delivery).collect()
    }
}
