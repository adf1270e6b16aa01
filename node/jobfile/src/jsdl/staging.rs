//! `<DataStaging>`. Only the submitter's own files are staged, by the submitter's own command.

use std::path::{Component, Path, PathBuf};

use intertie_core::{Delivery, Origin};
use intertie_host::paths::beneath;
use intertie_slurm_syntax::text::quoted;

use super::Reading;
use super::application::Application;
use super::xml::Node;
use crate::{Fault, Input, fault};

/// The name in the job's folder, without `.` parts.
pub(super) fn within(folder: Option<&str>, name: &str) -> String {
    let path = Path::new(folder.unwrap_or_default()).join(name);
    path.components().filter(|part| *part != Component::CurDir).collect::<PathBuf>().to_string_lossy().into()
}

impl Reading<'_> {
    pub(super) fn stage(&mut self, description: Node, application: &Application) -> Result<(), Fault> {
        let folder = application.folder.as_deref();
        let streams = [(Origin::Stdout, &application.output), (Origin::Stderr, &application.error)];
        let streams_into = |name: &str| -> Vec<_> {
            let matching = streams
                .iter()
                .filter(|(_, file)| file.as_ref().is_some_and(|file| within(folder, file) == name));
            matching.map(|(origin, _)| origin.clone()).collect()
        };
        for staging in description.all("DataStaging") {
            self.pass_over(staging, "FileName FilesystemName CreationFlag DeleteOnTermination Source Target");
            let Some(file) = staging.only("FileName")?.filter(|file| !file.text().is_empty()) else {
                return fault(staging.line(), "<DataStaging> needs a <FileName>");
            };
            if beneath(file.text().as_ref()).is_none() {
                self.refuse(
                    file,
                    "a staged file lies beneath the job's folder; write a relative path without `..`",
                );
            }
            let (append, overwrite) =
                match staging.only("CreationFlag")?.map(|flag| (flag, flag.text().to_ascii_lowercase())) {
                    Some((_, flag)) if flag == "append" => (true, true),
                    Some((_, flag)) if flag == "dontoverwrite" => (false, false),
                    Some((node, flag)) if flag != "overwrite" => {
                        return fault(node.line(), "write overwrite, append or dontOverwrite");
                    }
                    _ => (false, true),
                };
            let name = within(folder, file.text());
            if let Some(source) = self.local_path(staging.only("Source")?, file)? {
                self.job.inputs.push(Input::File {
                    name: name.clone(),
                    source: source.into(),
                    is_program: false,
                });
            }
            let Some(to) = self.local_path(staging.only("Target")?, file)? else { continue };
            let mut origins = streams_into(&name);
            if origins.is_empty() {
                origins.push(Origin::Output(name.clone()));
                self.job.outputs.push(name);
            }
            let delivery =
                |(index, from)| Delivery { from, to: to.clone(), append: append || index > 0, overwrite };
            self.job.deliveries.extend(origins.into_iter().enumerate().map(delivery));
        }
        if let Some(input) = application.input.as_ref().filter(|input| beneath(input.as_ref()).is_some()) {
            let name = within(folder, input);
            let is_staged = self.job.inputs.iter().any(
                |staged| matches!(staged, Input::File { name: own, .. } if Path::new(&name).starts_with(own)),
            );
            self.job.inputs.extend((!is_staged).then(|| Input::File {
                name,
                source: input.into(),
                is_program: false,
            }));
        }
        for (from, file) in streams.clone() {
            let is_staged = self.job.deliveries.iter().any(|delivery| delivery.from == from);
            let append = from == Origin::Stderr && *file == application.output;
            let to = file.clone().filter(|file| !is_staged && file != "/dev/null");
            self.job.deliveries.extend(to.map(|to| Delivery { from, to, append, overwrite: true }));
        }
        Ok(())
    }

    /// Returns the submitter's path for a source or a target. Without a URI, the file has the same name there as in the job.
    fn local_path(&mut self, end: Option<Node>, file: Node) -> Result<Option<String>, Fault> {
        let Some(end) = end else { return Ok(None) };
        self.pass_over(end, "URI");
        let uri = end.only("URI")?.unwrap_or(file);
        if let Some(relative) = uri.text().strip_prefix("file:").filter(|path| !path.starts_with('/')) {
            return Ok(Some(relative.into()));
        }
        let Ok(url) = url::Url::parse(uri.text()) else { return Ok(Some(uri.text().into())) };
        let path = Some(&url).filter(|url| url.scheme() == "file").and_then(|url| url.to_file_path().ok());
        if path.is_none() {
            // Only the scheme is quoted, since the rest of a URL may hold a password.
            let why = format!(
                "only local files are staged, not {} ones; copy the file yourself, and name it by a path or a file: URI",
                quoted(url.scheme())
            );
            self.refuse_at(
                uri.line(),
                format!("DataStaging {} of {} cannot be honoured: {why}", end.name(), quoted(file.text())),
            );
        }
        Ok(path.map(|path| path.to_string_lossy().into()))
    }
}
