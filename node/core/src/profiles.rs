//! Virtual private clusters: who may have a profile, and what is booked for one besides its nodes.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::path::PathBuf;

use intertie_policy::{Claim, Kind, Phase, Resource, Schedule, Stock, Traits};
use intertie_protocol::{Charges, Label, Name, Pool, Proposal, Refusal, Span, Time};

use super::Site;
use super::tenancies::{Stage, Tenancy};

/// Of one resource, for one cluster.
pub const MOST_VALUES: u64 = 4096;
/// That are booked or held back at a site.
const MOST_CLUSTERS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Profile {
    pub name: Name,
    pub setup: Span,
    pub teardown: Span,
    /// That its pool must have.
    pub attributes: Vec<Name>,
    /// Each list that is given must name the holder.
    pub vos: Option<Vec<Label>>,
    pub sites: Option<Vec<Label>>,
    pub users: Option<Vec<(String, Option<Label>)>>,
    pub charges: Charges,
    pub extras: Vec<Extra>,
    pub hooks: Hooks,
}

#[derive(Clone, Debug)]
pub struct Extra {
    pub supply: Supply,
    pub count: u64,
    pub is_per_node: bool,
    pub phase: Phase,
}

/// A resource, with what its units are called.
#[derive(Clone, Debug)]
pub struct Supply {
    pub resource: Resource,
    pub naming: Naming,
}

#[derive(Clone, Debug)]
pub enum Naming {
    Numbers,
    Names(Vec<String>),
    /// With the length of their network's prefix.
    Addresses(u8),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hooks {
    /// Each a program with its arguments.
    pub setup: Vec<Vec<String>>,
    pub teardown: Vec<Vec<String>>,
    /// Whether jobs enter the network namespace that has the cluster's name.
    pub netns: bool,
    /// Jobs get the folder in it that has the cluster's name.
    pub scratch: Option<PathBuf>,
}

/// What a profile has come to for one reservation. It holds all that the teardown needs, whatever the config becomes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cluster {
    pub profile: Name,
    pub hooks: Hooks,
    pub setup: Range<Time>,
    pub teardown: Span,
    pub assigned: Vec<Assigned>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assigned {
    pub claim: Claim,
    pub values: Vec<String>,
    pub prefix: Option<u8>,
}

impl Supply {
    fn assign(&self, claim: Claim) -> Assigned {
        let name = |unit: u64| match &self.naming {
            Naming::Numbers => unit.to_string(),
            Naming::Names(names) => names[unit as usize].clone(),
            Naming::Addresses(_) => Ipv4Addr::from(unit as u32).to_string(),
        };
        let prefix = if let Naming::Addresses(prefix) = self.naming { Some(prefix) } else { None };
        Assigned { values: claim.units.iter().cloned().flatten().map(name).collect(), claim, prefix }
    }
}

impl Cluster {
    fn schedule(&self, proposal: &Proposal) -> Schedule {
        let run = proposal.not_before..proposal.not_before + proposal.duration;
        Schedule { setup: self.setup.clone(), end: run.end + self.teardown, run }
    }
}

fn busy(resource: &Name) -> Refusal {
    Refusal::later(
        "profile.busy",
        format!("other clusters have the {resource} that the profile needs then"),
        None,
    )
}

impl Site {
    pub(super) fn profile_for(&self, proposal: &Proposal, pool: &Pool) -> Result<Option<&Profile>, Refusal> {
        let Some(name) = proposal.profile() else { return Ok(None) };
        let home = proposal.path[0];
        let is_open = |profile: &&Profile| {
            let is_vo =
                |label: &Label| label.precision() == 0 || self.vo_meant_by(label) == Some(proposal.vo);
            let is_user = |(user, site): &(String, Option<Label>)| {
                *user == proposal.user
                    && site.as_ref().map_or(home == self.me, |site| self.is_meant_by(site, home))
            };
            profile.vos.as_ref().is_none_or(|vos| vos.iter().any(is_vo))
                && profile
                    .sites
                    .as_ref()
                    .is_none_or(|sites| sites.iter().any(|site| self.is_meant_by(site, home)))
                && profile.users.as_ref().is_none_or(|users| users.iter().any(is_user))
        };
        let profiles = &self.policy.profiles;
        let Some(profile) = profiles.iter().find(|profile| profile.name.matches(name.as_str())) else {
            let open: Vec<_> =
                profiles.iter().filter(is_open).take(16).map(|one| one.name.as_str()).collect();
            let open = if open.is_empty() { "none".into() } else { open.join(", ") };
            return Err(Refusal::never(
                "profile.none",
                format!("the site has no profile {name}; it offers {open}"),
            ));
        };
        if !is_open(&profile) {
            return Err(Refusal::never(
                "profile.access",
                format!("the profile {name} is not open to this holder"),
            ));
        }
        Traits { attributes: vec![profile.attributes.clone()], ..Traits::default() }.check(pool)?;
        for extra in &profile.extras {
            let Resource { name, units, kind } = &extra.supply.resource;
            let most =
                (units.end - units.start).min(if *kind == Kind::Counted { u64::MAX } else { MOST_VALUES });
            if extra.count_for(proposal) > most {
                let reason =
                    format!("needs {} of {name}; a cluster can have {most}", extra.count_for(proposal));
                return Err(Refusal::never("profile.size", reason));
            }
        }
        Ok(Some(profile))
    }

