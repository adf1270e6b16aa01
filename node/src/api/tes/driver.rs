//! Takes a task through its steps. Each executor is a job whose id follows from the task's, so after a crash the steps are
//! simply taken again, and no executor runs twice.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use axum::Extension;
use intertie_api_types::cache::NewImage;
use intertie_api_types::jobs::{JobView, NewJob};
use intertie_api_types::states::JobStatus;
use intertie_core::{command, id_for_key};
use intertie_host::clock::now;
use intertie_protocol::{JobId, Part};
use intertie_runner::selection::EVERYTHING;
use tokio::sync::{Semaphore, watch};
use tokio::task::block_in_place;

use super::delivery::{Delivered, deliver};
use super::{images, inputs};
use crate::api::access::Caller;
use crate::api::{Given, jobs, requests};
use crate::daemon::{Daemon, Results};
use crate::tes::document::{ExecutorLog, FileType, State, Task, given};
use crate::tes::{self, Head, Record};

/// So many of one user's tasks move files at one time. The others hold nothing in memory while they wait.
const AT_ONCE: usize = 4;
const MOST_LINES_OF_ONE_KIND: usize = 50;
const DISK_EVERY: Duration = Duration::from_secs(5);

struct Driver {
    daemon: Arc<Daemon>,
    head: Head,
    states: watch::Receiver<State>,
    turns: Arc<Semaphore>,
}

fn key(head: &Head, executor: usize) -> String {
    format!("tes/{}/{executor}", head.id)
}

pub(super) fn job_of(daemon: &Daemon, head: &Head, executor: usize) -> JobId {
    id_for_key(daemon.net.id(), &head.user, &key(head, executor))
}

fn turns_of(user: &str) -> Arc<Semaphore> {
    static ALL: Mutex<BTreeMap<String, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());
    let mut all = ALL.lock().expect("a panic ends the process");
    all.retain(|_, turns| turns.strong_count() > 0);
    let turns = all.get(user).and_then(Weak::upgrade).unwrap_or_else(|| Semaphore::new(AT_ONCE).into());
    all.insert(user.into(), Arc::downgrade(&turns));
    turns
}

pub(super) fn start(daemon: Arc<Daemon>, head: Head) {
    if let Some(states) = daemon.tasks.states(&head.id) {
        tokio::spawn(Driver { turns: turns_of(&head.user), daemon, head, states }.drive());
    }
}

/// What a job that is over makes of its task, if it does not let the next executor start.
fn verdict(job: &JobView, ignores_error: bool) -> Option<State> {
    match job.ending.as_deref() {
        _ if job.state == JobStatus::Done => None,
        _ if job.state == JobStatus::Cancelled => Some(State::Canceled),
        Some("exited" | "signalled") if job.exit_code != Some(0) && job.started.is_some() => {
            (!ignores_error).then_some(State::ExecutorError)
        }
        Some("timed-out" | "out-of-memory") => Some(State::ExecutorError),
        Some("preempted") => Some(State::Preempted),
        _ => Some(State::SystemError),
    }
}

fn log_executor(task: &mut Task, position: usize, job: &JobView) {
    let exit_code = match job.ending.as_deref() {
        Some("timed-out") => 124,
        Some("out-of-memory") => 137,
        _ => job.exit_code.map_or(-1, Into::into),
    };
    let log = task.log();
    if log.logs.len() > position {
        return;
    }
    log.start_time = log.start_time.take().or(job.started.clone());
    log.logs.push(ExecutorLog {
        exit_code,
        start_time: job.started.clone(),
        end_time: job.ended.clone(),
        ..ExecutorLog::default()
    });
    let facts = [("job", Some(job.id.clone())), ("site", job.site.clone())];
    log.metadata
        .get_or_insert_default()
        .extend(facts.into_iter().filter_map(|(name, value)| Some((format!("{name}.{position}"), value?))));
    if job.state != JobStatus::Done {
        task.note(format!(
            "executor {position} is {}: {}",
            job.state,
            job.reason.as_deref().unwrap_or("no reason is known")
        ));
    }
}

