//! A new policy for a running site. What runs goes on and still counts; all else is judged again.

use intertie_policy::{Cap, Planner};
use intertie_protocol::{Card, Signed, Span, Time, VoId};

use super::{Identity, Policy, Record, Site};

pub(super) fn card(
    identity: &Identity,
    vo: VoId,
    policy: &Policy,
    last: Option<Time>,
    now: Time,
) -> Signed<Card> {
    identity.key.sign(Card {
        issued: last.map_or(now, |last| now.max(last + Span(1))),
        vo,
        addresses: policy.addresses.clone(),
        pools: policy.pools.clone(),
        input_limit: policy.input_limit,
        output_limit: policy.output_limit,
    })
}

impl Site {
    pub fn reload(&mut self, now: Time, policy: Policy) {
        self.set_time(now);
        self.card = card(&self.identity, self.card.vo, &policy, Some(self.card.issued), self.now);
        self.effects.records.push(Record::Card(self.card.clone()));
        self.planner = Planner::new(&policy.pools, policy.plan_depth);
        self.policy = policy;
        for agreement in self.peers.agreements.values() {
            self.planner.set_cap(Cap::Agreement(agreement.id()), agreement.offer.lent_by(self.me).at_once);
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
        for (_, id) in provided {
            self.book_again(id);
        }

        let mut jobs: Vec<_> = self.queue.waiting.iter().map(|(id, waiting)| (waiting.order, *id)).collect();
        jobs.sort();
        jobs.into_iter().for_each(|(_, id)| self.reroute(id, true));
        self.refresh_partners();
    }
}
