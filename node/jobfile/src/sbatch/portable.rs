//! How a script runs in a sandbox: its command, what is sent with it, and where its streams are delivered.

use std::path::{self, Path};

use intertie_api_types::preamble::after;

use super::Script;
use super::component::ComponentOptions;
use super::notes::{Notes, WITHOUT_SLURM};
use crate::{Described, Input, Way, text};

const SCRIPT: &str = ".intertie-script";
const INPUT: &str = ".intertie-input";

/// Returns the folder that `--chdir` names. A folder within the submit folder is given as a path from there.
pub(super) fn chdir(given: &ComponentOptions, submit_folder: &Path) -> Option<String> {
    let named = text::readable(given.text("chdir")?);
    match Path::new(&named).strip_prefix(submit_folder) {
        Ok(within) if submit_folder.is_absolute() => Some(Path::new(".").join(within).display().to_string()),
        _ => Some(named),
    }
}

/// Refuses the paths that a job cannot be given.
pub(super) fn check_paths(given: &ComponentOptions, submit_folder: &Path, notes: &mut Notes) {
    for name in ["chdir", "input", "output", "error"] {
        if !given.text(name).is_none_or(text::is_utf8) {
            notes.refuse(
                given.place(name),
                WITHOUT_SLURM,
                &format!("--{name} names a path that is not UTF-8; rename it"),
            );
        }
    }
    let leads_out =
        |part: path::Component| !matches!(part, path::Component::Normal(_) | path::Component::CurDir);
    if chdir(given, submit_folder).is_some_and(|folder| Path::new(&folder).components().any(leads_out)) {
        let text = "--chdir of a portable job must name a folder within the submit folder, without `..`; submit from that folder, or use --home";
        notes.refuse(given.place("chdir"), &[Way::Portable], text);
    }
}

pub(super) fn complete(script: &Script, position: usize, job: &mut Described) {
    let is_command = script.text.is_empty();
    if !is_command {
        job.command = vec![format!("./{SCRIPT}")];
        job.inputs.push(Input::Script { name: SCRIPT.into(), text: script.text.clone() });
    }
    if let Some(folder) = &script.chdir {
        // The script stays in the top folder, so its path is made absolute before the job leaves that.
        let anchor = if is_command {
            ""
        } else {
            "folder=$1 script=$PWD/$2; shift 2; set -- \"$folder\" \"$script\" \"$@\"; "
        };
        job.command =
            after(&format!("{anchor}cd \"./$1\"; "), vec![folder.clone()], std::mem::take(&mut job.command));
    }
    if has_input_for_each_task(script) {
        job.command = after(
            "exec <\"$1-$SLURM_ARRAY_TASK_ID\"; ",
            vec![INPUT.into()],
            std::mem::take(&mut job.command),
        );
    } else if let Some(source) = input_at(script, position).filter(|path| path != "/dev/null") {
        job.command = after("exec <\"$1\"; ", vec![INPUT.into()], std::mem::take(&mut job.command));
        job.inputs.push(Input::File { name: INPUT.into(), source: source.into(), is_program: false });
    }
    let logs = script.streams.logs(&script.series, position, script.chdir.as_deref());
    job.deliveries.extend(logs.into_iter().map(Into::into));
}

fn input_at(script: &Script, position: usize) -> Option<String> {
    script.streams.input.as_ref()?;
    let [input, ..] = script.streams.within(&script.series, position, script.chdir.as_deref());
    input
}

fn has_input_for_each_task(script: &Script) -> bool {
    script.series.count() > 1 && input_at(script, 0) != input_at(script, 1)
}

pub(super) fn inputs_of_tasks(script: &Script) -> impl Iterator<Item = Input> {
    let indices =
        script.series.indices.iter().filter(|_| has_input_for_each_task(script)).flat_map(|all| all.iter());
    indices.enumerate().filter_map(|(position, index)| {
        Some(Input::File {
            name: format!("{INPUT}-{index}"),
            source: input_at(script, position)?.into(),
            is_program: false,
        })
    })
}
