//! The batch system as the judge of what it would run.
//!
//! The site asks it before it takes a job. Some limits show only once the job is in its queue, and the job then comes back
//! with an outcome that holds the refusal.

use std::collections::BTreeMap;

use intertie_policy::Fit;
use intertie_protocol::{JobId, Message, Name, Outlook, Pool, Proposal, Refusal, Shape, SiteId, Span, Time};

use super::prospects::Prospects;
use super::{Billing, Binding, Job, Output, Request, Site};

/// How long the batch system's yes stands.
pub const VERDICT_LASTS: Span = Span::minutes(1);
/// How long its no stands. An admin who has removed the cause sees the effect after this time.
const REFUSAL_LASTS: Span = Span::seconds(10);
/// How long a job stays away from a pool whose batch system has refused it.
pub const STAYS_AWAY: Span = Span::hours(1);
/// A job that is younger than this has lost little if it fails at its first refusal.
pub const JUST_SUBMITTED: Span = Span::minutes(10);
/// The most verdicts that are kept, and the most messages that wait for one. Further jobs are taken without a verdict.
const MOST: usize = 1024;

/// Would the batch system run a job of this kind?
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Question {
    pub pool: Name,
    pub shape: Shape,
    pub duration: Span,
    pub gpu_kind: Option<Name>,
    pub billing: Billing,
    pub submitter: Submitter,
    pub is_confined: bool,
}

/// Under whose name a job goes into the batch system.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Submitter {
    /// The `user` of the site's config.
    Site,
    Leased,
    /// The account that the site's rule gives the VO.
    Account(u32),
    /// The job's own user, with the options for `sbatch` that this user has given.
    User(u32, Vec<String>),
}

#[derive(Default)]
pub(super) struct Verdicts {
    /// Each with the time until which it stands.
    given: BTreeMap<Question, (Time, Option<Refusal>)>,
    /// Partners' messages that are answered once the verdict is in.
    awaited: BTreeMap<Question, Vec<(SiteId, Message)>>,
    refused: BTreeMap<JobId, Vec<Refused>>,
}

/// A pool whose batch system has had a job, and will never start it.
struct Refused {
    host: SiteId,
    pool: Name,
    until: Time,
    refusal: Refusal,
    /// Whether it had refused the job before.
    is_repeated: bool,
}

impl Verdicts {
    pub(super) fn forget_job(&mut self, id: JobId) {
        self.refused.remove(&id);
    }
}

impl Site {
    fn verdict(&self, question: &Question) -> Option<&Option<Refusal>> {
        let (until, verdict) = self.verdicts.given.get(question)?;
        (self.now < *until).then_some(verdict)
    }

    /// `None` where no batch system is to be asked. The user's own `sbatch` judges a script that Slurm gets as it is.
    fn question_at_home(&self, request: &Request, pool: &Pool, shape: Shape) -> Option<Question> {
        if pool.queue.is_none() || request.binding() == Binding::Slurm || request.joint.is_some() {
            return None;
        }
        let (rule, personal) = (self.site_rule(request.vo), request.personal.as_ref());
        let submitter = match request.uid().filter(|_| self.has_own_account(request)) {
            Some(uid) => {
                Submitter::User(uid, personal.map(|one| one.batch_options.clone()).unwrap_or_default())
            }
            None if request.confined && self.needs_lease(&pool.name, shape) => Submitter::Leased,
            None => {
                rule.and_then(|rule| rule.account).map_or(Submitter::Site, |(uid, _)| Submitter::Account(uid))
            }
        };
        Some(Question {
            pool: pool.name.clone(),
            shape,
            duration: request.duration,
            gpu_kind: request.gpu_kind(pool, shape),
            billing: rule.map(|rule| rule.billing.clone()).unwrap_or_default(),
            submitter,
            is_confined: request.confined && request.binding() == Binding::Portable,
        })
    }

    fn question_of_guest(&self, proposal: &Proposal) -> Option<Question> {
        let rule = self.site_rule(proposal.vo);
        let submitter = match rule.and_then(|rule| rule.account) {
            _ if self.needs_lease(&proposal.pool, proposal.shape) => Submitter::Leased,
            Some((uid, _)) => Submitter::Account(uid),
            None => Submitter::Site,
        };
        let is_job_here = proposal.onward.is_empty() && proposal.appointment.is_none();
        (is_job_here && self.has_queue(&proposal.pool)).then(|| Question {
            pool: proposal.pool.clone(),
            shape: proposal.shape,
            duration: proposal.duration,
            gpu_kind: proposal.gpu_kind.clone(),
            billing: rule.map(|rule| rule.billing.clone()).unwrap_or_default(),
            submitter,
            is_confined: true,
        })
    }

