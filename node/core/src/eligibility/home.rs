//! Which of the site's own pools could serve a request.

use intertie_policy::{Cap, Fit, check_confinement, check_pool};
use intertie_protocol::{Outlook, Pool, Refusal, Rule, RuleName, Shape};

use super::{Eligibility, any_of, as_booked, check_features, share_under};
use crate::base::Base;
use crate::config::SiteConfig;
use crate::interface::{Question, Submitter};
use crate::records::{Binding, Request};
use crate::vos::{check_all, check_outbound};

/// Whether the batch system may choose the job's start. It may not if the start must be firm, or if the job is subject to a
/// VO's hours or to any cap except a cap on GPUs, since the batch system would not heed them.
pub(crate) fn is_unbound(request: &Request, fit: &Fit) -> bool {
    fit.caps.iter().all(|cap| matches!(cap, Cap::Gpus(..))) && !fit.hours.is_weekly() && !request.traits.firm
}

pub(super) fn fits_at_home(base: &Base, request: &Request, rule: &Rule) -> Result<Vec<Fit>, Vec<Refusal>> {
    let fits = |is_nominal| {
        (0..base.cx.config.pools.len()).map(move |index| fit_at_home(base, request, rule, index, is_nominal))
    };
    any_of(fits(false)).or_else(|refusals| {
        // A script may name any partition, and span nodes of several pools. If it fits no pool, Slurm judges it.
        if request.binding() != Binding::Slurm || request.coallocation.is_some() {
            return Err(refusals);
        }
        fits(true).flatten().find(|fit| is_unbound(request, fit)).map(|fit| vec![fit]).ok_or(refusals)
    })
}

/// Checks whether one pool at home could serve the request. With `is_nominal` the job need not fit the pool's nodes, since
/// it will have no place in the calendar.
fn fit_at_home(
    base: &Base,
    request: &Request,
    rule: &Rule,
    index: usize,
    is_nominal: bool,
) -> Result<Fit, Refusal> {
    let Base { cx, vos, .. } = base;
    let pool = &*request.traits.narrow(&cx.config.pools[index]);
    let pool = &*as_booked(pool, request.reserve().is_some());
    let shape = request.demand.shape(pool, share_under(base, request, rule));
    vos.check_quota_ever(request, shape.total(), cx.now)?;
    if !is_nominal || !shape.each.within(Pool::LARGEST_NODE) || shape.nodes > Pool::MOST_NODES {
        // A script that Slurm gets as it is may name a partition with another time limit, which Slurm judges.
        let is_slurms = request.binding() == Binding::Slurm;
        check_pool(
            pool,
            shape,
            if is_slurms { request.duration.min(pool.longest) } else { request.duration },
        )?;
        request.traits.check(pool)?;
    }
    check_all(rule, (&request.group, &request.user), pool, shape, request.duration)?;
    check_features(base, request, (cx.me, cx.me), pool, shape)?;
    check_outbound(request.has_outbound, || vos.allows_outbound(request.vo))?;
    let mut fit = base.fit_for(request.vo, false, index, shape);
    fit.caps.extend(request.gpu_kind(pool, shape).and_then(|kind| Cap::of_gpus(index, pool, &kind)));
    check_sandbox(&cx.config, request, pool)?;
    if request.confined && !vos.has_own_account(request) {
        check_confinement(pool, shape)?;
        fit.caps.extend(cx.config.needs_lease(&pool.name, shape).then_some(Cap::Accounts));
    }
    // A home job can wait in the batch system's own queue, so only a refusal that waiting cannot help counts.
    match question_at_home(base, request, pool, shape)
        .and_then(|question| base.capacity.verdict(&question, cx.now))
    {
        Some(Some(refusal)) if refusal.outlook == Outlook::Never => Err(refusal.clone()),
        _ => Ok(fit),
    }
}

/// Refuses the portable job of a user who is no admin in a pool at home that cannot sandbox it.
pub(crate) fn check_sandbox(config: &SiteConfig, request: &Request, pool: &Pool) -> Result<(), Refusal> {
    match config.unsafe_pools.get(&pool.name) {
        Some(cause) if request.confined && request.binding() == Binding::Portable => Err(Refusal::never(
            RuleName::PoolSandbox,
            format!("pool {} runs only the jobs of admins: {cause}", pool.name),
        )),
        _ => Ok(()),
    }
}

/// Returns what to ask the batch system about a home job, or `None` if there is nothing to ask. A script that Slurm gets as
/// it is needs no question, since the user's own `sbatch` judges it.
fn question_at_home(base: &Base, request: &Request, pool: &Pool, shape: Shape) -> Option<Question> {
    if pool.queue.is_none() || request.binding() == Binding::Slurm || request.coallocation.is_some() {
        return None;
    }
    let options = || request.personal.as_ref().map(|one| one.batch_options.clone()).unwrap_or_default();
    let submitter = match request.uid().filter(|_| base.vos.has_own_account(request)) {
        Some(uid) => Submitter::User(uid, options()),
        None if request.confined && base.cx.config.needs_lease(&pool.name, shape) => Submitter::Leased,
        None => base.vos.run_as(request.vo).map_or(Submitter::Site, |(uid, _)| Submitter::Account(uid)),
    };
    Some(Question {
        pool: pool.name.clone(),
        shape,
        duration: request.duration,
        gpu_kind: request.gpu_kind(pool, shape),
        billing: base.vos.billing(request.vo),
        submitter,
        is_confined: request.confined && request.binding() == Binding::Portable,
    })
}

/// What the batch system should be asked before this request is submitted or explained.
pub(crate) fn open_questions(base: &Base, request: &Request) -> Vec<Question> {
    let of = |fit: &Fit| question_at_home(base, request, &base.cx.config.pools[fit.pool], fit.shape);
    let fits = Eligibility::of(base, request).home;
    fits.iter()
        .filter_map(of)
        .filter(|question| base.capacity.verdict(question, base.cx.now).is_none())
        .collect()
}
