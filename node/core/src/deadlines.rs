//! The spans of time from which both sites of a contract work out the same deadlines.

use intertie_protocol::{Offer, Refusal, RuleName, Span, Time};

/// How long a provider keeps files that home has not collected.
pub(crate) const RETENTION: Span = Span::days(7);

/// The slowest transfer that is allowed for, in bytes a second. A contract lapses if its inputs arrive more slowly.
const SLOWEST_TRANSFER: u64 = 1 << 20;

/// The time allowed after a job's end. It covers the grace between asking the job to end and killing it, and the report.
pub(crate) const END_MARGIN: Span = Span::minutes(2);
/// How long a site waits for the answer to a proposal, for each contract of the chain.
pub(crate) const ANSWER_WITHIN: Span = Span::seconds(10);
/// The time from a proposal without inputs to the end of its start window.
pub(crate) const START_WITHIN: Span = Span::seconds(90);
/// How long before its start a part of a split job is given to a batch system. The job's wrapper waits for the start.
pub(crate) const PRELUDE: Span = Span::seconds(5);
/// How much longer a reservation lasts in a batch system than in its contract. The time limits of the jobs within it are in
/// whole minutes.
pub const TAIL: Span = Span::minutes(3);

/// How long a contract waits for its permit, apart from clock skew.
pub(crate) fn time_for_permit(input_bytes: u64) -> Span {
    Span::seconds(30 + input_bytes / SLOWEST_TRANSFER)
}

/// How far the clocks at the two ends of a chain may differ, when its first agreement allows `skew`.
pub(crate) fn skew_over(hops: usize, skew: Span) -> Span {
    if hops == 1 { skew } else { Offer::DEFAULT_SKEW * hops as u64 }
}

/// Refuses a job that would end after its agreement.
pub(crate) fn check_term(expires: Time, end: Time) -> Result<(), Refusal> {
    if end <= expires {
        return Ok(());
    }
    Err(Refusal::never(
        RuleName::AgreementExpires,
        format!("the agreement ends at {expires:.0}, before the job would"),
    ))
}
