//! The partners that an admin has declared gone for good.

use intertie_protocol::SiteId;

use super::Accounts;
use crate::context::Context;
use crate::records::{Record, WriteOff};

impl Accounts {
    pub(crate) fn write_off_of(&self, partner: SiteId) -> Option<&WriteOff> {
        self.written_off.get(&partner)
    }

    pub(crate) fn restore_write_off(&mut self, write_off: WriteOff) {
        match write_off.contracts {
            Some(_) => self.written_off.insert(write_off.partner, write_off),
            None => self.written_off.remove(&write_off.partner),
        };
    }

    pub(crate) fn note_write_off(&mut self, cx: &mut Context, write_off: WriteOff) {
        cx.write(Record::WriteOff(write_off.clone()));
        self.restore_write_off(write_off);
    }
}
