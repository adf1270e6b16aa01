//! A dry run, which finds what could be booked for a request, and when.

use std::collections::BTreeSet;

use intertie_protocol::{JobId, Refusal, RuleName, Task};

use super::quotes::Quoted;
use super::{Booker, Coallocations};
use crate::interface::Output;
use crate::jobs::{Rejection, check_request};
use crate::records::Request;

/// The most dry runs that are open at once.
const MOST_DRY_RUNS: usize = 256;

impl Coallocations {
    /// Begins a dry run, and returns the id that [`Output::Availability`] will carry.
    pub(crate) fn begin_dry_run(&mut self, with: &mut Booker, request: Request) -> Result<JobId, Rejection> {
        check_request(&request)?;
        if self.dry_runs.len() >= MOST_DRY_RUNS {
            let busy =
                Refusal::later(RuleName::SiteBusy, format!("{MOST_DRY_RUNS} questions are open"), None);
            return Err(Rejection::Refused(vec![(with.base.cx.me, busy)]));
        }
        let id = JobId(std::array::from_fn(|_| with.base.cx.rng.u8(..)));
        let job = with.jobs.new_job(&with.base.cx, id, request, Task::default());
        self.inquiries.open(with, &job, 0, &BTreeSet::new());
        self.dry_runs.insert(id, job);
        Ok(id)
    }

    pub(super) fn review_dry_run(&mut self, with: &mut Booker, id: JobId) {
        let job = &self.dry_runs[&id];
        let Some(inquiry) = self.inquiries.take_finished(with, job) else { return };
        let found = Quoted::new(with.base, with.links, job, inquiry).into_availability();
        with.base.cx.emit(Output::Availability(id, found.into()));
        self.dry_runs.remove(&id);
    }
}
