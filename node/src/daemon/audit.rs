//! `audit.jsonl`: who has changed which policy, agreement, VO or token. A line is synced before its change is
//! acknowledged.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Mutex;

use intertie_core::{Effects, Output, Record, Site};
use intertie_host::clock::now;
use intertie_protocol::{Change, Paper, Person, Quota, SiteId, Span, Tally};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Daemon;

/// Of a line's subject and of its detail, in bytes.
const LONGEST_FIELD: usize = 16 << 10;
/// What is read for the newest lines, in bytes.
const TAIL: u64 = 256 << 10;
/// A paper that comes later than this, as after an outage or a restore, has its own date in its line.
const LATE: Span = Span::minutes(5);

/// One line. Fields may be added, never changed.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Deed {
    pub(crate) time: String,
    /// A user, `USER@SITE`, or a site's name.
    pub(crate) who: String,
    /// `socket`, `token ID`, `issuer's token`, `dashboard`, `signal`, `start`, `standing rule` or `partner`.
    pub(crate) via: String,
    pub(crate) action: String,
    pub(crate) subject: String,
    pub(crate) detail: String,
}

#[derive(Clone)]
pub(crate) struct Actor {
    pub(crate) who: String,
    pub(crate) via: String,
}

impl Actor {
    pub(crate) fn new(who: impl Into<String>, via: &str) -> Self {
        Self { who: who.into(), via: via.into() }
    }

    pub(crate) fn did(self, action: &str, subject: impl Into<String>, detail: impl Into<String>) -> Deed {
        let [subject, detail] = [subject.into(), detail.into()].map(|mut text: String| {
            text.truncate(text.floor_char_boundary(LONGEST_FIELD));
            text
        });
        Deed { time: now().to_string(), who: self.who, via: self.via, action: action.into(), subject, detail }
    }
}

pub(crate) struct Audit {
    path: PathBuf,
    unwritten: Mutex<Vec<Deed>>,
}

impl Audit {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, unwritten: Mutex::default() }
    }

    pub(crate) fn note(&self, deed: Deed) {
        self.unwritten.lock().expect("a panic ends the process").push(deed);
    }

    /// What other sites and standing rules have done.
    pub(super) fn note_effects(&self, site: &Site, effects: &Effects) {
        let rule = || Actor::new(site.name_of(site.id()), "standing rule");
        let by_records = effects.records.iter().filter_map(|record| match record {
            Record::Paper(paper) => of_partner(site, paper),
            Record::ByRule(id) => {
                let (_, offer) = site.find_offer(*id).ok()?;
                let action =
                    if offer.signer() == site.id() { "agreement.propose" } else { "agreement.accept" };
                Some(rule().did(action, site.name_of(offer.other(site.id())), id.short()))
            }
            _ => None,
        });
        let by_managers = effects.outputs.iter().filter_map(|output| match output {
            Output::Petitioned { from, user, edits } => Some(edits.iter().map(move |edit| {
                let manager = Actor::new(format!("{user}@{}", site.name_of(*from)), "partner");
                manager.did("vo.change", &edit.group, change_in_words(site, &edit.change))
            })),
            _ => None,
        });
        let by_outputs = effects.outputs.iter().filter_map(|output| match output {
            Output::DeclinedByRule(partner, offer, reason) => {
                let detail = format!("{}: {reason}", offer.short());
                Some(rule().did("agreement.reject", site.name_of(*partner), detail))
            }
            Output::EndedByRule(partner, reason) => {
                Some(rule().did("agreement.end", site.name_of(*partner), reason))
            }
            _ => None,
        });
        by_records.chain(by_managers.flatten()).chain(by_outputs).for_each(|deed| self.note(deed));
    }

    /// A site does not stop for want of its audit log. The lines then go to its log.
    pub(super) fn write(&self) {
        let mut deeds = self.unwritten.lock().expect("a panic ends the process");
        let lines: String = deeds.drain(..).map(|deed| format!("{}\n", serde_json::json!(deed))).collect();
        if let Some(Err(error)) = (!lines.is_empty()).then(|| self.append(&lines)) {
            tracing::error!(lines, "cannot write {}: {error}", self.path.display());
        }
    }

    /// It is opened each time, so that it can be rotated by renaming.
    fn append(&self, lines: &str) -> io::Result<()> {
        let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(&self.path)?;
        let (length, mut last) = (file.metadata()?.len(), [b'\n']);
        match length.checked_sub(1) {
            Some(end) => file.read_exact_at(&mut last, end)?,
            None => self.path.parent().map_or(Ok(()), intertie_host::files::sync)?,
        }
        // A crash may have cut the last line short.
        file.write_all([if last == [b'\n'] { "" } else { "\n" }, lines].concat().as_bytes())?;
        file.sync_data()
    }

    /// So many lines from an offset on, less those that cannot be read; and the offset of the next, if there is one.
    pub(crate) fn read(&self, mut offset: u64, most: usize) -> io::Result<(Vec<Deed>, Option<u64>)> {
        let (mut deeds, length) = (Vec::new(), self.length());
        if offset < length {
            let mut file = File::open(&self.path)?;
            file.seek(SeekFrom::Start(offset))?;
            for line in BufReader::new(file.take(length - offset)).split(b'\n').take(most) {
                let line = line?;
                offset += line.len() as u64 + 1;
                deeds.extend(serde_json::from_slice(&line).ok());
            }
        }
        Ok((deeds, Some(offset).filter(|offset| *offset < length)))
    }

    /// Oldest first.
    pub(crate) fn newest(&self) -> io::Result<Vec<Deed>> {
        self.read(self.length().saturating_sub(TAIL), usize::MAX).map(|(deeds, _)| deeds)
    }

    fn length(&self) -> u64 {
        self.path.metadata().map_or(0, |file| file.len())
    }
}

