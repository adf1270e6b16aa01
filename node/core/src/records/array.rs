//! An array as its home site stores it.
//!
//! An *array* is one job that stands for many *tasks*. Its record holds what they have in common. A task gets a record of its
//! own only when it is *made*, which is when it is about to run alone, or when the bundle that has run it is over.

use std::ops::Range;
use std::sync::Arc;

use intertie_protocol::{Hash, JobId, Span, Task, Time, codec};
use intertie_slurm_syntax::array::possible_firsts;
use intertie_slurm_syntax::series::{Series, Streams};

use super::job::{Job, JobState, Role};
use super::request::{Delivery, Origin, Request};

/// How a job is related to an array.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    #[default]
    Alone,
    Array(Box<Array>),
    Task(TaskPlace),
    /// The job runs several tasks of an array under one contract. Users never see it.
    Bundle(Box<Bundled>),
}

/// What a user has asked of an array, besides what each task asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ArraySpec {
    /// The tasks' indices and numbers.
    pub series: Series,
    /// The most tasks that may run at once.
    pub at_once: Option<u32>,
    /// The patterns for the files to which each task's streams are delivered.
    pub streams: Option<Streams>,
    /// The folder from which those patterns start, if that is not the submit folder.
    pub chdir: Option<String>,
    /// Whether each task has a line of text, which is stored in [`Lines`].
    pub has_lines: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    pub spec: ArraySpec,
    /// How often the array has been retried.
    pub round: u32,
    /// A task that was done in this round or a later one is not run again.
    pub kept_from: u32,
    /// The positions at which tasks are still to be made, in rising order. A task that has a record is passed over.
    pub unmade: Vec<Range<u32>>,
    /// The tasks that are made and over.
    pub ended: TaskCounts,
    /// Once no more tasks are made, this is the state of those that never were, with the reason.
    pub rest: Option<(JobState, String)>,
    pub started: Option<Time>,
    /// How many of the latest tasks have been timed, and how long they ran in all.
    pub timed: (u32, Span),
    /// How many bundles have been made.
    pub bundles: u32,
    /// Whether bundles have fared so badly that each task now runs alone.
    pub is_unbundled: bool,
    /// How many of the tasks that are done have a note, as when one of their files was set aside.
    pub noted: u32,
    /// Whether the host of a task has signed that it is lost, so that the array can no longer turn out done.
    pub has_lost_for_good: bool,
}

/// How many of an array's tasks are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TaskCounts {
    pub waiting: u32,
    pub running: u32,
    pub done: u32,
    pub failed: u32,
    pub cancelled: u32,
    pub lost: u32,
    pub partial: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskPlace {
    pub array: JobId,
    pub position: u32,
    pub index: u32,
    /// The array's round in which the task was made.
    pub round: u32,
    /// Whether its last attempt was in a bundle. Its files are then kept under that contract and its position.
    pub is_bundled: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bundled {
    pub array: JobId,
    /// The positions of the bundle's members, in the order in which they run. Those that have been handed back are left out.
    pub positions: Vec<u32>,
    /// The positions of the members that their user has cancelled.
    pub cancelled: Vec<u32>,
    /// Whether the host has said that it starts no further member.
    pub is_closed: bool,
}

/// The lines of up to [`Lines::EACH`] tasks that follow each other in an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lines {
    pub array: JobId,
    /// The position of the first of those tasks.
    pub first: u32,
    pub lines: Vec<String>,
}

impl Lines {
    pub const KIND: u8 = b'l';
    /// With [`Self::LONGEST`], this keeps a record within what the store can read.
    pub const EACH: u32 = 128;
    pub const LONGEST: usize = 4096;
    /// The variable that holds a task's line.
    pub const VARIABLE: &str = "INTERTIE_LINE";

    /// The key of the record that holds the line of the task at this position.
    pub fn key(array: JobId, position: u32) -> Hash {
        Hash::of(&codec::encode(&(array, position / Self::EACH)))
    }
}

impl TaskCounts {
    pub(crate) fn of(&mut self, state: JobState) -> &mut u32 {
        match state {
            JobState::Waiting | JobState::Placed => &mut self.waiting,
            JobState::Done(_) => &mut self.done,
            JobState::Failed(_) => &mut self.failed,
            JobState::Cancelled(_) => &mut self.cancelled,
            JobState::Lost(_) => &mut self.lost,
            JobState::Partial(_) => &mut self.partial,
        }
    }

    pub fn total(&self) -> u32 {
        self.waiting + self.running + self.done + self.failed + self.cancelled + self.lost + self.partial
    }
}

impl Array {
    pub(crate) fn new(spec: ArraySpec) -> Self {
        let (round, kept_from, ended, rest, started, timed, bundles, is_unbundled, noted, has_lost_for_good) =
            Default::default();
        let unmade = std::iter::once(0..spec.series.count()).collect();
        Self {
            spec,
            round,
            kept_from,
            unmade,
            ended,
            rest,
            started,
            timed,
            bundles,
            is_unbundled,
            noted,
            has_lost_for_good,
        }
    }

    /// Whether a task's record tells of the task as it is now. One from before a retry does only if it is kept.
    pub(crate) fn is_current(&self, task: &Job) -> bool {
        let is_done = matches!(task.state, JobState::Done(_));
        task.place()
            .is_some_and(|place| place.round == self.round || is_done && place.round >= self.kept_from)
    }

