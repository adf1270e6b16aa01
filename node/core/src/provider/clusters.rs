//! Private clusters: who may have a profile, and what is booked for a cluster besides its nodes.

use std::ops::Range;

use intertie_policy::{Claim, Kind, Phase, Resource, Slot, Stock, Traits};
use intertie_protocol::{Label, Name, Pool, Proposal, Refusal, RuleName, Time};

use super::reservations::Reservations;
use crate::base::Base;
use crate::config::{MOST_VALUES, Naming, Profile, ProfileExtra, Supply};
use crate::context::Context;
use crate::records::{Assigned, Cluster, HostedReservation, Stage};

/// The most clusters that are booked or held back at a site.
const MOST_CLUSTERS: usize = 1024;

impl Supply {
    /// Gives the units of a claim their names.
    fn assign(&self, claim: Claim) -> Assigned {
        let name = |unit: u64| match &self.naming {
            Naming::Numbers => unit.to_string(),
            Naming::Names(names) => names[unit as usize].clone(),
            Naming::Addresses(_) => std::net::Ipv4Addr::from(unit as u32).to_string(),
        };
        let prefix = if let Naming::Addresses(prefix) = self.naming { Some(prefix) } else { None };
        Assigned { values: claim.units.iter().cloned().flatten().map(name).collect(), claim, prefix }
    }
}

impl ProfileExtra {
    fn count_for(&self, proposal: &Proposal) -> u64 {
        self.count.saturating_mul(if self.is_per_node { proposal.shape.nodes.into() } else { 1 })
    }
}

fn busy(resource: &Name) -> Refusal {
    Refusal::later(
        RuleName::ProfileBusy,
        format!("other clusters have the {resource} that the profile needs then"),
        None,
    )
}

fn is_open_to(base: &Base, profile: &Profile, proposal: &Proposal) -> bool {
    let home = proposal.path[0];
    let is_home = |label: &Label| base.agreements.is_meant_by(&base.peers, label, home);
    let is_vo = |label: &Label| {
        label.precision() == 0 || base.vos.meant_by(&base.agreements, label) == Some(proposal.vo)
    };
    let is_user = |(user, site): &(String, Option<Label>)| {
        *user == proposal.user && site.as_ref().map_or(home == base.cx.me, is_home)
    };
    profile.vos.as_ref().is_none_or(|vos| vos.iter().any(is_vo))
        && profile.sites.as_ref().is_none_or(|sites| sites.iter().any(is_home))
        && profile.users.as_ref().is_none_or(|users| users.iter().any(is_user))
}

/// Returns the profile that a proposal names, if it names any. Refuses a profile that the holder may not have in this pool.
pub(super) fn profile_for<'a>(
    base: &'a Base,
    proposal: &Proposal,
    pool: &Pool,
) -> Result<Option<&'a Profile>, Refusal> {
    let Some(name) = proposal.profile() else { return Ok(None) };
    let profiles = &base.cx.config.profiles;
    let Some(profile) = profiles.iter().find(|profile| profile.name.matches(name.as_str())) else {
        let open = profiles.iter().filter(|profile| is_open_to(base, profile, proposal));
        let open: Vec<_> = open.take(16).map(|one| one.name.as_str()).collect();
        let open = if open.is_empty() { "none".into() } else { open.join(", ") };
        return Err(Refusal::never(
            RuleName::ProfileNone,
            format!("the site has no profile {name}; it offers {open}"),
        ));
    };
    if !is_open_to(base, profile, proposal) {
        return Err(Refusal::never(
            RuleName::ProfileAccess,
            format!("the profile {name} is not open to this holder"),
        ));
    }
    Traits { attributes: vec![profile.attributes.clone()], ..Traits::default() }.check(pool)?;
    for extra in &profile.extras {
        let Resource { name, units, kind } = &extra.supply.resource;
        let most = (units.end - units.start).min(if *kind == Kind::Counted { u64::MAX } else { MOST_VALUES });
        if extra.count_for(proposal) > most {
            let reason = format!("needs {} of {name}; a cluster can have {most}", extra.count_for(proposal));
            return Err(Refusal::never(RuleName::ProfileSize, reason));
        }
    }
    Ok(Some(profile))
}

/// Returns what a cluster holds, and when. A cluster that has been set up keeps its units until it has been torn down.
fn claims_of(reservation: &HostedReservation, now: Time) -> impl Iterator<Item = (&Claim, Range<Time>)> {
    let claims = reservation
        .cluster
        .iter()
        .flat_map(|cluster| cluster.assigned.iter().map(move |one| (cluster, &one.claim)));
    claims.map(move |(cluster, claim)| {
        let mut time = cluster.schedule(reservation.widest()).of(claim.phase);
        match (&reservation.stage, claim.phase) {
            (Stage::HeldBack(_), Phase::Always | Phase::Run) => time.end = Time::NEVER,
            (Stage::HeldBack(_), _) => time.end = time.start,
            (Stage::TearingDown(until), Phase::Teardown) => time = now..*until,
            (Stage::TearingDown(until), Phase::Always) => time.end = *until,
            _ => {}
        }
        (claim, time)
    })
}

