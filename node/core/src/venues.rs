//! The pools at which a whole could be booked, and the proposal that each would get.

use intertie_policy::{Demand, Spread, Traits, guest_share};
use intertie_protocol::{
    Amount, Appointment, Grade, Group, Guests, Pool, Proposal, Protection, Rates, Refusal, Shape, SiteId,
    Span, Time, Work,
};

use super::ledger::{RETENTION, time_for_permit};
use super::tenancies::pool_of;
use super::{Job, JobState, Joint, Request, Site};

/// Offsets that are measured as less say more of the measurement than of the clocks.
const SMALLEST_OFFSET: u64 = 250;

pub(super) type Refusals = Vec<(SiteId, Refusal)>;

#[derive(Clone)]
pub(super) struct Lodging {
    /// For the least that it could give. Only its size and times are still to be set.
    pub(super) model: Proposal,
    pub(super) pool: Pool,
    pub(super) share: Amount,
    pub(super) most_nodes: u32,
    /// Of its agreements or its reservation, by the host's clock.
    pub(super) term: (Time, Time),
    /// The milliseconds by which the host's clock is ahead, as far as that is made up for.
    pub(super) offset: i64,
}

impl Lodging {
    pub(super) fn host(&self) -> SiteId {
        self.model.host()
    }

    /// What keeps one contract to `cpus`, where that is not the pool's size.
    pub(super) fn limit_in_words(&self, cpus: u64, duration: Span) -> String {
        match self.pool.guests {
            _ if cpus != self.share.cpus || cpus >= self.pool.total().cpus => String::new(),
            Guests::Welcome(Protection { lend, recall, .. }) if duration > recall && lend.cpus == cpus => {
                format!(": it lends no more for longer than {recall}")
            }
            _ => ": the agreement, the site's policy or the quota allows no more".into(),
        }
    }

    pub(super) fn by_host(&self, time: Time) -> Time {
        Time(time.0.saturating_add_signed(self.offset))
    }

    pub(super) fn by_home(&self, time: Time) -> Time {
        Time(time.0.saturating_add_signed(self.offset.saturating_neg()))
    }
}

/// What a pool must be able to serve in order to be of any use.
fn least(request: &Request, joint: &Joint) -> Demand {
    let demand = request.demand;
    match joint.is_split {
        true if !joint.parts.is_empty() => Demand::new(1, 1, None, 0),
        true if demand.nodes > 1 => demand.part(demand.least_on(demand.nodes).cpus),
        true => demand.part(demand.spread.grain.max(1)),
        false if joint.reserve.is_none() || demand.nodes > 1 => demand,
        false => {
            let spread = Spread { most_nodes: Pool::MOST_NODES, ..demand.spread };
            Demand { spread, ..demand.part(joint.least_cpus.unwrap_or(demand.cpus)) }
        }
    }
}

impl Site {
    /// With why the other sites are none.
    pub(super) fn lodgings(&self, job: &Job) -> (Vec<Lodging>, Refusals) {
        let joint = job.request.joint.as_deref().expect("it is a whole");
        let (mut lodgings, mut refusals) =
            match (joint.within, job.request.reserve().and_then(|one| one.sublease.as_ref())) {
                (None, None) => self.open_lodgings(job, joint),
                (within, sublease) => {
                    // A holder may sublet to a group without being in it.
                    let by_token =
                        job.request.by_token || job.request.reserve().is_some_and(|one| one.is_shared);
                    let found = self.check_member(&Request { by_token, ..job.request.clone() }).and_then(
                        |()| match (within, sublease) {
                            (Some(id), _) => self.lodgings_within(job, joint, id),
                            (_, sublease) => {
                                sublease.into_iter().map(|one| self.sublet_lodging(job, one)).collect()
                            }
                        },
                    );
                    found.map_or_else(|refusal| (vec![], vec![(self.me, refusal)]), |found| (found, vec![]))
                }
            };
        let is_named =
            |site| joint.parts.is_empty() || joint.parts.iter().any(|(_, at)| at.is_none_or(|at| at == site));
        lodgings.retain(|lodging| {
            is_named(lodging.host()) && job.request.at.is_none_or(|at| at == lodging.host())
        });
        refusals.retain(|(site, _)| is_named(*site) || lodgings.is_empty() && *site == self.me);
        for lodging in &mut lodgings {
            let offset =
                self.peers.contacts.get(&lodging.host()).and_then(|contact| contact.offset).unwrap_or(0);
            let is_usable =
                (SMALLEST_OFFSET..=self.skew_of(&lodging.model).0).contains(&offset.unsigned_abs());
            lodging.offset = if joint.reserve.is_none() && is_usable { offset } else { 0 };
        }
        let is_cut_off = |lodging: &mut Lodging| {
            let is_trusted = lodging.host() == self.me && !job.request.confined;
            joint.exchange > 0 && !lodging.pool.is_networked && !is_trusted
        };
        for lodging in lodgings.extract_if(.., is_cut_off).collect::<Vec<_>>() {
            let reason = format!(
                "the job's parts exchange data, and pool {} gives them no network",
                lodging.pool.name
            );
            refusals.push((lodging.host(), Refusal::never("pool.network", reason)));
        }
        if lodgings.is_empty() && refusals.is_empty() {
            refusals.push((
                self.me,
                Refusal::never("request.site", "it names a site that could have no part of it"),
            ));
        }
        (lodgings, refusals)
    }

