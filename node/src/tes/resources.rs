//! What a task's `resources` ask of each of its jobs.

use intertie_api_types::jobs::NewJob;
use intertie_protocol::Span;

use super::document::Task;
use crate::screen::clipped;

/// The keys of `backend_parameters`.
pub(crate) const PARAMETERS: [&str; 5] = ["time", "gpus", "vo", "internet", "transit"];

/// Takes the unsupported keys out of a task and notes them in its log, as the standard asks.
pub(crate) fn sift_parameters(task: &mut Task) -> Result<(), String> {
    let Some(resources) = &mut task.resources else { return Ok(()) };
    let mut unknown = Vec::new();
    if let Some(parameters) = &mut resources.backend_parameters {
        parameters.retain(|key, value| {
            let is_known = PARAMETERS.iter().any(|known| known.eq_ignore_ascii_case(key.trim()));
            unknown.extend((!is_known && unknown.len() < 20).then(|| format!("{:?}", clipped(key))));
            is_known && value.is_some()
        });
    }
    if !unknown.is_empty() {
        let why = format!(
            "these `backend_parameters` are not supported: {}; the site knows {}",
            unknown.join(", "),
            PARAMETERS.join(", ")
        );
        if resources.backend_parameters_strict == Some(true) {
            return Err(why);
        }
        task.note(format!("warning: {why}"));
    }
    Ok(())
}

/// Zero stands for none.
fn bytes(field: &str, gigabytes: Option<f64>) -> Result<Option<u64>, String> {
    match gigabytes.unwrap_or(0.0) {
        0.0 => Ok(None),
        count @ 0.0..=1e6 => Ok(Some(((count * 1024.0).ceil() as u64) << 20)),
        _ => Err(format!("`{field}` is between 0 and 1000000")),
    }
}

/// A job that has only those resources so far.
pub(crate) fn job_with(task: &Task) -> Result<NewJob, String> {
    let resources = task.resources.clone().unwrap_or_default();
    let mut zones = resources.zones.into_iter().flatten();
    let mut job = NewJob {
        cpus: resources.cpu_cores.filter(|count| *count > 0).map(Into::into),
        memory_bytes: bytes("ram_gb", resources.ram_gb)?,
        disk_bytes: bytes("disk_gb", resources.disk_gb)?,
        rerun: resources.preemptible == Some(true),
        at: zones.next(),
        ..NewJob::default()
    };
    if zones.next().is_some() {
        return Err(
            "several `zones` are not supported; name one site, or none to run wherever the task fits".into(),
        );
    }
    for (key, value) in resources.backend_parameters.into_iter().flatten() {
        let (key, value) = (key.trim().to_ascii_lowercase(), value.unwrap_or_default());
        let wrong = |why: &dyn std::fmt::Display| {
            format!("`backend_parameters`: {key} is {:?}: {why}", clipped(&value))
        };
        let flag = || value.trim().to_ascii_lowercase().parse().map_err(|_| wrong(&"write true or false"));
        match key.as_str() {
            "time" => {
                job.time_s = Some(value.trim().parse::<Span>().map_err(|why| wrong(&why))?.0.div_ceil(1000))
            }
            "gpus" => job.gpus = Some(value.trim().parse().map_err(|_| wrong(&"write a number"))?),
            "vo" => job.vo = Some(value.trim().into()),
            "internet" => job.internet = flag()?,
            "transit" => job.transit = flag()?,
            _ => return Err(wrong(&"the key is not supported")),
        }
    }
    Ok(job)
}
