//! What a test needs to write a script by hand and to play it under all the checkers.

use intertie_core::{Invite, Request, SiteConfig, Submission};
use intertie_policy::Demand;
use intertie_protocol::{Amount, Guests, Pool, Protection, Span, Terms};

use super::dice::{Dice, GIB};
use super::governance::{self, USER};
use super::script::{Act, NAMES, Script, named};
use super::trial::{self, Verdict};
use crate::world::{Plan, Program, Weather, Wire};

/// Returns the moment that many seconds after the start, or a span of that length.
pub const fn at(seconds: u64) -> Span {
    Span::seconds(seconds)
}

impl Script {
    /// Makes up to five sites of so many CPUs, each of which borrows all that the next one has. Nothing goes wrong
    /// until acts are added.
    pub fn line(cpus: &[u64]) -> Self {
        let plan = |(name, cpus): (&&str, &u64)| {
            let mut dice = Dice(fastrand::Rng::with_seed(0));
            let open = Protection { keep: Amount::ZERO, lend: Amount::UNLIMITED, recall: Span::hours(1) };
            let node = Amount { cpus: *cpus, memory: cpus * GIB, gpus: 0 };
            let pool = Pool { nodes: 1, node, guests: Guests::Welcome(open), ..dice.pool("main") };
            let policy = SiteConfig {
                pools: Vec::from_iter((*cpus > 0).then_some(pool)),
                rules: vec![],
                federation: Default::default(),
                most_waiting: 100,
                plan_depth: 100,
                order: Default::default(),
                ..dice.policy()
            };
            Plan::new(&named(name), policy)
        };
        let terms = Terms {
            transit: true,
            preemptible: true,
            ..Terms::lending(Amount::UNLIMITED, vec![governance::vo()])
        };
        let invite = |site: usize| {
            let (give, take, secret) = (terms.clone(), terms.clone(), [site as u8; 16]);
            let invite =
                Invite { give, take, own_vos: true, secret, valid_for: at(600), lasts: None, notice: at(5) };
            (Span::ZERO, Act::Invite(site - 1, site, invite))
        };
        Self {
            plans: NAMES.iter().zip(cpus).map(plan).collect(),
            wire: Wire { latency: at(1), bandwidth: 1 << 30 },
            weather: Weather::default(),
            acts: (1..cpus.len()).map(invite).collect(),
            storm: at(3600),
            in_vo: 0.0,
            transit: 0.0,
            has_restores: false,
        }
    }

    /// Has the site submit a job of so many CPUs that runs for so long. `edit` may change the request first.
    pub fn submit(
        &mut self,
        when: Span,
        site: usize,
        (cpus, runs_for): (u64, Span),
        edit: impl Fn(&mut Request),
    ) {
        let (index, own) = (self.acts.len(), &self.plans[site].identity.charter);
        let (demand, group) = (Demand::new(cpus, 1, None, 0), own.groups[0].path.clone());
        let mut request =
            Request { user: USER.into(), ..Request::simple(own.vo(), group, demand, runs_for + at(5)) };
        edit(&mut request);
        let task = Program { index, runs_for, ..Program::default() }.task();
        self.acts.push((when, Act::Submit(site, Submission { key: index.to_string(), request, task })));
    }

    /// Plays the script, and panics with its history if a checker finds a promise broken.
    #[track_caller]
    pub fn keeps_the_promises(self, seed: u64) -> Verdict {
        let verdict = trial::follow(self, seed, true);
        assert_eq!(verdict.broken, None, "{}", verdict.history.join("\n"));
        verdict
    }
}
