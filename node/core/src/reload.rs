//! A new policy for a running site. What runs goes on and still counts; all else is judged again.

use intertie_policy::{Fit, Planner, Slot};
use intertie_protocol::{Card, Span, Time};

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
        disk_limit: 0,
    }
}

impl Site {
    pub(super) fn announce_policy(&mut self) {
        let card = card(&self.identity, &self.policy, self.card.issued, self.now);
        self.issue_card(Card { partners: self.present_partners(), ..card });
        self.restart_standing_rules();
    }

    /// A job whose pool has been renamed or removed still uses the daemon's own machine, so it is counted against the
    /// pools that are there now. Beside a batch system the survey finds it on its nodes.
    pub(super) fn rehouse(&mut self) {
        if self.policy.pools.iter().any(|pool| pool.queue.is_some()) {
            return;
        }
        let homeless = self.live_entries().filter_map(|entry| {
            let (contract, proposal) = (&entry.contract, &entry.contract.proposal);
            let is_running =
                contract.receipt.is_none() && proposal.host() == self.me && proposal.within().is_none();
            let slot = entry.slot.clone().filter(|_| is_running && self.fit_of(proposal).is_none())?;
            Some((contract.id(), self.holder(contract), self.homeless_fit(proposal), slot))
        });
        for (id, holder, fit, slot) in homeless.collect::<Vec<_>>() {
            self.planner.remove(holder);
            let (start, end) = (self.now, slot.end.max(self.now + Span(1)));
            let place = |pool| {
                Some((pool, self.planner.place_at(&Fit::new(pool, fit.shape), start, end).ok()?.nodes))
            };
            let (pool, nodes) = (0..self.policy.pools.len()).find_map(place).unwrap_or((0, slot.nodes));
            self.occupy(id, Fit { pool, ..fit }, Slot { nodes, ..slot });
        }
    }

    pub fn reload(&mut self, now: Time, policy: Policy) {
        self.set_time(now);
        self.put_in_force(policy);
    }

    pub(super) fn put_in_force(&mut self, policy: Policy) {
        self.planner = Planner::new(&policy.pools, policy.plan_depth);
        // A guest is booked under its priority, which may have changed.
        self.tenancies.planners.clear();
        let earlier = std::mem::replace(&mut self.policy, policy);
        self.pass_drains_on(&earlier.pools);
        self.rules = self.bound_rules();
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
        let (running, booked) = provided.split_at(provided.partition_point(|((stage, _), _)| *stage == 0));
        for (_, id) in running {
            self.book_again(*id);
        }
        self.rehouse();
        for (_, id) in booked {
            self.book_again(*id);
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
