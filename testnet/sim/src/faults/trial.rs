//! One seed: the storm, then healing, after which everything must finish.

mod acts;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use intertie_core::{Job, Output, Record, Role, Stage, command};
use intertie_protocol::{Invitation, JobId, Message, Proposal, Signed, Span, Time};

use super::Counts;
use super::checkers::{Broken, Panel};
use super::history::History;
use super::script::{Act, Script};
use crate::world::{Fact, Observer, START, Weather, World};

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
    Revoke(usize, command::RevokeSublease),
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
            Step::Revoke(site, revoke) => {
                self.note(site, "subleases revoked", || {
                    format!("revokes a sublease of reservation {}", revoke.reservation.short())
                });
                self.world.call(site, |site, now| site.execute(now, revoke));
            }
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
}
