//! One seed: the storm, then healing, after which everything must finish.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use intertie_core::{Governor, Job, Output, Record, Rejection, Role, Stage, command};
use intertie_policy::Demand;
use intertie_protocol::{Amount, Invitation, JobId, Message, Paper, Proposal, Shape, Signed, Span, Time};

use super::Counts;
use super::appointments::Use;
use super::checkers::{Broken, Panel};
use super::governance::{self, USER};
use super::history::History;
use super::mishaps::Mishap;
use super::script::{Act, Script};
use crate::world::{Answer, Fact, Observer, Program, START, Weather, World};

/// The time that is allowed for healing. It is longer than all jobs could take one after another, and longer than
/// files are kept.
const HEALING: Span = Span::days(8);
const JOIN_AGAIN: Span = Span::seconds(20);
/// The most messages within one second. Only sites that answer each other's answers for ever exceed it.
const MOST_MESSAGES: u32 = 5000;

/// How one trial ended.
pub struct Verdict {
    /// The first promise that was broken, if any.
    pub broken: Option<Broken>,
    pub counts: Counts,
    /// One line for each thing that happened. It is empty unless the trial was narrated.
    pub history: Vec<String>,
}

impl Verdict {
    /// Counts the lines of the history that contain these words.
    pub fn count(&self, words: &str) -> usize {
        self.history.iter().filter(|line| line.contains(words)).count()
    }
}

struct Witness {
    panel: Panel,
    history: History,
    /// Sites that will fall silent, and for how long.
    armed: BTreeMap<usize, Span>,
    sprung: Vec<(usize, Span)>,
    /// The last proposal that each site sent, from which others are forged.
    proposals: BTreeMap<usize, Signed<Proposal>>,
    /// When a paper was last seen. Standing rules go on renewing agreements for ever.
    last_paper: Time,
    /// The present second, and the messages in it.
    heard: (u64, u32),
}

impl Observer for Witness {
    fn see(&mut self, now: Time, site: usize, fact: Fact) {
        if self.panel.broken.is_some() {
            return;
        }
        self.history.see(now, site, &fact);
        self.panel.see(now, site, &fact);
        if let Fact::Heard(_, message) = fact {
            self.heard = (now.0 / 1000, if self.heard.0 == now.0 / 1000 { self.heard.1 + 1 } else { 1 });
            (self.heard.1 > MOST_MESSAGES).then(|| self.panel.see_endless_talk(site, message));
        }
        match fact {
            Fact::Spoke(Output::Send(_, Message::Propose { proposal, certificate: None })) => {
                drop(self.proposals.insert(site, proposal.clone()))
            }
            Fact::Wrote(records) if records.iter().any(|record| matches!(record, Record::Paper(_))) => {
                self.last_paper = now
            }
            Fact::Heard(_, Message::Want(want) | Message::WantWith(want, _)) if want.task.is_some() => {
                self.sprung.extend(self.armed.remove_entry(&site))
            }
            _ => {}
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "most steps are scripted")]
enum Step {
    Scripted(Act),
    Join(usize, Signed<Invitation>),
    Send(usize, usize, Box<Message>),
    Heal,
}

struct Trial {
    world: World<Witness>,
    sites: usize,
    steps: BTreeMap<(Time, usize), Step>,
    added: usize,
    jobs: BTreeMap<usize, JobId>,
    /// A restored site has forgotten its submissions' keys, so to repeat one would be to submit a new job.
    forgotten: Vec<(usize, usize)>,
    rng: fastrand::Rng,
}

/// Plays the script that the seed draws. With `narrate`, the verdict has the whole history.
pub fn run(seed: u64, narrate: bool) -> Verdict {
    follow(Script::draw(seed), seed, narrate)
}

/// Plays a given script. The seed still picks how long each message and write takes.
pub fn follow(script: Script, seed: u64, narrate: bool) -> Verdict {
    let Script { plans, wire, weather, acts, storm, has_restores, .. } = script;
    let (panel, history) = (Panel::new(&plans, has_restores), History::new(&plans, weather, narrate));
    let witness = Witness {
        panel,
        history,
        armed: BTreeMap::new(),
        sprung: vec![],
        proposals: BTreeMap::new(),
        last_paper: START,
        heard: (0, 0),
    };
    let (sites, rng) = (plans.len(), fastrand::Rng::with_seed(!seed));
    let world = World::new(plans, wire, Span::LONGEST, seed, witness);
    let mut trial = Trial {
        world,
        sites,
        steps: BTreeMap::new(),
        added: 0,
        jobs: BTreeMap::new(),
        forgotten: vec![],
        rng,
    };
    trial.world.weather = weather;
    acts.into_iter().for_each(|(at, act)| trial.add(START + at, Step::Scripted(act)));
    trial.add(START + storm, Step::Heal);
    let panicked = catch_unwind(AssertUnwindSafe(|| trial.play())).err().map(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        ("no panic", text.unwrap_or("a panic").to_owned())
    });
    let Witness { panel, history, .. } = trial.world.observer;
    Verdict { broken: panel.broken.or(panicked), counts: history.counts, history: history.lines }
}

