//! `intertie submit` and `intertie run`: from a command line and a job file to the jobs that they stand for.

mod array;
mod at_end;
mod before;
mod dependency;
mod home;
mod image;
mod listing;
mod missing;
mod modules;
mod parents;
mod plan;
mod run;
mod sbatch;
mod send;
pub(super) mod trees;
mod with;

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::error::ErrorKind;
use clap::{Args, FromArgMatches};
use intertie_api_types::jobs::Submitting;
use intertie_backend::{Kind, User};
use intertie_jobfile::{Circumstances, Described, JobFile, Script, Way};
use intertie_protocol::Hash;
use intertie_slurm_syntax::indices::MOST_JOBS;
use intertie_slurm_syntax::options::Given;

use super::asked::Asked;
use super::words::Words;
use crate::screen::tell;

/// A job's number has nine digits, and so do those of all the tasks after it.
const NUMBERS: std::ops::Range<u32> = 100_000_000..1_000_000_000 - MOST_JOBS as u32;

#[derive(clap::Args)]
pub(super) struct Submit {
    #[command(flatten)]
    asked: Asked,
    /// With `run`, do not pass standard input on to the job
    #[arg(long)]
    no_stdin: bool,
    /// With `run`, give the command a terminal, at a site that allows it [default command: bash]
    #[arg(long, conflicts_with_all = ["no_stdin", "file", "wrap", "home", "split", "rerun", "array", "each_line"])]
    pty: bool,
    /// Show what the job file asks for, and submit nothing; needs no daemon
    #[arg(long)]
    pub(super) parse_only: bool,
    /// An sbatch script or a JSDL document; the flags override it [default: standard input]
    #[arg(conflicts_with = "wrap")]
    file: Option<PathBuf>,
    /// The program and its arguments, which no shell reads; after a script, its arguments, which need no `--`
    #[arg(last = true, conflicts_with = "wrap")]
    command: Vec<String>,
}

/// The jobs that one command line stands for.
pub(super) struct Jobs {
    asked: Asked,
    key: String,
    file: JobFile,
    origin: Origin,
    /// The command, or the script's arguments.
    words: Vec<String>,
    no_stdin: bool,
    has_terminal: bool,
    /// The lines of `--each-line`.
    lines: Vec<String>,
}

#[derive(Clone, PartialEq, Eq)]
enum Origin {
    Command,
    File(PathBuf),
    Stdin,
    Wrap,
}

fn wrong_usage(kind: ErrorKind, message: &str) -> ! {
    Submit::augment_args(clap::Command::new("intertie submit")).error(kind, message).exit()
}

impl Submit {
    /// Gives the name of the job file too.
    fn source(&self) -> Result<(Origin, PathBuf, Vec<u8>)> {
        const NOTHING: &str = "give a job file, or a command after `--`";
        Ok(match (&self.file, self.asked.sbatch.get("wrap")) {
            (_, Some(line)) => (Origin::Wrap, "wrap".into(), format!("#!/bin/sh\n:\n{line}\n").into()),
            (Some(path), _) if path != Path::new("-") => {
                let read = std::fs::File::open(path).and_then(intertie_jobfile::read_bytes);
                let bytes = read.with_context(|| {
                    format!("cannot read the job file {} (a command goes after `--`)", path.display())
                })?;
                (Origin::File(path.clone()), path.clone(), bytes)
            }
            (None, _) if !self.command.is_empty() || self.asked.image.is_some() => {
                (Origin::Command, PathBuf::new(), vec![])
            }
            (None, _) if std::io::stdin().is_terminal() => {
                wrong_usage(ErrorKind::MissingRequiredArgument, NOTHING)
            }
            _ => {
                match intertie_jobfile::read_bytes(std::io::stdin()).context("cannot read standard input")? {
                    bytes if bytes.is_empty() => wrong_usage(ErrorKind::MissingRequiredArgument, NOTHING),
                    bytes => (Origin::Stdin, "sbatch".into(), bytes),
                }
            }
        })
    }

