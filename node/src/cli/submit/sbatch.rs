//! Hands a home-bound script to Slurm with the user's own `sbatch`. It waits there on hold until the site releases it.

use std::ffi::OsString;
use std::fs;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use intertie_api_types::component::Model;
use intertie_backend::slurm_words::NO_SUCH_NODES;
use intertie_jobfile::{Described, Script};
use intertie_slurm_syntax::options::Given;

use super::dependency::Dependency;
use super::plan::Plan;
use super::{Jobs, Origin, dependency};
use crate::cli::client::Client;
use crate::screen::{plain, tell};

/// The site or this command does what these options of `sbatch` ask.
const NOT_PASSED: [&str; 8] =
    ["dependency", "hold", "job-name", "parsable", "quiet", "verbose", "wait", "wrap"];

/// A call of `sbatch` that has been checked, and not yet made.
pub(super) struct Sbatch {
    /// The site's `slurm.conf`, so that the job goes to the cluster where the site will look for it.
    config: Option<PathBuf>,
    settings: Vec<(OsString, OsString)>,
    options: Vec<String>,
    /// The script's path and its arguments.
    words: Vec<OsString>,
    /// The script, unless `words` names its file.
    input: Vec<u8>,
}

impl Sbatch {
    /// `first` is the first of the jobs.
    pub(super) fn prepare(jobs: &Jobs, plan: &Plan, client: &Client, first: &Described) -> Result<Self> {
        let script = jobs.file.script().context("a JSDL job is always portable")?;
        let mut options = sbatch_options(jobs, plan, script, first)?;
        options.extend(["--parsable".into(), format!("--job-name={}", script.series.name)]);
        // Scripts ask Slurm for their own path, so that is given unless the text had to be mended.
        let (path, input) = match &jobs.origin {
            Origin::File(path) if path.is_file() && fs::read(path).is_ok_and(|text| text == *script.text) => {
                (path.as_path(), vec![])
            }
            _ => (Path::new("/dev/stdin"), script.text.to_vec()),
        };
        let words = [path.into()].into_iter().chain(jobs.words.iter().map(Into::into)).collect();

        let daemon = client.folder.path().metadata()?.uid();
        let is_trusted = [0, rustix::process::geteuid().as_raw()].contains(&daemon);
        let config = plan.site.slurm_config.as_ref().map(|named| match Path::new(named.as_os_str()) {
            named if is_trusted => Ok(named.into()),
            named => intertie_runner::deputy::trusted_config(named, daemon),
        });
        Ok(Self { config: config.transpose()?, settings: jobs.asked.env.clone(), options, words, input })
    }

    fn command(&self, program: &str) -> Result<Command> {
        // The program is looked up here, since `--env` may give the job another PATH.
        let places = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
        let found = places.iter().map(|place| place.join(program)).find(|found| found.is_file());
        let lacking =
            || format!("`{program}` is not on your PATH, and this site gives a home-bound script to Slurm");
        let mut command = Command::new(found.with_context(lacking)?);
        if program != "sbatch" {
            // Variables such as SQUEUE_PARTITION would change what the others do.
            command.env_clear();
        }
        command.envs(self.settings.iter().cloned()).env_remove("SLURM_CONF");
        command.envs(self.config.iter().map(|path| ("SLURM_CONF", path)));
        Ok(command)
    }

    pub(super) fn dependency(&self, list: Option<&String>, client: &Client) -> Result<Dependency> {
        let is_in_slurm = |id: &str| {
            let ask = |mut squeue: Command| {
                Ok(squeue.args(["--noheader", "--states=all", "--jobs", id]).output()?)
            };
            self.command("squeue").and_then(ask).is_ok_and(|said| !said.stdout.is_empty())
        };
        let translate = |list: &String| dependency::in_slurms_ids(list, client, is_in_slurm);
        Ok(list.map(translate).transpose()?.unwrap_or_default())
    }

    /// Gives Slurm's id for the job or the array.
    pub(super) fn submit(&self, dependency: &str) -> Result<u32> {
        let dependency =
            Vec::from_iter((!dependency.is_empty()).then(|| format!("--dependency={dependency}")));
        let flags = |more: &[&str]| {
            more.iter().map(ToString::to_string).chain(dependency.clone()).collect::<Vec<_>>()
        };
        // Slurm does not look for nodes for a job that it takes on hold, so it is asked first. Its test also fails while
        // nodes are only down or reserved, so a job that will not begin has the last word.
        if self.run(&flags(&["--test-only"]))?.1.contains(NO_SUCH_NODES) {
            match self.run(&flags(&["--begin=now+52weeks", "--mail-type=NONE"]))? {
                (Some(id), _) => self.cancel(id),
                (None, said) => bail!(not_taken(&said)),
            }
        }
        let (id, said) = self.run(&flags(&["--hold"]))?;
        if id.is_some() {
            said.lines().map(str::trim).filter(|line| !line.is_empty()).for_each(|line| tell(&plain(line)));
        }
        id.with_context(|| not_taken(&said))
    }