    fn most_nodes(&self, request: &Request, pool: &Pool, host: SiteId) -> u32 {
        let needs_account = request.reserve().is_none()
            && (host != self.me || request.confined && !self.has_own_account(request));
        let spans = pool.queue.is_none_or(|queue| queue.spans && (queue.spans_confined || !needs_account));
        if spans { pool.nodes } else { 1 }
    }

    fn open_lodgings(&self, job: &Job, joint: &Joint) -> (Vec<Lodging>, Refusals) {
        let traits = Traits { firm: true, ..job.request.traits.clone() };
        let request =
            Request { demand: least(&job.request, joint), traits, top_price: None, ..job.request.clone() };
        let (prospects, mut lodgings) = (self.prospects(&request), Vec::new());
        let mut refusals = prospects.refusals;
        refusals.extend(prospects.paused.map(|(refusal, _)| (self.me, refusal)));
        let mut add = |model: Proposal, pool: &Pool, share, expires| {
            let most_nodes = self.most_nodes(&request, pool, model.host());
            let (model, term) = (self.as_appointment(job, model), (Time(0), expires));
            lodgings.push(Lodging { model, pool: pool.clone(), share, most_nodes, term, offset: 0 });
        };
        for fit in &prospects.home {
            let (pool, share) = (
                &self.policy.pools[fit.pool],
                self.share_under(&request, &self.own_rule(request.vo, self.me)),
            );
            add(self.draft(job, pool, fit.shape), pool, share, Time::NEVER);
        }
        for route in &prospects.routes {
            let way = self.way(route);
            let (pool, rule) = (&way.card.pools[route.pool], way.rule(self.vos[&request.vo].charter()));
            let share = guest_share(pool, &way.terms(), request.duration)
                .zip(self.share_under(&request, rule), u64::min);
            let rates = self
                .backed_off(&request, route.host)
                .map_or_else(|| self.present_rates(&request, route), Err);
            match rates {
                Ok(rates) => {
                    add(self.draft_for(job, route, rates), pool, share, way.expires() - Appointment::LEEWAY)
                }
                Err(refusal) => refusals.push((route.host, refusal)),
            }
        }
        (lodgings, refusals)
    }

    pub(super) fn as_appointment(&self, job: &Job, model: Proposal) -> Proposal {
        let reserve = job.request.reserve();
        let appointment =
            Appointment { profile: reserve.and_then(|one| one.profile.clone()), ..Appointment::default() };
        Proposal {
            grade: Grade::Firm,
            preemptible: false,
            work: model.work.filter(|_| reserve.is_none()),
            appointment: Some(appointment.into()),
            ..model
        }
    }

    /// Its holder, an admin, and the members of a group that it is sublet to.
    pub(super) fn reservation_for(
        &self,
        request: &Request,
        id: intertie_protocol::JobId,
    ) -> Result<&Job, Refusal> {
        let over = || Refusal::never("reservation.over", format!("reservation {} is over", id.short()));
        let whole = self.jobs.get(&id).filter(|job| job.is_live() && !job.cancelled).ok_or_else(over)?;
        let (held, reserve) = (&whole.request, whole.request.reserve().ok_or_else(over)?);
        let is_member =
            held.vo == request.vo && Group::lineage(&request.group).any(|path| path == held.group);
        if request.confined
            && held.user != request.user
            && !(reserve.is_shared && is_member && request.reserve().is_none())
        {
            return Err(Refusal::never(
                "reservation.holder",
                format!("reservation {} is another's", id.short()),
            ));
        }
        let unconfirmed =
            || Refusal::later("reservation.unconfirmed", "the reservation is not confirmed yet", None);
        (whole.state == JobState::Placed && whole.is_confirmed()).then_some(whole).ok_or_else(unconfirmed)
    }

