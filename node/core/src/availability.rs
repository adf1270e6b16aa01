//! A dry run: what could be booked for a request, and when.

use std::collections::BTreeSet;

use intertie_protocol::{JobId, Quote, Refusal, SiteId, Time};

use super::venues::Lodging;
use super::{Output, Plan, Rejection, Request, Site};

/// Of callers who only want to know.
const MOST_DRY_RUNS: usize = 256;

/// What one pool could do for a request.
#[derive(Clone, Debug)]
pub struct Vista {
    pub site: SiteId,
    pub pool: intertie_protocol::Name,
    /// The CPUs that it could book, for each start until the next.
    pub steps: Vec<(Time, u64)>,
    /// If it could serve all of the request.
    pub alone: Option<Plan>,
}

#[derive(Clone, Debug)]
pub struct Availability {
    /// What would be booked.
    pub plan: Option<Plan>,
    pub vistas: Vec<Vista>,
    pub refusals: Vec<(SiteId, Refusal)>,
}

impl Site {
    /// [`Output::Availability`] will bear the id that this returns.
    pub fn availability(&mut self, now: Time, request: Request) -> Result<JobId, Rejection> {
        self.set_time(now);
        super::jobs::check_request(&request)?;
        if self.inquiries.dry_runs.len() >= MOST_DRY_RUNS {
            let busy = Refusal::later("site.busy", format!("{MOST_DRY_RUNS} questions are open"), None);
            return Err(Rejection::Refused(vec![(self.me, busy)]));
        }
        let id = JobId(std::array::from_fn(|_| self.rng.u8(..)));
        let job = self.new_job(id, request, Default::default());
        self.inquire(&job, 0, &BTreeSet::new());
        self.inquiries.dry_runs.insert(id, job);
        Ok(id)
    }

    pub(super) fn review_dry_run(&mut self, id: JobId) {
        let Some(inquiry) = self.take_inquiry(id) else { return };
        let job = self.inquiries.dry_runs.remove(&id).expect("it is a dry run");
        let mut quoted = self.quoted(&job, inquiry);
        let vista = |(index, (lodging, _)): (usize, &(Lodging, Quote))| Vista {
            site: lodging.host(),
            pool: lodging.pool.name.clone(),
            steps: quoted.with_broker(&[index], true, |broker| broker.capacities(&broker.venues[0])),
            alone: quoted.choose_among(vec![index], false).ok(),
        };
        let vistas = quoted.lodgings.iter().enumerate().map(vista).collect();
        let (plan, refusals) = match quoted.choose_allowed() {
            Ok(plan) => (Some(plan), quoted.refusals.clone()),
            Err(refusals) => (None, refusals),
        };
        self.emit(Output::Availability(id, Availability { plan, vistas, refusals }.into()));
    }
}
