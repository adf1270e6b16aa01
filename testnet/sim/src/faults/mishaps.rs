//! What a seed picks for a bad day: new keys, full disks, archives, a clock that is far off, and lost stores.

use std::collections::BTreeMap;

use intertie_core::Submission;
use intertie_protocol::Span;

use super::dice::Dice;
use super::script::{Act, Script};

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    Rotate,
    Revoke,
    DiskLow(bool),
    /// Jobs may fill only this many bytes of the disk.
    DiskRoom(u64),
    Archive,
    BackUp,
    Restore,
}

impl Script {
    /// Some jobs book room on the disk, and sites have little of it for a while.
    pub(super) fn draw_disks(&mut self, dice: &mut Dice) {
        let (count, busy, mut booked) = (self.plans.len(), self.acts.len(), BTreeMap::new());
        for (_, act) in &mut self.acts {
            if let Act::Submit(_, Submission { key, request, .. }) = act
                && request.reserve().is_none()
            {
                let draw = || dice.chance(0.4).then(|| 1 << dice.0.u32(24..=31));
                request.disk = *booked.entry(key.clone()).or_insert_with(draw);
            }
        }
        for _ in 0..dice.0.usize(1..=6) {
            let (at, site) =
                (self.acts[dice.0.usize(..busy)].0, dice.0.usize(..count).min(dice.0.usize(..count)));
            let room = if dice.chance(0.3) { 0 } else { 1 << dice.0.u32(20..=31) };
            self.acts.extend([
                (at, Act::Mishap(site, Mishap::DiskRoom(room))),
                (at + dice.span(30..=900), Act::Mishap(site, Mishap::DiskRoom(u64::MAX))),
            ]);
        }
    }

    pub(super) fn draw_mishaps(&mut self, dice: &mut Dice) {
        let (count, busy) = (self.plans.len(), self.acts.len());
        let when = |dice: &mut Dice, acts: &[(Span, Act)]| acts[dice.0.usize(..busy)].0 + dice.span(0..=60);
        if dice.chance(0.5) {
            // What two sites lose at once, nobody can give back.
            let site = dice.0.usize(..count).min(dice.0.usize(..count));
            let backups = if dice.chance(0.7) { dice.0.usize(1..=3) } else { 0 };
            for mishap in [vec![Mishap::BackUp; backups], vec![Mishap::Restore; dice.0.usize(1..=2)]].concat()
            {
                self.acts.push((when(dice, &self.acts), Act::Mishap(site, mishap)));
            }
            self.has_restores = true;
        } else if dice.chance(0.2) {
            self.plans[dice.0.usize(..count)].skew = dice.span(125..=280);
        }
        for _ in 0..dice.times(8) {
            let (at, site) = (when(dice, &self.acts), dice.0.usize(..count));
            let mishap = match dice.0.u8(..5) {
                0 => Mishap::Rotate,
                1 => Mishap::Revoke,
                2 => Mishap::DiskLow(true),
                _ if self.has_restores => continue,
                _ => Mishap::Archive,
            };
            self.acts.push((at, Act::Mishap(site, mishap)));
            if let Mishap::DiskLow(_) = mishap {
                self.acts.push((at + dice.span(1..=600), Act::Mishap(site, Mishap::DiskLow(false))));
            }
        }
    }
}
