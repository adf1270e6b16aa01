//! Carrying out the acts of a script: what users, admins and bad luck do to the sites.

use intertie_core::{Governor, Record, Rejection, command};
use intertie_policy::Demand;
use intertie_protocol::{Amount, JobId, Message, Paper, Proposal, Shape, Span, Time};

use super::{Step, Trial};
use crate::faults::appointments::Use;
use crate::faults::governance::{self, USER};
use crate::faults::mishaps::Mishap;
use crate::faults::script::Act;
use crate::world::{Answer, Program};

impl Trial {
    pub(super) fn act(&mut self, act: Act) {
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
                        command::Govern {
                            who,
                            vo: governance::vo(),
                            edits: vec![intertie_protocol::Edit { group: group.into(), change }],
                        },
                    )
                });
            }
            Act::Leave(site, has_left) => {
                self.note(site, "changes to a VO", || format!("has its admin leave the VO: {has_left}"));
                self.world
                    .call(site, |site, now| site.execute(now, command::SetLeft(governance::vo(), has_left)));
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
                if self.rng.u8(..3) == 0 {
                    let revoke = command::RevokeSublease {
                        reservation: id,
                        sublease: sublease.clone(),
                        ends_sublet: self.rng.bool(),
                    };
                    let after = Span(self.rng.u64(..60_000).min(self.rng.u64(..8000)));
                    self.add(self.world.now + after, Step::Revoke(site, revoke));
                }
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
            yields: false,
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