impl Daemon {
    /// For a change outside the state machine. Returns once the line is durable.
    pub(crate) async fn record(&self, deed: Deed) {
        self.audit.note(deed);
        self.engine.query(|_| ()).await
    }
}

/// `None` if the paper's last signature is this site's own.
fn of_partner(site: &Site, paper: &Paper) -> Option<Deed> {
    let (signer, issued, action, mut detail) = match paper {
        Paper::Offer(offer) => (offer.signer(), offer.issued, "agreement.propose", offer.id().short()),
        // Whoever takes up an invitation makes the offer, and the inviter's daemon accepts it.
        Paper::Agreement(both) if both.offer.invitation.is_some() => {
            (both.offer.signer(), both.offer.issued, "agreement.join", both.id().short())
        }
        Paper::Agreement(both) => {
            (both.acceptance.signer(), both.acceptance.issued, "agreement.accept", both.id().short())
        }
        Paper::Decline(no) => (
            no.signer(),
            no.issued,
            "agreement.reject",
            format!("{}: {}", no.offer.short(), no.refusal.reason),
        ),
        Paper::Termination(end) => (end.signer(), end.issued, "agreement.end", end.reason.clone()),
        Paper::Settlement(both) => {
            (both.statement.signer(), both.statement.issued, "ledger.statement", both.statement.id().short())
        }
    };
    if issued + LATE < now() {
        detail = format!("signed {issued:.0}: {detail}");
    }
    let name = site.name_of(signer);
    (signer != site.id()).then(|| Actor::new(&name, "partner").did(action, &name, detail))
}

pub(crate) fn change_in_words(site: &Site, change: &Change) -> String {
    let named = |person: &Person| format!("{}@{}", person.user, site.name_of(person.site));
    match change {
        Change::AddGroup => "add the group".into(),
        Change::RemoveGroup => "remove the group".into(),
        Change::AddMember(person) => format!("add the member {}", named(person)),
        Change::RemoveMember(person) => format!("remove the member {}", named(person)),
        Change::AddManager(person) => format!("add the manager {}", named(person)),
        Change::RemoveManager(person) => format!("remove the manager {}", named(person)),
        Change::AddSite(id) => format!("add the site {}", site.name_of(*id)),
        Change::RemoveSite(id) => format!("remove the site {}", site.name_of(*id)),
        Change::SetQuota(quota) => {
            let Quota { mode, limit, borrow, lend, .. } = **quota;
            let bounds =
                [("borrow", borrow), ("lend", lend)].into_iter().filter(|one| one.1 != Tally::UNLIMITED);
            let bounds: String = bounds.map(|(word, bound)| format!("; {word} {bound:#}")).collect();
            format!("set the quota to {limit:#}; {}{bounds}; period {}", mode.name(), quota.period_in_words())
        }
        Change::SetShare(share) => format!("set the share to {share}"),
        Change::Split(weights) if weights.is_empty() => "split evenly".into(),
        Change::Split(weights) => {
            let weight = |(id, weight): &(SiteId, u32)| format!(" {}={weight}", site.name_of(*id));
            format!("split as{}", weights.iter().map(weight).collect::<String>())
        }
        Change::Rebalance => "rebalance".into(),
        Change::SetFloor(floor) if *floor == Tally::ZERO => "remove the floor".into(),
        Change::SetFloor(floor) => {
            format!("set the floor to {:#}", floor.without_zeros())
        }
        Change::HandOver(id) => format!("hand the VO over to {}", site.name_of(*id)),
        Change::NameHeir(id, after) => format!("name {} the heir, after {after}", site.name_of(*id)),
        Change::DismissHeir => "remove the heir".into(),
        Change::Forget(id) => format!("remove the site {} as gone", site.name_of(*id)),
        Change::Recover => "take the VO over as its heir".into(),
        Change::SetLease(lease) => format!("set the lease to {lease}"),
        Change::Dissolve => "dissolve the VO".into(),
    }
}
