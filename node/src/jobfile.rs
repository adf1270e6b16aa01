//! Job files: sbatch scripts and JSDL. Reading one opens no other file and asks no daemon.

pub(crate) mod constraint;
pub(crate) mod indices;
mod jsdl;
pub(crate) mod options;
pub(crate) mod pattern;
mod sbatch;
mod text;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use intertie_protocol::{Name, Span};

pub(crate) use self::sbatch::Script;
pub(crate) use self::sbatch::export::Export;
pub(crate) use self::sbatch::series::{Series, Streams};
pub(crate) use self::sbatch::signal::Warning;
use crate::api::part::Part;
use intertie_core::Delivery;

/// In one array or sweep.
pub(crate) const MOST_JOBS: u64 = 250_000;
const LARGEST: u64 = 4 << 20;

/// How a job is going to run, which decides what can be honoured of an sbatch script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    /// The script is handed to the home site's own `sbatch`, as its user.
    HomeSlurm,
    /// The job runs as its user at a home site that has no Slurm.
    HomeOther,
    /// The job runs in a sandbox, at home or at a partner.
    Portable,
}

/// One job of a file.
#[derive(Clone, Debug, Default)]
pub(crate) struct Described {
    pub(crate) name: Option<String>,
    /// At least one.
    pub(crate) parts: Vec<Part>,
    pub(crate) time: Option<Span>,
    /// What a flag can replace, and what the file's GPUs or architecture need.
    pub(crate) constraint: constraint::Sets,
    pub(crate) hardware: constraint::Sets,
    pub(crate) speeds: Vec<(u32, u32)>,
    pub(crate) rerun: bool,
    /// Whether it is told its size as Slurm would.
    pub(crate) has_tasks: bool,
    /// Whether the flags for nodes and GPUs have been read with the file, as `sbatch` would.
    pub(crate) is_script: bool,
    pub(crate) command: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) inputs: Vec<Input>,
    pub(crate) outputs: Vec<String>,
    pub(crate) deliveries: Vec<Delivery>,
    /// What is ignored, and what keeps the job from being submitted. Each names its place.
    pub(crate) warnings: Vec<Arc<str>>,
    pub(crate) refusals: Vec<Arc<str>>,
}

/// By its name in the working folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Input {
    File { name: String, source: PathBuf, is_program: bool },
    Script { name: String, text: Arc<[u8]> },
}

/// What the command line adds to a file.
#[derive(Default)]
pub(crate) struct Circumstances {
    /// The sbatch options on the command line. They override the variables and the script.
    pub(crate) options: Vec<options::Given>,
    /// The submitter's environment.
    pub(crate) variables: Vec<(OsString, OsString)>,
    /// The GPUs in all. Unlike sbatch's `--gpus`, this replaces every count of GPUs in the script.
    pub(crate) gpus: Option<u64>,
    /// Stands for Slurm's job id. An array's jobs count up from it.
    pub(crate) number: u32,
    /// The submit folder.
    pub(crate) folder: std::path::PathBuf,
}

/// A mistake that makes a file unreadable.
#[derive(Debug)]
struct Fault {
    line: usize,
    cause: String,
}

fn fault<T>(line: usize, cause: impl Into<String>) -> Result<T, Fault> {
    Err(Fault { line, cause: cause.into() })
}

/// Enough of what a user wrote to recognise it.
fn quoted(text: &str) -> String {
    format!("{:?}", text::readable(&text[..text.floor_char_boundary(80)]))
}

/// A feature of Slurm's as a pool's attribute.
pub(crate) fn attribute(feature: &str) -> Option<Name> {
    let plain =
        |c: char| if c.is_ascii_alphanumeric() || "-.".contains(c) { c.to_ascii_lowercase() } else { '_' };
    feature.chars().map(plain).collect::<String>().parse().ok()
}

pub(crate) fn gpu_attribute(kind: &str) -> Option<Name> {
    attribute(&format!("gpu.{kind}"))
}

pub(crate) struct JobFile {
    path: String,
    content: Content,
}

enum Content {
    Script(Box<Script>),
    Jsdl(Box<jsdl::Definition>),
}

impl JobFile {
    /// `path` only names the file and its job, and `user` is who submits it.
    pub(crate) fn parse(
        path: &Path,
        bytes: &[u8],
        user: String,
        circumstances: Circumstances,
    ) -> Result<Self> {
        let (name, text) = (path.display().to_string(), text::decode(bytes));
        ensure!(bytes.len() as u64 <= LARGEST, "{name} is larger than 4M; send data with --input");
        let content = if is_jsdl(&text) {
            // The caller applies these to a JSDL job itself, and any other option would be lost.
            let mut names = circumstances.options.iter().map(|option| option.name.as_str());
            match names.find(|name| !["job-name", "mem", "nodes", "time"].contains(name)) {
                Some("array") => bail!("--array is for sbatch scripts; JSDL has sweeps"),
                Some(other) => bail!("--{other} is for sbatch scripts and commands, and {name} is JSDL"),
                None => {}
            }
            let definition = jsdl::Definition::read(&name, &text::readable(&text));
            Content::Jsdl(
                definition.map_err(|Fault { line, cause }| anyhow!("{name}:{line}: {cause}"))?.into(),
            )
        } else {
            // A script that Linux could run as it is stays as it is: a carriage return in its body may be meant.
            let first = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
            let is_runnable = first.starts_with(b"#!") && !first.contains(&b'\r');
            let runnable = if is_runnable { bytes.into() } else { text::encode(text.trim_start()).into() };
            Content::Script(Script::read(path, &text, runnable, user, &circumstances)?.into())
        };
        Ok(Self { path: name, content })
    }

