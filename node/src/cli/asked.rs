//! The flags that describe a job, and how they override a job file.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use intertie_api_types::component::{Component, Model};
use intertie_api_types::jobs::NewJob;
use intertie_jobfile::Described;
use intertie_protocol::{Amount, Credits, Size, Span};
use intertie_slurm_syntax::constraint;
use intertie_slurm_syntax::options::Given;

use super::sbatch_flags::SbatchFlags;

#[derive(clap::Args)]
pub(super) struct Asked {
    /// CPUs in all [default: one a node]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) cpus: Option<u64>,
    /// Memory in all, such as 4G [default: in proportion to the CPUs]
    #[arg(long, value_name = "SIZE")]
    pub(super) memory: Option<Size>,
    /// Book so much of the host's disk for a portable job's files, besides its inputs [default: up to a quarter of the disk, unbooked]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Size>,
    /// GPUs in all
    #[arg(long, short = 'G', value_name = "N")]
    pub(super) gpus: Option<u64>,
    /// One of a job's unlike parts, such as nodes=2,cpus=16,memory=64G, or with --split cpus=8,at=south; may be repeated
    #[arg(long, value_name = "AMOUNTS", value_parser = part, conflicts_with_all = ["cpus", "nodes", "memory", "mem", "gpus"])]
    pub(super) part: Vec<Component>,
    /// What the job has of a machine [default: spaceshare]
    #[arg(long, ignore_case = true)]
    pub(super) model: Option<Model>,
    /// Attributes that the pool must have, such as nvme or (a|b)&c
    #[arg(long, short = 'C', value_name = "ATTRIBUTES", value_parser = |text: &str| constraint::read(text).map(|_| text.to_owned()))]
    pub(super) constraint: Option<String>,
    /// Run only where the start is guaranteed: beside Slurm, by a reservation
    #[arg(long)]
    firm: bool,
    /// The time limit, such as 90s, 1h30m or 01:30:00 [default: the site's `default_time`]
    #[arg(long, short, value_name = "DURATION")]
    pub(super) time: Option<Span>,
    /// The VO or group that the job belongs to, such as atlas/production [default: your token's, or this site's own]
    #[arg(long, value_name = "GROUP")]
    vo: Option<String>,
    /// Run only at this site
    #[arg(long, value_name = "SITE")]
    pub(super) at: Option<String>,
    /// Let it take several sites, all starting together; the command runs once for each part
    #[arg(long)]
    pub(super) split: bool,
    /// How much data each part exchanges with the others in all, such as 20G
    #[arg(long, value_name = "SIZE", requires = "split")]
    exchange: Option<Size>,
    /// Run it in this reservation
    #[arg(long, value_name = "ID")]
    reservation: Option<super::client::Id>,
    /// Let partners pass the job on to their partners, where the agreements allow it
    #[arg(long)]
    transit: bool,
    /// The most credits that the job may cost if it uses all its time
    #[arg(long, value_name = "CREDITS")]
    max_price: Option<Credits>,
    /// Start the job again if it is lost or evicted, and so let it use opportunistic pools; it never runs in two places at once
    #[arg(long)]
    rerun: bool,
    /// Let it run at any site. It takes the submit folder along, and new and changed files come back
    #[arg(long)]
    pub(super) portable: bool,
    /// Run it at this site, as you and in this folder, as sbatch would [default for a script that declares nothing]
    #[arg(long)]
    pub(super) home: bool,
    /// Send a portable script although it seems to need what a partner lacks
    #[arg(long)]
    pub(super) unchecked: bool,
    /// A file or folder that goes into the job's working folder; may be repeated
    #[arg(long, value_name = "PATH")]
    pub(super) input: Vec<PathBuf>,
    /// A virtual environment, a conda environment or a data set that the job sees read-only at the same path; may be repeated
    #[arg(long, value_name = "FOLDER")]
    pub(super) with: Vec<PathBuf>,
    /// Run in this container image: REGISTRY/NAME:TAG, oci:FOLDER:TAG or docker-archive:FILE
    #[arg(long, value_name = "REF")]
    pub(super) image: Option<String>,
    /// Run the command by itself, and not as the arguments of the image's entry point
    #[arg(long, requires = "image")]
    pub(super) no_entrypoint: bool,
    /// Let a portable job connect to public addresses; it then runs only at sites that allow its VO that
    #[arg(long)]
    internet: bool,
    /// A file, a folder or a pattern such as '*.csv' that comes back; may be repeated [default: all that is new or changed]
    #[arg(long, value_name = "PATH", value_parser = output)]
    pub(super) output: Vec<String>,
    /// Make an array with a task for each line of this file. The line replaces a word {} of the command, or follows its last
    #[arg(long, value_name = "FILE", conflicts_with_all = ["array", "home"])]
    pub(super) each_line: Option<PathBuf>,
    /// Run at most so many of an array's tasks at once, as --array's %N does
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) at_once: Option<u32>,
    /// Start only after this job or array has succeeded; may be repeated
    #[arg(long, value_name = "ID", value_parser = ids)]
    pub(super) after: Vec<String>,
    /// The same, and its results are added to this job's inputs; may be repeated
    #[arg(long, value_name = "ID", value_parser = ids)]
    pub(super) input_from: Vec<String>,
    /// Set a variable for the job, or with NAME alone pass on yours; may be repeated
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    pub(super) env: Vec<(OsString, OsString)>,
    /// Run this line with `sh` at home, in the submit folder, once the job or the whole array is over
    #[arg(long, value_name = "COMMAND")]
    pub(super) on_end: Option<String>,
    /// Have the home site send a mail to this address then
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    pub(super) mail: Option<String>,
    /// A label for listings
    #[arg(long, short = 'J', visible_alias = "job-name")]
    pub(super) name: Option<String>,
    /// Makes a retry safe: the same key gives the same job, never a second one
    #[arg(long)]
    pub(super) key: Option<String>,
    #[command(flatten)]
    pub(super) sbatch: SbatchFlags,
}

