//! From the jobs of a command line to the requests for them. All is checked before anything is sent.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use intertie_api_types::jobs::{Bound, NewJob, SeenAs, Signal, Submitting, Uploaded};
use intertie_api_types::site::VerdictView;
use intertie_backend::Kind;
use intertie_core::{Origin as Stream, SlurmId};
use intertie_jobfile::{Described, Input, Script, Way};
use intertie_protocol::{Hash, Size, SubmitFolder};
use intertie_runner::deputy::proofs;
use intertie_runner::mandate;
use intertie_runner::mandate::{Mandate, Printing};
use intertie_runner::selection::{EVERYTHING, is_hidden};
use intertie_runner::wrapper::DEFAULT_PATH;

use super::image::Chosen;
use super::sbatch::Sbatch;
use super::with::With;
use super::{Jobs, Origin, array, at_end, before, home, missing, trees, warn};
use crate::cli::client::Client;
use crate::cli::inputs::{Inputs, Wanted, place_of};

/// What the caller is going to do with the jobs.
#[derive(Default)]
pub(super) struct Purpose {
    /// Whether it shows the job's output as that comes.
    pub(super) is_run: bool,
    pub(super) streams_stdin: bool,
    /// The file that holds the standard input of a script which Slurm gets as it is.
    pub(super) stdin_file: Option<PathBuf>,
}

pub(super) struct Plan<'a> {
    pub(super) jobs: &'a Jobs,
    pub(super) client: &'a Client,
    pub(super) site: Submitting,
    pub(super) way: Way,
    /// The submit folder.
    pub(super) folder: PathBuf,
    pub(super) purpose: Purpose,
    with: With,
    image: Option<Chosen>,
}

/// The uploads that hold a job's inputs, each by its hash.
#[derive(Clone, Default)]
struct Sent {
    tree: Option<String>,
    archive: Option<String>,
    has_links: bool,
}

/// What all the requests have in common.
pub(super) struct Common {
    pub(super) mandate: Mandate,
    pub(super) template: NewJob,
    /// What has been uploaded for each set of files that a job file stages.
    uploaded: BTreeMap<Vec<Input>, Sent>,
    /// It is removed again if no job is submitted.
    pub(super) proof: Option<tempfile::TempPath>,
    /// How Slurm gets the script if it gets that as it is, and then its id for the job or the array.
    pub(super) sbatch: Option<Sbatch>,
    pub(super) slurms_id: Option<u32>,
    /// The dependency, if Slurm judges it.
    pub(super) slurms_dependency: Option<String>,
}

impl Jobs {
    pub(super) fn plan<'a>(&'a self, client: &'a Client) -> Result<Plan<'a>> {
        let site: Submitting = client.get(&["submitting"], &[])?;
        let (way, folder) =
            (self.way(Some(&site)), std::env::current_dir().context("the current folder is gone")?);
        ensure!(
            self.asked.with.is_empty() && self.asked.image.is_none() || way == Way::Portable,
            "--with and --image are for a portable job, and a job with --home runs on this site's own system; remove one or the other"
        );
        let (with, image) = (With::named(&self.asked.with, &folder)?, Chosen::by(self)?);
        if image.is_some() && with.needs_python() {
            crate::screen::tell(
                "warning: the virtual environment uses the system's Python, so the image must have that same one",
            );
        }
        let mut plan =
            Plan { jobs: self, client, site, way, folder, purpose: Purpose::default(), with, image };
        if plan.takes_folder() {
            plan.with.rely_on_links_in(&plan.folder);
        }
        Ok(plan)
    }

    /// Asks where the first job would fit.
    pub(in crate::cli) fn explain(&self, client: &Client) -> Result<Vec<VerdictView>> {
        let plan = self.plan(client)?;
        let job = self.sent(plan.way).next().context("the file describes no job")??;
        ensure!(job.refusals.is_empty(), "{}", job.refusals.join("\n"));
        let inputs = plan.gather(&job.inputs)?;
        let sizes = plan.with.folders.iter().map(|folder| Ok(trees::describe(client, folder)?.size));
        let sizes = sizes.collect::<Result<Vec<_>>>()?.into_iter().chain(inputs.as_ref().map(Inputs::bytes));
        let unsent = || Hash([0; 32]).to_string();
        let template = NewJob {
            image: plan.image.as_ref().map(|image| image.as_tree(unsent())),
            input_bytes: sizes
                .chain(plan.image.as_ref().map(Chosen::least_bytes))
                .reduce(u64::saturating_add),
            with: plan.with.folders.iter().flat_map(|folder| trees::mounts(folder, unsent())).collect(),
            has_links: inputs.iter().flat_map(Inputs::links).next().is_some(),
            ..plan.template(inputs.as_ref())?
        };
        client.post(&["explain"], &plan.request(job, &template))
    }
}

