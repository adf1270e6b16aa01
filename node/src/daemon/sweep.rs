//! Deleting what no job or contract needs any more.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use intertie_core::{Binding, Job, JobState, Record, Site, StoreReader};
use intertie_host::clock::now;
use intertie_host::disk::{Disk, Whose};
use intertie_protocol::Span;

use super::{Daemon, files, mandates};

const EVERY: Duration = Duration::from_secs(300);
const PRESSED_EVERY: Duration = Duration::from_secs(1);

/// How long the site keeps what a job that is not done would need in order to be retried.
pub(crate) const RETRY_WITHIN: Span = Span::days(3);
/// Only so many of the newest jobs and arrays are kept for that.
const MOST_RETRIED: usize = 10_000;

pub(super) fn worth_retrying(daemon: &Daemon) -> impl Iterator<Item = Job> {
    let is_recent = |job: &Job| job.state.ended().is_some_and(|ended| ended + RETRY_WITHIN > now());
    daemon.store.page_back(Job::KIND, &[]).take(MOST_RETRIED).filter_map(move |(_, record)| match record {
        Record::Job(job)
            if !matches!(job.state, JobState::Done(_))
                && job.request.binding() != Binding::Slurm
                && is_recent(&job) =>
        {
            Some(job)
        }
        _ => None,
    })
}

/// It also counts what each user keeps.
pub(super) async fn regularly(daemon: Arc<Daemon>) {
    let (mut reloads, mut unchecked_since) = (daemon.loaded.subscribe(), SystemTime::UNIX_EPOCH);
    loop {
        // A purge that a crash cut short is not asked for again.
        for contract in daemon.backend.contracts().unwrap_or_default() {
            let entry = daemon.engine.query(move |site| site.entry(contract)).await;
            if entry.is_some_and(|entry| entry.is_purged()) {
                daemon.backend.purge(contract).await;
            }
        }
        let look =
            |site: &Site| (files::inputs_in_use(site), files::inputs_by_user(site), mandates::in_use(site));
        let ((mut needed, used, mut mandates), own) = (daemon.engine.query(look).await, daemon.clone());
        let sweep = move || {
            let (config, files) = (&own.loaded().config, &own.files);
            own.launches.sweep(|contract| own.store.entry(contract).is_none_or(|entry| entry.is_purged()));
            let mut only_for_retries = HashSet::new();
            for Job { request, own_inputs, .. } in worth_retrying(&own) {
                let inputs = own_inputs.map(|inputs| files::inputs_name(own.net.id(), inputs.hash));
                only_for_retries.extend(inputs.filter(|name| needed.insert(name.clone())));
                mandates.extend(request.mandate());
            }
            mandates.extend(own.mandates_of_deeds()?);
            mandates.extend(own.tokens.all(now()).into_iter().filter_map(|token| token.mandate));
            mandates.extend(own.tasks.mandates_in_use());
            // Files are aged by the system's clock.
            if intertie_host::clock::jump().is_none() {
                own.tasks.sweep(config.files.keep_results.0);
                files.sweep_inputs(&needed, SystemTime::now() - files::UNUSED_FOR)?;
                files.sweep_results(&own.store, config.files.keep_results.0)?;
                own.mandates.sweep(&mandates, config.files.keep_results.0)?;
            }
            let next = files.sweep_unnamed(&own.store, unchecked_since)?;
            files.count(own.net.id(), used, &own.store, config.limits.user_results.0.0, &only_for_retries)?;
            std::io::Result::Ok(next)
        };
        match tokio::task::spawn_blocking(sweep).await.unwrap_or_else(|error| Err(error.into())) {
            Ok(next) => unchecked_since = next,
            Err(error) => tracing::warn!("old files could not be deleted: {error}"),
        }
        tokio::time::timeout(EVERY, reloads.changed()).await.ok();
    }
}

/// While the disk is tight, inputs that no job needs are not kept for the next one.
pub(super) async fn when_pressed(daemon: Arc<Daemon>) {
    loop {
        let (begun, own) = (Instant::now(), daemon.clone());
        let is_pressed = move || {
            let room = Disk::of(own.files.inputs_folder()).room(Whose::Guest);
            let files = &own.loaded().config.files;
            room / 2 < files.input_limit().max(files.disk_limit()) && own.files.input_bytes() > room / 16
        };
        if tokio::task::spawn_blocking(is_pressed).await.unwrap_or(false) {
            // Whoever takes inputs into use renews them first, and may then be a moment ahead of the state machine.
            let before = SystemTime::now() - Duration::from_secs(3);
            let needed = daemon.engine.query(files::inputs_in_use).await;
            let files = daemon.files.clone();
            tokio::task::spawn_blocking(move || files.sweep_inputs(&needed, before)).await.ok();
        }
        tokio::time::sleep(PRESSED_EVERY.max(begun.elapsed() * 20)).await;
    }
}
