//! A site's user, who submits, cancels and watches jobs, and notes every answer.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::json;

use super::evidence::{Story, View};
use super::plan::{Load, Order};
use crate::api;
use crate::member::Member;

const PACE: Duration = Duration::from_millis(100);
/// An endless job's limit outlasts the wait for healing, so only its cancel can end it.
const TIME_LIMIT_S: u64 = 30;
const ENDLESS_TIME_LIMIT_S: u64 = 1200;

pub(super) struct Client<'a> {
    pub(super) member: &'a Member,
    pub(super) dir: &'a Path,
    /// The bytes of a large file.
    pub(super) large: usize,
}

impl Client<'_> {
    /// Returns once every job has been seen to end, or on `stop`.
    pub(super) fn work(&self, orders: Vec<Order>, began: Instant, stop: &AtomicBool) -> Vec<Story> {
        let mut stories: Vec<_> =
            orders.into_iter().map(|order| Story { order, ..Story::default() }).collect();
        let mut turn = 0;
        while !stop.load(Ordering::Relaxed) && !stories.iter().all(Story::is_tidy) {
            let due = stories.partition_point(|story| began.elapsed() >= Duration::from(story.order.due));
            self.take_turn(&mut stories[..due], began, turn);
            turn += 1;
            std::thread::sleep(PACE);
        }
        stories
    }

    /// Ends at the first call without an answer, which the next turn repeats.
    fn take_turn(&self, stories: &mut [Story], began: Instant, turn: usize) -> Option<()> {
        for story in stories.iter_mut().filter(|story| story.order.load != Load::None && !story.is_deleted) {
            self.look(story)?;
            self.tidy(story)?;
        }
        for story in stories.iter_mut().filter(|story| !story.is_over()) {
            let cancel_at = story.order.cancel_after.map(|after| story.order.due + after);
            match &story.id {
                None => self.submit(story)?,
                Some(id)
                    if story.cancelled_at.is_none()
                        && cancel_at.is_some_and(|at| began.elapsed() >= Duration::from(at)) =>
                {
                    let view = self.view("POST", &format!("jobs/{id}/cancel"))?;
                    story.cancelled_at = Some(view.attempt);
                    story.note(view);
                }
                Some(_) => {}
            }
        }
        // A few live jobs in rotation, and one that is over, to see that it stays so.
        let (mut over, mut live): (Vec<_>, Vec<_>) = stories.iter_mut().partition(|story| story.is_over());
        for (stories, step) in [(&mut live, 3), (&mut over, 1)] {
            let first = (turn * step).checked_rem(stories.len()).unwrap_or(0);
            stories.iter_mut().skip(first).take(step).try_for_each(|story| self.look(story))?;
        }
        Some(())
    }

    fn submit(&self, story: &mut Story) -> Option<()> {
        let Order { name, cpus, at, rerun, ticks, exit_code, load, .. } = &story.order;
        let archive = match load {
            Load::Large => Some(api::archive("large", &name.repeat(self.large / name.len()))?),
            _ if story.order.has_input => Some(api::archive("input", name)?),
            _ => None,
        };
        let upload = |archive: Vec<u8>| api::json(self.member, "POST", "inputs", &archive);
        let inputs = match archive.map(upload) {
            // A large file may have to wait until results are deleted.
            Some(Some(answer)) if *load == Load::Large && answer["error"]["code"] == "disk-full" => {
                return Some(());
            }
            Some(answer) => Some(answer?["inputs"].take()),
            None => None,
        };
        let outputs = Vec::from_iter((*load == Load::Large).then_some("copy"));
        let load = format!("{load:?}").to_lowercase();
        let time_s = if ticks.is_some() { TIME_LIMIT_S } else { ENDLESS_TIME_LIMIT_S };
        let (dir, ticks) = (self.dir.to_string_lossy(), ticks.map_or(-1, i64::from).to_string());
        let command =
            ["sh", "-c", include_str!("job.sh"), "job", &dir, name, &ticks, &exit_code.to_string(), &load];
        let job = json!({
            "key": name, "name": name, "command": command, "inputs": inputs, "outputs": outputs,
            "cpus": cpus, "time_s": time_s, "at": at, "rerun": rerun,
        });
        let answer = api::json(self.member, "POST", "jobs", job.to_string().as_bytes())?;
        match answer["id"].as_str() {
            Some(id) => {
                story.note(View::deserialize(&answer).ok()?);
                story.id = Some(id.into());
            }
            None => story.refusal = Some(answer["error"].clone()),
        }
        Some(())
    }

    /// An error in place of the job gives its code, such as `missing`, as the state.
    fn view(&self, method: &str, route: &str) -> Option<View> {
        let answer = api::json(self.member, method, route, &[])?;
        match answer["error"]["code"].as_str() {
            Some(code) => Some(View { state: format!("error `{code}`"), ..View::default() }),
            None => View::deserialize(answer).ok(),
        }
    }

    fn look(&self, story: &mut Story) -> Option<()> {
        if let Some(id) = &story.id {
            story.note(self.view("GET", &format!("jobs/{id}"))?);
        }
        Some(())
    }

    /// Reads and deletes the results of a job with large files, once it is over. A lost job may yet turn out done, so
    /// its output cannot be read yet. That of a greedy job is never checked and would fill the disk, so it is deleted
    /// at every turn for as long as the job is lost.
    fn tidy(&self, story: &mut Story) -> Option<()> {
        if let Some(id) = story.id.clone().filter(|_| story.is_over()) {
            if !story.is_read {
                self.conclude(story)?;
                story.is_read = story.state() != "lost";
            }
            if story.is_read || story.order.load.is_greedy() {
                self.view("POST", &format!("jobs/{id}/delete"))?;
                story.is_deleted = story.is_read;
            }
        }
        Some(())
    }

    /// The last look, after healing.
    pub(super) fn conclude(&self, story: &mut Story) -> Option<()> {
        self.look(story)?;
        if let Some(id) = story.id.as_ref().filter(|_| story.state() == "done" && !story.is_read) {
            story.stdout = api::call(self.member, "GET", &format!("jobs/{id}/files/stdout"), &[])?.1;
        }
        Some(())
    }
}
