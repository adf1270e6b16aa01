//! Keeping the papers between two sites the same at both.

use intertie_policy::{Bug, is_planted};
use intertie_protocol::{
    About, Agreement, Certificate, Hash, Message, Paper, Refusal, RuleName, Signed, SiteId, Time,
};

use super::log::AgreementLog;
use super::{Agreements, MOST_AGREEMENTS, MOST_PAPERS};
use crate::context::Context;
use crate::facts::Fact;
use crate::interface::{Dropped, Output, authorise};
use crate::peers::Peers;
use crate::records::Record;

impl Agreements {
    pub(crate) fn restore_paper(&mut self, paper: Paper) {
        self.logs.entry(paper.other(self.me)).or_default().add(paper.clone());
        if let Paper::Agreement(agreement) = paper {
            self.signed.insert(agreement.id(), agreement);
        }
    }

    /// Every paper, and the certificates that are needed to check them.
    pub(crate) fn all_papers(&self, peers: &Peers) -> (Vec<Signed<Certificate>>, Vec<Paper>) {
        let sites = [&self.me].into_iter().chain(self.logs.keys());
        let certificates = sites.flat_map(|site| peers.keys().certificates(*site)).cloned().collect();
        (certificates, self.logs.values().flat_map(AgreementLog::papers).collect())
    }

    pub(crate) fn check_room_for_paper(&self, site: SiteId) -> Result<(), Refusal> {
        // This leaves room for what the other site has signed meanwhile.
        if self.logs.get(&site).is_none_or(|log| log.len() < MOST_PAPERS - 96) {
            return Ok(());
        }
        Err(Refusal::never(
            RuleName::SitePapers,
            "two sites keep at most 4000 offers, answers and statements",
        ))
    }

    fn is_news(&self, paper: &Paper) -> bool {
        self.logs.get(&paper.other(self.me)).unwrap_or(&AgreementLog::default()).is_news(paper)
    }

    /// Stores a paper that this site has just signed, and sends it to the other site. If the paper only repeats an earlier
    /// paper, it is neither stored nor sent, and the result is false.
    pub(crate) fn file(&mut self, cx: &mut Context, paper: Paper) -> bool {
        let is_news = self.is_news(&paper);
        if is_news {
            cx.send(paper.other(self.me), Message::Paper(paper.clone()));
            self.store(cx, paper);
        }
        is_news
    }

    /// Stores a checked paper that has come from elsewhere, if it is news.
    pub(crate) fn keep(&mut self, cx: &mut Context, paper: Paper) {
        if !self.is_news(&paper) {
            return;
        }
        self.store(cx, paper.clone());
        let Paper::Agreement(agreement) = paper else { return };
        self.finish_join(cx, &agreement);
        let (site, series) = (agreement.offer.other(self.me), agreement.offer.series);
        if agreement.offer.signer() == self.me
            && self.versions(site, series).decline_of(agreement.id()).is_some()
        {
            let reason = "it was accepted after it had been withdrawn or rejected";
            if self.terminate(cx, site, series, false, reason.into()) {
                cx.emit(Output::EndedByRule(site, reason.into()));
            }
        }
    }

    fn store(&mut self, cx: &mut Context, paper: Paper) {
        let site = paper.other(self.me);
        cx.note(Fact::PaperFiled(site));
        if matches!(paper, Paper::Agreement(_) | Paper::Termination(_)) {
            cx.note(Fact::AgreementChanged(site));
        }
        cx.write(Record::Paper(paper.clone()));
        self.restore_paper(paper);
    }

    pub(crate) fn on_paper(
        &mut self,
        cx: &mut Context,
        peers: &mut Peers,
        from: SiteId,
        paper: Paper,
    ) -> Result<(), Dropped> {
        authorise(
            [(from, self.me), (self.me, from)].contains(&paper.parties()),
            "a paper between other sites",
        )?;
        if let Some(log) = self.logs.get(&from) {
            if !log.is_news(&paper) {
                return Ok(());
            }
            let can_wait = matches!(paper, Paper::Offer(_));
            authorise(!can_wait || log.len() < MOST_PAPERS, "more papers than this site keeps")?;
        }
        if peers.get(from).is_some() {
            paper.verify(peers.keys())?;
        } else {
            authorise(matches!(paper, Paper::Offer(_) | Paper::Agreement(_)), "a paper about nothing")?;
            let member = peers
                .first_impression(cx, from)
                .ok_or(Dropped::Unauthorised("no member of the federation"))?;
            let (peer, keys) = peers.vet(from, member.about)?;
            paper.verify(&keys)?;
            peers.remember(cx, peer);
        }
        self.keep(cx, paper);
        Ok(())
    }

    /// Returns the agreements and the digest of papers for a [`Message::Standing`]. Returns `None` if no paper has been
    /// exchanged with the site, which then gets no such message.
    pub(crate) fn standing_with(&self, site: SiteId, now: Time) -> Option<(Vec<Agreement>, Hash)> {
        let log = self.logs.get(&site)?;
        let in_force = log.all().filter_map(|(_, versions)| versions.in_force(now));
        let mut agreements: Vec<_> = in_force.take(MOST_AGREEMENTS).cloned().collect();
        // If the other site has lost its store, even an agreement that is over shows it whom it has dealt with.
        if agreements.is_empty() {
            agreements.extend(self.last_with(site).next().cloned());
        }
        Some((agreements, log.digest()))
    }

    /// Sends this site's open offers and pleas, since a site that holds no paper yet does not ask for any.
    pub(crate) fn send_open_offers(&self, cx: &mut Context, site: SiteId) {
        self.send_pleas(cx, site);
        let now = cx.now;
        let open = self.versions_with(site).filter_map(|(_, versions)| versions.open_offer(now));
        for offer in open.filter(|offer| offer.partner == site) {
            cx.send(site, Message::Paper(Paper::Offer(offer.clone())));
        }
    }

    /// Takes in what a site says of itself and of its agreements. A stranger is heard if it brings an agreement that this
    /// site has signed, which is the answer to a join.
    pub(crate) fn on_standing(
        &mut self,
        cx: &mut Context,
        peers: &mut Peers,
        from: SiteId,
        about: About,
        mut agreements: Vec<Agreement>,
        papers: Hash,
    ) -> Result<(), Dropped> {
        if agreements.len() > MOST_AGREEMENTS {
            return Err(Dropped::Oversized("too many agreements"));
        }
        agreements.retain(|agreement| !self.signed.contains_key(&agreement.id()));
        let known = peers.get(from);
        if known.is_none() && agreements.is_empty() && !self.is_partner(from) {
            return authorise(peers.is_member(from), "no agreement with that site");
        }
        if known.is_none_or(|known| known.about != about) || !agreements.is_empty() {
            let (peer, keys) = peers.vet(from, about)?;
            for agreement in &agreements {
                authorise(agreement.offer.is_between(self.me, from), "an agreement between other sites")?;
                agreement.verify(&keys)?;
            }
            peers.remember(cx, peer);
            for agreement in agreements {
                self.keep(cx, Paper::Agreement(agreement));
            }
        }
        if let Some(log) = self.logs.get(&from).filter(|log| log.digest() != papers)
            && !is_planted(Bug::PapersNotRepeated)
        {
            for paper in log.papers() {
                cx.send(from, Message::Paper(paper));
            }
        }
        Ok(())
    }
}
