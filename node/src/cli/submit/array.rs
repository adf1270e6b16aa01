//! What `submit` does only for an array.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use intertie_api_types::jobs::{NewArray, Uploaded};
use intertie_jobfile::{Script, Way};
use intertie_slurm_syntax::series::Series;

use super::Jobs;
use crate::cli::client::Client;

/// Reads the file of `--each-line`, or for `-` standard input.
pub(super) fn read_lines(path: &Path) -> Result<Vec<String>> {
    let lines = match path.to_str() {
        Some("-") => intertie_jobfile::read_lines(std::io::stdin()),
        _ => File::open(path).map_err(Into::into).and_then(intertie_jobfile::read_lines),
    };
    lines.with_context(|| format!("cannot make tasks of {}", path.display()))
}

/// The files that the tasks print to, as far as they may be there already. A name that holds the job's number is new.
pub(super) fn logs_in_the_way(script: &Script) -> Vec<String> {
    let logs = |series: &Series, position: usize| -> Vec<_> {
        script
            .streams
            .logs(series, position, script.chdir.as_deref())
            .into_iter()
            .map(|log| log.path)
            .collect()
    };
    let (own, other) = (&script.series, Series { first: script.series.first + 1, ..script.series.clone() });
    let is_numbered = logs(own, 0).iter().zip(logs(&other, 0)).all(|(one, other)| *one != other);
    let count = if is_numbered || logs(own, 0) == logs(own, 1) { 1 } else { own.count() as usize };
    (0..count).flat_map(|position| logs(own, position)).collect()
}

impl Jobs {
    /// Uploads the lines, if there are any.
    pub(super) fn new_array(&self, script: &Script, way: Way, client: &Client) -> Result<NewArray> {
        let upload = || client.upload::<Uploaded>(&["inputs"], &[], self.lines.join("\n").into());
        let streams = Some(&script.streams).filter(|_| way == Way::Portable);
        Ok(NewArray {
            indices: script.series.indices.as_ref().map(ToString::to_string).unwrap_or_default(),
            at_once: self.asked.at_once.or(script.at_once),
            lines: (!self.lines.is_empty()).then(upload).transpose()?.map(|uploaded| uploaded.inputs),
            stdout: streams.and_then(|streams| streams.output.clone()),
            stderr: streams.and_then(|streams| streams.error.clone()),
            append: script.streams.append,
            chdir: script.chdir.clone(),
            job_name: Some(script.series.name.clone()),
            job_user: Some(script.series.user.clone()),
        })
    }
}