/// The named units that a cluster has from its set-up to its teardown.
fn lasting_claims(reservation: &HostedReservation) -> impl Iterator<Item = &Claim> {
    let claims = reservation.cluster.iter().flat_map(|cluster| &cluster.assigned).map(|one| &one.claim);
    claims.filter(|claim| claim.phase == Phase::Always && !claim.units.is_empty())
}

/// Checks that a cluster's claims are free in `stock`. Claims for the phase that is `past` are left out.
fn check_claims(
    cx: &Context,
    reservation: &HostedReservation,
    proposal: &Proposal,
    stock: &Stock,
    past: Option<Phase>,
) -> Result<(), Refusal> {
    let Some(cluster) = &reservation.cluster else { return Ok(()) };
    let schedule = cluster.schedule(proposal);
    for Assigned { claim, .. } in cluster.assigned.iter().filter(|one| Some(one.claim.phase) != past) {
        let mut supplies =
            cx.config.profiles.iter().flat_map(|profile| &profile.extras).map(|one| &one.supply.resource);
        let units =
            supplies.find(|one| one.name == claim.resource).map_or(0, |one| one.units.end - one.units.start);
        let time = schedule.of(claim.phase);
        if !stock.allows(units, claim, &(time.start.max(cx.now)..time.end)) {
            return Err(busy(&claim.resource));
        }
    }
    Ok(())
}

impl Reservations {
    /// Returns what is held from now on by the clusters for which `counts` is true.
    pub(super) fn stock(&self, now: Time, counts: impl Fn(&HostedReservation) -> bool) -> Stock<'_> {
        let claims = self.clusters().filter(|one| counts(one)).flat_map(|one| claims_of(one, now));
        Stock(claims.filter(|(_, time)| time.end > now).collect())
    }

    /// Plans a cluster's set-up and resources. The set-up comes as late as it can, and earlier where another cluster has the
    /// same resource, but not before `earliest`. `nodes_from` finds the nodes from a time on.
    pub(super) fn plan_cluster(
        &self,
        profile: &Profile,
        proposal: &Proposal,
        (now, earliest): (Time, Time),
        nodes_from: impl Fn(Time) -> Result<Slot, Refusal>,
    ) -> Result<(Cluster, Slot), Refusal> {
        if self.clusters().len() >= MOST_CLUSTERS {
            return Err(Refusal::later(
                RuleName::ProfileClusters,
                format!("the site has {MOST_CLUSTERS} clusters"),
                None,
            ));
        }
        let stock = self.stock(now, |_| true);
        let reason =
            format!("the profile takes {} to set up, which is too long for that start", profile.setup);
        let mut refusal = Refusal::later(RuleName::ProfilePad, reason, Some(earliest + profile.setup));
        for (tried, start) in
            stock.setup_starts(profile.setup, earliest, proposal.not_before).into_iter().enumerate()
        {
            let nodes = match nodes_from(start) {
                Ok(nodes) => nodes,
                Err(crowded) => return Err(if tried == 0 { crowded } else { refusal }),
            };
            let cluster = Cluster {
                profile: profile.name.clone(),
                hooks: profile.hooks.clone(),
                setup: start..start + profile.setup,
                teardown: profile.teardown,
                assigned: vec![],
            };
            let schedule = cluster.schedule(proposal);
            let assign = |extra: &ProfileExtra| {
                let claim =
                    stock.claim(&extra.supply.resource, extra.count_for(proposal), extra.phase, &schedule);
                claim
                    .map(|claim| extra.supply.assign(claim))
                    .ok_or((extra.phase, busy(&extra.supply.resource.name)))
            };
            match profile.extras.iter().map(assign).collect() {
                Ok(assigned) => return Ok((Cluster { assigned, ..cluster }, nodes)),
                Err((Phase::Setup, taken)) => refusal = taken,
                Err((_, taken)) => return Err(taken),
            }
        }
        Err(refusal)
    }

    /// Whether a cluster could keep what it has under another contract.
    pub(super) fn check_retimed(
        &self,
        cx: &Context,
        reservation: &HostedReservation,
        proposal: &Proposal,
    ) -> Result<(), Refusal> {
        let others = self.stock(cx.now, |other| other.id != reservation.id);
        check_claims(cx, reservation, proposal, &others, Some(Phase::Setup))
    }

    /// Whether a cluster that is overdue or held back still has something that is promised to this reservation.
    pub(super) fn awaits_units(&self, cx: &Context, reservation: &HostedReservation) -> bool {
        if reservation.cluster.is_none() {
            return false;
        }
        let has_begun = |other: &HostedReservation| other.id != reservation.id && other.stage.has_begun();
        if self.clusters().any(|other| matches!(other.stage, Stage::HeldBack(_)))
            && check_claims(cx, reservation, &reservation.proposal, &self.stock(cx.now, has_begun), None)
                .is_err()
        {
            return true;
        }
        let (begun, always) = (self.clusters().filter(|other| has_begun(other)), Time(0)..Time::NEVER);
        let stock = Stock(begun.flat_map(lasting_claims).map(|claim| (claim, always.clone())).collect());
        lasting_claims(reservation).any(|claim| !stock.allows(0, claim, &always))
    }
}
