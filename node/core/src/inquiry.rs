//! Asking sites what they could book. Nothing is held meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{JobId, Message, Quote, Refusal, SiteId, Span, Time};

use super::appointments::PRELUDE;
use super::timers::Timer;
use super::venues::{Lodging, Refusals};
use super::{Dropped, Job, Site};

/// For each contract of a chain.
const QUOTE_WITHIN: Span = Span::seconds(5);
/// From the choice to the common start, for proposals and permits to go there and back.
const LEAD: Span = Span::seconds(3);

#[derive(Default)]
pub(super) struct Inquiries {
    pub(super) open: BTreeMap<JobId, Inquiry>,
    /// By the site that was asked and the number: the inquiry, and the index of the lodging.
    questions: BTreeMap<(SiteId, u64), (JobId, usize)>,
    /// Sites that have let a question go unanswered. They are still asked, and not waited for.
    quiet: BTreeSet<SiteId>,
    pub(super) dry_runs: BTreeMap<JobId, Job>,
}

pub(super) struct Inquiry {
    pub(super) lodgings: Vec<(Lodging, Option<Result<Quote, Refusal>>)>,
    pub(super) refusals: Refusals,
    pub(super) give_up: Time,
    /// How often the lead has been too short.
    pub(super) lapses: u32,
}

impl Site {
    /// The pools that are `shunned` are left out.
    pub(super) fn inquire(
        &mut self,
        job: &Job,
        lapses: u32,
        shunned: &BTreeSet<(SiteId, intertie_protocol::Name)>,
    ) {
        let (mut lodgings, refusals) = self.lodgings(job);
        lodgings.retain(|lodging| !shunned.contains(&(lodging.host(), lodging.pool.name.clone())));
        let hops = lodgings.iter().map(|lodging| lodging.model.hops()).max().unwrap_or(1);
        let mut inquiry =
            Inquiry { lodgings: vec![], refusals, give_up: self.now + QUOTE_WITHIN * hops as u64, lapses };
        for lodging in lodgings {
            let (first, last) = self.window(job, &lodging, lapses, true);
            let proposal = self.proposal_at(job, &lodging, lodging.model.shape, first, false);
            let (provider, until) = (proposal.provider, lodging.by_host(last));
            let quote = if first > last {
                Some(Err(self.too_short(job, &lodging)))
            } else if proposal.sublease().is_some() {
                Some(self.unreachable(provider).map_or(Ok(Quote::default()), Err))
            } else if provider == self.me {
                Some(self.quote(&proposal, until))
            } else {
                self.unreachable(provider).map(Err)
            };
            if quote.is_none() {
                let id = self.rng.u64(..);
                self.inquiries.questions.insert((provider, id), (job.id, inquiry.lodgings.len()));
                self.send(provider, Message::Inquire { id, proposal: proposal.into(), until });
            }
            inquiry.lodgings.push((lodging, quote));
        }
        self.inquiries.open.insert(job.id, inquiry);
        self.stir(job.id);
    }

    pub(super) fn too_short(&self, job: &Job, lodging: &Lodging) -> Refusal {
        let (rule, what) = match job.request.within() {
            Some(_) => ("reservation.ends", "the reservation"),
            None => ("agreement.expires", "the agreement"),
        };
        Refusal::never(rule, format!("needs {}; {what} ends at {:.0}", job.request.duration, lodging.term.1))
    }

