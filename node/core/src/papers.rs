//! Keeping the papers between two sites the same at both.

use intertie_policy::Cap;
use intertie_protocol::{About, Agreement, Hash, Message, Offer, Paper, Proposal, Signed, SiteId};

use super::interface::authorise;
use super::peers::MOST_AGREEMENTS;
use super::{Dropped, Output, Record, Site};

/// Between two sites. An agreement can always be accepted or ended.
pub(super) const MOST_PAPERS: usize = 4096;

impl Site {
    /// The version of an agreement that a proposal names.
    pub(super) fn offer_of(&self, proposal: &Proposal) -> Option<&Signed<Offer>> {
        Some(&self.peers.agreements.get(&proposal.agreement?)?.offer)
    }

    pub(super) fn cap_under(&self, offer: &Signed<Offer>) -> Cap {
        Cap::Agreement(offer.other(self.me), offer.series)
    }

    pub(super) fn restore_paper(&mut self, paper: Paper) {
        let site = paper.other(self.me);
        self.peers.dossiers.entry(site).or_default().add(paper.clone());
        if let Paper::Agreement(agreement) = paper {
            self.peers.agreements.insert(agreement.id(), agreement);
            self.set_caps(site);
        }
    }

    pub(super) fn set_caps(&mut self, site: SiteId) {
        for Agreement { offer, .. } in self.peers.agreements_with(site).cloned().collect::<Vec<_>>() {
            self.planner.set_cap(self.cap_under(&offer), offer.lent_by(self.me).at_once);
        }
    }

    /// Stores a paper that this site has just signed, and sends it. One that repeats an earlier one is neither stored nor
    /// sent, and the answer is then false.
    pub(super) fn file(&mut self, paper: Paper) -> bool {
        let is_news = self.is_new_paper(&paper);
        if is_news {
            self.send(paper.other(self.me), Message::Paper(paper.clone()));
            self.store_paper(paper);
        }
        is_news
    }

    fn is_new_paper(&self, paper: &Paper) -> bool {
        self.peers.dossiers.get(&paper.other(self.me)).unwrap_or(&Default::default()).is_news(paper)
    }

    /// Stores a checked paper if it is news.
    pub(super) fn keep(&mut self, paper: Paper) {
        if self.is_new_paper(&paper) {
            self.store_paper(paper);
        }
    }

    /// Stores a paper that is news, and draws the consequences.
    fn store_paper(&mut self, paper: Paper) {
        let site = paper.other(self.me);
        self.effects.records.push(Record::Paper(paper.clone()));
        self.restore_paper(paper.clone());
        self.standing.due.insert(site);
        self.directory.stale = true;
        if let Paper::Agreement(agreement) = &paper {
            self.finish_join(agreement);
            self.are_names_stale = true;
            let series = &self.peers.dossiers[&site].series[&agreement.offer.series];
            if agreement.offer.signer() == self.me && series.decline_of(agreement.id()).is_some() {
                let reason = "it was accepted after it had been withdrawn or rejected";
                if self.terminate(site, agreement.offer.series, false, reason.into()) {
                    self.emit(Output::EndedByRule(site, reason.into()));
                }
            }
        }
        if matches!(paper, Paper::Agreement(_) | Paper::Termination(_)) {
            self.review_card();
            self.send_standing(site);
            self.send_keys(site, self.me);
            self.timers.no_later_than(super::Timer::Recall(site), self.now);
            self.send_charters(site);
            self.send_directory(site);
            self.advertise_afresh(site);
            self.reaches.stale = true;
            self.reroute_waiting_jobs(None);
        }
    }

    pub(super) fn on_paper(&mut self, from: SiteId, paper: Paper) -> Result<(), Dropped> {
        let parties = paper.parties();
        authorise([(from, self.me), (self.me, from)].contains(&parties), "a paper between other sites")?;
        if let Some(dossier) = self.peers.dossiers.get(&from) {
            if !dossier.is_news(&paper) {
                return Ok(());
            }
            let can_wait = matches!(paper, Paper::Offer(_));
            authorise(!can_wait || dossier.len() < MOST_PAPERS, "more papers than this site keeps")?;
        }
        if self.peers.get(from).is_some() {
            paper.verify(&self.peers.keys)?;
        } else {
            authorise(matches!(paper, Paper::Offer(_) | Paper::Agreement(_)), "a paper about nothing")?;
            let about =
                self.first_impression(from).ok_or(Dropped::Unauthorised("no member of the federation"))?;
            let (peer, keys) = self.peers.vet(from, about, self.me)?;
            paper.verify(&keys)?;
            self.remember(peer);
        }
        self.keep(paper);
        Ok(())
    }

    pub(super) fn send_standing(&mut self, site: SiteId) {
        let Some(dossier) = self.peers.dossiers.get(&site) else { return };
        let in_force = dossier.series.values().filter_map(|series| series.in_force(self.now));
        let (mut agreements, papers): (Vec<_>, _) =
            (in_force.take(MOST_AGREEMENTS).cloned().collect(), dossier.digest());
        // One that is over still shows a site that has lost its store whom it has dealt with.
        if agreements.is_empty() {
            agreements.extend(self.peers.agreements_with(site).next().cloned());
        }
        let about = self.about(site);
        self.send(site, Message::Standing { about, agreements, papers });
        self.send_features(site);
    }

    /// A site that holds no paper yet does not ask for any.
    pub(super) fn send_open_offers(&mut self, site: SiteId) {
        let open = self.peers.series_with(site).filter_map(|series| series.open_offer(self.now));
        for offer in open.filter(|offer| offer.partner == site).cloned().collect::<Vec<_>>() {
            self.send(site, Message::Paper(Paper::Offer(offer)));
        }
    }

    /// A stranger is heard if it brings an agreement that this site signed: the answer to a join.
    pub(super) fn on_standing(
        &mut self,
        from: SiteId,
        about: About,
        mut agreements: Vec<Agreement>,
        papers: Hash,
    ) -> Result<(), Dropped> {
        if agreements.len() > MOST_AGREEMENTS {
            return Err(Dropped::Oversized("too many agreements"));
        }
        agreements.retain(|agreement| !self.peers.agreements.contains_key(&agreement.id()));
        let known = self.peers.get(from);
        if known.is_none() && agreements.is_empty() {
            return authorise(self.is_member(from), "no agreement with that site");
        }
        if known.is_none_or(|known| known.about != about) || !agreements.is_empty() {
            let (peer, keys) = self.peers.vet(from, about, self.me)?;
            for agreement in &agreements {
                authorise(agreement.offer.is_between(self.me, from), "an agreement between other sites")?;
                agreement.verify(&keys)?;
            }
            self.remember(peer);
            agreements.into_iter().for_each(|agreement| self.keep(Paper::Agreement(agreement)));
        }
        let differing = self.peers.dossiers.get(&from).filter(|dossier| dossier.digest() != papers);
        for paper in differing.map(|dossier| dossier.papers()).unwrap_or_default() {
            self.send(from, Message::Paper(paper));
        }
        Ok(())
    }
}
