//! What a seed picks of the things that jobs ask for: features, holds, begin times, and staying at home.

use fastrand::Rng;
use intertie_core::{Binding, Personal, SiteRule, SlurmId, Submission};
use intertie_protocol::{
    Blob, Extra, Feature, Hash, Image, InputTree, Modules, Mount, Places, Rule, SiteId, Span, SubmitFolder,
    Task, Warning,
};

use super::appointments::Use;
use super::dice::Dice;
use super::script::{Act, Script};
use crate::world::{Program, START};

/// A task repeats its extras in this variable, so that a checker at the host can tell whether all have arrived.
pub(super) const EXTRAS: &str = "EXTRAS";

/// A task has this variable if its job asks for the outbound network.
pub(super) const OUTBOUND: &str = "OUTBOUND";
/// A task has this variable if its job has a tree of inputs.
pub(super) const INPUT_TREE: &str = "INPUT_TREE";
const MODULE: &str = "gcc/12";

pub(super) fn trees_of(task: &Task) -> impl Iterator<Item = Hash> {
    task.mounts().map(|mount| mount.tree).chain(Extra::image(&task.extras).map(|image| image.tree))
}

/// The share of the jobs that ask for each thing.
#[derive(Clone, Copy)]
struct Odds {
    extras: f64,
    begin: f64,
    hold: f64,
    home: f64,
}

impl Dice {
    fn extras(&mut self) -> Vec<Extra> {
        let folder = SubmitFolder {
            path: "/home/ada/run".into(),
            home: None,
            is_named: self.chance(0.3),
            umask: 0o22,
        };
        let all = [
            Extra::Folder(folder),
            Extra::Links,
            Extra::Patterns,
            Extra::Stdin,
            Extra::Signal(Warning { signal: 10, before: Span::seconds(5), is_for_script: true }),
            Extra::Variable(b"NAME".into(), vec![0xe9]),
            Extra::With(Mount { tree: Hash([self.0.u8(..4); 32]), path: "/home/ada/env".into() }),
            Extra::Image(Image { tree: Hash([2; 32]), name: "tool".into(), folder: None }),
            Extra::Modules(vec![MODULE.into()]),
            Extra::Places(Places { folders: vec!["/data".into()], ..Places::default() }),
            Extra::Terminal,
        ];
        all.into_iter().filter(|_| self.chance(0.3)).collect()
    }

    fn add_needs(
        &mut self,
        job: &mut Submission,
        odds: Odds,
        first: Span,
        (home, has_queue): (SiteId, bool),
    ) {
        let Submission { request, task, .. } = job;
        if self.chance(odds.extras) {
            task.extras = self.extras();
            task.env.push((EXTRAS.into(), format!("{:?}", task.extras)));
            let trees: std::collections::BTreeSet<_> = trees_of(task).collect();
            request.trees = trees.into_iter().map(|hash| Blob { hash, size: 1 << (8 * hash.0[0]) }).collect();
            let tree = Blob { hash: Hash([self.0.u8(8..10); 32]), size: 8 << 20 };
            request.input_tree = self.chance(0.3).then(|| InputTree { tree, is_shared: self.chance(0.5) });
            request.modules = Extra::modules(&task.extras).unwrap_or_default().into();
            request.has_outbound = self.chance(0.2);
            let marks = [(request.input_tree.is_some(), INPUT_TREE), (request.has_outbound, OUTBOUND)];
            task.env.extend(
                marks.into_iter().filter(|(has, _)| *has).map(|(_, name)| (name.into(), String::new())),
            );
        }
        request.begin = self.chance(odds.begin).then(|| START + first + self.span(1..=3600));
        request.hold = self.chance(odds.hold);
        if self.chance(odds.home) && request.coallocation.as_ref().is_none_or(|joint| !joint.is_split) {
            let binding = if has_queue && self.chance(0.7) { Binding::Slurm } else { Binding::Home };
            let slurm_id = (binding == Binding::Slurm).then_some(SlurmId { job: 1, index: Some(0) });
            request.personal =
                Some(Personal { uid: Some(1000), binding, slurm_id, ..Personal::default() }.into());
            request.at = Some(home);
        }
    }
}

impl Script {
    /// Changes the sites and the jobs that are already in the script, and adds acts that hold and release jobs.
    pub(super) fn draw_needs(&mut self, dice: &mut Dice) {
        let odds = Odds {
            extras: dice.rate(1.0),
            begin: dice.rate(0.6),
            hold: dice.rate(0.6),
            home: dice.rate(0.8),
        };
        let (lacking, holding, salt) = (dice.rate(0.6), dice.rate(0.8), dice.0.u64(..));
        let later = self.acts.iter_mut().filter_map(|(_, act)| match act {
            Act::Start(_, Some(policy)) | Act::Reload(_, policy) => Some(policy),
            _ => None,
        });
        for policy in self.plans.iter_mut().map(|plan| &mut plan.policy).chain(later) {
            policy.features = Feature::ALL.into_iter().filter(|_| !dice.chance(lacking)).collect();
            let sharing = policy.pools.iter().filter(|_| !dice.chance(lacking));
            policy.modules =
                sharing.map(|pool| Modules::new(pool.name.clone(), [MODULE.into()].into())).collect();
            if !dice.chance(lacking) {
                policy.rules.extend(policy.rules.is_empty().then(|| SiteRule::open(Rule::OPEN.vo.clone())));
                policy.rules.iter_mut().for_each(|rule| rule.allows_outbound = true);
            }
        }

        let (mut firsts, mut holds) = (std::collections::BTreeMap::new(), Vec::new());
        for (at, act) in &mut self.acts {
            let (site, job) = match act {
                Act::Submit(site, job) => (*site, job),
                Act::Use(site, _, Use::Enter(job)) => (*site, &mut **job),
                _ => continue,
            };
            if job.request.coallocation.as_ref().is_some_and(|joint| joint.reserve.is_some()) {
                continue;
            }
            // A repeated submission must ask for the same again, so each job has dice of its own.
            let (index, plan) = (Program::of(&job.task).index, &self.plans[site]);
            let (first, mut own) =
                (*firsts.entry(index).or_insert(*at), Dice(Rng::with_seed(salt ^ index as u64)));
            own.add_needs(job, odds, first, (plan.id(), plan.queue.is_some()));

            let (mut when, mut is_held) = (*at, job.request.hold);
            let turns = if dice.chance(holding) { dice.0.usize(1..=4) } else { 0 };
            for _ in 0..turns.max(usize::from(is_held && dice.chance(0.9))) {
                (when, is_held) = (when + dice.span(0..=900), !is_held);
                holds.push((when, Act::Hold(site, index, is_held)));
            }
        }
        self.acts.extend(holds);
    }
}
