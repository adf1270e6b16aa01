//! Every set-up has its teardown, and until then its cluster keeps its nodes, ids and addresses to itself.

use std::collections::BTreeMap;

use intertie_core::{HostedReservation, Record, Stage};
use intertie_policy::{Claim, Phase};
use intertie_protocol::{Hash, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::{Build, Fact};

#[derive(Default)]
pub(super) struct Teardown {
    /// What each cluster has on each site's machine.
    builds: BTreeMap<(usize, Hash), Build>,
}

fn claims(tenancy: &HostedReservation, phase: Phase) -> impl Iterator<Item = &Claim> {
    let all = tenancy.cluster.iter().flat_map(|cluster| &cluster.assigned).map(|one| &one.claim);
    all.filter(move |claim| claim.phase == phase)
}

fn units(tenancy: &HostedReservation) -> Vec<(&str, u64)> {
    let claims = claims(tenancy, Phase::Always);
    claims
        .flat_map(|claim| claim.units.iter().cloned().flatten().map(|unit| (claim.resource.as_str(), unit)))
        .collect()
}

impl Checker for Teardown {
    fn see(&mut self, sites: &[Seen], now: Time, site: usize, fact: &Fact) -> Finding {
        let host = &sites[site];
        match fact {
            Fact::Built(id, Build::Gone) => drop(self.builds.remove(&(site, *id))),
            Fact::Built(id, build @ Build::Begun(_)) => {
                let own = host
                    .tenancies
                    .get(id)
                    .ok_or(format!("cluster {} is set up before it is stored", id.short()))?;
                for (_, other) in self.builds.keys().filter(|(at, _)| *at == site) {
                    let (other, names) =
                        (&host.tenancies[other], || format!("clusters {} and {}", id.short(), other.short()));
                    require(units(own).iter().all(|unit| !units(other).contains(unit)), || {
                        format!("{} share an id or address", names())
                    })?;
                    // There is only one provisioning service, so no two set-ups may run at once. Hooks whose time is
                    // up have been stopped.
                    let is_due = |one: &HostedReservation| {
                        one.cluster.iter().any(|cluster| cluster.setup.contains(&(now + host.skew)))
                    };
                    let is_busy = other.stage == Stage::SettingUp && is_due(other) && is_due(own);
                    require(!is_busy, || format!("{} are set up at once", names()))?;
                }
                self.builds.insert((site, *id), *build);
            }
            Fact::Built(id, build) => drop(self.builds.insert((site, *id), *build)),
            Fact::Wrote(records) => {
                for record in *records {
                    let Record::Reservation(HostedReservation {
                        id, stage, cluster: Some(_), opened, ..
                    }) = record
                    else {
                        continue;
                    };
                    let build = self.builds.get(&(site, *id));
                    require(*stage != Stage::Over || build.is_none(), || {
                        format!("cluster {} is given up without its teardown", id.short())
                    })?;
                    let is_built = opened.is_none() || !matches!(build, Some(Build::Begun(_)));
                    require(is_built, || format!("cluster {} opens before it is set up", id.short()))?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn conclude(&mut self, sites: &[Seen]) -> Finding {
        self.builds.keys().try_for_each(|(site, id)| {
            Err(format!("cluster {} at {} is never torn down", id.short(), sites[*site].name))
        })
    }
}
