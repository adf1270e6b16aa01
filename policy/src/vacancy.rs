//! Reading a partner's advert.

use intertie_protocol::{Amount, Pool, Shape, Span, Step, Time, Vacancy};

/// What would be left free if a guest started now and held its shape until `until`; `None` if it does not fit.
pub fn room_after(
    vacancy: &Vacancy,
    pool: &Pool,
    shape: Shape,
    duration: Span,
    until: Time,
) -> Option<Amount> {
    let free = vacancy.steps.iter().find(|step| step.until >= until)?.free;
    let total = shape.total();
    let lent = !pool.is_long(duration) || total.within(vacancy.long);
    (lent && total.within(free) && shape.each.within(vacancy.widest)).then(|| free - total)
}

/// Takes a proposal off an advert, so that one vacancy does not draw every waiting job.
pub fn subtract(vacancy: &mut Vacancy, pool: &Pool, shape: Shape, duration: Span) {
    vacancy.steps.iter_mut().for_each(|step| step.free = step.free - shape.total());
    if pool.is_long(duration) {
        vacancy.long = vacancy.long - shape.total();
    }
}

/// The same room, for a guest that may hold no more than `limit`.
pub fn limit_to(vacancy: &Vacancy, limit: Amount) -> Vacancy {
    let least = |amount: Amount| amount.zip(limit, u64::min);
    let steps = vacancy.steps.iter().map(|step| Step { free: least(step.free), ..*step });
    Vacancy { steps: steps.filter(|step| step.free.cpus > 0).collect(), ..vacancy.clone() }
}