    /// What the batch system should be asked before this request is submitted or explained.
    pub fn questions(&mut self, now: Time, request: &Request) -> Vec<Question> {
        self.set_time(now);
        if super::jobs::check_request(request).is_err() {
            return vec![];
        }
        let of = |fit: &Fit| self.question_at_home(request, &self.policy.pools[fit.pool], fit.shape);
        let all = self.prospects(request).home;
        all.iter().filter_map(of).filter(|question| self.verdict(question).is_none()).collect()
    }

    /// A home job can wait in the batch system's own queue, so only a final no counts for it.
    pub(super) fn check_verdict_at_home(
        &self,
        request: &Request,
        pool: &Pool,
        shape: Shape,
    ) -> Result<(), Refusal> {
        let question = self.question_at_home(request, pool, shape);
        let refusal = question.and_then(|question| self.verdict(&question)?.clone());
        refusal.filter(|refusal| refusal.outlook == Outlook::Never).map_or(Ok(()), Err)
    }

    pub(super) fn check_verdict(&self, proposal: &Proposal) -> Result<(), Refusal> {
        let refusal = self.question_of_guest(proposal).and_then(|question| self.verdict(&question)?.clone());
        let is_in_time = |refusal: &Refusal| matches!(refusal.outlook, Outlook::Later(Some(start)) if start <= proposal.start_by);
        refusal.filter(|refusal| !is_in_time(refusal)).map_or(Ok(()), Err)
    }

    /// Whether the partner's `message` about this proposal has been put aside until the batch system has judged it. Only
    /// a job that the site itself would take is worth a question.
    pub(super) fn awaits_verdict(
        &mut self,
        from: SiteId,
        proposal: &Proposal,
        message: impl FnOnce() -> Message,
    ) -> bool {
        let Some(question) =
            self.question_of_guest(proposal).filter(|question| self.verdict(question).is_none())
        else {
            return false;
        };
        if self.verdicts.awaited.values().map(Vec::len).sum::<usize>() >= MOST
            || self.judge(proposal).is_err()
        {
            return false;
        }
        if !self.verdicts.awaited.contains_key(&question) {
            self.emit(Output::Judge(question.clone()));
        }
        self.verdicts.awaited.entry(question).or_default().push((from, message()));
        true
    }

    pub(super) fn on_judged(&mut self, question: Question, refusal: Option<Refusal>) {
        let given = &mut self.verdicts.given;
        given.retain(|_, (until, _)| *until > self.now);
        if given.len() >= MOST {
            given.pop_first();
        }
        let lasts = if refusal.is_some() { REFUSAL_LASTS } else { VERDICT_LASTS };
        given.insert(question.clone(), (self.now + lasts, refusal));
        for (from, message) in self.verdicts.awaited.remove(&question).unwrap_or_default() {
            // It was sound when it came, and is dropped only if its sender is no partner any more.
            self.on_message(from, message).ok();
        }
    }

    /// Keeps a job from the pool of this proposal, whose batch system has refused it for good.
    pub(super) fn stay_away(&mut self, proposal: &Proposal, refusal: Refusal) {
        let (host, pool, until) = (proposal.host(), proposal.pool.clone(), self.now + STAYS_AWAY);
        let refused = self.verdicts.refused.entry(proposal.job).or_default();
        let is_repeated =
            refused.extract_if(.., |earlier| (earlier.host, &earlier.pool) == (host, &pool)).count() > 0;
        refused.push(Refused { host, pool, until, refusal, is_repeated });
    }

    /// Whether a job that a batch system has refused, and that no site can serve, fails without a second try. The limit
    /// may have been a passing one, but a user who has just submitted the job should hear of it at once.
    pub(super) fn has_no_second_try(&self, id: JobId) -> bool {
        self.now - self.jobs[&id].submitted < JUST_SUBMITTED
            || self.verdicts.refused.get(&id).is_some_and(|all| all.iter().all(|one| one.is_repeated))
    }

    /// Whether a pool that has refused the job may now be tried again.
    pub(super) fn is_due_for_second_try(&self, job: &Job) -> bool {
        let has_lapsed = |all: &Vec<Refused>| all.iter().any(|one| one.until <= self.now && !one.is_repeated);
        self.verdicts.refused.get(&job.id).is_some_and(has_lapsed) && !self.prospects_of(job).is_hopeless()
    }

    /// Where the job could run, without the pools that have refused it.
    pub(super) fn prospects_of(&self, job: &Job) -> Prospects {
        let mut prospects = self.prospects(&job.request);
        let refused = self.verdicts.refused.get(&job.id).into_iter().flatten();
        for Refused { host, pool, refusal, .. } in refused.filter(|refused| self.now < refused.until) {
            prospects.home.retain(|fit| *host != self.me || self.policy.pools[fit.pool].name != *pool);
            prospects
                .routes
                .retain(|route| route.host != *host || self.way(route).card.pools[route.pool].name != *pool);
            prospects.refusals.insert(0, (*host, refusal.clone()));
        }
        prospects
    }
}