    /// Reads the command line again, with the flags of the script's `#INTERTIE` lines before its own.
    fn with_lines_of(self, name: &Path, bytes: &[u8], words: &Words) -> Result<Asked> {
        let lines = intertie_jobfile::intertie_lines(bytes).with_context(|| name.display().to_string())?;
        let Some((last, _)) = lines.last() else { return Ok(self.asked) };
        let mistake = |number, error: clap::Error| {
            let words = error.to_string();
            let cause = words.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            anyhow::anyhow!(
                "{}:{number}: {}; #INTERTIE takes the flags of `intertie submit`",
                name.display(),
                cause.replace('\n', " ")
            )
        };
        let mut alone =
            Asked::augment_args(clap::Command::new("#INTERTIE").no_binary_name(true).disable_help_flag(true));
        for (number, line) in &lines {
            match alone.try_get_matches_from_mut(line) {
                Ok(flags) if flags.contains_id("wrap") => {
                    bail!("{}:{number}: --wrap has no place in a script", name.display())
                }
                // What a flag requires may stand on another line.
                Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => {
                    return Err(mistake(number, error));
                }
                _ => {}
            }
        }
        let (head, tail) = words.all.split_at(words.flags_at);
        let from_script = lines.iter().flat_map(|(_, line)| line).map(Into::into);
        let all = head.iter().cloned().chain(from_script).chain(tail.iter().cloned());
        let matches = super::definition().try_get_matches_from(all).map_err(|error| mistake(last, error))?;
        let (mut both, typed) =
            (Self::from_arg_matches(matches.subcommand().context("no command")?.1)?.asked, self.asked);
        if typed.home {
            (both.portable, both.split, both.at) = (typed.portable, typed.split, typed.at);
        } else if typed.portable || typed.split || typed.at.is_some() {
            both.home = false;
        }
        Ok(both)
    }

    pub(super) fn read(mut self, words: &Words) -> Result<Jobs> {
        let has_terminal = self.pty;
        if has_terminal && self.command.is_empty() && self.asked.image.is_none() {
            self.command.push("bash".into());
        }
        if self.asked.home && self.asked.portable {
            wrong_usage(ErrorKind::ArgumentConflict, "a job is either --home or --portable");
        }
        let ((origin, name, bytes), command, no_stdin) =
            (self.source()?, self.command.clone(), self.no_stdin);
        let jobs = Jobs::new(self.with_lines_of(&name, &bytes, words)?, origin, (&name, &bytes), command)?;
        if jobs.is_script() && !words.late_flags.is_empty() {
            let flags = words.late_flags.join(" and ");
            tell(&format!(
                "warning: Intertie has taken {flags} for itself; to give it to the script, put `--` after the script's name"
            ));
        }
        let is_log = |name: &&String| {
            [".log", ".out"].iter().any(|end| name.ends_with(end))
                && !intertie_runner::selection::is_pattern(name)
                && !jobs.words.contains(name)
                && !String::from_utf8_lossy(&bytes).contains(name.as_str())
        };
        if let Some(name) = jobs.asked.output.iter().filter(|_| jobs.is_script()).find(is_log) {
            tell(&format!(
                "warning: --output {name} makes the script portable and names a result that it writes; \
                 the flag for the file that takes what it prints is -o"
            ));
        }
        Ok(Jobs { no_stdin, has_terminal, ..jobs })
    }
}

/// Each once, and not without end.
fn warn<'a>(warnings: impl Iterator<Item = &'a Arc<str>>, told: &mut BTreeSet<Arc<str>>) {
    for warning in warnings {
        if told.len() < 100 && told.insert(Arc::clone(warning)) {
            tell(&format!("warning: {warning}"));
        }
    }
}

