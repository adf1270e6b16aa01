//! No job waits for long while a partner that would take it stands idle.

use std::collections::BTreeMap;

use intertie_core::Output;
use intertie_protocol::{JobId, SiteId, Span, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

/// This allows for the longest pause after a refusal, and for a booked start that is too near to be worth a move.
const LONGEST_IDLE: Span = Span::minutes(75);
/// The questions come every five minutes, so a longer gap means that the partner has said no in between.
const LONGEST_GAP: Span = Span::minutes(6);

#[derive(Default)]
pub(super) struct Idle {
    questions: BTreeMap<u64, JobId>,
    /// For each job and partner, the first and the last of an unbroken row of answers that say yes.
    willing: BTreeMap<(JobId, SiteId), (Time, Time)>,
}

impl Checker for Idle {
    fn see(&mut self, _: &[Seen], now: Time, _: usize, fact: &Fact) -> Finding {
        match fact {
            Fact::Asked(job, question) => drop(self.questions.insert(*question, *job)),
            Fact::Spoke(Output::Answered { from, id, refusal: None })
                if let Some(job) = self.questions.remove(id) =>
            {
                let (first, last) = self.willing.entry((job, *from)).or_insert((now, now));
                (*first, *last) = (if now - *last > LONGEST_GAP { now } else { *first }, now);
                return require(now - *first < LONGEST_IDLE, || {
                    format!(
                        "job {} has waited for {} while a partner would have started it",
                        job.short(),
                        now - *first
                    )
                });
            }
            _ => {}
        }
        Ok(())
    }
}
