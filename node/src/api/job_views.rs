//! A job as its user sees it.

use intertie_api_types::jobs::{Bound, JobView, TasksView};
use intertie_api_types::reservations::PortionView;
use intertie_api_types::states::{BookingStatus, JobStatus};
use intertie_core::{Binding, Job, JobState, Request, Site, SubJob, TaskCounts};
use intertie_host::clock::now;
use intertie_protocol::{Ending, Outcome, Span, Time};

use crate::daemon::{Daemon, Files, Results};
use crate::export::exit_code;

pub(super) fn portions(site: &Site, job: &Job) -> Vec<PortionView> {
    let view = |part: &SubJob| PortionView {
        id: part.job.to_string(),
        site: site.name_of(part.site),
        pool: part.pool.clone(),
        size: part.shape.into(),
        state: BookingStatus::of_part(
            JobStatus::of(part.state, part.started.is_some()),
            job.request.reserve().is_some(),
        ),
        start: part.start.to_string(),
        end: part.end.to_string(),
        started: part.started.map(|time| time.to_string()),
        exit_code: part.ending.and_then(exit_code),
        contract: part.contract.to_string(),
    };
    job.parts().map(view).collect()
}

/// A job's own last words say more of why it failed than the site's notes on its files.
fn cause_first(ending: Ending, job: &Job) -> String {
    let status = match ending {
        // The site's own words explain the statuses that a shell gives to a command which cannot be run.
        Ending::Exited(126 | 127) if !job.note.is_empty() => String::new(),
        Ending::Exited(status @ 1..) if job.last_words.is_empty() => {
            format!("it exited with status {status}")
        }
        _ => String::new(),
    };
    let parts = match ending {
        Ending::Exited(_) => [&job.last_words, &status, &job.note],
        _ => [&job.note, &job.last_words, &status],
    };
    parts.into_iter().filter(|part| !part.is_empty()).cloned().collect::<Vec<_>>().join("; ")
}

/// The results that a job which is over has left, each with its outcome. A split job has those of each part.
pub(super) fn left_under(site: &Site, job: &Job) -> Vec<(Results, Outcome)> {
    let parts: Vec<_> = job.parts().filter_map(|part| site.job(part.job)).collect();
    let left = [job].into_iter().chain(&parts).filter(|_| !job.is_live()).filter_map(Results::of);
    left.map(|(results, outcome)| (results, outcome.clone())).collect()
}

/// Where the site keeps results, and for how long.
type Keeping = (Files, Span);

pub(super) fn keeping(daemon: &Daemon) -> Keeping {
    (daemon.files.clone(), daemon.loaded().config.files.keep_results.0)
}

pub(super) fn view(site: &Site, job: &Job, (files, keep): &Keeping) -> JobView {
    let kept = left_under(site, job).into_iter().filter_map(|(id, outcome)| files.kept_since(id, &outcome));
    let tasks = site.count_tasks(job).map(
        |TaskCounts { waiting, running, done, failed, cancelled, lost, partial }| TasksView {
            waiting,
            running,
            done,
            failed,
            cancelled,
            lost,
            partial,
        },
    );
    let state = match tasks {
        Some(TasksView { running: 1.., .. }) if job.is_live() => JobStatus::Running,
        _ => JobStatus::of(job.state, job.is_running()),
    };
    let (ended, dependency) = (job.state.ended(), job.request.dependency.as_deref());
    let (mut reason, planned_start) =
        if job.is_live() { site.why_waiting(job) } else { (job.note.clone(), None) };
    if job.state == JobState::Waiting && !reason.contains(&job.note) {
        reason += &format!("; its last attempt: {}", job.note);
    }
    let attempt = job.current_attempt();
    let ending = attempt.and_then(|attempt| attempt.outcome.as_ref()).map(|outcome| outcome.ending);
    let note = Some(job.note.clone()).filter(|note| !job.is_live() && !note.is_empty());
    if let (Some(ending), JobState::Failed(_)) = (ending, job.state) {
        reason = cause_first(ending, job);
    }
    let started = attempt.and_then(|attempt| attempt.started).or(job.array().and_then(|array| array.started));
    let text = |time: Option<Time>| time.map(|time| time.to_string());
    let Request { demand, duration, .. } = job.request;
    let each = demand.spread.each * demand.nodes.into();
    JobView {
        id: job.id.to_string(),
        number: if job.request.binding() == Binding::Slurm { job.batch_id } else { job.request.number },
        slurm_id: job.request.slurm_id().map(|id| id.to_string()),
        array: job.array().map(|_| job.id).or(job.of_array()).map(|id| id.to_string()),
        index: job.place().map(|place| place.index),
        indices: job.array().and_then(|array| array.spec.series.indices.as_ref()).map(ToString::to_string),
        tasks,
        dependency: dependency.map(super::dependencies::in_words),
        input_from: dependency
            .iter()
            .flat_map(|dependency| &dependency.sources)
            .map(ToString::to_string)
            .collect(),
        name: job.request.name.clone(),
        user: job.request.user.clone(),
        vo: site.charter(job.request.vo).map(|charter| charter.name.to_string()).unwrap_or_default(),
        vo_id: job.request.vo.to_string(),
        group: job.request.group.clone(),
        state,
        reason: Some(reason).filter(|reason| !reason.is_empty()),
        note,
        held: job.is_held && job.is_live() && !job.is_running(),
        bound: match job.request.binding() {
            Binding::Portable => Bound::Portable,
            Binding::Home => Bound::Home,
            Binding::Slurm => Bound::Slurm,
        },
        delivered: job.request.personal.as_ref().is_some_and(|personal| personal.is_delivered),
        with: job.task.mounts().map(|mount| mount.path.clone()).collect(),
        image: intertie_protocol::Extra::image(&job.task.extras).map(|image| image.name.clone()),
        site: attempt.map(|attempt| site.name_of(attempt.site)),
        via: attempt
            .filter(|attempt| attempt.provider != attempt.site)
            .map(|attempt| site.name_of(attempt.provider)),
        contract: attempt.map(|attempt| attempt.contract.to_string()),
        attempt: job.attempt.as_ref().map_or(0, |attempt| attempt.number),
        ending: ending.map(|ending| ending.name().into()),
        exit_code: ending.and_then(exit_code),
        submitted: job.submitted.to_string(),
        planned_start: text(planned_start),
        started: text(started),
        ended: text(ended),
        results_expire: text(kept.min().map(|since| since + *keep)),
        elapsed_s: started.map(|started| ended.unwrap_or(now()).0.saturating_sub(started.0) / 1000),
        cpus: demand.cpus,
        nodes: demand.nodes,
        memory_bytes: demand.memory.max(Some(each.memory).filter(|bytes| (1..u64::MAX).contains(bytes))),
        gpus: demand.gpus.max(each.gpus),
        disk_bytes: job.request.disk,
        time_s: duration.0 / 1000,
        rerun: job.request.rerun,
        command: job.task.command.clone(),
        outputs: job.task.outputs.clone(),
        has_deliveries: !job.request.deliveries.is_empty(),
        reservation: job.request.within().map(|id| id.to_string()),
        parts: portions(site, job),
    }
}
