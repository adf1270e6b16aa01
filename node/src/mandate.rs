//! A mandate is what a user's own command writes down when it submits a job: the submit folder, the files that results
//! may replace, and for a home-bound job all that it runs. Whatever acts as the user takes its orders from there, and
//! not from the daemon. All tasks of an array share one.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_core::{Job, SlurmId};
use intertie_protocol::Hash;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::jobfile::{Export, Series, Streams};

/// In bytes. It holds the stamps of a million files.
pub(crate) const LARGEST: u64 = 256 << 20;
const FORMAT: u32 = 1;

/// The limits that `sbatch` passes from its user to the job.
const LIMITS: [Resource; 10] = [
    Resource::As,
    Resource::Core,
    Resource::Cpu,
    Resource::Data,
    Resource::Fsize,
    Resource::Memlock,
    Resource::Nofile,
    Resource::Nproc,
    Resource::Rss,
    Resource::Stack,
];

/// Bytes that are usually text, as paths and variables are.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged)]
pub(crate) enum Raw {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<OsString> for Raw {
    fn from(text: OsString) -> Self {
        text.into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Text)
    }
}

impl Raw {
    pub(crate) fn as_os_str(&self) -> &std::ffi::OsStr {
        match self {
            Self::Text(text) => text.as_ref(),
            Self::Bytes(bytes) => OsStrExt::from_bytes(bytes),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Mandate {
    format: u32,
    /// Makes each mandate unique, and its hash impossible to guess.
    salt: Hash,
    folder: Raw,
    pub(crate) umask: u32,
    pub(crate) before: Before,
    /// The script's tasks, and the files that they print to.
    pub(crate) script: Option<Printing>,
    /// `None` for a portable job.
    pub(crate) home: Option<HomeJob>,
}

/// The submit folder as it was at the submission, which decides what a result may replace.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
pub(crate) struct Before {
    /// The files that were sent or named as outputs, each by [`Before::key`].
    pub(crate) stamps: BTreeMap<String, Stamp>,
    /// The inputs that the user has named.
    pub(crate) inputs: Vec<String>,
    pub(crate) outputs: Vec<String>,
    /// The script's own file, if it lies in the folder.
    pub(crate) script: Option<String>,
}

/// Tells whether a file has changed: its size, and the seconds and nanoseconds of its last write and of its last change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub(crate) struct Stamp(pub(crate) u64, pub(crate) (i64, i64), pub(crate) (i64, i64));

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Printing {
    pub(crate) series: Series,
    pub(crate) streams: Streams,
    /// The working folder, if `--chdir` names another than the submit folder.
    pub(crate) chdir: Option<String>,
}

/// All that a home-bound job runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HomeJob {
    /// `None` for a plain command.
    pub(crate) text: Option<Raw>,
    /// The command, or the script's arguments.
    pub(crate) words: Vec<String>,
    /// The submitter's whole environment, and what `--export` lets through.
    pub(crate) variables: Vec<(Raw, Raw)>,
    pub(crate) export: Export,
    /// The variables that `--env` and the directives set.
    pub(crate) settings: Vec<(Raw, Raw)>,
    /// The soft limits, in the order of [`LIMITS`].
    pub(crate) limits: Vec<Option<u64>>,
    /// Whether Slurm has the script as it is. The site then runs nothing, and has no use for the variables.
    pub(crate) is_slurms: bool,
    /// Whether the site takes what the job prints, so that `run` can show the two streams apart.
    pub(crate) is_captured: bool,
}

/// The numbers of one job that the names of its files may hold.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Numbers {
    own: Option<u32>,
    /// Slurm's ids for the job and for its array, where Slurm has the script as it is.
    slurms: Option<u32>,
    array: Option<u32>,
}

impl Numbers {
    pub(crate) fn of(job: &Job) -> Self {
        let array = job.request.slurm_id().and_then(SlurmId::array);
        Self { own: job.request.number, slurms: job.batch_id, array }
    }
}

impl Stamp {
    pub(crate) fn of(about: &Metadata) -> Self {
        Self(about.len(), (about.mtime(), about.mtime_nsec()), (about.ctime(), about.ctime_nsec()))
    }
}

impl Before {
    /// The one spelling of a path, as the user gave it.
    pub(crate) fn key(path: &Path) -> String {
        let plain: PathBuf = path.components().filter(|part| *part != Component::CurDir).collect();
        plain.to_string_lossy().into()
    }
}

pub(crate) fn umask() -> u32 {
    let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    rustix::process::umask(mask);
    mask.bits()
}

impl HomeJob {
    pub(crate) fn present_limits() -> Vec<Option<u64>> {
        LIMITS.map(|resource| getrlimit(resource).current).into()
    }