impl Jobs {
    fn new(asked: Asked, origin: Origin, (name, bytes): (&Path, &[u8]), words: Vec<String>) -> Result<Self> {
        ensure!(
            !asked.home || !asked.portable,
            "{} says both --home and --portable; keep one",
            name.display()
        );
        let key = asked.key.clone().unwrap_or_else(|| hex::encode(intertie_host::random::<16>()));
        let [a, b, c, d, ..] = Hash::of(key.as_bytes()).0;
        let number = NUMBERS.start + u32::from_be_bytes([a, b, c, d]) % (NUMBERS.end - NUMBERS.start);
        // The variables that stand for sbatch's options are meant for scripts.
        let is_meant = |name: &std::ffi::OsString| {
            origin != Origin::Command
                || !["SBATCH_", "SLURM_"]
                    .iter()
                    .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        };
        let variables = std::env::vars_os().filter(|(name, _)| is_meant(name)).collect();
        let folder = std::env::current_dir().context("the current folder is gone")?;
        let lines = asked.each_line.as_deref().map(array::read_lines).transpose()?.unwrap_or_default();
        if !lines.is_empty() && words.iter().any(|word| word.contains("{}") && word != "{}") {
            crate::screen::tell(
                "warning: only a word that is exactly {} is replaced; within a word, have a shell expand \"$INTERTIE_LINE\"",
            );
        }
        let mut options = asked.options();
        options.extend(
            (!lines.is_empty()).then(|| Given { name: "array".into(), value: format!("1-{}", lines.len()) }),
        );
        let given = Circumstances { options, variables, gpus: asked.gpus, number, folder };
        let file = match origin {
            Origin::Command => JobFile::of_command(User::own().name, given)?,
            _ => JobFile::parse(name, bytes, User::own().name, given)?,
        };
        ensure!(words.is_empty() || file.is_script(), "a JSDL job takes its arguments from its file");
        ensure!(!asked.home || file.is_script(), "a JSDL job is always portable; --at keeps it at one site");
        let jobs = Self { asked, key, file, origin, words, no_stdin: true, has_terminal: false, lines };
        ensure!(
            jobs.asked.at_once.is_none() || jobs.array().is_some(),
            "--at-once is for an array; add --array or --each-line"
        );
        Ok(jobs)
    }

    pub(super) fn of_command(asked: Asked, words: Vec<String>) -> Result<Self> {
        Self::new(asked, Origin::Command, (Path::new("the command line"), &[]), words)
    }

    fn is_script(&self) -> bool {
        self.origin != Origin::Command && self.file.is_script()
    }

    fn way(&self, site: Option<&Submitting>) -> Way {
        let is_portable =
            !self.is_script() || self.asked.declares_portable(site.map(|site| site.site.as_str()));
        if is_portable && !self.asked.home {
            Way::Portable
        } else if self.is_script()
            && site.and_then(|site| Kind::named(&site.backend)).is_some_and(|kind| kind.takes_scripts)
        {
            Way::HomeSlurm
        } else {
            Way::HomeOther
        }
    }

    /// The script or command, if it stands for an array.
    fn array(&self) -> Option<&Script> {
        self.file.script().filter(|script| script.series.indices.is_some())
    }

    /// The jobs that are sent to the site. Of an array that is only the first task, which stands for all.
    fn sent(&self, way: Way) -> impl Iterator<Item = Result<Described>> {
        self.all(way).take(if self.array().is_some() { 1 } else { usize::MAX }).map(move |job| {
            let mut job = job?;
            job.inputs.extend(
                self.array().filter(|_| way == Way::Portable).into_iter().flat_map(Script::inputs_of_tasks),
            );
            Ok(job)
        })
    }

    fn all(&self, way: Way) -> impl Iterator<Item = Result<Described>> {
        (0..self.file.count()).map(move |index| {
            let mut job = self.file.job(index, way)?;
            if let Some(script) = self.file.script().filter(|_| job.command.is_empty() && self.is_script()) {
                // This is only shown, since a home-bound job runs what its mandate says.
                let shown = if let Origin::File(path) = &self.origin {
                    path.display().to_string()
                } else {
                    script.series.name.clone()
                };
                job.command.push(shown);
            }
            // Slurm honours --requeue by itself for a script that it gets as it is.
            job.rerun &= way != Way::HomeSlurm;
            job.command.extend(self.words.iter().cloned());
            self.asked.apply(job)
        })
    }
}
