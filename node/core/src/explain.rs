//! Why a request does not run, site by site, from the code that would admit it.

use intertie_policy::Need;
use intertie_protocol::{Document, JobId, Message, Outlook, Progress, Proposal, Refusal, SiteId, Time};

use super::interface::authorise;
use super::jobs::check_request;
use super::prospects::Route;
use super::{Attempt, Dropped, Holder, Job, JobState, Output, Rejection, Request, Site};

/// Of one host, for one explanation.
const MOST_QUESTIONS: usize = 8;

pub enum Verdict {
    /// No refusal is a start now.
    Known(Option<Refusal>),
    /// This partner has been asked, and [`Output::Answered`] will bear this number.
    Asked(SiteId, u64),
}

impl Site {
    /// A site has a verdict for each way in which it could serve the request. Nothing is booked.
    pub fn explain(&mut self, now: Time, request: Request) -> Result<Vec<(SiteId, Verdict)>, Rejection> {
        self.set_time(now);
        check_request(&request)?;
        let job = self.new_job(JobId([0; 32]), request, Default::default());
        Ok(self.verdicts(&job))
    }

    /// Empty for a job that is over.
    pub fn explain_job(&mut self, now: Time, id: JobId) -> Vec<(SiteId, Verdict)> {
        self.set_time(now);
        match self.jobs.get(&id).cloned() {
            Some(job) if job.whole().is_some() => self.verdicts_on_whole(&job),
            Some(job @ Job { state: JobState::Waiting, .. }) => self.verdicts(&job),
            Some(ref job @ Job { state: JobState::Placed, attempt: Some(ref attempt), .. }) => {
                let (reason, start) = self.why_placed(job, attempt);
                vec![(
                    attempt.site,
                    Verdict::Known(
                        (!job.is_running()).then(|| Refusal::later("contract.booked", reason, start)),
                    ),
                )]
            }
            _ => vec![],
        }
    }

    /// What its last try has found, or where it is booked.
    fn verdicts_on_whole(&self, job: &Job) -> Vec<(SiteId, Verdict)> {
        let (reason, start) = self.why_waiting(job);
        let waits = (!job.is_running()).then(|| Refusal::later("contract.booked", reason, start));
        let tried =
            self.bookings.waiting.get(&job.id).into_iter().flat_map(|pending| pending.refusals.clone());
        let mut verdicts: Vec<_> = tried.map(|(site, refusal)| (site, Some(refusal))).collect();
        verdicts.extend(job.parts().map(|part| (part.site, waits.clone())));
        verdicts.extend((verdicts.is_empty() && job.is_live()).then_some((self.me, waits)));
        verdicts.into_iter().map(|(site, refusal)| (site, Verdict::Known(refusal))).collect()
    }

    fn verdicts(&mut self, job: &Job) -> Vec<(SiteId, Verdict)> {
        let prospects = self.prospects_of(job);
        let held_back = || self.deferral(job).or_else(|| self.held_back(job, prospects.size()));
        let quota = (!prospects.is_hopeless()).then(held_back).flatten();
        let paused = prospects.paused.map(|(refusal, _)| (self.me, refusal));
        let mut verdicts: Vec<_> = prospects
            .refusals
            .into_iter()
            .chain(paused)
            .map(|(site, refusal)| (site, Verdict::Known(Some(refusal))))
            .collect();
        if !prospects.home.is_empty() {
            let need = Need { fits: prospects.home, duration: job.request.duration, not_before: Time(0) };
            let planned = || self.planner.why_waiting(Holder::Job(job.order, job.id), self.now);
            verdicts.push((
                self.me,
                Verdict::Known(
                    quota.clone().or_else(planned).or_else(|| self.planner.forecast(&need, self.now).err()),
                ),
            ));
        }
        for route in prospects
            .routes
            .chunk_by(|one, other| one.host == other.host)
            .flat_map(|routes| routes.iter().take(MOST_QUESTIONS))
        {
            let verdict = match quota.clone().map_or_else(|| self.open_rates(job, route), Err) {
                Err(refusal) => Verdict::Known(Some(refusal)),
                Ok(rates) => {
                    let (id, proposal) = (self.rng.u64(..), Box::new(self.draft_for(job, route, rates)));
                    self.send(route.site, Message::Ask { id, proposal });
                    Verdict::Asked(route.site, id)
                }
            };
            verdicts.push((route.host, verdict));
        }
        verdicts
    }

