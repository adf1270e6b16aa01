//! A site's second user, who submits *sweeps*. Each is an array of short tasks, and one job that waits for the whole array.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use intertie_protocol::Span;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::evidence::{Evidence, View};
use crate::api;
use crate::member::Member;

/// Each site submits a sweep this often.
const EVERY: Span = Span::seconds(10);
const TASKS: u32 = 100;
const PACE: Duration = Duration::from_millis(250);
/// The job after the array has no index, and writes 0.
const SCRIPT: &str = r#"echo "task $1 ${SLURM_ARRAY_TASK_ID:-0}" >>"$0/trace"; sleep 0.02"#;
/// The lines that sweeps write to the trace begin with this.
pub(super) const LINE: &str = "task ";

#[derive(Default, Serialize)]
pub(super) struct Sweep {
    pub(super) name: String,
    pub(super) array: Option<String>,
    /// The id of the job that waits for the array.
    pub(super) sequel: Option<String>,
    pub(super) is_over: bool,
    /// The tasks after healing, in the order of their indices.
    pub(super) tasks: Vec<View>,
    /// The indices that have run, in the order of the trace.
    pub(super) runs: Vec<u32>,
}

/// Returns once every sweep has been seen to end, or on `stop`.
pub(super) fn work(
    member: &Member,
    dir: &Path,
    length: Span,
    began: Instant,
    stop: &AtomicBool,
) -> Vec<Sweep> {
    let named = |number| Sweep { name: format!("{}-sweep{number}", member.name), ..Sweep::default() };
    let mut sweeps: Vec<_> = (1..=length.0.div_ceil(EVERY.0)).map(named).collect();
    while !stop.load(Ordering::Relaxed) && !sweeps.iter().all(|sweep| sweep.is_over) {
        let due = 1 + began.elapsed().as_millis() as usize / EVERY.0 as usize;
        sweeps
            .iter_mut()
            .take(due)
            .filter(|sweep| !sweep.is_over)
            .try_for_each(|sweep| sweep.advance(member, dir));
        std::thread::sleep(PACE);
    }
    sweeps
}

impl Sweep {
    /// Ends at the first call without an answer, which the next turn repeats.
    fn advance(&mut self, member: &Member, dir: &Path) -> Option<()> {
        let submit = |id: &Option<String>, field: &str, value: Value| {
            let (key, command) =
                (format!("{}-{field}", self.name), json!(["sh", "-c", SCRIPT, dir, self.name]));
            let job = json!({ "key": key, "command": command, "time_s": 30, field: value }).to_string();
            id.clone()
                .or_else(|| Some(api::json(member, "POST", "jobs", job.as_bytes())?["id"].as_str()?.into()))
        };
        let array = submit(&self.array, "array", json!({ "indices": format!("1-{TASKS}") }))?;
        let sequel = submit(&self.sequel, "dependency", format!("afterany:{array}").into());
        (self.array, self.sequel) = (Some(array), sequel);
        let sequel = api::json(member, "GET", &format!("jobs/{}", self.sequel.as_ref()?), &[])?;
        self.is_over = !View::deserialize(sequel).ok()?.is_live();
        Some(())
    }

    /// Takes the last look, after healing.
    pub(super) fn conclude(&mut self, member: &Member, trace: &str) {
        let tasks = self.array.as_ref().and_then(|array| api::list(member, &format!("jobs/{array}/tasks")));
        self.tasks = tasks.into_iter().flatten().filter_map(|task| View::deserialize(task).ok()).collect();
        let own = format!("{LINE}{} ", self.name);
        self.runs = trace.lines().filter_map(|line| line.strip_prefix(&own)?.parse().ok()).collect();
    }

    /// How many of its tasks have shared their contract with another.
    pub(super) fn bundled(&self) -> usize {
        let mut counts = BTreeMap::<_, usize>::new();
        self.tasks
            .iter()
            .flat_map(|task| &task.contract)
            .for_each(|contract| *counts.entry(contract).or_default() += 1);
        counts.into_values().filter(|count| *count > 1).sum()
    }

    fn fault(&self) -> Option<String> {
        let mut ran = BTreeSet::new();
        if let Some(index) = self.runs.iter().find(|index| !ran.insert(**index)) {
            return Some(format!("has run task {index} twice"));
        }
        if self.runs.iter().rev().skip(1).any(|index| *index == 0) {
            return Some("has run its last job before one of its tasks".into());
        }
        if !self.is_over || self.tasks.len() != TASKS as usize {
            return Some(format!("has not ended after healing, or lists only {} tasks", self.tasks.len()));
        }
        // A task whose wrapper is killed is lost, and nothing else can go wrong with one.
        let is_sound = |(index, task): &(u32, &View)| {
            task.state == "lost" || task.state == "done" && ran.contains(index)
        };
        let (index, task) = (1..).zip(&self.tasks).find(|task| !is_sound(task))?;
        Some(format!(
            "has left task {index} {task:?}, which has {}run",
            if ran.contains(&index) { "" } else { "not " }
        ))
    }
}

pub(super) fn judge(evidence: &Evidence) -> Vec<String> {
    evidence.sweeps.iter().filter_map(|sweep| Some(format!("{} {}", sweep.name, sweep.fault()?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(doctor: impl FnOnce(&mut Sweep)) -> String {
        let tasks = vec![View { state: "done".into(), ..View::default() }; TASKS as usize];
        let mut sweep =
            Sweep { is_over: true, tasks, runs: (1..=TASKS).chain([0]).collect(), ..Sweep::default() };
        doctor(&mut sweep);
        sweep.fault().unwrap_or_default()
    }

    #[test]
    fn a_task_that_runs_twice_or_late_or_vanishes_is_found() {
        assert_eq!(fault(|_| {}), "");
        assert!(fault(|sweep| sweep.runs.insert(0, 7)).contains("task 7 twice"));
        assert!(fault(|sweep| sweep.runs.rotate_right(2)).contains("before one of its tasks"));
        assert!(fault(|sweep| sweep.runs.retain(|index| *index != 7)).contains("task 7"));
        assert!(fault(|sweep| sweep.tasks[6].state = "waiting".into()).contains("task 7"));
        assert!(fault(|sweep| sweep.tasks.truncate(5)).contains("only 5 tasks"));
    }
}
