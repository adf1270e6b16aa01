//! What a seed picks for set starts: split jobs, reservations, clusters, and what their holders do with them.

use intertie_core::{
    CoallocationSpec, Naming, Profile, ProfileExtra, Request, Reserve, Resizing, Sublet, Submission, Supply,
};
use intertie_policy::{Demand, Kind, Phase, Resource, Traits};
use intertie_protocol::{Charges, Rates, Span};

use super::dice::Dice;
use super::script::{Act, Script, named};
use crate::world::START;

/// The first number for these requests, which is above the number of any plain job.
const FIRST_INDEX: usize = 1000;

/// What a holder does with a reservation.
#[derive(Clone, Debug)]
pub enum Use {
    /// Submits a job, or a sublet to a group, into the reservation.
    Enter(Box<Submission>),
    Resize(Resizing),
    /// Sublets to another site, which takes the sublet up with this submission once it has the sublease.
    Sublet(usize, Sublet, Box<Submission>),
}

/// Returns the cluster profile that every site offers. It has one provisioning service, and too few ids and addresses
/// for many clusters.
pub(super) fn profile() -> Profile {
    let extra = |name, units, kind, count, phase| ProfileExtra {
        supply: Supply { resource: Resource { name: named(name), units, kind }, naming: Naming::Numbers },
        count,
        is_per_node: kind == Kind::Contiguous,
        phase,
    };
    Profile {
        name: named("private"),
        setup: Span::seconds(40),
        teardown: Span::seconds(20),
        attributes: vec![],
        vos: None,
        sites: None,
        users: None,
        charges: Charges { fee: 1000, rates: Rates { cpu_hour: 5000, gpu_hour: 0 } },
        extras: vec![
            extra("provisioner", 0..1, Kind::Counted, 1, Phase::Setup),
            extra("vlan", 100..103, Kind::Named, 1, Phase::Always),
            extra("addresses", 0..9, Kind::Contiguous, 2, Phase::Always),
        ],
        hooks: Default::default(),
    }
}

impl Script {
    fn whole(&self, dice: &mut Dice, site: usize, index: &mut usize, joint: CoallocationSpec) -> Submission {
        *index += 1;
        let account = self.account(dice, site);
        let mut submission = dice.job(*index, &self.plans, account, self.transit);
        let request = &mut submission.request;
        if joint.is_split {
            (request.at, request.demand) = (None, Demand::new(dice.0.u64(2..=14), 1, None, 0));
        }
        if joint.reserve.is_some() {
            (request.inputs, request.rerun, request.duration) = (None, false, dice.span(60..=1800));
        }
        let least_cpus = joint.least_cpus.map(|least| least.min(request.demand.cpus));
        (request.traits, request.coallocation) =
            (Traits::default(), Some(CoallocationSpec { least_cpus, ..joint }.into()));
        submission
    }

    fn split(&self, dice: &mut Dice) -> CoallocationSpec {
        let part = |dice: &mut Dice| {
            let site = dice.chance(0.6).then(|| self.plans[dice.0.usize(..self.plans.len())].id());
            (Demand::new(dice.0.u64(1..=3), 1, None, 0), site)
        };
        let count = if dice.chance(0.5) { dice.0.usize(2..=3) } else { 0 };
        CoallocationSpec {
            is_split: true,
            parts: (0..count).map(|_| part(dice)).collect(),
            ..CoallocationSpec::default()
        }
    }

    pub(super) fn draw_appointments(&mut self, dice: &mut Dice) {
        let (count, mut index) = (self.plans.len(), FIRST_INDEX);
        for _ in 0..dice.times(10) {
            let at = Span::seconds(20) + dice.span(0..=self.storm.0 / 1000);
            let mut joint = if dice.chance(0.6) { self.split(dice) } else { CoallocationSpec::default() };
            if !joint.is_split || dice.chance(0.4) {
                let from = START + at + dice.span(0..=600);
                let by = if dice.chance(0.5) { from } else { from + dice.span(60..=3600) };
                let profile = dice.chance(0.5).then(|| named("private"));
                joint.reserve = Some(Reserve { from, by, profile, is_shared: false, sublease: None });
                joint.least_cpus = (joint.parts.is_empty() && dice.chance(0.2)).then_some(1);
            }
            // Often another site asks for the same at the same instant.
            let (first, racers) = (dice.0.usize(..count), dice.0.usize(1..=2));
            for site in [first, dice.other(first, count)].into_iter().take(racers) {
                let submission = self.whole(dice, site, &mut index, joint.clone());
                let (own, lasts) = (index, submission.request.duration.0 / 1000);
                self.acts.push((at, Act::Submit(site, submission)));
                if dice.chance(0.2) {
                    self.acts.push((at + dice.span(0..=900), Act::Cancel(site, own)));
                }
                for _ in 0..joint.reserve.as_ref().map_or(0, |_| dice.times(8)) {
                    let (when, step) = (at + dice.span(3..=lasts + 60), self.usage(dice, site, &mut index));
                    self.acts.push((when, Act::Use(site, own, step)));
                    if dice.chance(0.1) {
                        self.acts.push((when + dice.span(0..=300), Act::Cancel(site, index)));
                    }
                    // If the last act was a sublet, the other site goes on to use what it may have got.
                    if let Some((_, Act::Use(_, _, Use::Sublet(other, ..)))) = self.acts.last().cloned() {
                        let (sublet, step) = (index, self.usage(dice, other, &mut index));
                        self.acts.push((when + dice.span(10..=120), Act::Use(other, sublet, step)));
                    }
                }
            }
        }
    }

    fn usage(&self, dice: &mut Dice, site: usize, index: &mut usize) -> Use {
        let part = Demand::new(dice.0.u64(1..=2), 1, None, 0);
        let mut inner = |dice: &mut Dice, site, joint| {
            let mut submission = self.whole(dice, site, index, joint);
            let duration = submission.request.duration.min(dice.span(10..=300));
            submission.request = Request { demand: part, at: None, duration, ..submission.request };
            Box::new(submission)
        };
        let shared = Reserve {
            from: START,
            by: intertie_protocol::Time::NEVER,
            profile: None,
            is_shared: true,
            sublease: None,
        };
        let joint = CoallocationSpec {
            is_elastic: dice.chance(0.5),
            is_split: dice.chance(0.2),
            ..CoallocationSpec::default()
        };
        let sublet = CoallocationSpec { reserve: Some(shared), ..CoallocationSpec::default() };
        match dice.0.u8(..12) {
            0..5 => Use::Enter(inner(dice, site, joint)),
            5 => Use::Enter(inner(dice, site, sublet)),
            6 | 7 => Use::Resize(Resizing::Longer(dice.span(10..=600))),
            8 => {
                Use::Resize(Resizing::Smaller(dice.span(0..=120), dice.chance(0.6).then(|| dice.0.u64(1..4))))
            }
            _ => {
                let other = dice.other(site, self.plans.len());
                let (to, duration) = (self.plans[other].id(), dice.chance(0.3).then(|| dice.span(10..=120)));
                Use::Sublet(
                    other,
                    Sublet { to, demand: part, at: None, start: None, duration },
                    inner(dice, other, sublet),
                )
            }
        }
    }
}