impl Trial {
    fn add(&mut self, at: Time, step: Step) {
        self.added += 1;
        self.steps.insert((at, self.added), step);
    }

    fn play(&mut self) {
        while let Some(&(at, _)) =
            self.steps.keys().next().filter(|_| self.world.observer.panel.broken.is_none())
        {
            if let Some((site, span)) = self.world.observer.sprung.pop() {
                self.silence(site, span);
            } else if self.world.next_time().is_some_and(|next| next < at) {
                self.world.run_one();
            } else if let Some((_, step)) = self.steps.pop_first() {
                self.world.run_until(at);
                self.take(step);
            }
        }
        // An idle site may still hear a message that was held up, and a lost card is made up for one link at a time.
        self.run_for(Span::minutes(6) * self.sites as u64);
        let is_dealing = |world: &World<Witness>| world.now < world.observer.last_paper + Span::minutes(1);
        let sites = self.sites;
        let busy = |world: &World<Witness>| (0..sites).find(|site| !world.is_idle(*site));
        let deadline = self.world.now + HEALING;
        while (busy(&self.world).is_some() || is_dealing(&self.world))
            && self.world.now < deadline
            && self.world.observer.panel.broken.is_none()
        {
            for site in 0..sites {
                self.release_clusters(site);
                self.ask_partners(site);
            }
            self.run_for(Span::minutes(5));
        }
        let busy = busy(&self.world);
        self.world.observer.panel.conclude(busy);
    }

    /// Runs the world for `span`, or until a promise is broken.
    fn run_for(&mut self, span: Span) {
        let end = self.world.now + span;
        while self.world.next_time().is_some_and(|next| next < end)
            && self.world.observer.panel.broken.is_none()
        {
            self.world.run_one();
        }
        self.world.now = end;
    }

    /// Has the site's admin release the clusters that are held back, so that their teardown is tried again.
    fn release_clusters(&mut self, site: usize) {
        let all = self.world.site(site).into_iter().flat_map(|site| site.reservations());
        let held: Vec<_> =
            all.filter(|one| matches!(one.stage, Stage::HeldBack(_))).map(|one| one.id).collect();
        for id in held {
            self.note(site, "clusters held back", || format!("has its admin release cluster {}", id.short()));
            self.world
                .call(site, |site, now| site.execute(now, command::ReleaseCluster { id, is_clean: false }));
        }
    }