    /// The rates that a job would be offered at, or why this site would not offer it now.
    fn open_rates(&self, job: &Job, route: &Route) -> Result<intertie_protocol::Rates, Refusal> {
        let nested = |refusal: Refusal| {
            if route.site == route.host { refusal } else { refusal.at(&self.name_of(route.site)) }
        };
        let obstacle =
            self.unreachable(route.site).map(nested).or_else(|| self.backed_off(&job.request, route.host));
        obstacle.map_or_else(|| self.present_rates(&job.request, route), Err)
    }

    pub(super) fn unreachable(&self, site: SiteId) -> Option<Refusal> {
        (!self.peers.is_connected(site))
            .then(|| Refusal::later("site.unreachable", "cannot be reached", None))
            .or_else(|| self.check_footing(site).err())
    }

    /// The quota that keeps a job waiting, wherever it might run.
    fn held_back(&self, job: &Job, size: intertie_protocol::Amount) -> Option<Refusal> {
        let waiting = self.queue.waiting.get(&job.id);
        if waiting.is_some_and(|waiting| waiting.offer.is_some()) {
            return None;
        }
        let behind = || {
            Refusal::later(
                "quota.turn",
                format!("earlier jobs of {} wait for its quota", job.request.group),
                None,
            )
        };
        let denial = self.gate(job, waiting.map_or(size, |waiting| waiting.size)).err();
        denial.map(|denial| denial.refusal).or(waiting.filter(|waiting| waiting.parked).map(|_| behind()))
    }

    pub(super) fn on_ask(&mut self, from: SiteId, id: u64, proposal: &Proposal) -> Result<(), Dropped> {
        proposal.check()?;
        authorise(
            proposal.consumer() == from && proposal.provider == self.me,
            "a question between other sites",
        )?;
        authorise(proposal.appointment.is_none(), "a question about an appointment, which has a quote")?;
        if !proposal.onward.is_empty() {
            let refusal = self.pass_question(from, id, proposal, None).err();
            refusal
                .into_iter()
                .for_each(|refusal| self.send(from, Message::Answer { id, refusal: Some(refusal) }));
            return Ok(());
        }
        if self.awaits_verdict(from, proposal, || Message::Ask { id, proposal: proposal.clone().into() }) {
            return Ok(());
        }
        let judged = self
            .judge(proposal)
            .and_then(|need| self.check_verdict(proposal).map(|()| need))
            .and_then(|need| self.planner.place_for(&need, proposal.permit_by, self.now, self.now));
        self.send(from, Message::Answer { id, refusal: judged.err() });
        Ok(())
    }

    pub(super) fn on_answer(
        &mut self,
        from: SiteId,
        id: u64,
        refusal: Option<Refusal>,
    ) -> Result<(), Dropped> {
        if refusal.as_ref().is_some_and(|refusal| !refusal.is_brief()) {
            return Err(Dropped::Oversized("a refusal's text"));
        }
        if !self.pass_answer(from, id, &refusal) {
            self.emit(Output::Answered { from, id, refusal });
        }
        Ok(())
    }

    /// When a waiting job is planned to start at home. Nobody can say when the disk will have room.
    pub fn place_at_home(&self, job: &Job) -> Option<Time> {
        let start = self.planner.planned_start(Holder::Job(job.order, job.id));
        start.filter(|_| !self.queue.short_of_room.contains_key(&job.id))
    }

