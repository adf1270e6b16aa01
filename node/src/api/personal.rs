//! What ties a job to its user's own account and files at home.

use axum::Json;
use axum::extract::Path;
use intertie_api_types::jobs::{Bound, NewJob, SubmitFolderView, Submitting};
use intertie_core::{After, Binding, Job, Personal};
use intertie_host::stamps::Before;
use intertie_protocol::Hash;
use intertie_runner::deputy;
use intertie_runner::selection::EVERYTHING;

use super::access::{Caller, Who};
use super::finding::find;
use super::jobs::gone;
use super::{Answer, Failure, State};
use crate::daemon::{Daemon, numbers_of};
use crate::tokens::Right;

/// The options that a portable job may take into the home Slurm. None of them changes its size or its place.
const BATCH_OPTIONS: [&str; 7] = ["account", "comment", "mail-type", "mail-user", "nice", "qos", "wckey"];

const MOST_PARENTS: usize = 10_000;

/// The Unix user as whom the site can act for this caller, or why there is none.
pub(super) fn acting_for(daemon: &Daemon, caller: &Caller) -> Result<u32, String> {
    let uid =
        caller.uid.ok_or("the call has come by a token, and not from one of the site's own accounts")?;
    let kind = daemon.loaded().config.backend.kind();
    if uid == 0 && kind.refuses_root {
        return Err(format!("{} takes no jobs from root", kind.name()));
    }
    deputy::check(daemon.folder.path(), uid).map(|()| uid).map_err(|error| format!("{error:#}"))
}

pub(super) async fn submitting(daemon: State, caller: Who) -> Answer<Submitting> {
    caller.may(Right::Create)?;
    let (acting, config) = (acting_for(&daemon, &caller), &daemon.loaded().config);
    Ok(Json(Submitting {
        site: daemon.net.name().to_string(),
        backend: config.backend.kind().word.into(),
        input_limit_bytes: config.files.input_limit(),
        needs_proof: acting.as_ref().is_ok_and(|uid| !deputy::is_direct(*uid)),
        cannot_act_as_you: acting.err(),
        slurm_config: config
            .backend
            .kind()
            .takes_scripts
            .then(|| daemon.loaded().batch.tools.config())
            .flatten()
            .map(|path| std::path::absolute(&path).unwrap_or(path).into_os_string().into()),
    }))
}

/// `acting` gives the answer of [`acting_for`]. It is asked only if the job has a use for it.
pub(super) fn of(
    daemon: &Daemon,
    job: &NewJob,
    acting: &mut impl FnMut() -> Result<u32, String>,
) -> Result<Option<Box<Personal>>, Failure> {
    let hash =
        |text: &Option<String>| text.as_deref().map(str::parse::<Hash>).transpose().map_err(Failure::invalid);
    let (mandate, kind) = (hash(&job.mandate)?, daemon.loaded().config.backend.kind());
    let is_allowed = |option: &&String| {
        let name = option.strip_prefix("--").and_then(|option| option.split_once('=')).map(|(name, _)| name);
        name.is_some_and(|name| BATCH_OPTIONS.contains(&name))
            && option.len() <= 1024
            && !option.contains('\0')
    };
    if job.batch_options.len() > BATCH_OPTIONS.len()
        || job.batch_options.iter().filter(is_allowed).count() < job.batch_options.len()
    {
        let names = BATCH_OPTIONS.join(", ");
        return Err(Failure::invalid(format!(
            "`batch_options` are written --NAME=VALUE, once each, for these names: {names}"
        )));
    }
    let binding = match job.bound {
        Bound::Portable => Binding::Portable,
        Bound::Home => Binding::Home,
        Bound::Slurm if kind.takes_scripts => Binding::Slurm,
        Bound::Slurm => return Err(Failure::invalid("this site does not run Slurm")),
    };
    let in_slurm = |id: &String| {
        id.parse().ok().filter(|_| binding == Binding::Slurm && job.slurm_after.len() <= MOST_PARENTS)
    };
    let wrong = || {
        Failure::invalid(format!(
            "only a job whose `bound` is `slurm` has Slurm's ids, such as 77_3, and at most {MOST_PARENTS}"
        ))
    };
    let slurm_id = job.slurm_id.as_ref().map(|id| in_slurm(id).ok_or_else(wrong)).transpose()?;
    let scripts = job.slurm_after.iter().map(in_slurm).collect::<Option<_>>().ok_or_else(wrong)?;
    let after = After { scripts, is_any: job.slurm_after_any };
    let is_needed = binding != Binding::Portable || job.deliver || job.at_end;
    if is_needed && mandate.is_none() {
        return Err(Failure::invalid("a job that is home-bound or delivered needs a `mandate`"));
    }
    let uid = match (is_needed || kind.is_batch()).then(&mut *acting) {
        Some(Err(why)) if is_needed => {
            return Err(Failure::refused(format!("the site cannot act as you: {why}"), vec![]));
        }
        found => found.and_then(Result::ok).filter(|uid| deputy::is_direct(*uid) || mandate.is_some()),
    };
    if let Some(hash) = mandate {
        let uploaded = daemon.files.inputs(daemon.net.id(), hash);
        daemon
            .files
            .take_upload(daemon.net.id(), hash)
            .map_err(|_| Failure::missing("that mandate is not here; upload it again"))?;
        // A proof may have been left even for a job that has no use for it, and it is removed in the same way.
        let prover = uid.or_else(|| acting().ok());
        let kept = daemon.mandates.adopt(&uploaded, hash, prover);
        kept.map_err(|error| Failure::failed(format!("the mandate could not be stored: {error}")))?;
    }
    let (script, batch_options) = (hash(&job.script)?, job.batch_options.clone());
    let personal =
        Personal { uid, mandate, binding, is_delivered: job.deliver, script, batch_options, slurm_id, after };
    Ok((personal != Personal::default()).then(|| personal.into()))
}

/// Another user's job names no file here, or an admin's fetch would replace what that user chose.
pub(super) async fn folder(
    daemon: State,
    caller: Who,
    Path(typed): Path<String>,
) -> Answer<SubmitFolderView> {
    let id = find(&daemon, &caller, Right::Read, &typed)?;
    let job = daemon.engine.query(move |site| site.job(id)).await.ok_or_else(gone)?;
    let Job { request, task, .. } = &job;
    let is_yours = request.user == caller.user;
    let outputs = if is_yours { task.outputs.clone() } else { vec![EVERYTHING.into()] };
    let bare =
        SubmitFolderView { before: Before { outputs, ..Before::default() }, is_yours, ..Default::default() };
    let Some(hash) = request.mandate().filter(|_| is_yours) else { return Ok(Json(bare)) };
    let read =
        tokio::task::spawn_blocking(move || daemon.mandates.read(hash)).await.map_err(Failure::failed)?;
    let Ok(mandate) = read else { return Ok(Json(bare)) };
    let logs = mandate.logs(numbers_of(&job)).unwrap_or_default();
    Ok(Json(SubmitFolderView {
        path: Some(mandate.folder().as_os_str().to_owned().into()),
        logs: logs.map(|path| path.map(|path| path.into_os_string().into())),
        before: Before { outputs: bare.before.outputs, ..mandate.before },
        is_yours,
    }))
}
