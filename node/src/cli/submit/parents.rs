//! The jobs that a new job waits for, and who judges that: the site, or for scripts that Slurm has as they are, Slurm.

use anyhow::{Result, ensure};
use intertie_api_types::jobs::{Bound, JobView, NUMBER_DIGITS, SubmitFolderView};
use intertie_jobfile::Way;
use intertie_slurm_syntax::dependency::{self, Kind};

use super::plan::Plan;
use super::{Jobs, warn};
use crate::cli::client::Client;
use crate::cli::job::whole;
use crate::screen::short;

#[derive(Default)]
pub(super) struct Parents {
    /// The dependency in Slurm's syntax, if the site judges it.
    pub(super) for_site: Option<String>,
    /// The same, if Slurm judges it.
    pub(super) for_slurm: Option<String>,
    pub(super) input_from: Vec<String>,
}

impl Jobs {
    /// Joins `--dependency` and `--after` into one list.
    fn dependency(&self) -> Result<Option<String>> {
        let written = self
            .file
            .script()
            .map_or(self.asked.sbatch.get("dependency"), |script| script.dependency.as_deref());
        let after = self.asked.after.iter().map(|ids| format!("afterok:{ids}"));
        ensure!(
            self.asked.after.is_empty() || !written.is_some_and(|list| list.contains('?')),
            "--after must hold in any case, so it does not go with a --dependency that has `?`"
        );
        Ok(written.map(String::from).into_iter().chain(after).reduce(|all, one| format!("{all},{one}")))
    }
}

/// The jobs and arrays that a list names and the site knows.
fn known(client: &Client, list: &dependency::List) -> Vec<(Kind, JobView)> {
    let mut found = Vec::<(Kind, JobView)>::new();
    for (kind, id) in list.ids() {
        // A short number is one of Slurm's ids, and not the beginning of another.
        let is_slurms = id.len() < NUMBER_DIGITS && id.bytes().all(|byte| byte.is_ascii_digit());
        found.extend(
            whole(client, id).ok().filter(|job| !is_slurms || job.slurm_id.is_some()).map(|job| (kind, job)),
        );
    }
    found
}

impl Plan<'_> {
    /// This must be asked before the submit folder is read, since a parent may write its results there in the meantime.
    pub(super) fn parents(&self) -> Result<Parents> {
        let named =
            self.jobs.asked.input_from.iter().flat_map(|ids| ids.split_whitespace()).map(String::from);
        let (Some(text), input_from) = (self.jobs.dependency()?, named.clone().collect()) else {
            return Ok(Parents { input_from: named.collect(), ..Parents::default() });
        };
        let list = dependency::read(&text);
        if self.way == Way::HomeSlurm {
            let is_for_site = list
                .is_ok_and(|list| known(self.client, &list).iter().any(|(_, job)| job.slurm_id.is_none()));
            let (for_site, for_slurm) = if is_for_site { (Some(text), None) } else { (None, Some(text)) };
            return Ok(Parents { for_site, for_slurm, input_from });
        }
        let list = list.map_err(|cause| anyhow::anyhow!("in --dependency: {cause}"))?;
        let implied = if self.takes_folder() { self.writers_of_folder(&list) } else { vec![] };
        Ok(Parents { for_site: Some(text), for_slurm: None, input_from: [implied, input_from].concat() })
    }

    /// Under `sbatch` a job finds in its folder what its parents have written there. A portable job takes the folder as it is
    /// now, so it is given the results that are still to come, and those that its parents are given.
    fn writers_of_folder(&self, list: &dependency::List) -> Vec<String> {
        let shares_folder = |job: &JobView| {
            let folder = self
                .client
                .get::<SubmitFolderView>(&["jobs", &job.id, "folder"], &[])
                .ok()
                .and_then(|view| view.path);
            !job.is_over() && folder.is_some_and(|path| path.as_os_str() == self.folder)
        };
        let (mut writers, mut told) = (Vec::new(), Default::default());
        for (_, parent) in known(self.client, list)
            .into_iter()
            .filter(|(kind, job)| *kind != Kind::After && shares_folder(job))
        {
            if parent.bound != Bound::Portable {
                let text = format!(
                    "job {} is home-bound, so this job will not see what that has yet to write; make both portable, or both home-bound",
                    short(parent.array.as_ref().unwrap_or(&parent.id))
                );
                warn([text.into()].iter(), &mut told);
                continue;
            }
            let earlier = parent.input_from.iter().filter(|id| !writers.contains(*id));
            let earlier: Vec<_> = earlier
                .filter(|id| whole(self.client, id).is_ok_and(|job| shares_folder(&job)))
                .cloned()
                .collect();
            writers.extend(earlier.into_iter().chain([parent.id]));
        }
        writers
    }
}
