//! Which features each host has, and so where a job that needs some can run.

use intertie_protocol::{Card, Feature, Features, Message, Name, Pool, Reach, Refusal, Shape, SiteId};

use super::room::check_disk_limit;
use super::{Dropped, Record, Request, Site};

impl Site {
    /// The card that all members pass around lists no features, since one site that could not read it would drop every
    /// message that holds it. Only partners place jobs here, so they alone get the card with its list.
    pub(super) fn send_features(&mut self, to: SiteId) {
        let features = Feature::names(self.policy.features.iter().copied());
        let card = self.identity.key.sign(Card {
            features,
            disk_limit: self.policy.disk_limit,
            ..Card::clone(&self.card)
        });
        let passed_on = |reach: &Reach| {
            let (next, host) = (reach.via.first()?.0, reach.host()?);
            let known = self.features_of(next, host).iter().filter_map(|name| Feature::named(name.as_str()));
            Some((host, Feature::names(known)))
        };
        let beyond = self.reaches.told.get(&to).into_iter().flatten().filter_map(passed_on).collect();
        self.send(to, Message::Features(Features { card, revision: self.reaches.revision, beyond }));
    }

    pub(super) fn on_features(&mut self, from: SiteId, features: Features) -> Result<(), Dropped> {
        let order = |told: &Features| (told.card.key_serial(), told.card.issued, told.revision);
        let earlier = self.peers.features.get(&from);
        // After a join that was refused, its sender is still a stranger.
        if self.peers.get(from).is_none() || earlier.is_some_and(|earlier| order(earlier) >= order(&features))
        {
            return Ok(());
        }
        features.check()?;
        self.peers.keys.verify(&features.card, from)?;
        let lists = |told: &Features| (told.card.features.clone(), told.card.disk_limit, told.beyond.clone());
        let has_changed = earlier.map(lists) != Some(lists(&features));
        self.peers.features.insert(from, features.clone());
        if has_changed {
            self.effects.records.push(Record::Features(features));
            self.reroute_waiting_jobs(None);
            self.reaches.revision += 1;
            let told: Vec<_> = self.reaches.told.keys().copied().collect();
            for partner in told {
                self.send_features(partner);
            }
        }
        Ok(())
    }

    /// What `partner` has said of `host`, which may be that partner itself.
    fn features_of(&self, partner: SiteId, host: SiteId) -> &[Name] {
        self.peers.features.get(&partner).map_or(&[], |told| told.of(host))
    }

    pub(super) fn has_feature(&self, partner: SiteId, feature: Feature) -> bool {
        self.features_of(partner, partner).iter().any(|name| name.as_str() == feature.name())
    }

    /// Whether `host`, which is this site or is reached through `partner`, has all that the request needs.
    pub(super) fn check_features(
        &self,
        request: &Request,
        (partner, host): (SiteId, SiteId),
        pool: &Pool,
        shape: Shape,
    ) -> Result<(), Refusal> {
        let has = |feature: &Feature| match host == self.me {
            true => self.policy.features.contains(feature),
            false => self.features_of(partner, host).iter().any(|name| name.as_str() == feature.name()),
        };
        // A sandbox would keep the job from its other nodes, so it has none there.
        let spans_a_cluster = shape.nodes > 1 && pool.queue.is_some();
        let is_lacking =
            |feature: &&Feature| !has(feature) || spans_a_cluster && **feature == Feature::SamePath;
        let books_disk = request.disk.map(|_| &Feature::Disk);
        let names_gpus = request.gpu_kind(pool, shape).map(|_| &Feature::GpuKind);
        let Some(feature) = request.features.iter().chain(books_disk).chain(names_gpus).find(is_lacking)
        else {
            // A host beyond a partner tells its limit only when it is asked.
            let told = self.peers.features.get(&host).map_or(u64::MAX, |told| told.card.disk_limit);
            return check_disk_limit(
                request.disk,
                if host == self.me { self.policy.disk_limit } else { told },
            );
        };
        let reason = if *feature == Feature::SamePath {
            "the job spells out its folder's path, which needs the feature `same-path`: a sandbox, which it would \
             not have there; use relative paths or $SLURM_SUBMIT_DIR"
                .into()
        } else {
            let way = if partner == host { "" } else { " or a site on the way" };
            format!(
                "the job needs the feature `{}`, which {}{way} lacks; Intertie has it from version {} on",
                feature.name(),
                self.name_of(host),
                feature.since()
            )
        };
        Err(Refusal::never("site.feature", reason))
    }
}
