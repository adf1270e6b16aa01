//! A new policy for a running site. What runs goes on and still counts; all else is judged again.

use intertie_policy::Planner;
use intertie_protocol::{Card, Time};

use super::{Identity, Policy, Site};

/// Without its partners.
pub(super) fn card(identity: &Identity, policy: &Policy, issued: Time, now: Time) -> Card {
    Card {
        issued,
        configured: now,
        version: env!("CARGO_PKG_VERSION").parse().expect("a release's number is a name"),
        partners: vec![],
        relays: policy.federation.relays,
        vo: identity.charter.vo(),
        addresses: policy.addresses.clone(),
        pools: policy.pools.clone(),
        input_limit: policy.input_limit,
        output_limit: policy.output_limit,
        features: vec![],
    }
}

impl Site {
    pub(super) fn announce_policy(&mut self) {
        let card = card(&self.identity, &self.policy, self.card.issued, self.now);
        self.issue_card(Card { partners: self.present_partners(), ..card });
        self.restart_standing_rules();
    }

    pub fn reload(&mut self, now: Time, policy: Policy) {
        self.set_time(now);
        self.planner = Planner::new(&policy.pools, policy.plan_depth);
        // A guest is booked under its priority, which may have changed.
        self.tenancies.planners.clear();
        self.policy = policy;
        self.reputation = Default::default();
        self.enter_load();
        self.announce_policy();
        for site in self.peers.known.keys().copied().collect::<Vec<_>>() {
            self.set_caps(site);
        }
        self.charters()
            .cloned()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|charter| self.restore_charter(charter));

        let open = self.ledger.all().map(|live| &live.entry).filter(|entry| entry.contract.receipt.is_none());
        let provided = open.filter(|entry| entry.contract.provider() == self.me);
        let mut provided: Vec<_> =
            provided.map(|entry| (entry.booking_order(), entry.contract.id())).collect();
        provided.sort();
        self.ledger.unstarted.clear();
        self.book_pending_again();
        let tenancies: Vec<_> = self.tenancies().map(|tenancy| tenancy.id).collect();
        tenancies.into_iter().for_each(|id| self.book_tenancy(id));
        for (_, id) in provided {
            self.book_again(id);
        }

        self.shed_reservations();
        if self.tenancies().next().is_some() {
            // The batch system's queue is planned around them.
            self.enter_load();
        }
        self.timers.set(super::Timer::Probe, self.now);
        self.replan_waiting_jobs();
        self.refresh_links();
    }
}
