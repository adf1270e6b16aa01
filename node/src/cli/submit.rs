//! `intertie submit` and `intertie run`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use intertie_protocol::{Hash, Name, Size, Span};
use serde::Serialize;

use super::asked::{Asked, plain_command};
use super::bundle::Inputs;
use super::client::Client;
use super::delivery::fetch;
use super::follow::{attend, copy_further_parts};
use super::screen::{Relay, Screen, or_dash, short, table, tell};
use crate::api::part::{Model, Part};
use crate::api::types::{JobView, MOST_IN_BATCH, NewJob, Status, Submitted, Uploaded};
use crate::jobfile::options::Given;
use crate::jobfile::{Circumstances, Described, Input, JobFile, Way};

const LARGEST_LISTING: usize = 256 << 20;

#[derive(clap::Args)]
pub(super) struct Submit {
    #[command(flatten)]
    asked: Asked,
    /// Run a script once for each of these indices, such as 1-100 or 0-15:4
    #[arg(long, value_name = "INDICES", requires = "file", value_parser = indices)]
    array: Option<String>,
    /// Show what the job file asks for, and submit nothing; needs no daemon
    #[arg(long, requires = "file")]
    pub(super) parse_only: bool,
    /// An sbatch script or a JSDL document; the flags override it
    file: Option<PathBuf>,
    /// The program and its arguments, which no shell reads; after a script, its arguments
    #[arg(last = true, required_unless_present = "file")]
    command: Vec<String>,
}

fn indices(text: &str) -> Result<String, String> {
    crate::jobfile::indices::read(text.split('%').next().unwrap_or(text)).map(|_| text.into())
}

/// The jobs that one command line stands for.
pub(super) struct Jobs {
    asked: Asked,
    key: String,
    file: Option<JobFile>,
    words: Vec<String>,
}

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
    /// Whether some of the warnings would keep it from being submitted.
    refused: bool,
    warnings: Vec<Arc<str>>,
}

impl Submit {
    pub(super) fn read(self) -> Result<Jobs> {
        let key = self.asked.key.clone().unwrap_or_else(|| hex::encode(crate::folder::random::<16>()));
        let [a, b, c, ..] = Hash::of(key.as_bytes()).0;
        let number = u32::from_be_bytes([1, a, b, c]);
        let nodes = self.asked.nodes.map(|nodes| nodes.to_string());
        let options = [("nodes", nodes), ("array", self.array), ("job-name", self.asked.name.clone())];
        let options =
            options.into_iter().filter_map(|(name, value)| Some(Given { name: name.into(), value: value? }));
        let given = Circumstances {
            options: options.collect(),
            variables: std::env::vars_os().collect(),
            gpus: self.asked.gpus,
            number,
        };
        let file = self.file.map(|path| JobFile::read(&path, given)).transpose()?;
        ensure!(
            self.command.is_empty() || file.as_ref().is_none_or(JobFile::is_script),
            "a JSDL job takes its arguments from its file"
        );
        Ok(Jobs { asked: self.asked, key, file, words: self.command })
    }
}

impl Parsed {
    fn of(job: Described) -> Self {
        let any = |has: fn(&Part) -> bool| job.parts.iter().any(has);
        let sum = |of: fn(&Part) -> Option<u64>| job.parts.iter().filter_map(of).reduce(u64::saturating_add);
        Self {
            cpus: sum(|part| Some(part.all_cpus())).filter(|_| any(|part| part.cpus.is_some())),
            nodes: sum(|part| Some(part.least_nodes().into()))
                .filter(|_| any(|part| part.nodes.is_some()) || job.parts.len() > 1),
            memory_bytes: sum(Part::total_memory).filter(|_| !any(|part| part.total_memory().is_none())),
            gpus: sum(Part::total_gpus),
            time_s: job.time.map(super::asked::seconds),
            model: job.parts.iter().find_map(|part| part.model).unwrap_or(Model::Spaceshare),
            parts: job.parts.len(),
            refused: !job.refusals.is_empty(),
            warnings: [job.refusals, job.warnings].concat(),
            name: job.name,
            constraint: job.constraint,
            command: job.command,
        }
    }
}

/// Each once, and not without end.
fn warn<'a>(warnings: impl Iterator<Item = &'a Arc<str>>, told: &mut BTreeSet<Arc<str>>) {
    warnings
        .filter(|warning| told.len() < 100 && told.insert(Arc::clone(warning)))
        .for_each(|warning| tell(&format!("warning: {warning}")));
}

impl Jobs {
    fn all(&self) -> impl Iterator<Item = Result<Described>> {
        (0..self.file.as_ref().map_or(1, JobFile::count)).map(|index| {
            let mut job = self
                .file
                .as_ref()
                .map_or(Ok(plain_command(vec![])), |file| file.job(index, Way::Portable))?;
            job.command.extend(self.words.iter().cloned());
            self.asked.apply(job)
        })
    }