    fn use_reservation(&mut self, site: usize, id: JobId, step: Use) {
        match step {
            Use::Enter(mut submission) => {
                submission.request.coallocation.iter_mut().for_each(|joint| joint.within = Some(id));
                self.act(Act::Submit(site, *submission));
            }
            Use::Resize(resizing) => {
                let made =
                    self.world.call(site, |site, now| site.execute(now, command::Resize(id, resizing)));
                self.note(site, "holders' moves", || {
                    format!("resizes reservation {}: {made:?} from {resizing:?}", id.short())
                });
            }
            Use::Sublet(other, sublet, mut submission) => {
                let Some(Ok(sublease)) =
                    self.world.call(site, |site, now| site.execute(now, command::SignSublease(id, sublet)))
                else {
                    return;
                };
                let (request, Amount { cpus, memory, gpus }) =
                    (&mut submission.request, sublease.shape.total());
                (request.demand, request.duration) = (
                    Demand::new(cpus, sublease.shape.nodes, Some(memory), gpus),
                    sublease.duration.max(Span::seconds(1)),
                );
                request
                    .coallocation
                    .iter_mut()
                    .flat_map(|joint| &mut joint.reserve)
                    .for_each(|one| one.sublease = Some(sublease.clone()));
                self.add(self.world.now + Span::seconds(2), Step::Scripted(Act::Submit(other, *submission)));
            }
        }
    }

    fn silence(&mut self, site: usize, span: Span) {
        self.note(site, "silences", || format!("takes a permit and falls silent for {span}"));
        for other in (0..self.sites).filter(|other| *other != site) {
            self.world.cut(site, other, false);
            self.add(self.world.now + span, Step::Scripted(Act::Mend(site, other)));
        }
    }