    /// A plain command that sbatch's options describe. The caller adds its words to each job's `command`.
    pub(crate) fn of_command(circumstances: Circumstances) -> Result<Self> {
        let script = Script::of_command(crate::backend::User::own().name, &circumstances)?;
        Ok(Self { path: String::new(), content: Content::Script(script.into()) })
    }

    /// What sbatch's options say beyond the size of a job. A JSDL document has none.
    pub(crate) fn script(&self) -> Option<&Script> {
        match &self.content {
            Content::Script(script) => Some(script),
            Content::Jsdl(_) => None,
        }
    }

    pub(crate) fn is_script(&self) -> bool {
        matches!(self.content, Content::Script(_))
    }

    pub(crate) fn count(&self) -> usize {
        match &self.content {
            Content::Script(script) => script.count(),
            Content::Jsdl(definition) => definition.count(),
        }
    }

    /// Each is made when it is asked for.
    pub(crate) fn job(&self, index: usize, way: Way) -> Result<Described> {
        match &self.content {
            Content::Script(script) => script.job(index, way),
            Content::Jsdl(definition) => definition
                .job(index)
                .map_err(|Fault { line, cause }| anyhow!("{}:{line}: {cause}", self.path)),
        }
    }
}

/// Reads a little more than a job file may have, so that one which is too large can be told.
pub(crate) fn read_bytes(from: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(LARGEST + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// Reads another file that users write beside their scripts, in the same encodings and with the same line ends.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(std::fs::File::open(path)?)?;
    ensure!(bytes.len() as u64 <= LARGEST, "it is larger than 4M");
    Ok(text::readable(&text::decode(&bytes)))
}

fn is_jsdl(text: &str) -> bool {
    text.trim_start().starts_with('<')
}

/// The words of each `#INTERTIE` line of a script, with the number of the line. An error begins with "line N: ".
pub(crate) fn intertie_lines(bytes: &[u8]) -> Result<Vec<(usize, Vec<String>)>> {
    let text = text::decode(bytes);
    let lines = if is_jsdl(&text) { Ok(vec![]) } else { text::intertie_lines(&text) };
    lines.map_err(|Fault { line, cause }| anyhow!("line {line}: {cause}"))
}

/// Adds to a condition on the pool.
fn require(all: &mut constraint::Sets, sets: &constraint::Sets, line: usize) -> Result<(), Fault> {
    *all = constraint::both(all, sets);
    all.iter_mut().for_each(Vec::dedup);
    let is_small = all.len() <= 64 && all.iter().all(|set| set.len() <= 1024);
    if is_small {
        Ok(())
    } else {
        fault(line, "the constraints have more than 64 alternatives, or 1024 attributes in one")
    }
}

/// A command that first runs `preamble`, which has `values` as its arguments and holds none of them.
fn after(preamble: &str, values: Vec<String>, command: Vec<String>) -> Vec<String> {
    let script = format!("{preamble}shift {}; exec \"$@\"", values.len());
    ["/bin/sh".into(), "-ec".into(), script, "intertie".into()]
        .into_iter()
        .chain(values)
        .chain(command)
        .collect()
}

/// The user's own words of a command, without what [`after`] has put before them.
pub(crate) fn as_typed(mut command: &[String]) -> &[String] {
    while let [shell, _, script, name, rest @ ..] = command
        && [shell, name] == ["/bin/sh", "intertie"]
        && let Some((_, count)) =
            script.strip_suffix("; exec \"$@\"").and_then(|start| start.rsplit_once("shift "))
        && let Some(typed) = count.parse().ok().and_then(|count: usize| rest.get(count..))
    {
        command = typed;
    }
    command
}

/// A portable job's command, with what must happen at its host first. A shell's own message for a missing interpreter
/// would name the script instead. Streams that share a file are merged, so that their lines stay in order.
pub(crate) fn launched(
    command: Vec<String>,
    interpreter: Option<&OsStr>,
    merges_streams: bool,
) -> Vec<String> {
    let merge = if merges_streams { "exec 2>&1; " } else { "" };
    match interpreter.map(Path::new) {
        Some(program)
            if program.is_absolute()
                && let Some(path) = program.to_str() =>
        {
            let values = vec![path.into(), crate::wrapper::lacks_interpreter(program)];
            after(
                &format!("{merge}[ -e \"$1\" ] || {{ printf '%s\\n' \"$2\" >&2; exit 127; }}; "),
                values,
                command,
            )
        }
        _ if merges_streams => after(merge, vec![], command),
        _ => command,
    }
}
