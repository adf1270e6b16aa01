//! The scenario's VOs, as the charters that their managers would have made before the replay begins.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use intertie_core::Record;
use intertie_policy::reallocate;
use intertie_protocol::{Charter, Document, Group, Hash, Person, RootKey, Signed, Span, VoId};
use intertie_sim::{Plan, START};

use super::setting::Setting;
use crate::workload::{Arrival, Workload};

pub(super) struct Vos {
    pub(super) shared: Vec<VoId>,
    /// By site: the VO and group for each name that results show.
    accounts: Vec<BTreeMap<String, (VoId, String)>>,
}

fn signed(charter: Charter, secret: &[u8; 32]) -> Result<Signed<Charter>> {
    charter.check().map_err(|invalid| anyhow!("the VO {} cannot be made: {invalid}", charter.name))?;
    Ok(RootKey::from_secret(secret).sign(charter))
}

impl Vos {
    /// Puts each charter on the disks of its vouching sites.
    pub(super) fn found(setting: &Setting, workloads: &[Workload], plans: &mut [Plan]) -> Result<Self> {
        let mut vos = Self { shared: vec![], accounts: vec![BTreeMap::new(); plans.len()] };
        for (name, quota) in &setting.vos {
            let sites: Vec<_> =
                (0..plans.len()).filter(|site| setting.sites[*site].vouches_for(name)).collect();
            let secret = Hash::of(format!("the VO {name}").as_bytes()).0;
            let mut before =
                Charter { lease: Span::LONGEST, ..Charter::new(name.clone(), plans[sites[0]].id(), START) };
            before.vouchers = sites.iter().map(|site| plans[*site].id()).collect();
            before.groups[0].members =
                before.vouchers.iter().map(|site| Person { site: *site, user: "*".into() }).collect();
            let mut charter = before.clone();
            charter.groups[0].quota = *quota;
            reallocate(&mut charter, &signed(before, &secret)?, &[], START, START);
            let charter = signed(charter, &secret)?;
            plans[sites[0]].records.push(Record::Secret(charter.vo(), secret));
            for site in sites {
                plans[site].records.push(Record::Charter(charter.clone()));
                vos.accounts[site].insert(name.to_string(), (charter.vo(), charter.groups[0].path.clone()));
            }
            vos.shared.push(charter.vo());
        }
        for (index, plan) in plans.iter_mut().enumerate() {
            let (site, accounts) = (&setting.sites[index], &mut vos.accounts[index]);
            let (vo, mut own) = (
                plan.identity.charter.vo(),
                Charter { version: 2, edition: 2, ..Charter::clone(&plan.identity.charter) },
            );
            accounts.entry(site.name.to_string()).or_insert((vo, own.groups[0].path.clone()));
            let names: BTreeSet<_> = workloads[index]
                .jobs
                .iter()
                .map(|job| site.vo(job))
                .filter(|name| !accounts.contains_key(name))
                .collect();
            for (number, name) in names.into_iter().enumerate() {
                let path = format!("/{}/g{number:06}", site.name);
                own.groups.push(Group { members: own.groups[0].members.clone(), ..Group::new(path.clone()) });
                accounts.insert(name, (vo, path));
            }
            plan.records.push(Record::Charter(signed(own, &plan.identity.vo_secret)?));
        }
        Ok(vos)
    }

    pub(super) fn account(&self, setting: &Setting, site: usize, job: &Arrival) -> (VoId, String) {
        self.accounts[site][&setting.sites[site].vo(job)].clone()
    }
}
