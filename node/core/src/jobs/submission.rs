//! Taking a user's request, and making a job of it.

use std::sync::Arc;

use intertie_protocol::{
    Blob, Extra, Feature, Hash, JobId, Refusal, RuleName, SiteId, Span, Task, Time, codec,
};
use intertie_slurm_syntax::array::first_number;

use super::dependencies::is_left_to_tasks;
use super::{Jobs, wait_ends};
use crate::base::Base;
use crate::config::SiteConfig;
use crate::consumer::Consumer;
use crate::context::Context;
use crate::eligibility::Eligibility;
use crate::records::{
    Array, ArraySpec, Binding, Condition, Dependency, Grouping, Job, JobState, Lines, Mark, Request, Role,
    marked,
};

#[derive(Clone, Debug)]
pub struct Submission {
    /// A key that the client chooses. Submissions with the same user and key name the same job, so that a retry is safe.
    pub key: String,
    pub request: Request,
    pub task: Task,
}

/// The submission of an array. Its request and task are those of each of the array's tasks.
#[derive(Clone, Debug)]
pub struct ArraySubmission {
    pub submission: Submission,
    pub spec: ArraySpec,
    /// One line for each task, if the array has lines.
    pub lines: Vec<String>,
}

/// Why a submission made no job.
#[derive(Clone, Debug)]
pub enum Rejection {
    Invalid(String),
    /// The key belongs to this other job.
    KeyReused(JobId),
    Refused(Vec<(SiteId, Refusal)>),
}

/// What a submission has come to.
pub(crate) enum Submitted {
    /// The submission repeats the submission that made this job.
    Before(JobId),
    /// The job has yet to be checked against what the federation could ever serve, and is not stored.
    New(Box<Job>),
}

impl Jobs {
    /// Checks a submission, and makes a job of it unless it is a repeat. `also_waiting` is the number of co-allocations that
    /// wait, which count against the same limit as waiting jobs.
    pub(crate) fn receive(
        &mut self,
        base: &Base,
        submission: Submission,
        array: Option<ArraySpec>,
        lines: &[String],
        also_waiting: usize,
    ) -> Result<Submitted, Rejection> {
        let (Submission { key, request, task }, cx) = (submission, &base.cx);
        let number = array.as_ref().map(|spec| spec.series.first).or(request.number);
        let request = Request { features: Extra::features(&task.extras), number, ..request };
        let plain = id_for_key(cx.me, &request.user, &key);
        let id = match number {
            Some(number) if array.is_some() => marked(plain, number, Mark::Array),
            Some(number) => numbered(plain, number),
            None => plain,
        };
        if let Some(job) = self.stored(cx, id).or_else(|| (id != plain).then(|| self.stored(cx, plain))?) {
            let mut line_of = self.lines_of(cx, &job);
            let is_same = was_submitted_as(&job, &request, &task)
                && job.array().map(|own| &own.spec) == array.as_ref()
                && (0..).zip(lines).all(|(position, line)| line_of(position).as_ref() == Some(line));
            return if is_same || job.is_doubted {
                Ok(Submitted::Before(job.id))
            } else {
                Err(Rejection::KeyReused(job.id))
            };
        }
        if request.reserve().is_none() {
            task.check().map_err(|invalid| Rejection::Invalid(invalid.to_string()))?;
        }
        check_request(&request)?;
        array.iter().try_for_each(|spec| check_array(&request, &task, spec, lines))?;
        // All the tasks of Slurm's own array wait from the start.
        let more = array
            .as_ref()
            .filter(|_| request.binding() == Binding::Slurm)
            .map_or(0, |spec| spec.series.count() - 1);
        let has_room = base
            .capacity
            .check_disk()
            .and_then(|()| self.check_counts(&cx.config, &request.user, also_waiting + more as usize));
        has_room.map_err(|refusal| Rejection::Refused(vec![(cx.me, refusal)]))?;
        self.last_order = (self.last_order + 1).max(Job::order_at(cx.now));
        let mut job = self.new_job(cx, id, request, task);
        if let Some(spec) = array {
            (job.role, job.batch_id, job.grouping) =
                (Role::Single, None, Grouping::Array(Array::new(spec).into()));
            if is_left_to_tasks(&job.request) {
                (job.unmet, job.lacks_results) = (vec![], false);
            }
        }
        Ok(Submitted::New(job.into()))
    }

