//! What an admin does on a bad day: backups, restores, new keys and archives.

use std::collections::BTreeMap;

use intertie_core::{Event, Record, Recovery, StoreReader, command};
use intertie_protocol::{Fingerprint, Revocation, Span, Time};

use super::disk::read_back;
use super::{Disk, Fact, Happening, Observer, Plan, World};

impl<O: Observer> World<O> {
    pub fn back_up(&mut self, site: usize) {
        self.nodes[site].backup = self.disk(site).records().into_iter().map(read_back).collect();
    }

    /// Restores the site from its last backup, or from nothing but its keys if it has none. Its jobs' processes go on.
    pub fn restore(&mut self, site: usize) {
        self.crash(site);
        // A restore takes longer than a connection's last packets.
        self.agenda.retain(|_, (to, _, happening)| {
            !matches!(happening, Happening::Arrival(from, _) if *from == site || *to == site)
        });
        let mut records = self.nodes[site].backup.clone();
        records.push(Record::Recovery(Recovery { is_due: true, ..Recovery::default() }));
        self.nodes[site].disk = Disk::new(Span::LONGEST, records);
        self.observer.see(self.now, site, Fact::Restored(&self.nodes[site].disk));
        self.start(site);
    }

    pub fn replace_key(&mut self, site: usize, revokes: bool) {
        self.crash(site);
        let (issued, plan) = (self.clock(site), &mut self.nodes[site].plan);
        let old = plan.identity.key.certificate().clone();
        let (root, serial) = (Plan::root(&old.name), old.serial + 1);
        let secret = Plan::secret(&old.name, &format!("working {serial}"));
        plan.identity.key = root.certify(old.name.clone(), serial, &secret, issued);
        if revokes {
            plan.identity.revocation = Some(root.sign(Revocation { serial: old.serial, issued }));
        }
        plan.identity.earlier.push(old);
        self.start(site);
    }

    pub fn fill_disk(&mut self, site: usize, is_low: bool) {
        self.nodes[site].is_disk_low = is_low;
        if self.site(site).is_some() {
            self.step(site);
            self.tell_of_disk(site);
        }
    }

    pub fn leave_room(&mut self, site: usize, bytes: u64) {
        self.nodes[site].room = bytes;
        if self.site(site).is_some() {
            self.step(site);
            self.tell_of_room(site);
        }
    }

    pub(super) fn tell_of_room(&mut self, site: usize) {
        let bytes = self.nodes[site].room;
        self.observer.see(self.now, site, Fact::DiskRoom(bytes));
        self.event(
            site,
            Event::DiskRoom(intertie_core::DiskRoom { inputs: bytes, guests: bytes, home: bytes }),
        );
    }

    pub(super) fn tell_of_disk(&mut self, site: usize) {
        let is_low = self.nodes[site].is_disk_low;
        self.observer.see(self.now, site, Fact::DiskLow(is_low));
        self.event(site, Event::DiskLow(is_low));
    }

    /// What a daemon learns by comparing ledgers: the time of the first contract on which the two sites differ.
    fn alike_until(&mut self, site: usize, other: usize) -> Time {
        let (own, partner) = (self.plan(site).id(), self.plan(other).id());
        let Some(line) = self.site(other).map(|other| other.archived(own).before) else { return Time(0) };
        let line = line.max(self.site(site).map_or(Time(0), |site| site.archived(partner).before));
        let [ours, theirs] = [(site, own, partner), (other, partner, own)].map(|(place, me, them)| {
            let all = self.disk(place).contracts(None, usize::MAX);
            let shared = all.iter().filter(|one| one.other(me) == them && one.grant.issued >= line);
            shared.map(|one| (one.place(), Fingerprint::of(one))).collect::<BTreeMap<_, _>>()
        });
        let differing = ours.keys().chain(theirs.keys()).filter(|place| ours.get(place) != theirs.get(place));
        differing.map(|(granted, _)| *granted).min().unwrap_or(Time::NEVER)
    }

    /// Takes every contract that it can out of the store, and returns how many.
    pub fn archive(&mut self, site: usize) -> usize {
        if self.site(site).is_none() {
            return 0;
        }
        self.flush(site);
        let mut contracts = self.disk(site).contracts(None, usize::MAX);
        let alike: BTreeMap<_, _> = (0..self.nodes.len())
            .map(|other| (self.plan(other).id(), self.alike_until(site, other)))
            .collect();
        self.call(site, |site, now| {
            for (partner, before) in site.archivable(Time::NEVER) {
                let before = before.min(alike[&partner]);
                let mut archived = site.archived(partner);
                let mut shared = [site.id(), partner];
                shared.sort();
                for contract in contracts.iter().filter(|one| one.grant.issued < before) {
                    let mut sites = [contract.consumer(), contract.provider()];
                    sites.sort();
                    (sites == shared).then(|| archived.add(contract));
                }
                archived.before = archived.before.max(before);
                site.execute(now, command::NoteArchived(archived));
            }
            contracts.retain(|contract| site.is_archived(contract));
        });
        self.flush(site);
        self.sweep(site);
        contracts.iter().for_each(|contract| self.disk(site).archive(contract.id()));
        contracts.len()
    }
}