    /// What some of the clusters hold. One that has been set up keeps its units until it has been torn down.
    pub(super) fn stock(&self, counts: impl Fn(&Tenancy) -> bool) -> Stock<'_> {
        let all = self.tenancies.clusters.iter().map(|id| &self.tenancies.all[id]);
        let claims = all.filter(|tenancy| counts(tenancy)).flat_map(|tenancy| {
            let claims = tenancy
                .cluster
                .iter()
                .flat_map(|cluster| cluster.assigned.iter().map(move |one| (cluster, one)));
            claims.map(move |(cluster, Assigned { claim, .. })| {
                let mut time = cluster.schedule(tenancy.widest()).of(claim.phase);
                match (&tenancy.stage, claim.phase) {
                    (Stage::HeldBack(_), Phase::Always | Phase::Run) => time.end = Time::NEVER,
                    (Stage::HeldBack(_), _) => time.end = time.start,
                    (Stage::TearingDown(until), Phase::Teardown) => time = self.now..*until,
                    (Stage::TearingDown(until), Phase::Always) => time.end = *until,
                    _ => {}
                }
                (claim, time)
            })
        });
        Stock(claims.filter(|(_, time)| time.end > self.now).collect())
    }

    /// The set-up comes as late as it can, and earlier where another has the same resource. `has_nodes` says whether
    /// the nodes are free from a time on.
    pub(super) fn plan_cluster<T>(
        &self,
        profile: &Profile,
        proposal: &Proposal,
        earliest: Time,
        has_nodes: impl Fn(Time) -> Result<T, Refusal>,
    ) -> Result<(Cluster, T), Refusal> {
        if self.tenancies.clusters.len() >= MOST_CLUSTERS {
            return Err(Refusal::later(
                "profile.clusters",
                format!("the site has {MOST_CLUSTERS} clusters"),
                None,
            ));
        }
        let stock = self.stock(|_| true);
        let reason =
            format!("the profile takes {} to set up, which is too long for that start", profile.setup);
        let mut refusal = Refusal::later("profile.pad", reason, Some(earliest + profile.setup));
        for (tried, start) in
            stock.setup_starts(profile.setup, earliest, proposal.not_before).into_iter().enumerate()
        {
            let nodes = match has_nodes(start) {
                Ok(nodes) => nodes,
                Err(crowded) => return Err(if tried == 0 { crowded } else { refusal }),
            };
            let mut cluster = Cluster {
                profile: profile.name.clone(),
                hooks: profile.hooks.clone(),
                setup: start..start + profile.setup,
                teardown: profile.teardown,
                assigned: vec![],
            };
            let schedule = cluster.schedule(proposal);
            let assign = |extra: &Extra| {
                let claim =
                    stock.claim(&extra.supply.resource, extra.count_for(proposal), extra.phase, &schedule);
                claim
                    .map(|claim| extra.supply.assign(claim))
                    .ok_or((extra.phase, busy(&extra.supply.resource.name)))
            };
            match profile.extras.iter().map(assign).collect() {
                Ok(assigned) => {
                    cluster.assigned = assigned;
                    return Ok((cluster, nodes));
                }
                Err((Phase::Setup, taken)) => refusal = taken,
                Err((_, taken)) => return Err(taken),
            }
        }
        Err(refusal)
    }

    /// Whether a cluster could keep what it has under another contract.
    pub(super) fn check_retimed(&self, tenancy: &Tenancy, proposal: &Proposal) -> Result<(), Refusal> {
        self.check_claims(tenancy, proposal, &self.stock(|other| other.id != tenancy.id), Some(Phase::Setup))
    }

    /// Whether a cluster's claims, but for those of a phase that is `past`, are free in `stock`.
    fn check_claims(
        &self,
        tenancy: &Tenancy,
        proposal: &Proposal,
        stock: &Stock,
        past: Option<Phase>,
    ) -> Result<(), Refusal> {
        let Some(cluster) = &tenancy.cluster else { return Ok(()) };
        let schedule = cluster.schedule(proposal);
        let supplies = || {
            self.policy.profiles.iter().flat_map(|profile| &profile.extras).map(|one| &one.supply.resource)
        };
        for Assigned { claim, .. } in cluster.assigned.iter().filter(|one| Some(one.claim.phase) != past) {
            let units = supplies()
                .find(|one| one.name == claim.resource)
                .map_or(0, |one| one.units.end - one.units.start);
            let time = schedule.of(claim.phase);
            if !stock.allows(units, claim, &(time.start.max(self.now)..time.end)) {
                return Err(busy(&claim.resource));
            }
        }
        Ok(())
    }

    /// Whether a cluster that is overdue or held back still has something that is promised to this one.
    pub(super) fn awaits_units(&self, tenancy: &Tenancy) -> bool {
        fn lasting(tenancy: &Tenancy) -> impl Iterator<Item = &Claim> {
            let claims = tenancy.cluster.iter().flat_map(|cluster| &cluster.assigned).map(|one| &one.claim);
            claims.filter(|claim| claim.phase == Phase::Always && !claim.units.is_empty())
        }
        if tenancy.cluster.is_none() {
            return false;
        }
        let has_begun = |other: &Tenancy| other.id != tenancy.id && other.stage.has_begun();
        let others = self.tenancies.clusters.iter().map(|id| &self.tenancies.all[id]);
        if others.clone().any(|other| matches!(other.stage, Stage::HeldBack(_)))
            && self.check_claims(tenancy, &tenancy.proposal, &self.stock(has_begun), None).is_err()
        {
            return true;
        }
        let begun = others.filter(|other| has_begun(other));
        let always = Time(0)..Time::NEVER;
        let stock = Stock(begun.flat_map(lasting).map(|claim| (claim, always.clone())).collect());
        lasting(tenancy).any(|claim| !stock.allows(0, claim, &always))
    }
}

impl Extra {
    fn count_for(&self, proposal: &Proposal) -> u64 {
        self.count.saturating_mul(if self.is_per_node { proposal.shape.nodes.into() } else { 1 })
    }
}
