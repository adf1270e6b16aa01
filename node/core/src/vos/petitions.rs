//! Managers' changes to a VO. One who is at another site than the keeper sends a *petition*.

use std::collections::VecDeque;

use intertie_policy::{amend, check_manager};
use intertie_protocol::{
    Change, Charter, Edit, Feature, Message, Petition, Refusal, RuleName, Signed, SiteId, VoId,
};

use super::{Governing, Vos};
use crate::interface::{Dropped, Output};

/// A user of this site who asks for a change.
#[derive(Clone, Debug)]
pub struct Governor {
    pub user: String,
    /// Whether the user is an admin of this site. The keeper's admins may make any change, since they can read the VO's key
    /// anyway.
    pub is_admin: bool,
}

/// The edits that have made the last editions, each with its edition. They are not stored.
#[derive(Default)]
pub(super) struct Journal(VecDeque<(u64, Vec<Edit>)>);

impl Journal {
    const MOST_EDITIONS: usize = 256;

    fn note(&mut self, edition: u64, edits: Vec<Edit>) {
        self.0.push_back((edition, edits));
        while self.0.len() > Self::MOST_EDITIONS
            || self.0.iter().map(|one| one.1.len()).sum::<usize>() > Edit::MOST
        {
            self.0.pop_front();
        }
    }

    /// Whether nothing that was done after the edition `seen`, up to `present`, is about the same things as these edits.
    fn is_clear(&self, seen: u64, present: u64, edits: &[Edit]) -> bool {
        let since = || self.0.iter().filter(|(edition, _)| *edition > seen);
        present.checked_sub(seen) == Some(since().count() as u64)
            && !since()
                .flat_map(|(_, made)| made)
                .any(|made| edits.iter().any(|edit| edit.clashes_with(made)))
    }
}

impl Vos {
    pub(crate) fn check_governor(
        &self,
        who: &Governor,
        charter: &Signed<Charter>,
        group: &str,
        change: &Change,
    ) -> Result<(), Refusal> {
        let is_heirs = *change == Change::Recover && charter.heir.is_some_and(|heir| heir.site == self.me);
        if who.is_admin && (charter.keeper == self.me || is_heirs) {
            return Ok(());
        }
        self.check_person(charter, (self.me, &who.user), group, change)
    }

    fn check_person(
        &self,
        charter: &Signed<Charter>,
        (site, user): (SiteId, &str),
        group: &str,
        change: &Change,
    ) -> Result<(), Refusal> {
        let spellings = self.spellings(charter.vo(), site, user).into_iter();
        let verdict =
            spellings.map(|person| check_manager(charter, &person, group, change)).reduce(Result::or);
        verdict.unwrap_or_else(|| Err(Refusal::never(RuleName::VoManager, "that is no user's name")))
    }

    /// Changes a VO, and returns `None`, if this site keeps it. Otherwise asks the keeper, and returns the site and the
    /// number that [`Output::Answered`] will carry.
    pub(crate) fn govern(
        &mut self,
        with: &mut Governing,
        who: Governor,
        vo: VoId,
        mut edits: Vec<Edit>,
    ) -> Result<Option<(SiteId, u64)>, Refusal> {
        let charter = self
            .charter(vo)
            .ok_or_else(|| Refusal::never(RuleName::VoUnknown, "this site does not know the VO"))?;
        let (keeper, edition) = (charter.keeper, charter.edition);
        if edits.len() > Edit::MOST || intertie_protocol::codec::encode(&edits).len() > Charter::LARGEST {
            let reason = format!(
                "that takes {} changes, and at most {} in 768K are made at once",
                edits.len(),
                Edit::MOST
            );
            return Err(Refusal::never(RuleName::VoCharter, reason));
        }
        edits.iter().try_for_each(|edit| self.check_governor(&who, charter, &edit.group, &edit.change))?;
        match &edits[..] {
            [] => return Ok(None),
            [Edit { change: Change::Recover, .. }] => return self.take_over(with, vo).map(|()| None),
            _ if keeper == self.me => return self.enact(with, vo, edits).map(|()| None),
            _ => {}
        }
        if !with.cx.is_connected(keeper) {
            let reason = format!("{}, which keeps the VO, cannot be reached", with.peers.name_of(keeper));
            return Err(Refusal::later(RuleName::SiteUnreachable, reason, None));
        }
        let (more, Edit { group, change }) = (edits.split_off(1), edits.remove(0));
        if !more.is_empty() || change.needs_governance() {
            self.check_governance(with.peers, keeper)?;
        }
        let id = with.cx.rng.u64(..);
        let petition = Petition { id, vo, edition, user: who.user, group, change };
        let message =
            if more.is_empty() { Message::Petition(petition) } else { Message::PetitionWith(petition, more) };
        with.cx.send(keeper, message);
        Ok(Some((keeper, id)))
    }

