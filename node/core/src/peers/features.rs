//! What partners have said of their own features, and of the features of the sites beyond them.

use intertie_protocol::{Feature, Features, Label, Maintenance, Modules, Name, SiteId};

use super::Peers;
use crate::context::Context;
use crate::facts::Fact;
use crate::ids::PathEnds;
use crate::interface::Dropped;
use crate::records::Record;

impl Peers {
    pub(crate) fn restore_features(&mut self, features: Features) {
        self.features.insert(features.card.signer(), features);
    }

    pub(crate) fn on_features(
        &mut self,
        cx: &mut Context,
        from: SiteId,
        features: Features,
    ) -> Result<(), Dropped> {
        let order = |told: &Features| (told.card.key_serial(), told.card.issued, told.revision);
        let earlier = self.features.get(&from);
        // After a join that was refused, its sender is still a stranger.
        if self.get(from).is_none() || earlier.is_some_and(|earlier| order(earlier) >= order(&features)) {
            return Ok(());
        }
        features.check()?;
        self.keys.verify(&features.card, from)?;
        let lists = |told: &Features| {
            let Features { card, beyond, outbound, modules, maintenance, revision: _ } = told.clone();
            (card.features.clone(), card.disk_limit, beyond, outbound, modules, maintenance)
        };
        if earlier.map(lists) != Some(lists(&features)) {
            cx.write(Record::Features(features.clone()));
            cx.note(Fact::FeaturesChanged);
        }
        self.features.insert(from, features);
        Ok(())
    }

    /// What a partner has said of a host, which may be that partner itself.
    pub(crate) fn features_of(&self, (partner, host): PathEnds) -> &[Name] {
        self.features.get(&partner).map_or(&[], |told| told.of(host))
    }

    pub(crate) fn has_feature(&self, ends: PathEnds, feature: Feature) -> bool {
        self.features_of(ends).iter().any(|name| name.as_str() == feature.name())
    }

    /// The modules of a partner's own pools. Those of a host beyond a partner are not known.
    pub(crate) fn modules_of(&self, host: SiteId) -> &[Modules] {
        self.features.get(&host).map_or(&[], |told| &told.modules)
    }

    /// The maintenance that a partner has announced, which may be over by now.
    pub(crate) fn maintenance_of(&self, partner: SiteId) -> &[Maintenance] {
        self.features.get(&partner).map_or(&[], |told| &told.maintenance)
    }

    /// Whether the partner's rule with this label lets jobs connect to other machines.
    pub(crate) fn allows_outbound(&self, partner: SiteId, rule: &Label) -> bool {
        self.features.get(&partner).is_some_and(|told| told.outbound.contains(rule))
    }

    /// The most disk that one job may book at the host. A host beyond a partner tells its limit only when it is asked, so no
    /// limit is assumed for it.
    pub(crate) fn disk_limit_of(&self, host: SiteId) -> u64 {
        self.features.get(&host).map_or(u64::MAX, |told| told.card.disk_limit)
    }
}