fn variable(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let mut halves =
        text.as_bytes().splitn(2, |byte| *byte == b'=').map(|half| OsStr::from_bytes(half).to_owned());
    let name = halves.next().unwrap_or_default();
    let value = halves.next().or_else(|| std::env::var_os(&name));
    Ok((name, value.ok_or("it is not set here; write NAME=VALUE")?))
}

/// Takes one id, or the lines that `submit` has printed for an array.
fn ids(text: &str) -> Result<String, &'static str> {
    let is_id = |word: &str| word.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'_');
    let is_plain = !text.trim().is_empty() && text.split_whitespace().all(is_id);
    is_plain.then(|| text.into()).ok_or("give the id of a job or an array, as `submit` has printed it")
}

fn address(text: &str) -> Result<String, &'static str> {
    let is_plain = |one: char| one.is_ascii_alphanumeric() || "@.+-_=".contains(one);
    let text = Some(text.trim()).filter(|text| {
        (1..=254).contains(&text.len()) && !text.starts_with('-') && text.chars().all(is_plain)
    });
    text.map(Into::into).ok_or("give one plain address, such as ada@example.org")
}

fn output(text: &str) -> Result<String, &'static str> {
    if ["%j", "%x", "%A", "%a"].iter().any(|pattern| text.contains(pattern)) {
        return Err("here --output names a result that comes back; the file for what the job prints is -o");
    }
    Ok(text.into())
}

pub(super) fn seconds(span: Span) -> u64 {
    span.0.div_ceil(1000)
}

fn slurm_time(time: Span) -> String {
    format!("{}:{:02}", seconds(time) / 60, seconds(time) % 60)
}

pub(super) fn part(text: &str) -> Result<Component> {
    let (mut part, mut amounts) = (Component::default(), vec![]);
    for item in text.split(',') {
        match item.split_once('=').map(|(key, value)| (key.trim().to_ascii_lowercase(), value.trim())) {
            Some((key, value)) if key == "nodes" => {
                part.nodes = Some(value.parse::<std::num::NonZeroU32>()?.get())
            }
            Some((key, value)) if key == "at" => part.at = Some(value.into()),
            Some((key, value)) if key == "model" => {
                part.model = Some(clap::ValueEnum::from_str(value, true).map_err(anyhow::Error::msg)?)
            }
            _ => amounts.push(item),
        }
    }
    let amount = if amounts.is_empty() {
        Amount::UNLIMITED
    } else {
        Amount::parse(&amounts.join(","), Amount::UNLIMITED)?
    };
    [part.cpus, part.memory_bytes, part.gpus] =
        [amount.cpus, amount.memory, amount.gpus].map(|named| Some(named).filter(|named| *named < u64::MAX));
    ensure!(part.cpus != Some(0), "a part needs at least one CPU");
    Ok(part)
}

impl Asked {
    /// Whether the flags make a script portable. `site` is the job's home, if that is known.
    pub(super) fn declares_portable(&self, site: Option<&str>) -> bool {
        let is_home = |at: &String| {
            site.is_some_and(|site| site.eq_ignore_ascii_case(at.split('@').next().unwrap_or(at).trim()))
        };
        let names_files = !self.input.is_empty()
            || !self.output.is_empty()
            || !self.with.is_empty()
            || self.image.is_some()
            || !self.input_from.is_empty()
            || self.each_line.is_some();
        self.portable
            || names_files
            || self.transit
            || self.split
            || self.at.as_ref().is_some_and(|at| !is_home(at))
    }