    fn why_placed(&self, job: &Job, attempt: &Attempt) -> (String, Option<Time>) {
        let site = self.name_of(attempt.site);
        let Some(live) = self.ledger.get(attempt.contract) else { return Default::default() };
        let reason = match &live.progress {
            _ if let Some(why) = self.why_stalled(attempt.contract) => format!(
                "its results wait for room at this site: {why}; `intertie job delete` makes room, and `intertie job cancel` gives them up"
            ),
            Some(Progress::Ended(_)) => format!("fetching its files from {site}"),
            _ if live.denied => format!("{site} has no record of its contract"),
            _ if attempt.site != self.me && !self.peers.is_connected(attempt.provider) => {
                let pending = if job.cancelled { "; the job is cancelled as soon as it can" } else { "" };
                format!("{} cannot be reached{pending}", self.name_of(attempt.provider))
            }
            _ if job.cancelled => format!("being cancelled at {site}"),
            Some(Progress::Noticed(_, at)) => {
                format!("it has had its notice, and is preempted at {at:.0}")
            }
            Some(Progress::Running(_)) => {
                self.survey().reasons.get(&attempt.contract).cloned().unwrap_or_default()
            }
            _ if let Some(refusal) = self.deferral(job) => refusal.to_string(),
            _ if self.batch.queued.contains(&attempt.contract)
                || self.batch.scripts.contains(&attempt.contract) =>
            {
                match (self.check_batch_system(), self.survey().reasons.get(&attempt.contract)) {
                    (Ok(()), Some(why)) => format!("in the queue of the batch system at {site}: {why}"),
                    (Ok(()), None) => format!("in the queue of the batch system at {site}"),
                    (Err(refusal), _) => format!("{site}: {refusal}"),
                }
            }
            _ => format!("booked at {site}"),
        };
        (reason, live.planned_start())
    }

    /// In short, why a live job has not started or ended, and when it is expected to start. It asks nobody.
    pub fn why_waiting(&self, job: &Job) -> (String, Option<Time>) {
        if self.queue.deferred.contains(&job.id) {
            let reason = self.deferral(job).map_or("it is about to be queued".into(), |why| why.to_string());
            return (reason, job.request.begin.filter(|_| !job.is_held));
        }
        if job.whole().is_some() {
            return self.why_whole_waits(job);
        }
        if let (JobState::Placed, Some(attempt)) = (job.state, &job.attempt) {
            return self.why_placed(job, attempt);
        }
        let Some(waiting) = self.queue.waiting.get(&job.id) else { return Default::default() };
        if let Some((until, cause)) = &waiting.stranded {
            return (format!("{cause}; it fails at {until:.0} unless that changes"), None);
        }
        if let Some(refusal) = self.held_back(job, waiting.size) {
            return (
                refusal.to_string(),
                if let Outlook::Later(start) = refusal.outlook { start } else { None },
            );
        }
        if self.batch.due.contains_key(&(job.order, job.id)) {
            let reason = match self.deferral(job) {
                Some(refusal) => refusal.to_string(),
                None if job.attempt.is_some() => "it waits to return to the batch system's queue".into(),
                None => "it waits to be handed to Slurm".into(),
            };
            return (reason, None);
        }
        let start = self.place_at_home(job);
        if let Some(offer) = waiting.offer {
            return (format!("offered to {}", self.name_of(offer.lead.1)), start);
        }
        let away = waiting.routes.chunk_by(|one, other| one.host == other.host).map(|routes| {
            let rebuffed =
                || routes.iter().find_map(|route| Some(waiting.rebuffs.get(&route.lead())?.refusal.clone()));
            let known = self.open_rates(job, &routes[0]).err().or_else(rebuffed);
            (
                routes[0].host,
                known.unwrap_or_else(|| Refusal::later("site.full", "advertises no room for it", None)),
            )
        });
        let home = self.check_room_at_home(&job.request).err().filter(|_| !waiting.home.is_empty());
        let home = home
            .or_else(|| self.planner.why_waiting(Holder::Job(job.order, job.id), self.now))
            .or(waiting.paused.clone());
        let refusals: Vec<_> = home.map(|refusal| (self.me, refusal)).into_iter().chain(away).collect();
        (self.list_refusals(&refusals), start)
    }

    pub(super) fn list_refusals(&self, refusals: &[(SiteId, Refusal)]) -> String {
        const SHOWN: usize = 8;
        let line = |(site, refusal): &(SiteId, Refusal)| format!("{}: {refusal}", self.name_of(*site));
        let more = (refusals.len() > SHOWN).then(|| format!("and {} more", refusals.len() - SHOWN));
        refusals.iter().take(SHOWN).map(line).chain(more).collect::<Vec<_>>().join(" | ")
    }
}