    pub(super) fn check_counts(
        &self,
        config: &SiteConfig,
        user: &str,
        also_waiting: usize,
    ) -> Result<(), Refusal> {
        let most = config.limits.user_jobs;
        if self.by_user.get(user).is_some_and(|count| *count >= most) {
            let reason =
                format!("{user} has {most} jobs that are not over, the most that `limits.user_jobs` allows");
            return Err(Refusal::later(RuleName::JobsUser, reason, None));
        }
        if self.queue.len() + self.deferred.len() + also_waiting >= config.most_waiting {
            let reason = format!("{} jobs are waiting, the most that the site allows", config.most_waiting);
            return Err(Refusal::later(RuleName::JobsWaiting, reason, None));
        }
        Ok(())
    }

    /// Stores a new job and lets it wait, unless no site could ever serve it. For a co-allocation, the caller has already
    /// checked that.
    pub(crate) fn accept(
        &mut self,
        base: &mut Base,
        consumer: &mut Consumer,
        job: Job,
        lines: Vec<String>,
    ) -> Result<JobId, Rejection> {
        let (id, eligible) =
            (job.id, job.request.coallocation.is_none().then(|| Eligibility::of(base, &job.request)));
        if let Some(eligible) = eligible.as_ref().filter(|eligible| eligible.is_hopeless()) {
            return Err(Rejection::Refused(eligible.refusals.clone()));
        }
        if let Err(why) = self.open_conditions(&base.cx, &job) {
            return Err(Rejection::Refused(vec![(base.cx.me, Refusal::never(RuleName::JobDependency, why))]));
        }
        // A command asks first without Slurm's id, so that Slurm never sees a job that is repeated or refused.
        if job.request.binding() == Binding::Slurm && job.request.slurm_id().is_none() {
            let reason = "Slurm must have the script, on hold, before the site takes it";
            return Err(Rejection::Refused(vec![(
                base.cx.me,
                Refusal::later(RuleName::JobNotInSlurm, reason, None),
            )]));
        }
        let is_plain = job.request.dependency.is_none();
        self.store_lines(id, &lines);
        self.count_in(&job);
        self.store(job);
        match eligible.filter(|_| is_plain) {
            Some(eligible) => self.enqueue(base, id, eligible, Time(0)),
            None => self.let_wait(base, consumer, id),
        }
        Ok(id)
    }

    /// Makes a waiting job, without storing it.
    pub(crate) fn new_job(&self, cx: &Context, id: JobId, request: Request, task: Task) -> Job {
        Job {
            id,
            order: self.last_order,
            submitted: cx.now,
            role: request.coallocation.as_ref().map_or(Role::Single, |_| Role::Coallocation(Box::default())),
            wait_until: wait_ends(cx, &request),
            is_held: request.hold,
            own_inputs: request.inputs,
            evictions: 0,
            is_resuming: false,
            batch_id: request.slurm_id().filter(|id| id.index.is_none()).map(|id| id.job),
            is_left_in_slurm: false,
            grouping: Grouping::Alone,
            unmet: request.dependency.iter().flat_map(|dependency| dependency.conditions.clone()).collect(),
            lacks_results: request
                .dependency
                .as_ref()
                .is_some_and(|dependency| !dependency.sources.is_empty()),
            request,
            task: Arc::new(task),
            state: JobState::Waiting,
            last_words: String::new(),
            cancelled: false,
            attempt: None,
            setbacks: 0,
            is_doubted: false,
            note: String::new(),
        }
    }
}

/// Replaces the first nine digits of the id with the number, so that the number names the job too. A letter follows the
/// digits, so that Slurm refuses the id as a dependency. Slurm would treat a dependency on an unknown number as met.
fn numbered(id: JobId, number: u32) -> JobId {
    let letter = char::from(b'a' + id.0[4] % 6);
    format!("{number:09}{letter}{}", &id.to_string()[10..]).parse().unwrap_or(id)
}

/// Whether a job was made from this request and task. The results of its parents, or the files with which it was evicted, may
/// have been added to its inputs since, together with the features that those need.
fn was_submitted_as(job: &Job, request: &Request, task: &Task) -> bool {
    let first = Request { inputs: job.own_inputs, features: request.features.clone(), ..job.request.clone() };
    let plain = |task: &Task| {
        let extras = task.extras.iter().filter(|extra| **extra != Extra::Links).cloned().collect();
        Task { salt: job.task.salt, extras, ..task.clone() }
    };
    essence(&first) == essence(request) && plain(&job.task) == plain(task)
}

