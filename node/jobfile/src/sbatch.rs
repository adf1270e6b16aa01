//! An sbatch script: what its options say of the whole job, and the jobs of its array.

mod amounts;
mod begin;
mod component;
mod directives;
mod export;
mod gpus;
mod nodes;
mod notes;
mod portable;
pub(super) mod signal;
mod size;
mod streams;
mod tasks;
#[cfg(test)]
mod tests;
mod treatment;
mod variables;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use intertie_protocol::Span;
use intertie_slurm_syntax::array;
use intertie_slurm_syntax::export::Export;
use intertie_slurm_syntax::series::{Series, Streams};
use jiff::Timestamp;

use self::component::ComponentOptions;
use self::notes::{Mistake, Notes, WITHOUT_SLURM};
use super::{Circumstances, Described, Warning, Way, text};

/// A script, or a plain command, with all the sbatch options that apply to it.
pub struct Script {
    /// The script in a form that Linux can run. It is empty for a plain command.
    pub text: Arc<[u8]>,
    pub series: Series,
    /// The most tasks of an array that may run at once.
    pub at_once: Option<u32>,
    pub streams: Streams,
    pub export: Export,
    pub chdir: Option<String>,
    /// The earliest start, which may lie in the past.
    pub begin: Option<Timestamp>,
    pub hold: bool,
    pub wait: bool,
    pub signal: Option<Warning>,
    pub dependency: Option<String>,
    /// The options that are passed on when a portable job runs in the home Slurm, each as `--name=value`.
    pub home_options: Vec<String>,
    components: Vec<ComponentOptions>,
    /// What all the jobs have in common, whichever way they go.
    template: Described,
    notes: Notes,
}

impl Script {
    pub(super) fn read(
        path: &Path,
        text: &str,
        runnable: Arc<[u8]>,
        user: String,
        given: &Circumstances,
    ) -> Result<Self> {
        let file = path.display().to_string();
        ensure!(
            text.trim_start().starts_with("#!"),
            "{file}:1: this is neither a script, whose first line is like #!/bin/bash, nor JSDL; a command goes after `--`"
        );
        let name = path.file_name().map(|name| name.to_string_lossy().into());
        Self::new(Notes::new(&file), text, runnable, name, user, given)
            .map_err(|mistake| anyhow!(mistake.told(&file)))
    }

    pub(super) fn of_command(user: String, given: &Circumstances) -> Result<Self> {
        Self::new(Notes::new(""), "", Arc::default(), None, user, given)
            .map_err(|mistake| anyhow!(mistake.told("")))
    }

    fn new(
        mut notes: Notes,
        text: &str,
        runnable: Arc<[u8]>,
        name: Option<String>,
        user: String,
        given: &Circumstances,
    ) -> Result<Self, Mistake> {
        let components = directives::read(text, given, &mut notes)?;
        let (first, is_command) = (&components[0], runnable.is_empty());
        let mut job = Described { is_script: true, ..Described::default() };
        for component in &components {
            treatment::judge(component, &mut notes);
            size::read(component, given.gpus, &mut job, &mut notes)?;
            job.time = job.time.max(time(component, &mut notes)?);
        }
        let array = first
            .value("array", |list| Some(list).filter(|list| !list.is_empty()).map(array::read).transpose())?;
        let (indices, at_once) = array.flatten().unzip();
        job.name = first.text("job-name").map(text::readable).or(name);
        job.rerun = first.is_later("requeue", "no-requeue");
        job.has_tasks = !is_command || indices.is_some() || job.parts[0].cpus.is_some();
        if !job.has_tasks {
            // A command that says nothing of tasks is sized as it is without any of sbatch's options.
            (job.parts[0].cpus_per_task, job.parts[0].most_nodes) = (None, None);
        }
        portable::check_paths(first, &given.folder, &mut notes);
        // The parts of a job start together, so what one of them asks of the start holds for all.
        let any = |name: &str| components.iter().find(|component| component.has(name)).unwrap_or(first);
        let mut begin = None;
        for component in &components {
            begin =
                begin.max(component.value("begin", |text| {
                    intertie_host::clock::read_locally(|now| begin::read(text, now))
                })?);
        }
        Ok(Self {
            text: runnable,
            streams: streams::read(first, is_command, indices.is_some())?,
            series: Series {
                name: job.name.clone().unwrap_or("command".into()),
                user,
                first: indices
                    .as_ref()
                    .map_or(given.number, |all| array::first_number(given.number, all.count())),
                indices,
            },
            at_once: at_once.flatten(),
            export: export::read(first, &given.variables, &mut notes),
            chdir: portable::chdir(first, &given.folder),
            begin,
            hold: any("hold").has("hold"),
            wait: any("wait").has("wait"),
            signal: any("signal").value("signal", signal::read)?,
            dependency: any("dependency")
                .text("dependency")
                .filter(|list| !list.is_empty())
                .map(text::readable),
            home_options: treatment::home_options(first),
            template: job,
            notes: notes.sorted(),
            components,
        })
    }

    /// Whether the script, a variable or the command line gives the option of this long name.
    pub fn has(&self, name: &str) -> bool {
        self.components
            .iter()
            .any(|component| component.has(intertie_slurm_syntax::options::usual_name(name)))
    }

    /// The files that the tasks of a portable array read as standard input, if each has its own. They all travel together.
    pub fn inputs_of_tasks(&self) -> impl Iterator<Item = super::Input> {
        portable::inputs_of_tasks(self)
    }

    pub(super) fn count(&self) -> usize {
        self.series.count() as usize
    }

    pub(super) fn job(&self, position: usize, way: Way) -> Result<Described> {
        let mut job = self.template.clone();
        self.notes.add_to(&mut job, way)?;
        if job.has_tasks {
            job.env.extend(self.series.variables(position));
        }
        match way {
            Way::HomeSlurm => (job.constraint, job.hardware) = Default::default(),
            Way::HomeOther => {}
            Way::Portable => portable::complete(self, position, &mut job),
        }
        Ok(job)
    }
}

fn time(component: &ComponentOptions, notes: &mut Notes) -> Result<Option<Span>, Mistake> {
    let is_endless =
        |text: &str| ["infinite", "unlimited", "-1"].iter().any(|word| text.eq_ignore_ascii_case(word));
    let time = component
        .value("time", |text| if is_endless(text) { Ok(Span::ZERO) } else { text.parse::<Span>() })?;
    if time == Some(Span::ZERO) {
        let text = "--time asks for no limit, and this job needs one; give the longest that it may run";
        notes.refuse(component.place("time"), WITHOUT_SLURM, text);
    }
    Ok(time.filter(|time| *time > Span::ZERO))
}
