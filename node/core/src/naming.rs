//! Which VO or site an admin means by a bare name. Anyone can give a VO or a site any name, so a name must not be all that
//! it takes to get what a rule grants.

use intertie_protocol::{Label, Name, SiteId, Time, VoId};

use super::{Site, SiteRule};

impl Site {
    /// The VO of this name that is kept here, or else the first that this site has signed an agreement for. A later VO can
    /// never take its place, since agreements are kept for good.
    fn vo_bound_to(&self, name: &Name) -> Option<VoId> {
        let first_signed = |vo: VoId| {
            let naming = self
                .agreements()
                .filter(|one| one.offer.give.vos.contains(&vo) || one.offer.take.vos.contains(&vo));
            naming
                .map(
                    |one| {
                        if one.offer.signer() == self.me { one.offer.issued } else { one.acceptance.issued }
                    },
                )
                .min()
        };
        let named = self.charters().filter(|charter| charter.name.matches(name.as_str()));
        let ranked = named.filter_map(|charter| {
            Some((
                if charter.keeper == self.me { Time(0) } else { first_signed(charter.vo())? },
                charter.vo(),
            ))
        });
        ranked.min().map(|(_, vo)| vo)
    }

    /// A label with enough of an id means the VO that has it, and any other the one that its name is bound to.
    pub(super) fn vo_meant_by(&self, label: &Label) -> Option<VoId> {
        let mut matching = self.charters().filter(|charter| label.matches(&charter.name, &charter.vo().0));
        if label.is_exact() {
            return matching.next().map(|charter| charter.vo());
        }
        self.vo_bound_to(label.name()?).filter(|bound| matching.any(|charter| charter.vo() == *bound))
    }

    /// Whether a rule that grants something to this label grants it to the site. A name means the partner that has it,
    /// since no two partners have the same, and any other site only while it has no namesake.
    pub(super) fn is_meant_by(&self, label: &Label, site: SiteId) -> bool {
        let has_namesake = || {
            let known = [&self.me].into_iter().chain(self.peers.known.keys());
            let known = known.filter_map(|other| Some((*other, self.peers.keys.name(*other)?)));
            known
                .chain(self.member_names())
                .any(|(other, name)| other != site && label.matches(name, &other.0))
        };
        let is_sure =
            || label.precision() == 0 || label.is_exact() || site == self.me || self.is_partner(site);
        self.is_named(label, site) && (is_sure() || !has_namesake())
    }

    /// The policy's rules, with each that grants something to a name split in two: for the VO that the name is bound to,
    /// and for its namesakes.
    pub(super) fn bound_rules(&self) -> Vec<SiteRule> {
        let mut rules = Vec::new();
        for rule in &self.policy.rules {
            let Some(namesakes) = &rule.namesakes else {
                rules.push(rule.clone());
                continue;
            };
            if let Some(vo) = self.vo_meant_by(&rule.rule.vo) {
                let mut own = rule.clone();
                own.rule.vo = own.rule.vo.with_id(vo);
                // A rule that has that VO's id comes first.
                let is_exact = |other: &SiteRule| {
                    let is_it = |name| other.rule.vo.is_exact() && other.rule.vo.matches(name, &vo.0);
                    rule.rule.vo.name().is_some_and(is_it)
                };
                rules.extend((!self.policy.rules.iter().any(is_exact)).then_some(own));
            }
            rules.push(SiteRule::clone(namesakes));
        }
        rules
    }

    /// For a site that has nothing booked yet.
    pub(super) fn bind_rules(&mut self) {
        self.rules = self.bound_rules();
        for vo in self.vos.keys().copied().collect::<Vec<_>>() {
            if let Some(cap) = self.cap_of(vo) {
                self.planner.set_cap(intertie_policy::Cap::Vo(vo), cap);
            }
        }
    }

    /// A new charter or agreement may have given a name its VO. Bookings were made under the old rules, so all is planned anew.
    pub(super) fn review_names(&mut self) {
        let may_change = std::mem::take(&mut self.are_names_stale)
            && self.policy.rules.iter().any(|rule| rule.namesakes.is_some());
        if may_change && self.bound_rules() != self.rules {
            self.put_in_force(self.policy.clone());
        }
    }
}
