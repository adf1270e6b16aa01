//! `intertie submit` and `intertie run`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use intertie_protocol::{Credits, Size, Span};

use super::bundle::Inputs;
use super::client::Client;
use super::follow::attend;
use super::job::fetch;
use super::screen::{Screen, short, tell};
use crate::api::types::{JobView, NewJob, Status, Uploaded};

#[derive(clap::Args)]
pub(super) struct Submit {
    #[command(flatten)]
    asked: Asked,
    /// The program and its arguments; no shell reads them
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(clap::Args)]
pub(super) struct Asked {
    /// CPUs in all [default: one a node]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    cpus: Option<u64>,
    /// Nodes to spread the CPUs, memory and GPUs over evenly [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,
    /// Memory in all, such as 4G [default: in proportion to the CPUs]
    #[arg(long, value_name = "SIZE", visible_alias = "mem")]
    memory: Option<Size>,
    /// GPUs in all
    #[arg(long, value_name = "N")]
    gpus: Option<u64>,
    /// The time limit, such as 90s, 1h30m or 01:30:00 [default: the site's `default_time`]
    #[arg(long, value_name = "DURATION")]
    time: Option<Span>,
    /// The VO or group that the job belongs to, such as atlas/production [default: your token's, or this site's own]
    #[arg(long, value_name = "GROUP")]
    vo: Option<String>,
    /// Run only at this site
    #[arg(long, value_name = "SITE")]
    at: Option<String>,
    /// Let partners pass the job on to their partners, where the agreements allow it
    #[arg(long)]
    transit: bool,
    /// The most credits that the job may cost if it uses all its time
    #[arg(long, value_name = "CREDITS")]
    max_price: Option<Credits>,
    /// Start the job again if it is lost; it never runs in two places at once
    #[arg(long)]
    rerun: bool,
    /// A file or folder that goes into the job's working folder; may be repeated
    #[arg(long, value_name = "PATH")]
    input: Vec<PathBuf>,
    /// A file or folder in the job's working folder that comes back; may be repeated
    #[arg(long, value_name = "PATH")]
    output: Vec<String>,
    /// Set a variable for the job, or with NAME alone pass on yours; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// A label for listings
    #[arg(long)]
    name: Option<String>,
    /// Makes a retry safe: the same key gives the same job, never a second one
    #[arg(long)]
    key: Option<String>,
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => std::env::var(text)
            .map(|value| (text.into(), value))
            .map_err(|_| "it is not set here; write NAME=VALUE".into()),
    }
}

fn upload(client: &Client, paths: &[PathBuf]) -> Result<String> {
    let inputs = Inputs::gather(paths, &client.folder.keys())?;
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

impl Asked {
    /// For a dry run.
    pub(super) fn described(self, client: &Client, command: Vec<String>) -> Result<NewJob> {
        let inputs = (!self.input.is_empty())
            .then(|| Inputs::gather(&self.input, &client.folder.keys()))
            .transpose()?;
        Ok(NewJob { input_bytes: inputs.map(|inputs| inputs.bytes()), ..self.job(command, None) })
    }

    fn job(self, command: Vec<String>, inputs: Option<String>) -> NewJob {
        NewJob {
            key: Some(self.key.unwrap_or_else(|| hex::encode(crate::folder::random::<16>()))),
            inputs,
            input_bytes: None,
            command,
            env: self.env.into_iter().collect(),
            name: self.name,
            vo: self.vo,
            cpus: self.cpus,
            nodes: self.nodes,
            memory_bytes: self.memory.map(|size| size.0),
            gpus: self.gpus,
            time_s: self.time.map(|time| time.0.div_ceil(1000)),
            at: self.at,
            transit: self.transit,
            max_price: self.max_price.map(|price| price.0 as u64),
            rerun: self.rerun,
            outputs: self.output,
        }
    }
}

impl Submit {
    /// Uploads the inputs, and gives the request that names them.
    fn prepare(self, client: &Client) -> Result<NewJob> {
        let inputs = (!self.asked.input.is_empty()).then(|| upload(client, &self.asked.input)).transpose()?;
        Ok(self.asked.job(self.command, inputs))
    }

    pub(super) fn submit(self, client: &Client, screen: Screen) -> Result<()> {
        screen.show(&client.submit(&self.prepare(client)?)?, |job| short(&job.id))
    }

    pub(super) fn run(self, client: &Client, screen: Screen) -> Result<ExitCode> {
        if client.has_token() {
            // A token that cannot follow the job must not leave one behind. This asks for the page after the last.
            client.open(&["jobs"], &[("after", "ff".repeat(40))])?;
        }
        let request = self.prepare(client)?;
        let job = attend(client, screen, || client.submit(&request))?;
        if !job.outputs.is_empty() {
            fetch(client, &job, Path::new("."))?;
        }
        if let Some(reason) = &job.reason {
            tell(&format!("job {} {}: {reason}", short(&job.id), job.state));
        }
        screen.show(&job, |_| String::new())?;
        Ok(exit_status(&job).into())
    }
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