    fn lodgings_within(
        &self,
        job: &Job,
        joint: &Joint,
        id: intertie_protocol::JobId,
    ) -> Result<Vec<Lodging>, Refusal> {
        let request = &job.request;
        let parts = self.reservation_for(request, id)?.parts().filter(|part| part.is_live());
        let lodging = |contract: &intertie_protocol::Contract| {
            let (whole, card) = (&contract.proposal, self.card_beyond(contract.proposal.host()));
            let real = card.as_ref().and_then(|card| card.pools.iter().find(|pool| pool.name == whole.pool));
            let pool = real.map_or(pool_of(whole), |real| Pool {
                nodes: whole.shape.nodes,
                node: whole.shape.each,
                ..real.clone()
            });
            let share = pool.total();
            let model =
                self.as_appointment(job, self.draft(job, &pool, least(request, joint).shape(&pool, share)));
            let output_limit =
                card.as_ref().map_or(u64::MAX, |card| card.output_limit).min(self.policy.output_limit);
            let model = Proposal {
                provider: whole.provider,
                onward: whole.onward.clone(),
                agreement: whole.agreement,
                work: model.work.map(|work| Work { output_limit, retention: RETENTION, ..work }),
                appointment: Some(
                    Appointment { within: Some(contract.last().tenancy()), ..Appointment::default() }.into(),
                ),
                ..model
            };
            if request.at.is_some_and(|at| at != whole.host()) {
                let reason = format!("the reservation's nodes are at {}", self.name_of(whole.host()));
                return Err(Refusal::never("reservation.site", reason));
            }
            request.traits.check(&pool)?;
            let whole_pool = Pool { longest: Span::LONGEST, name: pool.name.clone(), ..pool.clone() };
            intertie_policy::check_pool(&whole_pool, model.shape, request.duration).map_err(|refusal| {
                Refusal::never("reservation.size", format!("in the reservation it {}", refusal.reason))
            })?;
            let most_nodes = self.most_nodes(request, &pool, whole.host());
            if model.shape.nodes > most_nodes {
                intertie_policy::check_confinement(&pool, model.shape)?;
            }
            self.check_features(request, (whole.provider, whole.host()), &pool, model.shape)?;
            if whole.host() == self.me && request.confined && request.binding() == super::Binding::Portable {
                self.check_sandbox(&pool)?;
            }
            let term = (whole.not_before, whole.not_before + whole.duration);
            Ok(Lodging { model, most_nodes, pool, share, term, offset: 0 })
        };
        let found: Vec<_> =
            parts.filter_map(|part| Some(lodging(&self.ledger.get(part.contract)?.entry.contract))).collect();
        match found.iter().find_map(|one| one.as_ref().err()).cloned() {
            Some(refusal) if found.iter().all(Result::is_err) => Err(refusal),
            _ => Ok(found.into_iter().flatten().collect()),
        }
    }

    fn sublet_lodging(
        &self,
        job: &Job,
        sublease: &intertie_protocol::Signed<intertie_protocol::Sublease>,
    ) -> Result<Lodging, Refusal> {
        let holder = sublease.signer();
        let is_sound = sublease.to == self.me && self.peers.keys.verify(sublease, holder).is_ok();
        if !is_sound {
            return Err(Refusal::never(
                "reservation.sublease",
                "the sublease is for another site, or no partner has signed it",
            ));
        }
        let offer =
            self.subletting_agreement(holder, self.me, !sublease.onward.is_empty(), Some(job.request.vo))?;
        let pool = Pool::plain(sublease.pool.clone(), sublease.shape);
        let appointment = Appointment {
            within: Some(sublease.within),
            sublease: Some(sublease.clone()),
            ..Appointment::default()
        };
        let model = Proposal {
            provider: holder,
            onward: sublease.onward.clone(),
            agreement: Some(offer.id()),
            rates: offer.lent_by(holder).rates,
            appointment: Some(appointment.into()),
            ..self.as_appointment(job, self.draft(job, &pool, sublease.shape))
        };
        let term = (sublease.start, sublease.start + sublease.duration);
        Ok(Lodging { model, most_nodes: pool.nodes, share: pool.total(), pool, term, offset: 0 })
    }

    /// For a start by home's clock. A part that has `fellows` takes no permit once they may have started.
    pub(super) fn proposal_at(
        &self,
        job: &Job,
        lodging: &Lodging,
        shape: Shape,
        start: Time,
        has_fellows: bool,
    ) -> Proposal {
        let (model, not_before) = (&lodging.model, lodging.by_host(start).max(lodging.term.0));
        let usual = self.now + self.skew_of(model) + time_for_permit(job.request.inputs);
        let last = not_before + Appointment::LEEWAY;
        let (permit_by, start_by) = match model.is_reservation() {
            true => (usual, usual.max(last)),
            false => (usual.min(if has_fellows { not_before } else { last }), last),
        };
        let is_elastic = job.request.joint.as_ref().is_some_and(|joint| joint.is_elastic);
        let left = if is_elastic { (lodging.term.1 - not_before).max(Span(1)) } else { Span::LONGEST };
        let rates = if model.is_prepaid() { Rates::default() } else { model.rates };
        Proposal {
            shape,
            not_before,
            permit_by,
            start_by,
            duration: job.request.duration.min(left),
            rates,
            ..model.clone()
        }
    }
}