/// Returns the request without the parts that differ when the same command is repeated later.
fn essence(request: &Request) -> Request {
    let mut request = Request { begin: request.begin.map(|_| Time(0)), ..request.clone() };
    let script = request.personal.take().and_then(|personal| personal.script);
    request.inputs = script.map(|hash| Blob { hash, size: 0 }).or(request.inputs);
    request.input_tree = request.input_tree.filter(|_| script.is_none());
    request
}

pub(crate) fn check_request(request: &Request) -> Result<(), Rejection> {
    let Request { demand, traits, deliveries, .. } = request;
    let rules = [
        (demand.cpus > 0 && demand.nodes > 0, "a job needs at least one CPU and one node"),
        (request.disk != Some(0), "a job needs some disk; name none to get the site's default"),
        (demand.memory != Some(0), "a job needs some memory; name none to get its CPUs' share"),
        (
            codec::encode(&(&traits.attributes, &traits.speeds, deliveries)).len() <= 64 << 10,
            "a job's constraint and deliveries may have 64K",
        ),
        // The store cannot read a record of more than 1M.
        (
            request.personal.as_ref().is_none_or(|one| codec::encode(&one.batch_options).len() <= 64 << 10),
            "a job's options for the batch system may have 64K",
        ),
        (request.duration >= Span::seconds(1), "a job's time must be at least 1s"),
        (request.duration <= Span::LONGEST, "a job's time may be 3650d"),
        (
            request.coallocation.as_ref().is_none_or(|coallocation| coallocation.parts.len() <= 64),
            "a split has at most 64 parts",
        ),
        (
            request.number.is_none_or(|number| (100_000_000..1_000_000_000).contains(&number)),
            "a job's number has nine digits",
        ),
        (
            request
                .dependency
                .as_ref()
                .is_none_or(|one| one.conditions.len().max(one.sources.len()) <= Dependency::MOST),
            "a job may depend on 1,000 others; name an array by its own id, and not by those of its tasks",
        ),
        (
            request.name.is_some()
                || request
                    .dependency
                    .as_ref()
                    .is_none_or(|one| !one.conditions.contains(&Condition::Singleton)),
            "singleton waits for your jobs of the same name, so the job needs a --name",
        ),
        (request.user.len() <= 255, "a user's name may have 255 bytes"),
        (request.name.as_ref().is_none_or(|name| name.len() <= 255), "a job's name may have 255 bytes"),
    ];
    first_broken(rules)
}

fn check_array(request: &Request, task: &Task, spec: &ArraySpec, lines: &[String]) -> Result<(), Rejection> {
    let (series, is_plain) =
        (&spec.series, |line: &String| line.len() <= Lines::LONGEST && !line.contains('\0'));
    let texts = (&series.name, &series.user, &spec.streams, &spec.chdir);
    // Each task adds its variables, and its line in each of the places for it.
    let places = 2 + task.command.iter().filter(|word| *word == "{}").count();
    let added = codec::encode(&series.variables(0)).len()
        + 64
        + lines.iter().map(String::len).max().unwrap_or(0) * places;
    first_broken([
        (series.indices.is_some(), "an array needs indices"),
        (
            series.first == first_number(series.first, series.count()),
            "an array's number must end in a zero for each digit of its count of tasks",
        ),
        (
            lines.len() == if spec.has_lines { series.count() as usize } else { 0 },
            "an array needs one line for each task",
        ),
        (lines.iter().all(is_plain), "a task's line may have 4096 bytes, and no NUL byte"),
        (!spec.has_lines || request.binding() == Binding::Portable, "only a portable array can have lines"),
        (spec.at_once != Some(0), "an array must be allowed at least one task at once"),
        (
            codec::encode(&texts).len() <= 16 << 10
                && !series.name.contains('\0')
                && !series.user.contains('\0'),
            "an array's name and the names of its files may have 16K, and no NUL byte",
        ),
        (
            codec::encode(&(task, &task.extras)).len() + added <= Task::LARGEST,
            "a task's command, environment and output names exceed 256K; send a script instead",
        ),
        (
            !request.features.contains(&Feature::Stdin) && request.reserve().is_none(),
            "an array can neither read standard input nor be a reservation",
        ),
    ])
}

fn first_broken(rules: impl IntoIterator<Item = (bool, &'static str)>) -> Result<(), Rejection> {
    rules
        .into_iter()
        .find(|(holds, _)| !holds)
        .map_or(Ok(()), |(_, cause)| Err(Rejection::Invalid(cause.into())))
}

/// The id that a job without a number gets.
pub fn id_for_key(home: SiteId, user: &str, key: &str) -> JobId {
    JobId(Hash::of(&codec::encode(&(home, user, key))).0)
}