    fn note(&mut self, site: usize, kind: &'static str, words: impl FnOnce() -> String) {
        self.world.observer.history.note(self.world.now, site, Some(kind), words);
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Scripted(act) => self.act(act),
            Step::Send(from, to, message) => self.world.send(from, to, *message),
            Step::Heal => self.world.weather = Weather::default(),
            Step::Join(site, invitation) => {
                let refused = self
                    .world
                    .call(site, |site, now| site.execute(now, command::Join(invitation.clone())).is_err());
                if refused != Some(true) && self.world.now < invitation.expires {
                    self.add(self.world.now + JOIN_AGAIN, Step::Join(site, invitation));
                }
            }
        }
    }

    fn act(&mut self, act: Act) {
        match act {
            Act::Invite(site, other, invite) => {
                // The inviter may yet lose the invitation in a crash, as if its admin had been shown it too soon.
                let invitation = self.world.call(site, |site, now| site.execute(now, invite));
                invitation
                    .into_iter()
                    .for_each(|invitation| self.add(self.world.now, Step::Join(other, invitation)));
            }
            Act::Submit(site, submission) => {
                let index = Program::of(&submission.task).index;
                if self.forgotten.contains(&(site, index)) {
                    return;
                }
                let answer = self.world.call(site, |site, now| site.execute(now, submission));
                self.tell_user(site, index, answer);
            }
            Act::Stage(site, stage) => {
                let index = Program::of(&stage.submission.task).index;
                let (submission, array) = stage.resolved(|parent| self.jobs.get(&parent).copied());
                let answer = self.world.call(site, |site, now| match array {
                    Some(spec) => {
                        site.execute(now, intertie_core::ArraySubmission { submission, spec, lines: vec![] })
                    }
                    None => site.execute(now, submission),
                });
                self.tell_user(site, index, answer);
            }
            Act::CancelTask(site, index, position) => {
                let array = self.jobs.get(&index).and_then(|id| self.world.site(site)?.job(*id));
                if let Some(task) = array.and_then(|array| array.task_id(position)) {
                    self.note(site, "cancels of one task", || {
                        format!("is asked to cancel job {}", task.short())
                    });
                    self.world.call(site, |site, now| site.execute(now, command::Cancel(task)));
                }
            }
            Act::Cancel(site, index) => {
                if let Some(&job) = self.jobs.get(&index) {
                    self.note(site, "cancels", || format!("is asked to cancel job {}", job.short()));
                    self.world.call(site, |site, now| site.execute(now, command::Cancel(job)));
                    if self.world.site(site).and_then(|site| site.job(job)).is_some() {
                        self.world.answer(site, Answer::Cancelled(job));
                    }
                }
            }
            Act::Hold(site, index, is_held) => self.hold(site, index, is_held),
            Act::Use(site, index, step) => self
                .jobs
                .get(&index)
                .copied()
                .into_iter()
                .for_each(|id| self.use_reservation(site, id, step.clone())),
            Act::Reload(site, policy) => self.world.reload(site, policy),
            Act::Found => {
                let name = governance::NAME.parse().expect("it is a name");
                self.world.call(0, |site, now| {
                    site.execute(
                        now,
                        command::CreateVo { name, user: USER.into(), secret: governance::SECRET },
                    )
                });
            }
            Act::Govern(site, group, change) => {
                self.note(site, "changes to a VO", || format!("asks for {group}: {change:?}"));
                let who = Governor { user: USER.into(), is_admin: false };
                self.world.call(site, |site, now| {
                    site.execute(
                        now,
                        command::Govern { who, vo: governance::vo(), group: group.into(), change },
                    )
                });
            }
            Act::Mishap(site, mishap) => self.befall(site, mishap),
            Act::Kill(site) => self.world.crash(site),
            Act::CutPower(site) => {
                self.note(site, "power cuts", || "loses power".into());
                self.world.cut_power(site);
            }
            Act::Start(site, policy) => {
                policy.into_iter().for_each(|policy| self.world.reconfigure(site, policy));
                self.world.start(site);
            }
            Act::Cut(from, to, notice) => {
                let name = self.world.plan(to).name().clone();
                self.note(from, "partitions", || format!("cannot reach {name}"));
                self.world.cut(from, to, notice);
            }
            Act::Mend(from, to) => {
                let name = self.world.plan(to).name().clone();
                self.world
                    .observer
                    .history
                    .note(self.world.now, from, None, || format!("has one cut less towards {name}"));
                self.world.mend(from, to);
            }
            Act::FallSilent(site, span) => drop(self.world.observer.armed.insert(site, span)),
            Act::Intrude(site, other) => self.intrude(site, other),
            Act::Deal(site, other, step) => {
                let (other, pick) = (self.world.plan(other).clone(), self.rng.usize(..));
                let made = self.world.call(site, |site, now| step.clone().make(site, now, other.id(), pick));
                self.note(site, "admins' moves", || {
                    format!("has its admin deal with {}: {made:?} from {step:?}", other.name())
                });
                if let Some(Ok(Some(offer))) = made {
                    self.world.observer.panel.see_admin_sign(site, offer);
                }
            }
            Act::Trouble(site, trouble, begins) => {
                self.note(site, "troubles of batch systems", || {
                    format!("has a batch system in {trouble:?}: {begins}")
                });
                self.world.trouble(site, trouble, begins);
            }
            Act::Swallow(site, begins) => {
                self.note(site, "backends that change their ways", || format!("swallows jobs: {begins}"));
                self.world.swallow(site, begins);
            }
        }
    }

    fn hold(&mut self, site: usize, index: usize, is_held: bool) {
        let Some(&job) = self.jobs.get(&index) else { return };
        if let Some(Ok(())) =
            self.world.call(site, |site, now| site.execute(now, command::SetHeld(job, is_held)))
        {
            let (kind, verb) = if is_held { ("holds", "holds") } else { ("releases of jobs", "releases") };
            self.note(site, kind, || format!("{verb} job {}", job.short()));
            if is_held {
                self.world.answer(site, Answer::Held(job));
            }
        }
    }

    fn befall(&mut self, site: usize, mishap: Mishap) {
        let kind = match mishap {
            Mishap::Rotate | Mishap::Revoke => "new keys",
            Mishap::DiskLow(_) => "disks that fill or empty",
            Mishap::DiskRoom(_) => "changes of the room on a disk",
            Mishap::Archive => "archives",
            Mishap::BackUp => "backups",
            Mishap::Restore => "restores",
        };
        self.note(site, kind, || format!("{mishap:?}"));
        match mishap {
            Mishap::Rotate | Mishap::Revoke => self.world.replace_key(site, matches!(mishap, Mishap::Revoke)),
            Mishap::DiskLow(is_low) => self.world.fill_disk(site, is_low),
            Mishap::DiskRoom(bytes) => self.world.leave_room(site, bytes),
            Mishap::Archive => {
                *self.world.observer.history.counts.entry("contracts archived").or_default() +=
                    self.world.archive(site) as u64
            }
            Mishap::BackUp => self.world.back_up(site),
            Mishap::Restore => {
                self.forgotten.extend(self.jobs.keys().map(|index| (site, *index)));
                self.world.restore(site);
            }
        }
    }

    fn tell_user(&mut self, site: usize, index: usize, answer: Option<Result<JobId, Rejection>>) {
        match answer {
            Some(Ok(job)) => {
                self.jobs.insert(index, job);
                self.world.answer(site, Answer::Submitted(job));
            }
            Some(Err(rejection)) => self.reject(site, &rejection),
            None => {}
        }
    }

    /// Asks the partners, as `explain` does, whether they would start the site's oldest job that could go to one of them.
    fn ask_partners(&mut self, site: usize) {
        let jobs = self.world.site(site).into_iter().flat_map(|site| site.live_jobs());
        let is_movable =
            |job: &&Job| job.role == Role::Single && job.array().is_none() && job.request.personal.is_none();
        let waiting = jobs.filter(is_movable).filter(|job| !job.is_running() && !job.is_held);
        let Some(job) = waiting.min_by_key(|job| job.order).map(|job| job.id) else { return };
        for (_, verdict) in
            self.world.call(site, |site, now| site.execute(now, command::ExplainJob(job))).unwrap_or_default()
        {
            if let intertie_core::Verdict::Asked(_, question) = verdict {
                self.world.observer.see(self.world.now, site, Fact::Asked(job, question));
            }
        }
    }

    fn reject(&mut self, site: usize, rejection: &Rejection) {
        self.note(site, "jobs refused at once", || format!("refuses a job: {rejection:?}"));
        self.world.observer.panel.see_rejection(site, rejection);
    }

    /// Forges a proposal under some agreement of the other site. Either that agreement is with a third site, or it is
    /// with this site and the proposal exceeds it.
    fn intrude(&mut self, site: usize, other: usize) {
        let agreements = self.world.disk(other).records().into_iter();
        let mut offers: Vec<_> = agreements
            .filter_map(|record| {
                if let Record::Paper(Paper::Agreement(known)) = record { Some(known.offer) } else { None }
            })
            .collect();
        let (plan, host) = (self.world.plan(site), self.world.plan(other));
        if self.rng.bool() {
            offers.retain(|offer| offer.is_between(plan.id(), host.id()) && offer.expires != Time::NEVER);
        }
        let model =
            self.rng.choice(&self.world.observer.proposals).map(|(_, proposal)| Proposal::clone(proposal));
        let (Some(offer), Some(pool), Some(model)) =
            (self.rng.choice(&offers), host.policy.pools.first(), model)
        else {
            return;
        };
        let (charter, now) = (&plan.identity.charter, self.world.now + host.skew);
        let (cpus, duration) = match offer.is_between(plan.id(), host.id()) {
            true if offer.expires != Time::NEVER => (1, offer.expires - now + Span(1)),
            true => (offer.lent_by(host.id()).at_once.cpus.saturating_add(1), model.duration),
            false => (1, model.duration),
        };
        let forged = plan.identity.key.sign(Proposal {
            provider: host.id(),
            agreement: Some(offer.id()).filter(|_| self.rng.u8(..4) > 0),
            vo: charter.vo(),
            charter: charter.id(),
            group: charter.groups[0].path.clone(),
            path: vec![plan.id()],
            onward: vec![],
            pool: pool.name.clone(),
            shape: Shape { nodes: 1, each: Amount { cpus, memory: 1 << 20, gpus: 0 } },
            duration,
            rates: offer.lent_by(host.id()).top_rates,
            preemptible: false,
            not_before: now,
            start_by: now + Span::minutes(1),
            permit_by: now + Span::minutes(1),
            ..model
        });
        self.note(site, "forged proposals", || format!("forges proposal {}", forged.id().short()));
        self.world.dial(site, other, true);
        self.add(
            self.world.now + Span::seconds(7),
            Step::Send(site, other, Box::new(Message::Propose { proposal: forged, certificate: None })),
        );
    }
}