impl Plan<'_> {
    pub(super) fn script(&self) -> Option<&Script> {
        self.jobs.file.script()
    }

    /// Whether the submit folder travels although no `--input` names it. With `--portable`, an input that the folder
    /// would not have brought is sent in addition to it.
    pub(super) fn takes_folder(&self) -> bool {
        let asked = &self.jobs.asked;
        let is_addition = |path: &PathBuf| {
            let place = place_of(path).unwrap_or_default();
            place.iter().any(is_hidden)
                || self.folder.join(place).canonicalize().ok() != path.canonicalize().ok()
        };
        let is_wanted = if asked.portable {
            asked.input.iter().all(is_addition)
        } else {
            self.jobs.is_script() && asked.input.is_empty()
        };
        self.way == Way::Portable && is_wanted
    }

    /// `run` shows a script's two streams apart, unless the script names files for them.
    pub(super) fn keeps_streams_apart(&self) -> bool {
        let names_files = self.script().is_some_and(|script| script.has("output") || script.has("error"));
        self.way != Way::HomeSlurm && !names_files && (self.purpose.is_run || !self.jobs.is_script())
    }

    /// Whether the user expects results in the submit folder without a further command.
    pub(super) fn wants_delivery(&self) -> bool {
        let prints_to_file = self
            .script()
            .is_some_and(|script| script.streams.output.is_some() || script.streams.error.is_some());
        match self.way {
            Way::Portable => {
                prints_to_file
                    || self.script().is_some()
                        && (self.jobs.asked.portable || self.jobs.asked.on_end.is_some())
            }
            _ => prints_to_file && self.keeps_streams_apart(),
        }
    }

    fn gather(&self, staged: &[Input]) -> Result<Option<Inputs>> {
        let (named, takes_folder) = (&self.jobs.asked.input, self.takes_folder());
        if self.way != Way::Portable || !takes_folder && named.is_empty() && staged.is_empty() {
            return Ok(None);
        }
        if let Some(system) = SubmitFolder::obstacle(&self.folder).filter(|_| takes_folder) {
            bail!(
                "the submit folder {} cannot travel with the job, since it would cover the system folder {system} there; \
                 submit from a folder of the job's own, or name what the job needs with --input",
                self.folder.display()
            );
        }
        let covered: Vec<_> =
            self.with.paths().flat_map(|path| path.strip_prefix(&self.folder)).map(PathBuf::from).collect();
        let (keys, covered) = (&self.client.folder.keys(), &covered);
        let inputs = Inputs::gather(Wanted { takes_folder, named, staged, keys, covered })?;
        let (bytes, limit) = (Size(inputs.bytes()), Size(self.site.input_limit_bytes));
        ensure!(
            bytes <= limit,
            "the inputs are {bytes}, and the site's `input_limit` is {limit}. {}",
            inputs.largest()
        );
        Ok(Some(inputs))
    }

    /// The variables that are sent with a portable job, or that `--env` sets for any.
    fn variables(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let exported =
            self.script().filter(|_| self.way == Way::Portable).map(|script| script.export.named.clone());
        let set =
            self.jobs.asked.env.iter().cloned().map(|(name, value)| (name.into_vec(), value.into_vec()));
        let of_image = || self.image.iter().flat_map(Chosen::variables);
        let path =
            of_image().filter(|(name, _)| *name == "PATH").last().map_or(DEFAULT_PATH, |(_, path)| path);
        let brought =
            of_image().map(|(name, value)| (name.into(), value.into())).chain(self.with.variables(path));
        // A shell's history would come home as a result.
        let kind = std::env::var_os("TERM").map(|kind| ("TERM".into(), kind.into_vec()));
        let terminal = kind
            .into_iter()
            .chain([("HISTFILE".into(), "/dev/null".into())])
            .filter(|_| self.jobs.has_terminal);
        let all = brought.chain(terminal).chain(exported.into_iter().flatten()).chain(set);
        all.collect::<BTreeMap<_, _>>().into_iter().collect()
    }

    /// Whether the job is looked at for what it needs of its host.
    fn is_checked(&self) -> bool {
        self.way == Way::Portable && !self.jobs.asked.unchecked && self.image.is_none()
    }

    fn survey<'s>(
        &'s self,
        inputs: Option<&'s Inputs>,
        variables: &'s [(Vec<u8>, Vec<u8>)],
    ) -> missing::Survey<'s> {
        let text = self.script().map_or(&[][..], |script| &script.text);
        let name = if let Origin::File(path) = &self.jobs.origin {
            path.display().to_string()
        } else {
            "the script".into()
        };
        missing::Survey {
            name,
            text,
            words: &self.jobs.words,
            variables,
            folder: &self.folder,
            inputs,
            with: &self.with,
        }
    }

    fn template(&self, inputs: Option<&Inputs>) -> Result<NewJob> {
        let (script, variables, is_slurms) = (self.script(), self.variables(), self.way == Way::HomeSlurm);
        let mut job = NewJob {
            bound: match self.way {
                Way::Portable => Bound::Portable,
                Way::HomeOther => Bound::Home,
                Way::HomeSlurm => Bound::Slurm,
            },
            begin: script.and_then(|script| script.begin).map(|time| time.to_string()),
            hold: script.is_some_and(|script| script.hold),
            signal: script.and_then(|script| script.signal).filter(|_| !is_slurms).map(|warning| Signal {
                number: warning.number,
                before_s: (warning.before.0 / 1000).try_into().unwrap_or(u16::MAX),
                to_command: warning.is_for_shell || !self.jobs.is_script(),
            }),
            batch_options: script
                .filter(|_| !is_slurms)
                .map(|script| script.home_options.clone())
                .unwrap_or_default(),
            stdin: self.purpose.streams_stdin || self.jobs.has_terminal,
            terminal: self.jobs.has_terminal,
            ..NewJob::default()
        };
        if self.way != Way::Portable {
            return Ok(job);
        }
        let keeps_path = self.takes_folder()
            || self.jobs.is_script()
            || !self.with.folders.is_empty()
            || self.image.is_some();
        if keeps_path && SubmitFolder::obstacle(&self.folder).is_none() {
            let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
            let is_within = |home: &Path| home != self.folder && home.starts_with(&self.folder);
            let home = home.filter(|home| !is_within(home) && SubmitFolder::obstacle(home).is_none());
            let text = |path: &Path| {
                path.to_str().map(String::from).context("the submit folder's path is not UTF-8; rename it")
            };
            let is_needed = self.survey(inputs, &variables).spells_folder();
            job.seen_as = Some(SeenAs {
                path: text(&self.folder)?,
                home: home.as_deref().map(text).transpose()?,
                is_needed,
                umask: mandate::umask(),
            });
        }
        if self.is_checked() {
            job.modules = self.survey(inputs, &variables).modules();
        }
        for (name, value) in variables {
            match (str::from_utf8(&name), str::from_utf8(&value)) {
                (Ok(name), Ok(value)) => drop(job.env.insert(name.into(), value.into())),
                _ => job.env_bytes.push((name, value)),
            }
        }
        Ok(job)
    }

    fn request(&self, mut job: Described, template: &NewJob) -> NewJob {
        if self.way == Way::Portable {
            let place = |stream| {
                job.deliveries.iter().find(|one| one.from == stream).map(|one| Path::new(".").join(&one.to))
            };
            let is_shared = place(Stream::Stdout).is_some() && place(Stream::Stdout) == place(Stream::Stderr);
            let interpreter = self
                .script()
                .and_then(|script| intertie_host::shebang::interpreter(&script.text)?.into_iter().next());
            self.image.iter().for_each(|image| image.complete(&mut job.command, self.jobs.words.len()));
            job.command = intertie_jobfile::launched(
                job.command,
                interpreter.as_deref(),
                is_shared && !self.keeps_streams_apart(),
            );
            job.outputs.extend(job.outputs.is_empty().then(|| EVERYTHING.into()));
            job.env.extend(template.env.clone());
            // An image takes the place of the host's system.
            let needs = self
                .image
                .as_ref()
                .map_or_else(|| self.with.needs.clone(), |image| vec![image.architecture.clone()]);
            if !needs.is_empty() {
                job.constraint = intertie_slurm_syntax::constraint::both(&job.constraint, &vec![needs]);
            }
        } else {
            job.outputs.clear();
        }
        if self.way == Way::HomeSlurm {
            // Slurm knows its nodes' features better than the site does.
            job.constraint.clear();
        }
        self.jobs.asked.request(job, template.clone())
    }

    /// Looks at every job, and notes which files of the submit folder their results may replace.
    fn check(&self) -> Result<(Described, BTreeSet<String>, BTreeSet<String>)> {
        let (mut told, mut found, mut first) = (BTreeSet::new(), BTreeSet::new(), None);
        let (mut outputs, mut places) = (BTreeSet::new(), BTreeSet::new());
        for job in self.jobs.sent(self.way) {
            let job = job?;
            warn(job.warnings.iter(), &mut told);
            ensure!(job.refusals.is_empty(), "{}", job.refusals.join("\n"));
            for input in &job.inputs {
                if let Input::File { source, .. } = input
                    && found.insert(source.clone())
                {
                    source
                        .metadata()
                        .with_context(|| format!("cannot read the input {}", source.display()))?;
                }
            }
            outputs.extend(job.outputs.iter().cloned());
            places.extend(job.deliveries.iter().map(|delivery| delivery.to.clone()));
            first.get_or_insert(job);
        }
        Ok((first.context("the file describes no job")?, outputs, places))
    }

    /// Checks the jobs, and uploads what they have in common.
    pub(super) fn prepare(&self) -> Result<Common> {
        if let Some(why) = self.site.cannot_act_as_you.as_ref().filter(|_| self.way != Way::Portable) {
            bail!(
                "the job is bound to this site, where it would run as you, and the site cannot act as you: {why}.\n\
                 To run it in a sandbox at any site, add `#INTERTIE --portable` to the script or --portable to the command."
            );
        }
        let at_end = at_end::of(self.jobs, &self.site)?;
        let (first, outputs, mut places) = self.check()?;
        let parents = self.parents()?;
        places.extend(
            self.jobs.array().filter(|_| self.wants_delivery()).into_iter().flat_map(array::logs_in_the_way),
        );
        let inputs = self.gather(&first.inputs)?;
        let variables = self.variables();
        let survey = self.survey(inputs.as_ref(), &variables);
        if self.is_checked() && (survey.has_code() || inputs.is_some()) {
            survey.check(|| self.client.get(&["modules"], &[]))?;
        }
        let printing = self.script().map(|script| Printing {
            series: script.series.clone(),
            streams: script.streams.clone(),
            chdir: script.chdir.clone(),
        });
        let home = (self.way != Way::Portable).then(|| home::job(self.jobs, self, &first)).transpose()?;
        let sbatch = (self.way == Way::HomeSlurm)
            .then(|| Sbatch::prepare(self.jobs, self, self.client, &first))
            .transpose()?;
        if let Some(Printing { series, streams, chdir }) =
            printing.as_ref().filter(|_| home.is_some() && self.wants_delivery())
        {
            places.extend(streams.logs(series, 0, chdir.as_deref()).into_iter().map(|log| log.path));
        }
        let outputs = if home.is_some() { BTreeSet::new() } else { outputs };
        let before = before::take(self.jobs, inputs.as_ref(), outputs, places);
        let mut mandate = Mandate::new(self.folder.clone(), before, printing, home);
        mandate.at_end = at_end;

        let mut template = self.template(inputs.as_ref())?;
        template.deliver = self.wants_delivery() && self.site.cannot_act_as_you.is_none();
        template.at_end = mandate.at_end.is_some();
        (template.dependency, template.input_from) = (parents.for_site, parents.input_from);
        template.array =
            self.jobs.array().map(|script| self.jobs.new_array(script, self.way, self.client)).transpose()?;
        template.with = trees::send(self.client, &self.with)?;
        template.image = self
            .image
            .as_ref()
            .map(|image| image.send(self.client, self.site.input_limit_bytes))
            .transpose()?;
        template.script = self.identity().map(|hash| hash.to_string());
        let uploaded = BTreeMap::from([(first.inputs.clone(), self.upload(inputs, &first.inputs)?)]);
        let is_needed = template.deliver || template.at_end || mandate.home.is_some();
        let acts_as_user = is_needed || Kind::is_batch_word(&self.site.backend);
        let (needs_proof, mut proof) = (self.site.needs_proof && acts_as_user, None);
        if is_needed || needs_proof || !mandate.before.stamps.is_empty() {
            let bytes = serde_json::to_vec(&mandate)?;
            ensure!(
                bytes.len() as u64 <= mandate::LARGEST,
                "the names of the job's files are too many; pack the files into an archive"
            );
            let hash = Hash::of(&bytes);
            self.client.upload::<Uploaded>(&["inputs"], &[], bytes.into())?;
            if needs_proof {
                let left = proofs::leave(self.client.folder.path(), hash)
                    .context("cannot leave a proof for the site's deputy")?;
                proof = Some(tempfile::TempPath::try_from_path(left)?);
            }
            template.mandate = Some(hash.to_string());
        }
        Ok(Common {
            mandate,
            template,
            uploaded,
            proof,
            sbatch,
            slurms_id: None,
            slurms_dependency: parents.for_slurm,
        })
    }

    /// What tells a retry from another job, where the inputs are whatever the submit folder holds by then.
    fn identity(&self) -> Option<Hash> {
        let script = self.script().filter(|_| self.takes_folder() || self.way != Way::Portable)?;
        Some(Hash::of(&[self.folder.as_os_str().as_bytes(), b"\0", &script.text].concat()))
    }

    fn upload(&self, inputs: Option<Inputs>, staged: &[Input]) -> Result<Sent> {
        let Some(inputs) = inputs else { return Ok(Sent::default()) };
        let sources = staged
            .iter()
            .filter_map(|input| if let Input::File { source, .. } = input { Some(source) } else { None });
        let named = self
            .folder
            .join(format!("{:?}", self.jobs.asked.input.iter().chain(sources).collect::<Vec<_>>()));
        let tree =
            inputs.is_tree().then(|| trees::upload_inputs(self.client, &inputs, &named)).transpose()?;
        let mut bytes = Vec::new();
        let upload = || {
            inputs.pack(&mut bytes)?;
            anyhow::Ok(self.client.upload::<Uploaded>(&["inputs"], &[], bytes.into())?.inputs)
        };
        Ok(Sent {
            tree,
            archive: inputs.has_archive().then(upload).transpose()?,
            has_links: inputs.links().next().is_some(),
        })
    }

    /// Each with its inputs uploaded.
    pub(super) fn requests<'r>(
        &'r self,
        common: &'r mut Common,
    ) -> impl Iterator<Item = Result<NewJob>> + 'r {
        (0..).zip(self.jobs.sent(self.way)).map(move |(index, job)| {
            let mut job = job?;
            let staged = std::mem::take(&mut job.inputs);
            if !common.uploaded.contains_key(&staged) {
                let uploaded = self.upload(self.gather(&staged)?, &staged)?;
                common.uploaded.insert(staged.clone(), uploaded);
            }
            let Sent { tree: input_tree, archive: inputs, has_links } = common.uploaded[&staged].clone();
            let key = if index == 0 { self.jobs.key.clone() } else { format!("{}/{index}", self.jobs.key) };
            // Only a job that is told its number, or whose files are found by it, has one.
            let is_numbered = job.has_tasks || common.template.deliver || self.way != Way::Portable;
            let number = self.script().filter(|_| is_numbered).map(|script| script.series.first + index);
            Ok(NewJob {
                slurm_id: common.slurms_id.map(|job| SlurmId { job, index: None }.to_string()),
                key: Some(key),
                inputs,
                input_tree,
                has_links,
                number,
                ..self.request(job, &common.template)
            })
        })
    }
}
