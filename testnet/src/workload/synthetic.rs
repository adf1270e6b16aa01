//! A made-up log with the traits that matter to a scheduler: busy days and quiet nights, bursts of alike jobs, widths
//! that are mostly small powers of two, a long tail of run times, and limits far above them. It models no real site.

use intertie_protocol::Span;

use super::{Arrival, MOST_JOBS, Workload};

const LIMITS_IN_MINUTES: [u64; 8] = [10, 30, 60, 240, 480, 720, 1440, 2880];
const GROUPS: u32 = 4;

/// Jobs over `span` that ask for the part `load` of `cpus`, none wider than `widest`.
pub(crate) fn generate(seed: u64, cpus: u64, widest: u64, load: f64, span: Span) -> Workload {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut work_left = load * cpus as f64 * span.0 as f64;
    let mut jobs = Vec::new();
    while work_left > 0.0 && jobs.len() < MOST_JOBS {
        let mut submit = Span::seconds(rng.u64(..=span.0 / 1000));
        let (day, hour) = (submit.0 / Span::days(1).0, submit.0 / Span::hours(1).0 % 24);
        let at_work = day % 7 < 5 && (8..19).contains(&hour);
        if !at_work && rng.f64() > 0.25 {
            continue;
        }
        let most = (widest / 2).max(1).ilog2();
        let width = 1 << rng.u32(..=most).min(rng.u32(..=most));
        let limit = Span::minutes(LIMITS_IN_MINUTES[rng.usize(..LIMITS_IN_MINUTES.len())]);
        let group = rng.u32(1..=GROUPS).min(rng.u32(1..=GROUPS));
        for _ in 0..if rng.f64() < 0.15 { rng.u32(2..12) } else { 1 } {
            let run = Span::seconds(1 + (rng.f64().powi(3) * (limit.0 / 1000 - 1) as f64) as u64);
            work_left -= (width * run.0) as f64;
            jobs.push(Arrival {
                id: String::new(),
                submit,
                run,
                estimate: limit,
                cpus: width,
                group: Some(group.to_string()),
            });
            submit = submit + Span::seconds(rng.u64(1..30));
        }
    }
    jobs.sort_by_key(|job| job.submit);
    jobs.iter_mut().zip(1..).for_each(|(job, number): (_, u64)| job.id = number.to_string());
    Workload { jobs, ..Workload::default() }
}