    pub(crate) fn on_petition(
        &mut self,
        with: &mut Governing,
        from: SiteId,
        Petition { id, vo, edition, user, group, change }: Petition,
        more: Vec<Edit>,
    ) -> Result<(), Dropped> {
        let charter = self.charter(vo).filter(|charter| charter.vouchers.contains(&from));
        let charter =
            charter.ok_or(Dropped::Unauthorised("a petition from a site that does not vouch for the VO"))?;
        let edits: Vec<_> = [Edit { group, change }].into_iter().chain(more).collect();
        if edits.len() > Edit::MOST || edits.iter().any(|edit| user.len().max(edit.group.len()) > 255) {
            return Err(Dropped::Oversized("a petition's user, group or list of changes"));
        }
        let result = if charter.keeper == self.me
            && self.all[&vo].journal.is_clear(edition, charter.edition, &edits)
        {
            let is_allowed =
                |edit: &Edit| self.check_person(charter, (from, &user), &edit.group, &edit.change);
            edits.iter().try_for_each(is_allowed).and_then(|()| self.enact(with, vo, edits.clone()))
        } else {
            self.send_charter(with.cx, with.peers, from, vo);
            Err(Refusal::later(
                RuleName::VoEdition,
                "the same part of the VO was changed meanwhile; look at it, and try again",
                None,
            ))
        };
        if result.is_ok() {
            with.cx.emit(Output::Petitioned { from, user, edits });
        }
        with.cx.send(from, Message::Answer { id, refusal: result.err() });
        Ok(())
    }

    /// Checks that a site can read a charter with an heir, floors or monthly budgets.
    pub(super) fn check_governance(&self, peers: &crate::peers::Peers, site: SiteId) -> Result<(), Refusal> {
        if site == self.me || peers.has_feature((site, site), Feature::Governance) {
            return Ok(());
        }
        let reason =
            format!("that needs release {} or later at {}", Feature::Governance.since(), peers.name_of(site));
        Err(Refusal::never(RuleName::SiteFeature, reason))
    }

    /// Makes the edits in one version of the charter, at its keeper.
    pub(super) fn enact(&mut self, with: &mut Governing, vo: VoId, edits: Vec<Edit>) -> Result<(), Refusal> {
        edits.iter().try_for_each(|edit| self.check_change(with, vo, &edit.change))?;
        let before = self.known_charter(vo);
        let amended = amend(&self.opened(before), &edits, with.cx.now)?;
        let forgets_heir =
            |edit: &Edit| before.heir.is_some_and(|heir| edit.change == Change::Forget(heir.site));
        if !edits.iter().any(forgets_heir) {
            self.check_fence(with.peers, vo, with.cx.now)?;
        }
        if amended.needs_governance() {
            amended.vouchers.iter().try_for_each(|site| self.check_governance(with.peers, *site))?;
        }
        self.check_successors(with, before, &amended)?;
        let edition = amended.edition;
        self.issue(with, vo, amended)?;
        let known = self.vo_mut(vo);
        // A site that was leaving when it last reported may have rejoined since. If not, it says so again.
        known.reports.retain(|site, told| {
            !told.is_leaving || !edits.iter().any(|edit| edit.change == Change::AddSite(*site))
        });
        known.journal.note(edition, edits);
        Ok(())
    }

    /// What the charter alone cannot tell of a change.
    fn check_change(&self, with: &Governing, vo: VoId, change: &Change) -> Result<(), Refusal> {
        match change {
            Change::Dissolve | Change::HandOver(_) | Change::NameHeir(..) if vo == self.own => {
                Err(Refusal::never(
                    RuleName::VoOwn,
                    "a site's own VO cannot be dissolved, or be kept by another site",
                ))
            }
            Change::AddSite(site) if *site != self.me && !with.agreements.is_partner(*site) => {
                let keeper = with.peers.name_of(self.me);
                let reason = format!("a vouching site must be a partner of {keeper}, which keeps the VO");
                Err(Refusal::never(RuleName::VoVoucher, reason))
            }
            Change::Forget(site) if with.cx.is_connected(*site) => {
                let reason = format!(
                    "{} is connected, and so is not gone; leave out --gone",
                    with.peers.name_of(*site)
                );
                Err(Refusal::never(RuleName::VoVoucher, reason))
            }
            _ => Ok(()),
        }
    }
}
