//! `--parse-only`: what a job file asks for.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use intertie_api_types::component::{Component, Model};
use intertie_jobfile::{Described, Way};
use intertie_protocol::{Name, Size, Span};
use serde::Serialize;

use super::{Jobs, warn};
use crate::screen::{Screen, or_dash, table};

const LARGEST_LISTING: usize = 256 << 20;

/// What `--parse-only` shows of a job.
#[derive(Serialize)]
struct Parsed {
    name: Option<String>,
    cpus: Option<u64>,
    nodes: Option<u64>,
    memory_bytes: Option<u64>,
    gpus: Option<u64>,
    time_s: Option<u64>,
    model: Model,
    parts: usize,
    constraint: Vec<Vec<Name>>,
    command: Vec<String>,
    /// Whether it may leave its home site.
    portable: bool,
    /// Whether some of the warnings would keep it from being submitted.
    refused: bool,
    warnings: Vec<Arc<str>>,
}

impl Parsed {
    fn of(job: Described, way: Way) -> Self {
        let any = |has: fn(&Component) -> bool| job.parts.iter().any(has);
        let sum =
            |of: fn(&Component) -> Option<u64>| job.parts.iter().filter_map(of).reduce(u64::saturating_add);
        Self {
            cpus: sum(|part| Some(part.all_cpus())).filter(|_| any(|part| part.cpus.is_some())),
            nodes: sum(|part| Some(part.least_nodes().into()))
                .filter(|_| any(|part| part.nodes.is_some()) || job.parts.len() > 1),
            memory_bytes: sum(Component::total_memory).filter(|_| !any(|part| part.total_memory().is_none())),
            gpus: sum(Component::total_gpus),
            time_s: job.time.map(crate::cli::asked::seconds),
            model: job.parts.iter().find_map(|part| part.model).unwrap_or(Model::Spaceshare),
            parts: job.parts.len(),
            portable: way == Way::Portable,
            refused: !job.refusals.is_empty(),
            warnings: [job.refusals, job.warnings].concat(),
            name: job.name,
            constraint: job.constraint,
            command: job.command,
        }
    }
}

impl Jobs {
    /// No daemon is asked, so a home-bound script is judged as it would be at a site without Slurm.
    pub(in crate::cli) fn show(&self, screen: Screen) -> Result<()> {
        let (mut bytes, way) = (0, self.way(None));
        let parse = |job: Result<Described>| {
            let job = Parsed::of(job?, way);
            let words = job.command.iter().chain(&job.name).map(|word| word.len() + 32);
            bytes += words.chain(job.warnings.iter().map(|warning| warning.len())).sum::<usize>()
                + job.constraint.concat().len() * 64;
            ensure!(
                bytes <= LARGEST_LISTING,
                "the jobs come to more than 256M; show a smaller array or sweep"
            );
            Ok(job)
        };
        let jobs = self.all(way).map(parse).collect::<Result<Vec<_>>>()?;
        screen.show(&jobs, |jobs| {
            warn(jobs.iter().flat_map(|job| &job.warnings), &mut BTreeSet::new());
            let size = |job: &Parsed| {
                let (memory, time) = (job.memory_bytes.map(Size), job.time_s.map(Span::seconds));
                let verdict = if job.refused { "refused" } else { "ready" }.into();
                vec![
                    or_dash(job.cpus),
                    or_dash(job.nodes),
                    or_dash(memory),
                    or_dash(job.gpus),
                    or_dash(time),
                    verdict,
                ]
            };
            let row = |alike: &[Parsed]| {
                [vec![alike.len().to_string(), or_dash(alike[0].name.as_ref())], size(&alike[0])].concat()
            };
            table(
                &["jobs", "name", "cpus", "nodes", "memory", "gpus", "time", ""],
                jobs.chunk_by(|one, other| size(one) == size(other)).map(row),
            )
        })
    }
}