impl Driver {
    async fn drive(self) {
        let (state, delivered) = self.run().await.unwrap_or_else(|error| {
            (State::SystemError, Delivered { failures: vec![format!("{error:#}")], ..Delivered::default() })
        });
        self.change(|Record { head, task }| {
            for lines in [&delivered.failures, &delivered.notes] {
                lines.iter().take(MOST_LINES_OF_ONE_KIND).for_each(|line| task.note(line.clone()));
                if lines.len() > MOST_LINES_OF_ONE_KIND {
                    task.note(format!("and {} more", lines.len() - MOST_LINES_OF_ONE_KIND));
                }
            }
            (task.log().outputs, task.log().end_time) = (delivered.files.clone(), Some(now().to_string()));
            for (position, output) in
                task.outputs.iter_mut().flatten().enumerate().filter(|_| state == State::Complete)
            {
                output.r#type.get_or_insert(if delivered.folders.contains(&position) {
                    FileType::Directory
                } else {
                    FileType::File
                });
            }
            head.state = state;
        })
        .await
    }

    /// Waits for a disk that is full.
    async fn change(&self, change: impl Fn(&mut Record)) {
        while let Err(error) = block_in_place(|| self.daemon.tasks.change(&self.head.id, &change)) {
            tracing::warn!("task {} cannot be written: {error}", self.head.id);
            if !intertie_host::disk::is_full(&error) {
                break;
            }
            tokio::time::sleep(DISK_EVERY).await;
        }
    }

    fn task(&self) -> Result<Task> {
        Ok(block_in_place(|| self.daemon.tasks.read(&self.head.id))
            .context("the task's file cannot be read")?
            .task)
    }

    async fn cancelled(&self) {
        self.states.clone().wait_for(|state| *state == State::Canceling).await.ok();
    }

    async fn run(&self) -> Result<(State, Delivered)> {
        let (ignores_errors, logged): (Vec<_>, _) = {
            let mut task = self.task()?;
            (
                task.executors().iter().map(|executor| executor.ignore_error == Some(true)).collect(),
                task.log().logs.len(),
            )
        };
        let (mut state, mut last) = (State::Complete, None::<(JobId, bool)>);
        let mut losses = Vec::new();
        for (position, ignores_error) in ignores_errors.into_iter().enumerate() {
            let id = job_of(&self.daemon, &self.head, position);
            if self.daemon.engine.query(move |site| site.job(id).is_none()).await {
                ensure!(position >= logged, "the site no longer knows the job of executor {position}");
                let prepare = async {
                    anyhow::Ok((
                        self.turns.acquire().await?,
                        self.prepare(position, last.as_ref().map(|(id, ..)| *id)).await?,
                    ))
                };
                let (_turn, (caller, job)) = tokio::select! {
                    biased;
                    () = self.cancelled() => return Ok((State::Canceled, Delivered::default())),
                    prepared = prepare => prepared?,
                };
                let submitted = requests::submit(
                    axum::extract::State(self.daemon.clone()),
                    Extension(caller),
                    Given(job),
                )
                .await;
                drop(
                    submitted
                        .map_err(|failure| failure.1)
                        .with_context(|| format!("executor {position} is refused"))?,
                );
            }
            let job = self.await_end(id).await?;
            self.change(|record| log_executor(&mut record.task, position, &job)).await;
            last = Some((id, job.started.is_some()));
            // The host notes only files that are lost.
            let lost =
                job.note.as_deref().and_then(|note| note.find("outputs left out").map(|at| &note[at..]));
            losses.extend(lost.map(|lost| format!("executor {position} has {lost}")));
            if let Some(verdict) = verdict(&job, ignores_error).or(lost.map(|_| State::SystemError)) {
                state = verdict;
                break;
            }
        }
        let Some((id, true)) = last.filter(|_| state != State::Canceled) else {
            return Ok((state, Delivered::default()));
        };
        let delivery = async {
            let _turn = self.turns.acquire().await?;
            deliver(
                &self.daemon,
                &self.head,
                self.task()?.outputs.unwrap_or_default(),
                self.results(id).await?,
            )
            .await
        };
        let delivered = tokio::select! {
            biased;
            () = self.cancelled() => return Ok((State::Canceled, Delivered::default())),
            delivered = delivery => delivered,
        };
        let mut delivered = delivered.unwrap_or_else(|error| Delivered {
            failures: vec![format!("{error:#}")],
            ..Delivered::default()
        });
        delivered.failures.extend(losses);
        if state == State::Complete && !delivered.failures.is_empty() {
            state = State::SystemError;
            delivered.failures.push(format!(
                "`intertie job fetch {} --to FOLDER` writes what the site has of the outputs",
                id.short()
            ));
        }
        Ok((state, delivered))
    }

    /// The archive that a job has returned, which is empty if it has returned none.
    async fn results(&self, id: JobId) -> Result<File> {
        let results = self.daemon.engine.query(move |site| {
            Results::of(&site.job(id)?)
                .filter(|(_, outcome)| outcome.outputs.is_some())
                .map(|(results, _)| results)
        });
        let path = results
            .await
            .map_or("/dev/null".into(), |results| self.daemon.files.result(results, Part::Outputs));
        File::open(path).with_context(|| format!("the results of job {} are not here", id.short()))
    }

    /// An executor that is not the last returns all of the task's files, and they are the next one's inputs.
    async fn prepare(&self, position: usize, earlier: Option<JobId>) -> Result<(Caller, NewJob)> {
        let (Self { daemon, head, .. }, task) = (self, self.task()?);
        let caller = Caller::of_owner(daemon, &head.user, &head.owner).await.map_err(|failure| failure.1)?;
        let (executor, mut job) = (&task.executors()[position], tes::job_with(&task).map_err(Error::msg)?);
        (job.input_tree, job.inputs) = match earlier {
            Some(id) => (
                None,
                Some(inputs::store(daemon, &caller, tokio::fs::File::from(self.results(id).await?)).await?),
            ),
            None => (
                inputs::tree(daemon, &caller, &head.owner, &task).await?,
                Some(inputs::archive(daemon, &caller, task.clone()).await?),
            ),
        };
        let images::Pulled { facts, tree, .. } =
            images::pull(daemon, &caller, &head.owner, &executor.image).await?;
        // The image's folders are read-only.
        let writable = ["HOME", "TMPDIR"].map(|name| (name.into(), "/tmp".into()));
        let folder = given(&executor.workdir).map(Into::into).or(facts.folder).unwrap_or("/tmp".into());
        let name = &head.name[..head.name.floor_char_boundary(255)];
        let job = NewJob {
            key: Some(key(head, position)),
            name: (!name.is_empty()).then(|| name.into()),
            command: executor.command.clone(),
            env: facts
                .variables
                .into_iter()
                .chain(writable)
                .chain(executor.env.clone().into_iter().flatten())
                .collect(),
            constraint: vec![vec![facts.architecture.parse()?]],
            image: Some(NewImage {
                tree,
                name: format!("{} (sha256:{})", executor.image, facts.id),
                folder: Some(folder),
            }),
            places: Some(tes::places(&task, executor)),
            outputs: if position + 1 == task.executors().len() {
                tes::selection(&task)
            } else {
                vec![EVERYTHING.into()]
            },
            has_links: position > 0,
            ..job
        };
        Ok((caller, job))
    }

    async fn await_end(&self, id: JobId) -> Result<JobView> {
        let mut has_cancelled = false;
        loop {
            let mut changes = self.daemon.dispatcher.follow(id);
            let job = jobs::look(&self.daemon, id).await.map_err(|failure| failure.1)?.0;
            if job.is_over() {
                return Ok(job);
            } else if job.state == JobStatus::Running && *self.states.borrow() == State::Queued {
                self.change(|Record { head, task }| {
                    head.state = if head.state == State::Queued { State::Running } else { head.state };
                    task.log().start_time = job.started.clone();
                })
                .await;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = self.cancelled(), if !has_cancelled => {
                    self.daemon.engine.execute(command::Cancel(id)).await;
                    has_cancelled = true;
                }
            }
        }
    }
}