    /// The starts that a lodging could be asked for. Unless it `is_wide`, only those that the request would take.
    pub(super) fn window(&self, job: &Job, lodging: &Lodging, lapses: u32, is_wide: bool) -> (Time, Time) {
        let (request, joint) = (&job.request, job.request.joint.as_deref().expect("it is a whole"));
        let needs = if joint.is_elastic { Span::seconds(1) } else { request.duration };
        let (opens, last) = (lodging.by_home(lodging.term.0), lodging.by_home(lodging.term.1) - needs);
        if let Some(reserve) = &joint.reserve {
            let first = reserve.from.max(self.now).max(opens);
            let first = if reserve.sublease.is_some() { opens } else { first };
            let by = if is_wide || reserve.by == Time::NEVER {
                first + self.policy.longest_wait
            } else {
                reserve.by.max(self.now)
            };
            return (
                first,
                last.min(if is_wide && reserve.by != Time::NEVER { by.max(reserve.by) } else { by }),
            );
        }
        let bytes = request.inputs.filter(|_| lodging.host() != self.me).map_or(0, |inputs| inputs.size);
        let staging = Span(bytes.saturating_mul(1500) / self.bandwidth(self.me, lodging.model.provider));
        let round_trip =
            self.peers.contacts.get(&lodging.model.provider).and_then(|contact| contact.round_trip);
        let lead =
            LEAD + Span(round_trip.unwrap_or(0) / 250) + lodging.pool.queue.map_or(Span::ZERO, |_| PRELUDE);
        let doubled = |lead: Span| lead * (1 << lapses.min(6));
        let lead =
            if joint.is_split { doubled(lead + staging) } else { Span(doubled(LEAD + staging).0 - LEAD.0) };
        let first = (self.now + lead).max(opens);
        (first, last.min(first + self.policy.longest_wait))
    }

    pub(super) fn on_quote(
        &mut self,
        from: SiteId,
        id: u64,
        quote: Result<Quote, Refusal>,
    ) -> Result<(), Dropped> {
        quote.iter().try_for_each(Quote::check)?;
        let refusal = quote.as_ref().map_or_else(Some, |quote| quote.obstacle.as_ref());
        if refusal.is_some_and(|refusal| !refusal.is_brief()) {
            return Err(Dropped::Oversized("a refusal's text"));
        }
        self.inquiries.quiet.remove(&from);
        if let Some((asker, id)) = self.take_question(from, id) {
            let quote = quote.map_err(|refusal| refusal.at(&self.name_of(from)));
            self.send(asker, Message::Quote { id, quote });
        } else if let Some((job, index)) = self.inquiries.questions.remove(&(from, id))
            && let Some(inquiry) = self.inquiries.open.get_mut(&job)
        {
            let (vo, lacks_charter) = (
                inquiry.lodgings[index].0.model.vo,
                quote.as_ref().is_err_and(|one| one.rule == "vo.charter"),
            );
            inquiry.lodgings[index].1 = Some(quote);
            lacks_charter.then(|| self.send_charter(from, vo));
            self.stir(job);
        }
        Ok(())
    }

    pub(super) fn drop_inquiry(&mut self, id: JobId) -> Option<Inquiry> {
        let inquiry = self.inquiries.open.remove(&id)?;
        self.inquiries.questions.retain(|_, (job, _)| *job != id);
        Some(inquiry)
    }

    /// Once all have answered that are worth waiting for. Until then it sets the timer.
    pub(super) fn take_inquiry(&mut self, id: JobId) -> Option<Inquiry> {
        let inquiry = self.inquiries.open.get(&id)?;
        let silent = || {
            inquiry.lodgings.iter().filter(|(_, quote)| quote.is_none()).map(|(one, _)| one.model.provider)
        };
        let job = self.inquiries.dry_runs.get(&id).or(self.jobs.get(&id))?;
        let is_enough = || {
            silent().all(|site| self.inquiries.quiet.contains(&site))
                && self
                    .quoted(job, Inquiry { lodgings: inquiry.lodgings.clone(), refusals: vec![], ..*inquiry })
                    .choose()
                    .is_ok()
        };
        if silent().next().is_some() && self.now < inquiry.give_up && !is_enough() {
            self.timers.no_later_than(Timer::Whole(id), inquiry.give_up);
            return None;
        }
        let silent: Vec<_> = silent().collect();
        self.inquiries.quiet.extend(silent);
        self.drop_inquiry(id)
    }
}
