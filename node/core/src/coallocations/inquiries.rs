//! Asking sites what they could book. Nothing is held meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{JobId, Message, Name, Quote, Refusal, RuleName, SiteId, Span, Time};

use super::pools::{BookablePool, bookable_pools};
use super::quotes::Quoted;
use super::{Booker, Coallocations, spec_of};
use crate::base::Base;
use crate::ids::Refusals;
use crate::records::Job;
use crate::timers::Timer;

/// How long a site waits for a quote, for each contract of the chain.
const QUOTE_WITHIN: Span = Span::seconds(5);
/// How often a job that waits for links to be measured is looked at.
const LOOK_AGAIN: Span = Span(250);

#[derive(Default)]
pub(super) struct Inquiries {
    open: BTreeMap<JobId, Inquiry>,
    /// The open questions, keyed by the site that was asked and the question's number. The value names the job whose inquiry
    /// the question belongs to, and the index of the pool in that inquiry.
    questions: BTreeMap<(SiteId, u64), (JobId, usize)>,
    /// The sites that have let a question go unanswered. They are still asked, but not waited for.
    quiet: BTreeSet<SiteId>,
}

#[derive(Clone)]
pub(super) struct Inquiry {
    /// Each pool with its answer, once that has come.
    pub(super) pools: Vec<(BookablePool, Option<Result<Quote, Refusal>>)>,
    pub(super) refusals: Refusals,
    pub(super) give_up: Time,
    /// How many earlier tries have failed because too little time was allowed for booking.
    pub(super) lapses: u32,
}

impl Inquiries {
    pub(super) fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn is_open(&self, id: JobId) -> bool {
        self.open.contains_key(&id)
    }

    /// Asks for a quote from every pool that could have a part of the job, except the pools in `shunned`.
    pub(super) fn open(
        &mut self,
        with: &mut Booker,
        job: &Job,
        lapses: u32,
        shunned: &BTreeSet<(SiteId, Name)>,
    ) {
        let (mut pools, refusals) = bookable_pools(with.base, with.jobs, job);
        pools.retain(|one| !shunned.contains(&(one.host(), one.pool.name.clone())));
        let (base, hops) = (&mut *with.base, pools.iter().map(|one| one.model.hops()).max().unwrap_or(1));
        let mut inquiry =
            Inquiry { pools: vec![], refusals, give_up: base.cx.now + QUOTE_WITHIN * hops as u64, lapses };
        for pool in pools {
            let (first, last) = pool.window(base, with.links, job, lapses, true);
            let proposal = pool.proposal_at(base, job, pool.model.shape, first, false);
            let (provider, until) = (proposal.provider, pool.by_host(last));
            let quote = if first > last {
                Some(Err(pool.too_short(job)))
            } else if proposal.sublease().is_some() {
                Some(base.check_reachable(provider).map(|()| Quote::default()))
            } else if provider == base.cx.me {
                Some(with.provider.quote(base, &proposal, until))
            } else {
                base.check_reachable(provider).err().map(Err)
            };
            if quote.is_none() {
                let id = base.cx.rng.u64(..);
                self.questions.insert((provider, id), (job.id, inquiry.pools.len()));
                base.cx.send(provider, Message::Inquire { id, proposal: proposal.into_question(), until });
            }
            inquiry.pools.push((pool, quote));
        }
        self.open.insert(job.id, inquiry);
        base.cx.wake(Timer::Coallocation(job.id));
    }

    pub(super) fn close(&mut self, id: JobId) -> Option<Inquiry> {
        let inquiry = self.open.remove(&id)?;
        self.questions.retain(|_, (job, _)| *job != id);
        Some(inquiry)
    }

    /// Closes and returns the job's inquiry once every site that is worth waiting for has answered, or the time is up. Until
    /// then it sets the timer and returns `None`.
    pub(super) fn take_finished(&mut self, with: &mut Booker, job: &Job) -> Option<Inquiry> {
        let inquiry = self.open.get(&job.id)?;
        let unanswered = inquiry.pools.iter().filter(|(_, quote)| quote.is_none());
        let silent: Vec<_> = unanswered.map(|(pool, _)| pool.model.provider).collect();
        let is_enough = || {
            silent.iter().all(|site| self.quiet.contains(site))
                && Quoted::new(with.base, with.links, job, inquiry.clone()).choose().is_ok()
        };
        if !silent.is_empty() && with.base.cx.now < inquiry.give_up && !is_enough() {
            with.base.cx.timers.no_later_than(Timer::Coallocation(job.id), inquiry.give_up);
            return None;
        }
        if spec_of(job).exchange > 0 && with.base.cx.now < inquiry.give_up && awaits_links(with, job, inquiry)
        {
            with.base.cx.timers.no_later_than(Timer::Coallocation(job.id), with.base.cx.now + LOOK_AGAIN);
            return None;
        }
        self.quiet.extend(silent);
        self.close(job.id)
    }
}

/// Whether the broker would weigh a link that is just being measured for the first time.
fn awaits_links(with: &Booker, job: &Job, inquiry: &Inquiry) -> bool {
    // The trial shows which links the broker weighs.
    let has_plan = Quoted::new(with.base, with.links, job, inquiry.clone()).choose().is_ok();
    has_plan && with.links.awaits_first_measurement(&with.base.cx)
}

impl Coallocations {
    /// Notes that the site answers questions again, even if this site had asked on behalf of another site.
    pub(crate) fn note_answering(&mut self, site: SiteId) {
        self.inquiries.quiet.remove(&site);
    }

    pub(crate) fn on_quote(&mut self, base: &mut Base, from: SiteId, id: u64, quote: Result<Quote, Refusal>) {
        let Some((job, index)) = self.inquiries.questions.remove(&(from, id)) else { return };
        let Some((pool, answer)) = self.inquiries.open.get_mut(&job).map(|inquiry| &mut inquiry.pools[index])
        else {
            return;
        };
        if quote.as_ref().is_err_and(|refusal| refusal.rule == RuleName::VoCharter) {
            base.vos.show_cited(&mut base.cx, &base.peers, (from, pool.model.host()), pool.model.vo);
        }
        *answer = Some(quote);
        base.cx.wake(Timer::Coallocation(job));
    }
}
