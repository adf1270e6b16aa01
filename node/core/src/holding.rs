//! What the holder of a reservation can do with it: amend it, and sublet a part to another site.

use intertie_policy::Demand;
use intertie_protocol::{
    Amendment, Appointment, Charges, Contract, JobId, Offer, Pool, Proposal, Refusal, Shape, Signed, SiteId,
    Span, Sublease, Time, VoId,
};

use super::ledger::time_for_permit;
use super::{Job, Portion, Site};

/// A change to a reservation, at all its sites or none.
#[derive(Clone, Copy, Debug)]
pub enum Resizing {
    Longer(Span),
    /// By so much time, and to so many CPUs. The last parts give up theirs first.
    Smaller(Span, Option<u64>),
}

/// A part of a reservation, for another site.
#[derive(Clone, Debug)]
pub struct Sublet {
    pub to: SiteId,
    pub demand: Demand,
    /// The site whose part it comes from.
    pub at: Option<SiteId>,
    /// By default from now, or the reservation's start, to its end.
    pub start: Option<Time>,
    pub duration: Option<Span>,
}

fn never<T>(reason: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal::never("reservation.amendment", reason))
}

/// The fewest alike nodes of a shape that have these CPUs.
fn shrunk(shape: Shape, cpus: u64) -> Shape {
    let nodes = cpus.div_ceil(shape.each.cpus);
    let of = |all: u64| {
        (u128::from(all) * u128::from(cpus.div_ceil(nodes))).div_ceil(shape.each.cpus.into()) as u64
    };
    Shape { nodes: nodes as u32, each: shape.each.zip(shape.each, |all, _| of(all)) }
}

type Held<'a> = (&'a Job, Vec<(&'a Portion, &'a Contract)>);