    /// Has the tasks at these positions made again.
    pub(crate) fn give_back(&mut self, positions: &[u32]) {
        if let (Some(first), Some(last)) = (positions.first(), positions.last()) {
            self.unmade.insert(self.unmade.partition_point(|span| span.start < *first), *first..last + 1);
        }
    }
}

/// The tenth digit of an id, which follows the number and tells an array, its tasks and its bundles apart.
#[derive(Clone, Copy)]
pub(crate) enum Mark {
    Array = 0xa,
    Task = 0xb,
    Bundle = 0xc,
}

/// The id with its first nine digits replaced by those of the number, and its tenth by the mark.
pub(crate) fn marked(id: JobId, number: u32, mark: Mark) -> JobId {
    let digits = (0..9).rev().fold(0u64, |digits, at| digits << 4 | u64::from(number / 10u32.pow(at) % 10));
    let mut marked = id;
    marked.0[..5].copy_from_slice(&(digits << 4 | mark as u64).to_be_bytes()[3..]);
    marked
}

/// The last bytes of every bundle's id. By them a bundle is known from its contract alone.
const BUNDLE_TAIL: &[u8; 8] = b"\0bundle\0";

/// The id of a bundle whose first task has this number.
pub(crate) fn bundle_id(mut unique: JobId, number: u32) -> JobId {
    unique.0[24..].copy_from_slice(BUNDLE_TAIL);
    marked(unique, number, Mark::Bundle)
}

pub fn is_bundle(id: JobId) -> bool {
    id.0.ends_with(BUNDLE_TAIL)
}

/// The id of an array's task. `number` is the array's number plus the task's position.
pub fn task_id(array: JobId, number: u32) -> JobId {
    marked(array, number, Mark::Task)
}

/// If this can be the id of a task, gives each id that its array may have, with the position that the task has there.
pub(crate) fn possible_arrays(task: JobId) -> impl Iterator<Item = (JobId, u32)> {
    let number =
        (task.0[4] & 0xf == Mark::Task as u8).then(|| task.short()[..9].parse::<u32>().ok()).flatten();
    number.into_iter().flat_map(move |number| {
        possible_firsts(number)
            .into_iter()
            .map(move |first| (marked(task, first, Mark::Array), number - first))
    })
}

/// Puts the line in place of each word `{}` of a command, or after its last word if it has none.
pub(crate) fn with_line(command: &[String], line: &str) -> Vec<String> {
    let words = command.iter().map(|word| if word == "{}" { line } else { word });
    words.chain((!command.iter().any(|word| word == "{}")).then_some(line)).map(String::from).collect()
}

impl Job {
    pub fn array(&self) -> Option<&Array> {
        if let Grouping::Array(array) = &self.grouping { Some(array) } else { None }
    }

    /// Where the job stands in its array, if it is a task.
    pub fn place(&self) -> Option<TaskPlace> {
        if let Grouping::Task(place) = self.grouping { Some(place) } else { None }
    }

    pub fn bundle(&self) -> Option<&Bundled> {
        if let Grouping::Bundle(bundle) = &self.grouping { Some(bundle) } else { None }
    }

    /// The array that this task or bundle belongs to.
    pub fn of_array(&self) -> Option<JobId> {
        self.place().map(|place| place.array).or(self.bundle().map(|bundle| bundle.array))
    }

    /// The id of this array's task at a position.
    pub fn task_id(&self, position: u32) -> Option<JobId> {
        let series = &self.array()?.spec.series;
        (position < series.count()).then(|| task_id(self.id, series.first + position))
    }

    /// This array's task at a position, as it is before it runs.
    pub(crate) fn task_at(&self, position: u32, line: Option<&str>) -> Option<Job> {
        let Array { spec: ArraySpec { series, streams, chdir, .. }, round, .. } = self.array()?;
        let index = series.indices.as_ref()?.get(position)?;
        let mut request = Request { number: Some(series.first + position), ..self.request.clone() };
        if let Some(streams) = streams {
            let logs = streams.logs(series, position as usize, chdir.as_deref());
            request.deliveries = logs.into_iter().map(Delivery::from).collect();
        }
        if let Some(id) = request.personal.as_mut().and_then(|personal| personal.slurm_id.as_mut()) {
            id.index = Some(index);
        }
        let mut own = series.variables(position as usize);
        own.extend(line.map(|line| (Lines::VARIABLE.into(), line.into())));
        let mut task = Task::clone(&self.task);
        task.env.retain(|(name, _)| own.iter().all(|(other, _)| other != name));
        task.env.extend(own);
        task.command = line.map_or(task.command, |line| with_line(&self.task.command, line));
        Some(Job {
            id: self.task_id(position)?,
            role: request.coallocation.as_ref().map_or(Role::Single, |_| Role::Coallocation(Box::default())),
            grouping: Grouping::Task(TaskPlace {
                array: self.id,
                position,
                index,
                round: *round,
                is_bundled: false,
            }),
            request,
            task: Arc::new(task),
            state: JobState::Waiting,
            note: String::new(),
            last_words: String::new(),
            unmet: vec![],
            attempt: None,
            setbacks: 0,
            cancelled: false,
            lacks_results: false,
            evictions: 0,
            is_resuming: false,
            ..*self
        })
    }
}

impl From<intertie_slurm_syntax::series::Log> for Delivery {
    fn from(log: intertie_slurm_syntax::series::Log) -> Self {
        let from = if log.is_stderr { Origin::Stderr } else { Origin::Stdout };
        Self { from, to: log.path, append: log.append, overwrite: true }
    }
}
