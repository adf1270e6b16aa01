//! No job gets room on a disk that its host has promised to others, or more than one job may book.

use std::collections::{BTreeMap, BTreeSet};

use intertie_protocol::{Hash, Time};

use super::{Checker, Finding, Seen, require};
use crate::world::Fact;

#[derive(Default)]
pub(super) struct Room {
    room: BTreeMap<usize, u64>,
    granted: BTreeSet<Hash>,
}

impl Checker for Room {
    fn see(&mut self, sites: &[Seen], _: Time, site: usize, fact: &Fact) -> Finding {
        let daemon = match fact {
            Fact::DiskRoom(bytes) => {
                self.room.insert(site, *bytes);
                return Ok(());
            }
            Fact::Stepped(daemon, _) => daemon,
            _ => return Ok(()),
        };
        let (own, room) = (&sites[site], self.room.get(&site).copied().unwrap_or(u64::MAX));
        let hosted = || {
            let open =
                daemon.live_entries().filter(|entry| entry.contract.receipt.is_none() && !entry.is_doubted);
            open.map(|entry| &entry.contract)
                .filter(|one| one.provider() == own.id && one.proposal.onward.is_empty())
        };
        // A site's appointments with itself are booked without a look at the disk, which the job's node then takes.
        let is_counted = |one: &&intertie_protocol::Contract| {
            one.consumer() != own.id || one.proposal.appointment.is_none()
        };
        for new in hosted()
            .filter(is_counted)
            .filter(|one| one.proposal.disk.is_some() && self.granted.insert(one.id()))
        {
            let booked: u64 = hosted().filter(is_counted).filter_map(|one| one.proposal.disk).sum();
            let id = new.id().short();
            require(booked <= room, || format!("with contract {id}, {booked} bytes are booked of {room}"))?;
            require(new.proposal.disk <= Some(own.policy.disk_limit), || {
                format!("contract {id} books more than one job may")
            })?;
        }
        Ok(())
    }
}
