//! What the site has to give: its calendar, the load and the verdicts of its batch system, its drains and its disk.

mod disk;
mod drains;
mod verdicts;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use intertie_policy::{Cap, Fit, Load, Planner, Slot, head_start};
use intertie_protocol::{Agreement, Amount, JobId, Pool, Refusal, RuleName, SiteId, Span, Time, VoId};

use self::disk::Disk;
pub(crate) use self::disk::check_disk_limit;
pub use self::verdicts::VERDICT_LASTS;
use crate::agreements::Agreements;
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::{ContractId, ReservationId};
use crate::interface::{Question, Survey};
use crate::records::{Drain, Job};
use crate::vos::Vos;

/// How often a batch system's load is entered into the calendar even if it has not changed. The jobs that still wait in its
/// queue have not started as the calendar had planned.
const REENTER: Span = Span::minutes(1);

/// Says whose a booking is. Bookings move up in this order: home jobs first, as the site's `Order` ranks them, then guests by their
/// priority, and among equals the oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holder {
    Job(u64, JobId),
    Contract(Reverse<i32>, Time, ContractId),
    /// A job that this site passes on. It holds a part of an agreement, and no node.
    Passing(ContractId),
    Reservation(ReservationId),
}

impl Holder {
    pub(crate) fn of(job: &Job) -> Self {
        Self::Job(job.order, job.id)
    }

    fn submitted(self) -> Time {
        if let Self::Job(order, _) = self { Job::time_of(order) } else { Time(0) }
    }
}

/// What a job has given back to a pool a moment ago.
pub(crate) struct Freed {
    pub(crate) at: Time,
    pub(crate) pool: usize,
    pub(crate) amount: Amount,
}

pub(crate) struct Capacity {
    planner: Planner<Holder>,
    survey: Survey,
    /// When the survey's load was last entered into the calendar.
    entered: Time,
    drains: Vec<Drain>,
    disk: Disk,
    /// The batch system's answers, each with the time until which it stands.
    verdicts: BTreeMap<Question, (Time, Option<Refusal>)>,
    freed: VecDeque<Freed>,
}

fn empty_planner(cx: &Context) -> Planner<Holder> {
    Planner::new(&cx.config.pools, cx.config.plan_depth).with_order(cx.config.order, Holder::submitted)
}

impl Capacity {
    pub(crate) fn new(cx: &mut Context) -> Self {
        let mut capacity = Self {
            planner: empty_planner(cx),
            survey: Survey::default(),
            entered: cx.now,
            drains: Vec::new(),
            disk: Disk::new(),
            verdicts: BTreeMap::new(),
            freed: VecDeque::new(),
        };
        capacity.enter_load(cx);
        capacity
    }

    /// Begins an empty calendar for a new config. The other machines then book again what they had.
    pub(crate) fn start_afresh(&mut self, cx: &mut Context, earlier: &[Pool]) {
        self.planner = empty_planner(cx);
        self.freed.clear();
        self.pass_drains_on(cx, earlier);
        self.enter_load(cx);
    }

    pub(crate) fn planner(&self) -> &Planner<Holder> {
        &self.planner
    }

    /// Returns the planner so that it can be changed, and notes that partners' adverts may need updating.
    pub(crate) fn plan(&mut self, cx: &mut Context) -> &mut Planner<Holder> {
        cx.note(Fact::CapacityChanged);
        &mut self.planner
    }

    /// Moves waiting work up into the room that has come back.
    pub(crate) fn replan(&mut self, now: Time) {
        self.planner.replan(now);
    }

    /// Takes out one booking whose time has come. The caller occupies its nodes, or passes it over.
    pub(crate) fn take_due(&mut self, now: Time) -> Option<(Holder, Fit, Slot)> {
        self.planner.take_due(now)
    }

    /// Whether a waiting job could start by `latest` if the bookings in `ending` ended. The calendar stays as it is.
    pub(crate) fn could_start(&mut self, job: Holder, ending: &[Holder], latest: Time, now: Time) -> bool {
        self.planner.could_start(job, ending, latest, now)
    }

    /// Limits the site's guests to what its agreements with this site lend.
    pub(crate) fn set_agreement_caps(&mut self, cx: &Context, agreements: &Agreements, site: SiteId) {
        for Agreement { offer, .. } in agreements.last_with(site) {
            self.planner.set_cap(agreements.cap_under(offer), offer.lent_by(cx.me).at_once);
        }
    }

    pub(crate) fn set_vo_cap(&mut self, vos: &Vos, vo: VoId) {
        if let Some(cap) = vos.cap_of(vo) {
            self.planner.set_cap(Cap::Vo(vo), cap);
        }
    }

    pub(crate) fn survey(&self) -> &Survey {
        &self.survey
    }

    pub(crate) fn on_survey(&mut self, cx: &mut Context, survey: Survey) {
        let earlier = std::mem::replace(&mut self.survey, survey);
        let Survey { load, outage, paces, .. } = &self.survey;
        let has_turned = earlier.outage.is_some() != outage.is_some();
        if earlier.paces != *paces {
            cx.note(Fact::CapacityChanged);
        }
        if earlier.load != *load || *load != Load::default() && self.entered + REENTER <= cx.now {
            self.enter_load(cx);
        }
        if has_turned {
            cx.note(Fact::ServiceChanged);
        }
    }

    /// Enters the batch system's own jobs anew, and plans waiting work around them.
    pub(crate) fn enter_load(&mut self, cx: &mut Context) {
        self.planner.set_cap(Cap::Accounts, Cap::count(cx.config.leases.accounts));
        self.planner.set_load(&self.survey.load, &cx.config.pools, cx.now);
        self.entered = cx.now;
        cx.note(Fact::LoadEntered);
    }

    /// Refuses new work while the batch system does not answer. A failed survey means that the load is unknown, and never
    /// that the machines are empty.
    pub(crate) fn check_batch_system(&self) -> Result<(), Refusal> {
        if self.survey.outage.is_none() {
            return Ok(());
        }
        Err(Refusal::later(
            RuleName::BackendDown,
            "its batch system does not answer, so nothing new starts there",
            None,
        ))
    }

    /// What has just come free while several partners were waiting for room.
    pub(crate) fn freed(&self) -> &VecDeque<Freed> {
        &self.freed
    }

    /// Forgets room that was freed long ago, and remembers `freed` if several partners are waiting for room.
    pub(crate) fn note_freed(&mut self, freed: Freed, is_contested: bool) {
        while self.freed.pop_front_if(|old| old.at + head_start(usize::MAX) <= freed.at).is_some() {}
        if is_contested {
            self.freed.push_back(freed);
        }
    }
}
