//! Job files: sbatch scripts and JSDL. Reading one opens no other file and asks no daemon.
//!
//! This crate is internal to Intertie, and its items may change in any release.

mod jsdl;
mod sbatch;
mod text;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use intertie_api_types::component::Component;
use intertie_api_types::jobs::MOST_LINE_BYTES;
use intertie_api_types::preamble::after;
use intertie_core::{Delivery, Lines};
use intertie_protocol::Span;
use intertie_slurm_syntax::constraint;
use intertie_slurm_syntax::options;

pub use self::sbatch::Script;
pub use self::sbatch::signal::Warning;

const LARGEST: u64 = 4 << 20;

/// How a job is going to run, which decides what can be honoured of an sbatch script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The script is handed to the home site's own `sbatch`, as its user.
    HomeSlurm,
    /// The job runs as its user at a home site that has no Slurm.
    HomeOther,
    /// The job runs in a sandbox, at home or at a partner.
    Portable,
}

/// One job of a file.
#[derive(Clone, Debug, Default)]
pub struct Described {
    pub name: Option<String>,
    /// The job's parts, of which there is at least one.
    pub parts: Vec<Component>,
    pub time: Option<Span>,
    /// The condition on the pool that the file states, which a flag can replace.
    pub constraint: constraint::Sets,
    /// The condition on the pool that follows from the file's GPUs or architecture.
    pub hardware: constraint::Sets,
    pub speeds: Vec<(u32, u32)>,
    pub rerun: bool,
    /// Whether the job is told its size as Slurm would tell it.
    pub has_tasks: bool,
    /// Whether the flags for nodes and GPUs have been read with the file, as `sbatch` would.
    pub is_script: bool,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<String>,
    pub deliveries: Vec<Delivery>,
    /// What is ignored, and what keeps the job from being submitted. Each names its place.
    pub warnings: Vec<Arc<str>>,
    pub refusals: Vec<Arc<str>>,
}

/// A file that is sent with a job. `name` is its name in the working folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Input {
    File { name: String, source: PathBuf, is_program: bool },
    Script { name: String, text: Arc<[u8]> },
}

/// What the command line adds to a file.
#[derive(Default)]
pub struct Circumstances {
    /// The sbatch options on the command line. They override the variables and the script.
    pub options: Vec<options::Given>,
    /// The submitter's environment.
    pub variables: Vec<(OsString, OsString)>,
    /// The GPUs in all. Unlike sbatch's `--gpus`, this replaces every count of GPUs in the script.
    pub gpus: Option<u64>,
    /// The number that stands for Slurm's job id. An array's jobs count up from it.
    pub number: u32,
    /// The submit folder.
    pub folder: std::path::PathBuf,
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

pub struct JobFile {
    path: String,
    content: Content,
}

enum Content {
    Script(Box<Script>),
    Jsdl(Box<jsdl::Definition>),
}

impl JobFile {
    /// Reads a job file from its bytes. `path` only names the file and its job, and `user` is who submits it.
    pub fn parse(path: &Path, bytes: &[u8], user: String, circumstances: Circumstances) -> Result<Self> {
        let (name, text) = (path.display().to_string(), text::decode(bytes));
        ensure!(bytes.len() as u64 <= LARGEST, "{name} is larger than 4M; send data with --input");
        let content = if is_jsdl(&text) {
            // The caller applies these to a JSDL job itself, and any other option would be lost.
            let mut names = circumstances.options.iter().map(|option| option.name.as_str());
            match names.find(|name| !["dependency", "job-name", "mem", "nodes", "time"].contains(name)) {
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
    pub fn of_command(user: String, circumstances: Circumstances) -> Result<Self> {
        let script = Script::of_command(user, &circumstances)?;
        Ok(Self { path: String::new(), content: Content::Script(script.into()) })
    }

    /// What sbatch's options say beyond the size of a job. A JSDL document has none.
    pub fn script(&self) -> Option<&Script> {
        match &self.content {
            Content::Script(script) => Some(script),
            Content::Jsdl(_) => None,
        }
    }

    pub fn is_script(&self) -> bool {
        matches!(self.content, Content::Script(_))
    }

    pub fn count(&self) -> usize {
        match &self.content {
            Content::Script(script) => script.count(),
            Content::Jsdl(definition) => definition.count(),
        }
    }

    /// Returns the job with this index. Each job is built only when it is asked for.
    pub fn job(&self, index: usize, way: Way) -> Result<Described> {
        match &self.content {
            Content::Script(script) => script.job(index, way),
            Content::Jsdl(definition) => definition
                .job(index)
                .map_err(|Fault { line, cause }| anyhow!("{}:{line}: {cause}", self.path)),
        }
    }
}

/// Reads a little more than a job file may have, so that a file that is too large can be recognised.
pub fn read_bytes(from: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(LARGEST + 1).read_to_end(&mut bytes).map(|_| bytes)
}

/// Reads another file that users write beside their scripts, in the same encodings and with the same line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(std::fs::File::open(path)?)?;
    ensure!(bytes.len() as u64 <= LARGEST, "it is larger than 4M");
    Ok(text::readable(&text::decode(&bytes)))
}

/// Reads the file of `--each-line`. Empty lines are left out, and so is the space at both ends of a line.
pub fn read_lines(from: impl Read) -> Result<Vec<String>> {
    let mut bytes = Vec::new();
    from.take(MOST_LINE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MOST_LINE_BYTES, "it is larger than 16M; split it");
    let (text, mut lines) = (text::decode(&bytes), Vec::new());
    for (number, line) in (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty()) {
        ensure!(
            text::is_utf8(line) && !line.contains('\0'),
            "line {number} is not text in UTF-8; save the file so"
        );
        ensure!(line.len() <= Lines::LONGEST, "line {number} is longer than {} bytes", Lines::LONGEST);
        lines.push(line.to_owned());
    }
    ensure!(!lines.is_empty(), "it has no lines, so there would be no task");
    Ok(lines)
}

fn is_jsdl(text: &str) -> bool {
    text.trim_start().starts_with('<')
}

/// The words of each `#INTERTIE` line of a script, with the number of the line. An error begins with "line N: ".
pub fn intertie_lines(bytes: &[u8]) -> Result<Vec<(usize, Vec<String>)>> {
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

/// A portable job's command, with what must happen at its host first. A shell's own message for a missing interpreter
/// would name the script instead. Streams that share a file are merged, so that their lines stay in order.
pub fn launched(command: Vec<String>, interpreter: Option<&OsStr>, merges_streams: bool) -> Vec<String> {
    let merge = if merges_streams { "exec 2>&1; " } else { "" };
    match interpreter.map(Path::new) {
        Some(program)
            if program.is_absolute()
                && let Some(path) = program.to_str() =>
        {
            let values = vec![path.into(), intertie_host::shebang::lacks_interpreter(program)];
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
