//! Asking the batch system about a guest before the site takes it.

use intertie_protocol::{Message, Outlook, Proposal, Refusal, SiteId};

use super::Provider;
use crate::base::Base;
use crate::interface::{Output, Question, Submitter};

/// The most messages that wait for a verdict. Further jobs are taken without asking the batch system.
const MOST_AWAITING: usize = 1024;

fn question_of_guest(base: &Base, proposal: &Proposal) -> Option<Question> {
    let config = &base.cx.config;
    if !proposal.onward.is_empty() || proposal.appointment.is_some() || !config.has_queue(&proposal.pool) {
        return None;
    }
    let submitter = match base.vos.run_as(proposal.vo) {
        _ if config.needs_lease(&proposal.pool, proposal.shape) => Submitter::Leased,
        Some((uid, _)) => Submitter::Account(uid),
        None => Submitter::Site,
    };
    Some(Question {
        pool: proposal.pool.clone(),
        shape: proposal.shape,
        duration: proposal.duration,
        gpu_kind: proposal.gpu_kind.clone(),
        billing: base.vos.billing(proposal.vo),
        submitter,
        is_confined: true,
    })
}

/// Refuses a guest that the batch system would not start within its window.
pub(super) fn check_verdict(base: &Base, proposal: &Proposal) -> Result<(), Refusal> {
    let is_in_time = |refusal: &Refusal| matches!(refusal.outlook, Outlook::Later(Some(start)) if start <= proposal.start_by);
    match question_of_guest(base, proposal).and_then(|question| base.capacity.verdict(&question, base.cx.now))
    {
        Some(Some(refusal)) if !is_in_time(refusal) => Err(refusal.clone()),
        _ => Ok(()),
    }
}

impl Provider {
    /// Puts the partner's `message` about this proposal aside until the batch system has judged it, and says whether it did.
    /// Only a job that the site itself would take is worth a question.
    pub(super) fn await_verdict(
        &mut self,
        base: &mut Base,
        from: SiteId,
        proposal: &Proposal,
        message: impl FnOnce() -> Message,
    ) -> bool {
        let is_open = |question: &Question| base.capacity.verdict(question, base.cx.now).is_none();
        let Some(question) = question_of_guest(base, proposal).filter(is_open) else { return false };
        let awaiting: usize = self.awaiting_verdict.values().map(Vec::len).sum();
        if awaiting >= MOST_AWAITING || self.judge(base, proposal).is_err() {
            return false;
        }
        if !self.awaiting_verdict.contains_key(&question) {
            base.cx.emit(Output::Judge(question.clone()));
        }
        self.awaiting_verdict.entry(question).or_default().push((from, message()));
        true
    }

    /// The messages that have waited for the answer to this question, each with its sender.
    pub(crate) fn take_awaiting(&mut self, question: &Question) -> Vec<(SiteId, Message)> {
        self.awaiting_verdict.remove(question).unwrap_or_default()
    }
}
