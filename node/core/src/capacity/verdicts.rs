//! The batch system as the judge of what it would run. The site asks it before it takes a job, and keeps the answer a while.

use intertie_protocol::{Refusal, Span, Time};

use super::Capacity;
use crate::interface::Question;

/// How long a verdict stands that the batch system would run a job.
pub const VERDICT_LASTS: Span = Span::minutes(1);
/// How long a refusal by the batch system stands. An admin who has removed the cause sees the effect after this time.
const REFUSAL_LASTS: Span = Span::seconds(10);

/// The most verdicts that are kept.
const MOST_VERDICTS: usize = 1024;

impl Capacity {
    /// Returns the batch system's answer to the question, if it still stands. An answer without a refusal means yes.
    pub(crate) fn verdict(&self, question: &Question, now: Time) -> Option<&Option<Refusal>> {
        let (until, verdict) = self.verdicts.get(question)?;
        (now < *until).then_some(verdict)
    }

    pub(crate) fn on_judged(&mut self, question: Question, refusal: Option<Refusal>, now: Time) {
        self.verdicts.retain(|_, (until, _)| *until > now);
        if self.verdicts.len() >= MOST_VERDICTS {
            self.verdicts.pop_first();
        }
        let lasts = if refusal.is_some() { REFUSAL_LASTS } else { VERDICT_LASTS };
        self.verdicts.insert(question, (now + lasts, refusal));
    }
}