    /// The flags that are read together with a script's directives.
    pub(super) fn options(&self) -> Vec<Given> {
        let name = self.name.iter().map(|name| Given { name: "job-name".into(), value: name.clone() });
        // A time on the command line replaces the script's, even one that could not be honoured.
        let time = self.time.map(|time| Given { name: "time".into(), value: slurm_time(time) });
        self.sbatch.0.iter().cloned().chain(name).chain(time).collect()
    }

    pub(super) fn apply(&self, mut job: Described) -> Result<Described> {
        if !self.part.is_empty() {
            job.has_tasks |= self.part.len() > 1 && !self.split;
            job.parts = self.part.clone();
        }
        // A script's reader has taken sbatch's options into account, and that of JSDL has not.
        let nodes = self.sbatch.get("nodes");
        let node_memory =
            self.sbatch.get("mem").filter(|_| !job.is_script).map(str::parse::<Size>).transpose()?;
        let is_sized = [self.cpus, self.gpus].iter().any(Option::is_some)
            || nodes.is_some()
            || self.memory.or(node_memory).is_some();
        ensure!(
            !is_sized || job.parts.len() == 1,
            "the job has several parts; give each its size with --part"
        );
        let part = &mut job.parts[0];
        let is_fixed =
            job.has_tasks && !job.is_script && self.cpus.is_some_and(|cpus| cpus < part.all_cpus());
        ensure!(
            !is_fixed,
            "the file's processes need {} CPUs; change <NumberOfProcesses> instead",
            part.all_cpus()
        );
        if let Some(nodes) = nodes.filter(|_| !job.is_script) {
            (part.nodes, part.most_nodes) =
                (Some(nodes.parse().context("--nodes of a JSDL job is one number")?), None);
        }
        if let Some(Size(bytes)) = node_memory {
            (part.memory_bytes, part.node_memory_bytes) = (None, Some(bytes));
        }
        if let Some(cpus) = self.cpus {
            let (is_one_task, nodes) =
                (part.cpus.is_some() && part.cpus == part.cpus_per_task, part.least_nodes());
            let keep = |each: u64| {
                if is_one_task && nodes == 1 {
                    cpus
                } else if cpus.is_multiple_of(each) {
                    each
                } else {
                    1
                }
            };
            (part.cpus, part.cpus_per_task, part.node_cpus) =
                (Some(cpus), part.cpus_per_task.map(keep), None);
            job.env.remove("SLURM_NTASKS_PER_NODE");
        }
        if let Some(Size(bytes)) = self.memory {
            (part.memory_bytes, part.node_memory_bytes, part.cpu_memory_bytes, part.all_memory) =
                (Some(bytes), None, None, false);
            job.env.remove("SLURM_MEM_PER_CPU");
        }
        if self.gpus.is_some() {
            (part.gpus, part.node_gpus) = (self.gpus, None);
        }
        job.parts.iter_mut().for_each(|part| part.model = self.model.or(part.model));
        let on_node = |part: &Component| {
            (part.all_cpus().div_ceil(part.least_nodes().into()), part.model == Some(Model::Physical))
        };
        if !self.split && job.parts.iter().any(|part| on_node(part) != on_node(&job.parts[0])) {
            job.warnings.push(
                "the parts differ, and each of the job's nodes is booked for \
                     the largest; --split books each as it is"
                    .into(),
            );
        }
        let typed =
            self.constraint.as_deref().map(constraint::read).transpose().map_err(anyhow::Error::msg)?;
        job.constraint = constraint::both(typed.as_ref().unwrap_or(&job.constraint), &job.hardware);
        job.outputs.extend(self.output.iter().cloned());
        Ok(Described {
            time: self.time.or(job.time),
            name: self.name.clone().or(job.name),
            rerun: self.rerun || job.rerun,
            ..job
        })
    }

    /// For a job to which these flags have been applied. `rest` has what they do not decide.
    pub(super) fn request(&self, job: Described, rest: NewJob) -> NewJob {
        NewJob {
            command: job.command,
            env: job.env,
            name: job.name,
            vo: self.vo.clone(),
            parts: job.parts,
            slurm_variables: job.has_tasks,
            constraint: job.constraint,
            cpu_mhz: job.speeds,
            firm: self.firm,
            disk_bytes: self.disk.map(|size| size.0),
            time_s: job.time.map(seconds),
            split: self.split,
            exchange_bytes: self.exchange.map(|size| size.0),
            reservation: self.reservation.as_ref().map(|id| id.0.clone()),
            at: self.at.clone(),
            transit: self.transit,
            internet: self.internet,
            max_price: self.max_price.map(|price| price.0 as u64),
            rerun: job.rerun,
            outputs: job.outputs,
            deliveries: job.deliveries,
            ..rest
        }
    }
}
