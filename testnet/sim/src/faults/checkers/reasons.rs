//! Every no has a reason, and so has every wait.

use intertie_core::{JobState, Output, Record, Rejection};
use intertie_protocol::{Ending, Message, Refusal, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

pub(super) struct Reasons;

fn explains(refusal: &Refusal) -> Finding {
    require(!refusal.rule.is_empty() && !refusal.reason.is_empty(), || {
        format!("a refusal says only {refusal:?}")
    })
}

pub(super) fn of_rejection(rejection: &Rejection) -> Finding {
    match rejection {
        Rejection::Refused(refusals) if !refusals.is_empty() => {
            refusals.iter().try_for_each(|(_, refusal)| explains(refusal))
        }
        other => Err(format!("a sound job was turned away with {other:?}")),
    }
}

impl Checker for Reasons {
    fn see(&mut self, _: &[Seen], _: Time, _: usize, fact: &Fact) -> Finding {
        match fact {
            Fact::Spoke(Output::Send(
                _,
                Message::Refuse { refusal, .. } | Message::JoinRefused { refusal, .. },
            ))
            | Fact::Spoke(Output::Joined { result: Err(refusal), .. }) => explains(refusal),
            Fact::Wrote(records) => records.iter().try_for_each(|record| {
                let Record::Job(job) = record else { return Ok(()) };
                let outcome = job.attempt.as_ref().and_then(|attempt| attempt.outcome.as_ref());
                let own_doing = outcome.is_some_and(|outcome| matches!(outcome.ending, Ending::Exited(1..)));
                let silent = matches!(job.state, JobState::Failed(_) | JobState::Lost(_))
                    && job.note.is_empty()
                    && !own_doing;
                require(!silent, || format!("job {} ended {:?} without a word", job.id.short(), job.state))
            }),
            // Checking only one job in each step keeps this cheap.
            Fact::Stepped(daemon, clock) => {
                let waiting: Vec<_> = daemon
                    .live_jobs()
                    .filter(|job| {
                        !job.is_running() && daemon.count_tasks(job).is_none_or(|tasks| tasks.running == 0)
                    })
                    .collect();
                let Some(job) = waiting.get(clock.0 as usize % waiting.len().max(1)) else { return Ok(()) };
                require(!daemon.why_waiting(job).0.is_empty(), || {
                    format!("job {} waits without a reason", job.id.short())
                })
            }
            _ => Ok(()),
        }
    }
}