    pub(super) fn show(&self, screen: Screen) -> Result<()> {
        let mut bytes = 0;
        let parse = |job: Result<Described>| {
            let job = Parsed::of(job?);
            let words = job.command.iter().chain(&job.name).map(|word| word.len() + 32);
            bytes += words.chain(job.warnings.iter().map(|warning| warning.len())).sum::<usize>()
                + job.constraint.concat().len() * 64;
            ensure!(
                bytes <= LARGEST_LISTING,
                "the jobs come to more than 256M; show a smaller array or sweep"
            );
            Ok(job)
        };
        let jobs = self.all().map(parse).collect::<Result<Vec<_>>>()?;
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

    /// Looks at every job before any is submitted.
    fn check(&self) -> Result<usize> {
        let (mut told, mut found) = (BTreeSet::new(), BTreeSet::new());
        self.all().try_fold(0, |count, job| {
            let job = job?;
            warn(job.warnings.iter(), &mut told);
            ensure!(job.refusals.is_empty(), "{}", job.refusals.join("\n"));
            for input in job.inputs {
                if let Input::File { source, .. } = input
                    && !found.contains(&source)
                {
                    source
                        .metadata()
                        .with_context(|| format!("cannot read the input {}", source.display()))?;
                    found.insert(source);
                }
            }
            Ok(count + 1)
        })
    }

    /// Each with its inputs uploaded.
    fn requests(&self, client: &Client) -> impl Iterator<Item = Result<NewJob>> {
        let mut uploaded = BTreeMap::new();
        self.all().enumerate().map(move |(index, job)| {
            let mut job = job?;
            let staged = std::mem::take(&mut job.inputs);
            let inputs = match uploaded.get(&staged) {
                _ if staged.is_empty() && self.asked.input.is_empty() => None,
                Some(hash) => Some(String::clone(hash)),
                None => {
                    let hash =
                        upload(client, Inputs::gather(&self.asked.input, &staged, &client.folder.keys())?)?;
                    Some(uploaded.entry(staged).or_insert(hash).clone())
                }
            };
            let key = if index == 0 { self.key.clone() } else { format!("{}/{index}", self.key) };
            Ok(NewJob { key: Some(key), inputs, ..self.asked.request(job) })
        })
    }

    pub(super) fn submit(&self, client: &Client, screen: Screen) -> Result<()> {
        let (count, mut requests) = (self.check()?, self.requests(client));
        let first: JobView =
            client.submit("jobs", &requests.next().context("the file describes no job")??)?;
        let mut ids = vec![first.id.clone()];
        while ids.len() < count {
            let next = || {
                let (mut batch, mut bytes) = (Vec::new(), 0);
                while batch.len() < MOST_IN_BATCH
                    && bytes < 1 << 20
                    && let Some(request) = requests.next().transpose()?
                {
                    bytes += serde_json::to_vec(&request)?.len();
                    batch.push(request);
                }
                let done: Submitted = client.submit("job-batches", &batch)?;
                ids.extend(done.ids);
                done.error.map_or(Ok(()), |problem| Err(anyhow::Error::from(problem)))
            };
            let (went, key) = ({ next }(), &self.key);
            went.with_context(|| {
                format!(
                    "only {} of {count} jobs were submitted; to go on, repeat the command with --key {key:?}",
                    ids.len()
                )
            })?;
        }
        #[derive(Serialize)]
        struct All {
            #[serde(flatten)]
            first: JobView,
            ids: Vec<String>,
        }
        screen.show(&All { first, ids }, |all| {
            all.ids.iter().map(|id| short(id)).collect::<Vec<_>>().join("\n")
        })
    }

    pub(super) fn run(&self, client: &Client, screen: Screen) -> Result<ExitCode> {
        let count = self.check()?;
        ensure!(count == 1, "this makes {count} jobs, and `run` follows one; use `intertie submit`");
        if client.has_token() {
            // A token that cannot follow the job must not leave one behind. This asks for the page after the last.
            client.open(&["jobs"], &[("after", "ff".repeat(40))])?;
        }
        let request = self.requests(client).next().context("the file describes no job")??;
        // What is written here is what was asked for, whatever the site says.
        let job = JobView {
            outputs: request.outputs.clone(),
            ..attend(client, screen, || client.submit("jobs", &request))?
        };
        match screen.json {
            true => copy_further_parts(client, &job, &mut Relay::new(std::io::stderr()))?,
            false => copy_further_parts(client, &job, &mut Relay::new(std::io::stdout()))?,
        }
        if !job.outputs.is_empty() || !request.deliveries.is_empty() {
            fetch(client, &job, &request.deliveries, Path::new("."))?;
        }
        if let Some(reason) = &job.reason {
            tell(&format!("job {} {}: {reason}", short(&job.id), job.state));
        }
        screen.show(&job, |_| String::new())?;
        Ok(exit_status(&job).into())
    }
}

fn upload(client: &Client, inputs: Inputs) -> Result<String> {
    let limit = client.get::<Status>(&["status"], &[])?.input_limit_bytes;
    ensure!(
        inputs.bytes() <= limit,
        "the inputs are {}, and the site's `input_limit` is {}",
        Size(inputs.bytes()),
        Size(limit)
    );
    let (reader, writer) = std::io::pipe()?;
    let packing = std::thread::spawn(move || inputs.pack(writer));
    let uploaded: Uploaded = client.upload(&["inputs"], reqwest::blocking::Body::new(reader))?;
    packing.join().expect("packing does not panic")?;
    Ok(uploaded.inputs)
}

/// The job's own, or what a shell or `timeout` would give.
fn exit_status(job: &JobView) -> u8 {
    match (job.exit_code, job.ending.as_deref()) {
        (Some(0), _) if job.state != "done" => 1,
        (Some(code), _) => code,
        _ if job.state == "cancelled" => 130,
        (None, Some("timed-out")) => 124,
        (None, Some("out-of-memory")) => 137,
        _ => 1,
    }
}