    /// Gives the id that `sbatch` has printed, and its complaints. `flags` prevail over the user's options.
    fn run(&self, flags: &[String]) -> Result<(Option<u32>, String)> {
        let (mut complaints, mut command) = (tempfile::tempfile()?, self.command("sbatch")?);
        command
            .args(&self.options)
            .args(flags)
            .args(&self.words)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(complaints.try_clone()?);
        let mut child = command.spawn().context("cannot run sbatch")?;
        // An sbatch that leaves without reading says why.
        child.stdin.take().map(|mut stdin| stdin.write_all(&self.input));
        let printed = BufReader::new(child.stdout.take().context("it is piped")?).split(b'\n');
        // On a cluster of a federation, a semicolon and the cluster's name follow the id.
        let id = printed
            .map_while(Result::ok)
            .find_map(|line| String::from_utf8_lossy(&line).split(';').next()?.trim().parse().ok());
        // With `#SBATCH --wait`, sbatch would stay until the job has run.
        child.kill().and_then(|()| child.wait())?;
        let mut said = Vec::new();
        complaints.rewind()?;
        complaints.read_to_end(&mut said)?;
        Ok((id, String::from_utf8_lossy(&said).into()))
    }

    /// Takes back a job that the site will not release.
    pub(super) fn cancel(&self, id: u32) {
        let run = |mut scancel: Command| Ok(scancel.args(["--quiet", &id.to_string()]).status()?.success());
        if !self.command("scancel").and_then(run).unwrap_or(false) {
            tell(&format!("Slurm keeps its job {id} on hold; remove it with `scancel {id}`"));
        }
    }
}

fn not_taken(complaints: &str) -> String {
    let words = complaints.lines().map(|line| line.trim().trim_start_matches("sbatch: error:").trim());
    format!(
        "Slurm did not take the job: {}",
        words.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; ")
    )
}

/// The command line in sbatch's own words.
fn sbatch_options(jobs: &Jobs, plan: &Plan, script: &Script, first: &Described) -> Result<Vec<String>> {
    let (asked, part) = (&jobs.asked, &first.parts[0]);
    ensure!(
        !script.has("clusters"),
        "--clusters hands the job to another Slurm, where Intertie cannot follow it; use `sbatch`, or --at SITE"
    );
    ensure!(
        asked.part.is_empty(),
        "Slurm gets this script as it is, so write `#SBATCH hetjob` in place of --part, or add --portable"
    );
    ensure!(
        asked.env.is_empty() || script.export.all,
        "the script's --export would drop what --env sets; name the variable in --export"
    );
    let counts_gpus =
        ["gres", "gpus-per-node", "gpus-per-socket", "gpus-per-task"].iter().any(|name| script.has(name));
    ensure!(
        asked.gpus.is_none() || !counts_gpus,
        "the script counts its GPUs in another way than --gpus; override that option instead, as in --gres=gpu:2"
    );

    let written = |Given { name, value }| {
        if value.is_empty() && !takes_value(&name) {
            format!("--{name}")
        } else {
            format!("--{name}={value}")
        }
    };
    let passed = asked.options().into_iter().filter(|given| !NOT_PASSED.contains(&given.name.as_str()));
    let mut options: Vec<_> = passed.map(written).collect();
    if let Some(cpus) = asked.cpus {
        let each = part.cpus_per_task.unwrap_or(1);
        options.extend([format!("--ntasks={}", cpus / each), format!("--cpus-per-task={each}")]);
    }
    options.extend(
        asked.memory.map(|size| format!("--mem={}M", size.0.div_ceil(u64::from(part.least_nodes()) << 20))),
    );
    let limited = script.series.indices.as_ref().zip(asked.at_once);
    options.extend(limited.map(|(indices, most)| format!("--array={indices}%{most}")));
    options.extend(asked.gpus.map(|gpus| format!("--gpus={gpus}")));
    options.extend(asked.constraint.as_ref().map(|text| format!("--constraint={text}")));
    options.extend((asked.model == Some(Model::Physical)).then(|| "--exclusive".into()));
    options.extend(plan.purpose.stdin_file.as_ref().map(|path| format!("--input={}", path.display())));
    // A job that can never start would otherwise keep its place in the VO's quota for good.
    let needs_ending =
        (script.dependency.is_some() || !asked.after.is_empty()) && !script.has("kill-on-invalid-dep");
    options.extend(needs_ending.then(|| "--kill-on-invalid-dep=yes".into()));
    Ok(options)
}

fn takes_value(name: &str) -> bool {
    use intertie_slurm_syntax::options::{Kind, SBATCH};
    SBATCH.entries().any(|entry| entry.name == name && entry.kind == Kind::Value)
}
