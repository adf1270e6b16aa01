//! Hands a user's own script to Slurm, as that user's own call of `sbatch` would have.

use std::env;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, Mode, memfd_create};

use crate::backend::last_id;
use crate::jobfile::pattern::expand_array;
use crate::mandate::{Mandate, Printing};

const LOOK_EVERY: Duration = Duration::from_millis(5);
const PATIENCE: Duration = Duration::from_secs(30);

/// The job is submitted on hold, and its id is printed into `printed`.
pub(super) fn submit(
    mandate: &Mandate,
    number: Option<u32>,
    config: Option<PathBuf>,
    reservation: Option<String>,
    facts: Vec<(String, String)>,
    printed: File,
) -> Result<()> {
    let read = || {
        let home = mandate.home.as_ref()?;
        Some((
            home,
            home.sbatch.as_ref()?,
            home.text.as_ref()?.as_os_str().as_bytes(),
            mandate.script.as_ref()?,
        ))
    };
    let (home, options, text, Printing { series, streams, .. }) =
        read().context("the job is no script for Slurm")?;
    let folder = mandate.folder();
    env::set_current_dir(folder).with_context(|| format!("cannot enter {}", folder.display()))?;
    rustix::process::umask(Mode::from_raw_mode(mandate.umask));
    home.take_limits()?;

    // The program is looked up here, since the job's own PATH may lead anywhere or nowhere.
    let places = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let program = places.iter().map(|place| place.join("sbatch")).find(|program| program.is_file());
    let mut command = Command::new(program.context("sbatch is not on the site's PATH")?);
    let variables = home.variables.iter().chain(&home.settings);
    command.env_clear().envs(variables.map(|(name, value)| (name.as_os_str(), value.as_os_str())));
    command.env_remove("SBATCH_WAIT").env_remove("SBATCH_ARRAY_INX");
    command.envs(facts.into_iter().filter(|(name, _)| name.starts_with("INTERTIE_")));
    command.envs(config.map(Into::into).or(env::var_os("SLURM_CONF")).map(|path| ("SLURM_CONF", path)));
    command.args(options).args(["--parsable", "--hold", &format!("--job-name={}", series.name)]);
    command.args(reservation.map(|name| format!("--reservation={name}")));
    if series.indices.is_some() {
        // Each task is a job of its own to Slurm, so it is told here what Slurm would tell a task.
        let variables = series.variables(mandate.position(number)?);
        let of_array: Vec<_> =
            variables.into_iter().filter(|(name, _)| name.starts_with("SLURM_ARRAY_")).collect();
        command.arg("--array=");
        for (option, pattern) in
            [("input", &streams.input), ("output", &streams.output), ("error", &streams.error)]
        {
            command.args(
                pattern.iter().map(|pattern| format!("--{option}={}", expand_array(pattern, &of_array))),
            );
        }
        command.envs(of_array);
    }
    // Scripts ask Slurm for their own path, so that is given unless the file has changed since the submission.
    let path = home.path.as_ref().map(|path| Path::new(path.as_os_str()));
    let unchanged = path.filter(|path| path.is_file() && fs::read(path).is_ok_and(|now| now == text));
    command.arg(unchanged.unwrap_or(Path::new("/dev/stdin"))).args(&home.words);

    let mut complaints = File::from(memfd_create("sbatch", MemfdFlags::CLOEXEC)?);
    let mut child =
        command.stdin(Stdio::piped()).stdout(printed.try_clone()?).stderr(complaints.try_clone()?).spawn()?;
    if let Some(mut stdin) = child.stdin.take().filter(|_| unchanged.is_none()) {
        // An sbatch that leaves without reading says why.
        stdin.write_all(text).ok();
    }
    // With `#SBATCH --wait`, sbatch stays after it has printed the id, and the job is on hold until it has left.
    let begun = Instant::now();
    while child.try_wait()?.is_none() {
        std::thread::sleep(LOOK_EVERY);
        if last_id(&printed)?.is_some() || begun.elapsed() > PATIENCE {
            child.kill().and_then(|()| child.wait())?;
            return last_id(&printed)?.map(drop).context("sbatch gave no answer");
        }
    }
    let mut said = Vec::new();
    complaints.rewind()?;
    complaints.take(1 << 20).read_to_end(&mut said)?;
    let said = String::from_utf8_lossy(&said);
    let lines = said.lines().map(|line| line.trim_start_matches("sbatch: error:").trim());
    let words = lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; ");
    ensure!(child.wait()?.success(), "{}", &words[..words.floor_char_boundary(512)]);
    Ok(())
}
