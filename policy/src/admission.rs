//! Whether a pool could ever serve a request. Home and provider both judge with these rules, one from the
//! partner's card and the other from its own config, so the reason that a user reads is the one that decides.

use crate::calendar::Cap;
use crate::demand::check_confinement;
use crate::portions::cpus_for;
use crate::wording::Asked;
use intertie_protocol::{Amount, Guests, Pool, Refusal, RuleName, Shape, Size, Span, Terms};

/// The most that one guest of this duration could hold of a pool.
pub fn guest_share(pool: &Pool, terms: &Terms, duration: Span) -> Amount {
    let Guests::Welcome(protection) = pool.guests else { return terms.at_once };
    let lent = if pool.is_long(duration) { protection.lend } else { Amount::UNLIMITED };
    terms.at_once.zip(pool.total() - protection.keep, u64::min).zip(lent, u64::min)
}

pub(crate) fn within(
    asked: Amount,
    limit: Amount,
    rule: RuleName,
    what: impl FnOnce() -> String,
) -> Result<(), Refusal> {
    if asked.within(limit) {
        return Ok(());
    }
    let asked = Asked::short_of(asked, limit);
    Err(Refusal::never(rule, format!("needs {asked}; {} {}", what(), asked.of(limit))))
}

/// The rules for every job, at home or guest.
pub fn check_pool(pool: &Pool, shape: Shape, duration: Span) -> Result<(), Refusal> {
    let name = &pool.name;
    if shape.nodes > pool.nodes {
        return Err(Refusal::never(
            RuleName::PoolSize,
            format!("needs {} nodes; pool {name} has {}", shape.nodes, pool.nodes),
        ));
    }
    if shape.nodes > 1 && pool.queue.is_some_and(|queue| !queue.spans) {
        let reason = format!("needs {} nodes; the batch system of pool {name} gives a job one", shape.nodes);
        return Err(Refusal::never(RuleName::PoolSize, reason));
    }
    within(shape.each, pool.node, RuleName::PoolSize, || format!("a node of pool {name} has"))?;
    if duration > pool.longest {
        return Err(Refusal::never(
            RuleName::PoolLongest,
            format!("needs {duration}; pool {name} allows {}", pool.longest),
        ));
    }
    Ok(())
}

/// The rules of an agreement on a job's size.
pub fn check_terms(terms: &Terms, shape: Shape, duration: Span) -> Result<(), Refusal> {
    within(shape.total(), terms.at_once, RuleName::AgreementAtOnce, || "the agreement allows".into())?;
    if duration > terms.longest {
        let reason = format!("needs {duration}; the agreement allows {}", terms.longest);
        return Err(Refusal::never(RuleName::AgreementLongest, reason));
    }
    let (amount, budget) = (shape.total(), terms.budget);
    let exceeds = |count, hours| duration * count > Span::hours(hours);
    if let Some(budget) =
        budget.filter(|all| exceeds(amount.cpus, all.cpu_hours) || exceeds(amount.gpus, all.gpu_hours))
    {
        let reason = format!("needs more in {duration} than the agreement's whole budget, {budget}");
        return Err(Refusal::never(RuleName::AgreementBudget, reason));
    }
    Ok(())
}

/// The rules for a guest under an agreement's terms.
pub fn check_guest(pool: &Pool, terms: &Terms, shape: Shape, duration: Span) -> Result<(), Refusal> {
    let name = &pool.name;
    check_pool(pool, shape, duration)?;
    if shape.each.memory == 0 {
        return Err(Refusal::never(
            RuleName::RequestMemory,
            "a guest needs some memory, and would have none",
        ));
    }
    let cpus = cpus_for(shape.each.memory, pool).min(pool.node.cpus);
    if cpus > shape.each.cpus {
        let reason = format!(
            "pool {name} gives {cpus} CPUs with {} of memory; ask for those",
            Size(shape.each.memory)
        );
        return Err(Refusal::never(RuleName::PoolSize, reason));
    }
    let protection = match &pool.guests {
        Guests::Welcome(protection) => protection,
        Guests::Refused(why) => {
            return Err(Refusal::never(RuleName::PoolGuests, format!("pool {name} takes no guests: {why}")));
        }
    };
    check_confinement(pool, shape)?;
    check_terms(terms, shape, duration)?;
    let open = pool.total() - protection.keep;
    within(shape.total(), open, RuleName::PoolKeep, || format!("guests of pool {name} may hold"))?;
    if pool.is_long(duration) {
        let what = || format!("guests of pool {name} that are longer than {} may hold", protection.recall);
        within(shape.total(), protection.lend, RuleName::PoolLend, what)?;
    }
    Ok(())
}

/// The rule on a job's input files.
pub fn check_inputs(bytes: u64, limit: u64) -> Result<(), Refusal> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Refusal::never(
        RuleName::FilesInput,
        format!("brings {} of input; the site takes {}", Size(bytes), Size(limit)),
    ))
}

/// The caps of a pool that a guest counts against.
pub fn guest_caps(index: usize, pool: &Pool, duration: Span) -> impl Iterator<Item = Cap> + use<> {
    [Cap::Guests(index)].into_iter().chain(pool.is_long(duration).then_some(Cap::LongGuests(index)))
}
