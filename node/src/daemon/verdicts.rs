//! Asking the batch system what it would run: by a question before a job is taken, and by trial jobs for `doctor`.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use intertie_backend::{Booking, Placement, Tried, User, smallest_job};
use intertie_core::{Billing, Event, Question, Request, Submitter, VERDICT_LASTS, command};
use intertie_host::clock::now;
use intertie_protocol::{Name, Refusal, RuleName, Time};
use intertie_runner::deputy::Proxy;

use super::Daemon;
use crate::config::{Isolation, PoolConfig};

/// A batch system that takes longer over a question is taken not to know.
const ANSWERS_WITHIN: Duration = Duration::from_secs(4);
/// For the requests of one submission.
const MOST_QUESTIONS: usize = 16;

#[derive(Default)]
pub(super) struct Trials {
    /// Held while trials run, so that they do not pile up.
    turn: tokio::sync::Mutex<()>,
    /// By pool: when a trial last ran there.
    passed: Mutex<BTreeMap<Name, Time>>,
}

/// What has been found out about one pool.
pub(crate) struct Trial {
    pub(crate) pool: Name,
    pub(crate) tried: Tried,
    /// Whose jobs the batch system would refuse there, and its words.
    pub(crate) refused: Vec<(String, String)>,
}

impl Daemon {
    /// `proxy` is the means to act as the job's own user.
    pub(super) async fn judge(&self, question: Question, proxy: Option<Proxy>) {
        self.stay_alert(VERDICT_LASTS.into());
        let verdict = async {
            self.freshen().await;
            self.verdict(&question, proxy).await
        };
        let refusal = tokio::time::timeout(ANSWERS_WITHIN, verdict).await.ok().flatten();
        self.engine.event(Event::Judged(question, refusal)).await;
    }

    async fn verdict(&self, question: &Question, proxy: Option<Proxy>) -> Option<Refusal> {
        let (Question { shape, duration, submitter, .. }, loaded) = (question.clone(), self.loaded());
        let pool = loaded.config.pools.iter().find(|pool| *pool.name() == question.pool)?;
        let booking = Booking {
            pool: pool.territory(),
            shape,
            hosts: vec![],
            nodes: vec![],
            start: Time(0),
            end: Time(0) + duration,
        };
        let mut placement = Placement {
            gpu_kind: question.gpu_kind.clone(),
            ..Placement::unplanned(booking, question.billing.clone())
        };
        match submitter {
            Submitter::Site => {}
            Submitter::Leased => placement.is_leased = true,
            Submitter::Account(uid) => placement.user = Some(User::with_id(uid)?),
            Submitter::User(_, options) => {
                (placement.user, placement.options) = (Some(User::behind(proxy?)), options)
            }
        }
        let is_sandboxed = question.is_confined && pool.is_sandboxed() && shape.nodes == 1;
        self.backend.judge(placement, is_sandboxed).await
    }

    /// Has the batch system judge these requests, so that the state machine can refuse what would never run.
    pub(crate) async fn prepare_verdicts(
        &self,
        requests: impl FnOnce(&mut intertie_core::Site) -> Vec<Request> + Send + 'static,
    ) {
        if !self.loaded().config.backend.kind().is_batch() {
            return;
        }
        self.freshen().await;
        let gather = move |site: &mut intertie_core::Site| {
            let mut all = BTreeMap::new();
            for request in requests(site) {
                all.extend(
                    site.execute(now(), command::FindQuestions(request.clone()))
                        .into_iter()
                        .map(|question| (question, request.clone())),
                );
            }
            all
        };
        let questions = self.engine.call(gather).await.into_iter().take(MOST_QUESTIONS);
        futures::future::join_all(
            questions.map(|(question, request)| self.judge(question, self.mandates.proxy(&request))),
        )
        .await;
    }

    /// Runs a trial job in every pool of a batch system.
    pub(crate) async fn try_pools(&self) -> Vec<Trial> {
        let (_turn, loaded) = (self.trials.turn.lock().await, self.loaded());
        self.freshen().await;
        let rules = loaded.policy(vec![], &Ok(())).rules;
        let try_pool = async |pool: &PoolConfig| {
            let covers = |names: &Vec<Name>| names.iter().any(|name| name.matches(pool.name().as_str()));
            let here: Vec<_> = rules
                .iter()
                .filter(|one| one.rule.welcome && one.rule.pools.as_ref().is_none_or(covers))
                .collect();
            // The trial goes in as the job of a guest would for whose VO there is no rule of its own.
            let usual = here
                .iter()
                .find(|one| one.rule.vo.precision() == 0)
                .map_or(Billing::default(), |one| one.billing.clone());
            let is_leased = pool.isolation() == Isolation::Account;
            let sized = |billing: &Billing, gpus| Placement {
                is_leased,
                ..smallest_job(pool.territory(), billing.clone(), gpus)
            };
            let (mut gpus, mut tried) =
                (0, self.backend.try_out(sized(&usual, 0), pool.is_sandboxed()).await?);
            // A partition of GPU nodes often takes no job without one.
            if pool.node().gpus > 0 && matches!(tried, Tried::Failed(_)) {
                (gpus, tried) = (1, self.backend.try_out(sized(&usual, 1), pool.is_sandboxed()).await?);
            }
            let job = |billing: &Billing| sized(billing, gpus);
            let ruled = here.iter().filter(|one| one.billing != usual || one.account.is_some()).map(|one| {
                let user = one.account.and_then(|(uid, _)| User::with_id(uid));
                (format!("the VO {}", one.rule.vo), Placement { user, ..job(&one.billing) })
            });
            let accounts = loaded.batch.accounts.iter().filter(|_| is_leased || pool.leases_several_nodes());
            let leased = accounts.map(|account| {
                (
                    format!("the account {}", account.name),
                    Placement { is_leased: false, user: Some(account.clone()), ..job(&usual) },
                )
            });
            let mut refused = Vec::new();
            for (whose, placement) in ruled.chain(leased).filter(|_| tried == Tried::Ran).collect::<Vec<_>>()
            {
                let refusal = self.backend.judge(placement, false).await;
                refused.extend(
                    refusal.filter(|one| one.rule == RuleName::BatchRefused).map(|one| (whose, one.reason)),
                );
            }
            Some(Trial { pool: pool.name().clone(), tried, refused })
        };
        let trials: Vec<_> = futures::future::join_all(loaded.config.pools.iter().map(try_pool))
            .await
            .into_iter()
            .flatten()
            .collect();
        let mut passed = self.trials.passed.lock().expect("a panic ends the process");
        for Trial { pool, tried, .. } in &trials {
            match tried {
                Tried::Ran => drop(passed.insert(pool.clone(), now())),
                Tried::Failed(_) => drop(passed.remove(pool)),
                Tried::Waited(_) => {}
            }
        }
        trials
    }

    /// By pool: when a trial job has last run there since the daemon's start.
    pub(crate) fn trials_passed(&self) -> BTreeMap<Name, Time> {
        self.trials.passed.lock().expect("a panic ends the process").clone()
    }
}