impl Site {
    fn held(&self, id: JobId) -> Result<Held<'_>, Refusal> {
        let job = self
            .jobs
            .get(&id)
            .filter(|job| job.request.reserve().is_some() && job.is_confirmed() && !job.cancelled);
        let job =
            job.ok_or(Refusal::never("reservation.over", "the reservation is over, or not confirmed"))?;
        let live = job.parts().filter(|part| part.is_live());
        Ok((
            job,
            live.filter_map(|part| Some((part, &self.ledger.get(part.contract)?.entry.contract))).collect(),
        ))
    }

    /// [`super::Output::Booked`] tells how it went.
    pub fn resize(&mut self, now: Time, id: JobId, resizing: Resizing) -> Result<(), Refusal> {
        self.set_time(now);
        let (job, parts) = self.held(id)?;
        if self.bookings.drafts.contains_key(&id)
            || job.whole().is_some_and(|whole| whole.parts.len() > job.parts().count())
        {
            return Err(Refusal::later("reservation.busy", "an earlier amendment is still under way", None));
        }
        let all: u64 = parts.iter().map(|(part, _)| part.shape.total().cpus).sum();
        let mut left = if let Resizing::Smaller(_, Some(cpus)) = resizing { cpus } else { all };
        if left == 0 || left > all {
            return never(format!("it has {all} CPUs, and can shrink to any number from 1 to that"));
        }
        let (mut successors, mut dropped) = (Vec::new(), Vec::new());
        for (part, contract) in parts {
            let (old, cpus) = (&contract.proposal, part.shape.total().cpus.min(left));
            left -= cpus;
            if cpus == 0 {
                let mut open =
                    self.ledger.all().map(|live| &live.entry.contract).filter(|one| one.receipt.is_none());
                if open.any(|one| one.proposal.within() == Some(contract.last().tenancy())) {
                    let reason = format!("a job or sublet is in its part at {}", self.name_of(part.site));
                    return Err(Refusal::later("reservation.used", reason, None));
                }
                dropped.push(part.job);
                continue;
            }
            let duration = match resizing {
                Resizing::Longer(by) => old.duration + by,
                Resizing::Smaller(by, _) => Span(old.duration.0.saturating_sub(by.0)),
            };
            if (shrunk(old.shape, cpus), duration) != (old.shape, old.duration) {
                successors.push((self.successor(old, shrunk(old.shape, cpus), duration)?, Some(part.job)));
            }
        }
        let kept = job.parts().filter(|part| part.is_live()).map(|part| {
            let next = successors.iter().find(|(_, amends)| *amends == Some(part.job));
            next.map_or(part.price, |(next, _)| next.price(next.duration))
        });
        if job.request.top_price.is_some_and(|top| kept.fold(0, u64::saturating_add) > top) {
            return Err(Refusal::never("job.price", "it would cost more than its --max-price"));
        }
        self.propose_parts(&job.clone(), self.now..self.now, successors, dropped)
    }

    fn successor(&self, old: &Signed<Proposal>, shape: Shape, duration: Span) -> Result<Proposal, Refusal> {
        if old.hops() > 1 || old.within().is_some() {
            return never("a sublet, or a reservation that is reached by transit, can only be cancelled");
        }
        if old.not_before + duration <= self.now.max(old.not_before) || duration > Span::LONGEST {
            return never("it would have no time left, or more than 3650d; cancel it to end it now");
        }
        let agreement = self.offer_of(old).map(|offer| {
            let name = self.name_of(old.provider);
            self.unreachable(old.provider).map_or(Ok(()), |refusal| Err(refusal.at(&name)))?;
            let current =
                self.peers.active_with(old.provider, self.now).find(|other| other.series == offer.series);
            current
                .map(Signed::id)
                .ok_or(Refusal::never("agreement.ended", format!("the agreement with {name} is over")))
        });
        let longer_by = Span(duration.0.saturating_sub(old.duration.0));
        let appointment = Appointment {
            amends: Some(Amendment { first: old.tenancy(), last: old.id(), longer_by }),
            profile: old.profile().cloned(),
            charges: Charges { fee: 0, ..old.charges() },
            ..Appointment::default()
        };
        let permit_by = self.now + self.skew_of(old) + time_for_permit(None);
        Ok(Proposal {
            agreement: agreement.transpose()?,
            charter: self.vos[&old.vo].charter().id(),
            shape,
            duration,
            permit_by,
            start_by: permit_by.max(old.not_before + Appointment::LEEWAY),
            appointment: Some(appointment.into()),
            ..Proposal::clone(old)
        })
    }

    /// The agreement under which a holder lends a part of its reservation. With `is_further`, another site owns it.
    pub(super) fn subletting_agreement(
        &self,
        holder: SiteId,
        to: SiteId,
        is_further: bool,
        vo: Option<VoId>,
    ) -> Result<&Signed<Offer>, Refusal> {
        let other = if holder == self.me { to } else { holder };
        let allows = |offer: &&Signed<Offer>| {
            let terms = offer.lent_by(holder);
            (terms.transit || !is_further) && vo.is_none_or(|vo| terms.covers(vo, false))
        };
        let needs = [(is_further, " that allows transit"), (vo.is_some(), " for this VO")];
        let needs: String =
            needs.iter().filter(|(is_needed, _)| *is_needed).map(|(_, words)| *words).collect();
        let reason = format!("subletting needs an agreement with {}{needs}", self.name_of(other));
        self.peers.active_with(other, self.now).find(allows).ok_or(Refusal::never("agreement.sublet", reason))
    }

    /// It holds nothing, and nothing is stored.
    pub fn sublease(&mut self, now: Time, id: JobId, sublet: Sublet) -> Result<Signed<Sublease>, Refusal> {
        self.set_time(now);
        let nonce = self.rng.u64(..);
        let (Sublet { to, demand, at, start, duration }, (_, parts)) = (sublet, self.held(id)?);
        let part_of = |contract: &Contract| {
            let (whole, size) = (&contract.proposal, |reason| Refusal::never("reservation.size", reason));
            let (start, end) =
                (start.unwrap_or(self.now.max(whole.not_before)), whole.not_before + whole.duration);
            let duration = duration.unwrap_or(end - start);
            if start < whole.not_before || start + duration > end || start + duration <= self.now.max(start) {
                return Err(size(format!("the reservation is from {:.0} to {end:.0}", whole.not_before)));
            }
            let onward = whole.route().split_off(1);
            if whole.route().contains(&to) {
                return Err(Refusal::never(
                    "agreement.sublet",
                    "that site already has a part in the reservation's chain",
                ));
            }
            self.subletting_agreement(self.me, to, !onward.is_empty(), None)?;
            if self.offer_of(whole).is_some_and(|offer| !offer.lent_by(whole.provider).transit) {
                let reason = format!(
                    "subletting needs transit in the reservation's agreement with {}",
                    self.name_of(whole.provider)
                );
                return Err(Refusal::never("agreement.sublet", reason));
            }
            let pool = Pool::plain(whole.pool.clone(), whole.shape);
            let shape = demand.cut(&pool);
            let shape = shape.ok_or_else(|| {
                size(format!(
                    "that is more than its part at {} has: {}",
                    self.name_of(whole.host()),
                    pool.total()
                ))
            })?;
            Ok(Sublease {
                to,
                within: contract.last().tenancy(),
                onward,
                pool: pool.name,
                shape,
                start,
                duration,
                nonce,
            })
        };
        let mut found =
            parts.iter().filter(|(part, _)| at.is_none_or(|at| at == part.site)).map(|(_, one)| part_of(one));
        let first =
            found.next().unwrap_or(Err(Refusal::never("reservation.size", "it has no part at that site")));
        first
            .or_else(|refusal| found.find_map(Result::ok).ok_or(refusal))
            .map(|sublease| self.identity.key.sign(sublease))
    }
}
