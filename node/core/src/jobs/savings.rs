//! How much waiting partners spare this site's jobs, as far as the plan at home can tell.

use std::collections::BTreeMap;

use intertie_protocol::{JobId, Span, Time};

use super::Jobs;
use crate::base::Base;
use crate::context::Context;
use crate::records::{Record, Saving};

/// What a job could expect at home when it left for a partner.
#[derive(Clone, Copy)]
enum Prospect {
    Planned(Time),
    Unplanned,
    Impossible,
}

#[derive(Default)]
pub(super) struct Savings {
    /// The jobs that have a permit for a partner and have not started there.
    left: BTreeMap<JobId, Prospect>,
    present: Saving,
}

impl Savings {
    pub(super) fn forget(&mut self, job: JobId) {
        self.left.remove(&job);
    }

    /// Counts a job that has started, if it has left home for that.
    pub(super) fn count(&mut self, cx: &mut Context, job: JobId, started: Time) {
        let Some(prospect) = self.left.remove(&job) else { return };
        let hour = Time(cx.now.0 - cx.now.0 % Span::hours(1).0);
        if self.present.hour != hour {
            self.present = Saving { hour, opened: cx.opened, ..Saving::default() };
        }
        let sum = &mut self.present;
        match prospect {
            Prospect::Planned(start) => (sum.jobs, sum.saved) = (sum.jobs + 1, sum.saved + (start - started)),
            Prospect::Unplanned => sum.unplanned += 1,
            Prospect::Impossible => sum.impossible += 1,
        }
        cx.write(Record::Saving(sum.clone()));
    }
}

impl Jobs {
    /// Notes the place at home that a waiting job is about to give up for a partner.
    pub(super) fn note_leaving(&mut self, base: &Base, id: JobId) {
        let Some(waiting) = self.queue.get(id) else { return };
        let prospect = match base.capacity.place_at_home(self.job(id)) {
            Some(start) => Prospect::Planned(start),
            None if waiting.home.is_empty() && waiting.paused.is_none() => Prospect::Impossible,
            None => Prospect::Unplanned,
        };
        self.savings.left.insert(id, prospect);
    }
}
