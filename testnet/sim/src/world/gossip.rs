//! Gossip: each site hears a batch of cards once, from a member, and passes it on if its state machine says so.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use intertie_core::command;
use intertie_protocol::Listing;

use super::{Fact, Happening, Observer, World};

pub(super) struct Rumour {
    cards: Vec<Listing>,
    heard_by: RefCell<BTreeSet<usize>>,
}

impl<O: Observer> World<O> {
    pub(super) fn publish(&mut self, site: usize, cards: Vec<Listing>) {
        self.spread(site, &Rc::new(Rumour { cards, heard_by: RefCell::new([site].into()) }));
    }

    fn spread(&mut self, from: usize, rumour: &Rc<Rumour>) {
        for to in self.network.linked_to(from) {
            if !rumour.heard_by.borrow().contains(&to) && self.gets_through(from, to) {
                let at = self.arrival(from, to);
                self.schedule(to, at, Happening::Gossip(from, rumour.clone()));
            }
        }
    }

    pub(super) fn overhear(&mut self, from: usize, to: usize, rumour: &Rc<Rumour>) {
        let is_member = self.site(to).is_some_and(|site| site.member(self.plan(from).id()).is_some());
        if is_member && rumour.heard_by.borrow_mut().insert(to) {
            match self.call(to, |site, now| site.execute(now, command::Hear(rumour.cards.clone()))) {
                Some(Ok(true)) => self.spread(to, rumour),
                Some(Err(dropped)) => self.observer.see(self.now, to, Fact::Dropped(&dropped)),
                _ => {}
            }
        }
    }
}
