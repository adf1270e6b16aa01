//! A mandate is what a user's own command writes down when it submits a job: the submit folder, the files that results
//! may replace, and for a home-bound job all that it runs. Whatever acts as the user takes its orders from there, and
//! not from the daemon. All tasks of an array share one.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use intertie_host::raw::Raw;
use intertie_host::shebang::interpreter;
use intertie_host::stamps::Before;
use intertie_protocol::Hash;
use intertie_slurm_syntax::export::Export;
use intertie_slurm_syntax::series::{Series, Streams};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

/// The most bytes that a mandate may have. That is enough for the stamps of a million files.
pub const LARGEST: u64 = 256 << 20;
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mandate {
    format: u32,
    /// Makes each mandate unique, and its hash impossible to guess.
    salt: Hash,
    folder: Raw,
    pub(crate) umask: u32,
    pub before: Before,
    /// The script's tasks, and the files that they print to.
    pub(crate) script: Option<Printing>,
    /// What a home-bound job runs. This is `None` for a portable job.
    pub home: Option<HomeJob>,
    #[serde(default)]
    pub at_end: Option<AtEnd>,
    /// Whether the mandate is a token's and no job's. It then allows only reading and writing the files within `folder`.
    #[serde(default)]
    pub is_for_token: bool,
}

/// What is done at home once the job, or the whole array, is over.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AtEnd {
    /// A line for `sh`.
    pub command: Option<String>,
    /// The address to which a mail is sent, and the path of `sendmail`.
    pub mail: Option<(String, PathBuf)>,
    /// The submitter's whole environment.
    pub variables: Vec<(Raw, Raw)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Printing {
    pub series: Series,
    pub streams: Streams,
    /// The working folder, if `--chdir` names another than the submit folder.
    pub chdir: Option<String>,
}

/// All that a home-bound job runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HomeJob {
    /// The text of the script, or `None` for a plain command.
    pub text: Option<Raw>,
    /// The command, or the script's arguments.
    pub words: Vec<String>,
    /// The submitter's whole environment.
    pub variables: Vec<(Raw, Raw)>,
    /// What `--export` lets through to the job.
    pub export: Export,
    /// The variables that `--env` and the directives set.
    pub settings: Vec<(Raw, Raw)>,
    /// The soft limits, in the order of [`LIMITS`].
    pub limits: Vec<Option<u64>>,
    /// Whether Slurm has the script as it is. The site then runs nothing, and has no use for the variables.
    pub is_slurms: bool,
    /// Whether the site takes what the job prints, so that `run` can show the two streams apart.
    pub is_captured: bool,
}

/// The numbers of one job that the names of its files may hold.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Numbers {
    pub own: Option<u32>,
    /// Slurm's ids for the job and for its array, where Slurm has the script as it is.
    pub slurms: Option<u32>,
    pub array: Option<u32>,
}

pub fn umask() -> u32 {
    let mask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    rustix::process::umask(mask);
    mask.bits()
}

impl HomeJob {
    pub fn present_limits() -> Vec<Option<u64>> {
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

impl Mandate {
    pub fn new(folder: PathBuf, before: Before, script: Option<Printing>, home: Option<HomeJob>) -> Self {
        let (salt, folder) = (Hash(intertie_host::random()), folder.into_os_string().into());
        Self {
            format: FORMAT,
            salt,
            folder,
            umask: umask(),
            before,
            script,
            home,
            at_end: None,
            is_for_token: false,
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.as_os_str().as_ref()
    }

    /// Where a home-bound job starts, and what the names of a script's streams are relative to.
    pub(crate) fn working_folder(&self) -> PathBuf {
        let chdir = self.script.as_ref().and_then(|script| script.chdir.as_ref());
        chdir.map_or(self.folder().into(), |chdir| self.folder().join(chdir))
    }

    /// Reads a mandate, and returns it with the hash of its file.
    pub fn read(mut file: &File) -> Result<(Self, Hash)> {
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
        let count = series.count() as usize;
        position.filter(|position| *position < count).context("the mandate has no job of that number")
    }

    /// The files to which a home-bound script prints by itself: one for standard output, and one for standard error if
    /// that is another.
    pub fn logs(&self, numbers: Numbers) -> Option<[Option<PathBuf>; 2]> {
        let Printing { series, streams, .. } = self.script.as_ref()?;
        self.home.as_ref().filter(|home| !home.is_captured)?;
        let mut variables: BTreeMap<_, _> =
            series.variables(self.position(numbers.own).ok()?).into_iter().collect();
        for (name, id) in [("SLURM_JOB_ID", numbers.slurms), ("SLURM_ARRAY_JOB_ID", numbers.array)] {
            variables.extend(id.map(|id| (name.into(), id.to_string())));
        }
        let named = |pattern: &String| {
            intertie_slurm_syntax::pattern::expand(pattern, 0, &|name| variables.get(name).cloned())
        };
        let [output, error] = [&streams.output, &streams.error]
            .map(|pattern| Some(self.working_folder().join(named(pattern.as_ref()?))));
        Some([output.clone(), error.filter(|error| Some(error) != output.as_ref())])
    }
}