    /// Gives this process the submitter's limits, as far as its own hard limits allow.
    pub(crate) fn take_limits(&self) -> io::Result<()> {
        for (resource, wanted) in LIMITS.into_iter().zip(&self.limits) {
            let maximum = getrlimit(resource).maximum;
            let current = [*wanted, maximum].into_iter().flatten().min();
            setrlimit(resource, Rlimit { current, maximum })?;
        }
        Ok(())
    }

    /// The program on the script's first line, with its one argument.
    pub(crate) fn interpreter(&self) -> Option<Vec<OsString>> {
        interpreter(self.text.as_ref()?.as_os_str().as_bytes())
    }
}

/// Reads a script's first line as Linux does.
pub(crate) fn interpreter(script: &[u8]) -> Option<Vec<OsString>> {
    let line = script.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?.trim_ascii();
    let words = line.splitn(2, u8::is_ascii_whitespace).map(<[u8]>::trim_ascii);
    Some(words.map(|word| OsString::from_vec(word.into())).collect())
}

impl Mandate {
    pub(crate) fn new(
        folder: PathBuf,
        before: Before,
        script: Option<Printing>,
        home: Option<HomeJob>,
    ) -> Self {
        let (salt, folder) = (Hash(intertie_host::random()), folder.into_os_string().into());
        Self { format: FORMAT, salt, folder, umask: umask(), before, script, home }
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.as_os_str().as_ref()
    }

    /// Where a home-bound job starts, and what the names of a script's streams are relative to.
    pub(crate) fn working_folder(&self) -> PathBuf {
        let chdir = self.script.as_ref().and_then(|script| script.chdir.as_ref());
        chdir.map_or(self.folder().into(), |chdir| self.folder().join(chdir))
    }

    /// Gives its hash too.
    pub(crate) fn read(mut file: &File) -> Result<(Self, Hash)> {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.take(LARGEST).read_to_end(&mut bytes)?;
        let mandate: Self = serde_json::from_slice(&bytes).context("the job's mandate cannot be read")?;
        ensure!(mandate.format == FORMAT, "the job's mandate is from a newer Intertie; upgrade this one");
        Ok((mandate, Hash::of(&bytes)))
    }

    /// The place in its array of the job with this number.
    pub(crate) fn position(&self, number: Option<u32>) -> Result<usize> {
        let Some(Printing { series, .. }) = &self.script else { return Ok(0) };
        let position = number.and_then(|number| number.checked_sub(series.first)).map(|found| found as usize);
        let count = series.indices.as_ref().map_or(1, Vec::len);
        position.filter(|position| *position < count).context("the mandate has no job of that number")
    }

    /// The files to which a home-bound script prints by itself: one for standard output, and one for standard error if
    /// that is another.
    pub(crate) fn logs(&self, numbers: Numbers) -> Option<[Option<PathBuf>; 2]> {
        let Printing { series, streams, .. } = self.script.as_ref()?;
        self.home.as_ref().filter(|home| !home.is_captured)?;
        let mut variables: BTreeMap<_, _> =
            series.variables(self.position(numbers.own).ok()?).into_iter().collect();
        for (name, id) in [("SLURM_JOB_ID", numbers.slurms), ("SLURM_ARRAY_JOB_ID", numbers.array)] {
            variables.extend(id.map(|id| (name.into(), id.to_string())));
        }
        let named = |pattern: &String| {
            crate::jobfile::pattern::expand(pattern, 0, &|name| variables.get(name).cloned())
        };
        let [output, error] = [&streams.output, &streams.error]
            .map(|pattern| Some(self.working_folder().join(named(pattern.as_ref()?))));
        Some([output.clone(), error.filter(|error| Some(error) != output.as_ref())])
    }
}
