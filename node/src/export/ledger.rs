//! A whole ledger as one file: a JSON array of a head, the papers, the contracts and a seal. It is written and
//! checked an item at a time, so its size does not matter.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use intertie_api_types::ledger::BalanceView;
use intertie_core::Archived;
use intertie_protocol::{
    Certificate, Evidence, Hash, Keyring, Paper, Seal, Settlement, Signed, SiteId, Time, Totals, codec,
};
use serde::de::{Deserializer, Error, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Export, LARGEST, from_hex, to_hex};

const FORMAT: &str = "intertie-ledger/1";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "snake_case")]
enum Item {
    Ledger { format: String, site: String },
    Certificate(String),
    Paper(String),
    Archived(Archived),
    Contract(Box<Export>),
    Seal(String),
}

/// Each method gives the next piece of the file.
#[derive(Default)]
pub(crate) struct Writer(Sha256);

impl Writer {
    fn item(&mut self, item: &Item) -> String {
        let text = serde_json::to_string(item).expect("it holds only text and numbers");
        self.0.update(&text);
        text + if matches!(item, Item::Seal(_)) { "\n]\n" } else { ",\n" }
    }

    pub(crate) fn head(
        &mut self,
        site: SiteId,
        certificates: &[Signed<Certificate>],
        papers: &[Paper],
        archived: &[Archived],
    ) -> String {
        let head = Item::Ledger { format: FORMAT.into(), site: site.to_string() };
        let certificates = certificates.iter().map(|certificate| Item::Certificate(to_hex(certificate)));
        let papers = papers.iter().map(|paper| Item::Paper(hex::encode(codec::encode(paper))));
        [head]
            .into_iter()
            .chain(certificates)
            .chain(papers)
            .chain(archived.iter().copied().map(Item::Archived))
            .fold("[\n".into(), |text, item| text + &self.item(&item))
    }

    pub(crate) fn contract(&mut self, evidence: &Evidence) -> Result<String> {
        Ok(self.item(&Item::Contract(Box::new(Export::of(evidence)?))))
    }

    /// What the seal names.
    pub(crate) fn content(&self) -> Hash {
        Hash(self.0.clone().finalize().into())
    }

    pub(crate) fn seal(mut self, seal: &Signed<Seal>) -> String {
        self.item(&Item::Seal(to_hex(seal)))
    }
}

/// What a sound ledger says.
#[derive(Serialize)]
pub(crate) struct Findings {
    pub(crate) site: String,
    pub(crate) site_id: String,
    pub(crate) sealed: String,
    pub(crate) papers: usize,
    pub(crate) contracts: u64,
    /// That the balances count on the site's word, and that are in other files.
    pub(crate) archived: u64,
    pub(crate) balances: Vec<BalanceView>,
}

#[derive(Default)]
struct Books {
    lent: Totals,
    borrowed: Totals,
    settlements: Vec<Settlement>,
}

#[derive(Default)]
struct Audit {
    copy: Writer,
    site: Option<SiteId>,
    keys: Keyring,
    papers: BTreeSet<Hash>,
    archived: u64,
    contracts: u64,
    /// Contracts come in this order, so none can come twice.
    last: Option<(Time, Hash)>,
    books: BTreeMap<SiteId, Books>,
    sealed: Option<Time>,
}

impl Audit {
    fn read(&mut self, item: &Item, each: Each) -> Result<()> {
        ensure!(self.sealed.is_none(), "it comes after the seal");
        match (item, self.site) {
            (Item::Ledger { format, site }, None) => {
                ensure!(format == FORMAT, "its format is {format:?}, and this Intertie reads {FORMAT}");
                self.site = Some(site.parse()?);
            }
            (Item::Ledger { .. }, Some(_)) | (_, None) => bail!("a ledger has one head, which comes first"),
            (Item::Certificate(text), _) => self.keys.add(&from_hex(text)?)?,
            (Item::Paper(text), Some(site)) => self.paper(site, codec::decode(&hex::decode(text)?)?)?,
            (Item::Archived(archived), Some(site)) => {
                self.archived = self
                    .archived
                    .saturating_add(archived.lent.contracts)
                    .saturating_add(archived.borrowed.contracts);
                if archived.partner != site {
                    let books = self.books.entry(archived.partner).or_default();
                    (books.lent, books.borrowed) =
                        (books.lent.plus(archived.lent), books.borrowed.plus(archived.borrowed));
                }
            }
            (Item::Contract(export), Some(site)) => each(self.contract(site, export)?)?,
            (Item::Seal(text), Some(site)) => {
                let seal: Signed<Seal> = from_hex(text)?;
                self.keys.verify(&seal, site)?;
                ensure!(
                    seal.content == self.copy.content(),
                    "something was added, removed or changed before the seal"
                );
                self.sealed = Some(seal.issued);
            }
        }
        self.copy.item(item);
        Ok(())
    }

    fn paper(&mut self, site: SiteId, paper: Paper) -> Result<()> {
        paper.verify(&self.keys)?;
        ensure!(<[_; 2]>::from(paper.parties()).contains(&site), "the paper is between other sites");
        ensure!(self.papers.insert(paper.id()), "the paper comes twice");
        let partner = paper.other(site);
        if let Paper::Settlement(settlement) = paper {
            self.books.entry(partner).or_default().settlements.push(settlement);
        }
        Ok(())
    }

    fn contract(&mut self, site: SiteId, export: &Export) -> Result<Evidence> {
        let evidence = export.evidence()?;
        ensure!(*export == Export::of(&evidence)?, "its summary differs from what the signed documents say");
        let contract = &evidence.contract;
        let (consumer, provider, place) =
            (contract.consumer(), contract.provider(), (contract.grant.issued, contract.id()));
        ensure!([consumer, provider].contains(&site), "the contract is between other sites");
        ensure!(self.last.replace(place) < Some(place), "the contract comes twice, or out of order");
        self.contracts += 1;
        if consumer != provider && contract.received.is_some() {
            let books = self.books.entry(if provider == site { consumer } else { provider }).or_default();
            let totals = if provider == site { &mut books.lent } else { &mut books.borrowed };
            *totals = totals.plus(Totals::of(contract));
        }
        Ok(evidence)
    }

    fn conclude(self) -> Result<Findings> {
        let (site, sealed) = self.site.zip(self.sealed).context("it has no seal, so it was cut short")?;
        let name_of = |site: SiteId| self.keys.name(site).map_or_else(|| site.short(), ToString::to_string);
        let mut balances = Vec::new();
        for (partner, Books { lent, borrowed, settlements }) in &self.books {
            // The seal is one site's word. A statement is both sites', and shows what was left out before it.
            for Settlement { statement, .. } in settlements {
                let own = if statement.signer() == site { [lent, borrowed] } else { [borrowed, lent] };
                let covers =
                    |(own, stated): (&Totals, Totals)| *own == stated || own.contracts > stated.contracts;
                let is_whole = own.into_iter().zip([statement.lent, statement.borrowed]).all(covers);
                ensure!(is_whole, "it lacks contracts that the statement {} counts", statement.id().short());
            }
            balances.push(BalanceView::of((name_of(*partner), *partner), (*lent, *borrowed), settlements));
        }
        let (site, site_id, sealed) = (name_of(site), site.to_string(), sealed.to_string());
        Ok(Findings {
            site,
            site_id,
            sealed,
            papers: self.papers.len(),
            contracts: self.contracts,
            archived: self.archived,
            balances,
        })
    }
}

/// Lets each item have so many bytes.
struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(
            left.ok_or_else(|| io::Error::other("an item is larger than 16M, which none of an export is"))?,
        );
        Ok(count)
    }
}

type Each<'a> = &'a mut dyn FnMut(Evidence) -> Result<()>;

struct Items<'a>(&'a Cell<u64>, Each<'a>);

impl<'de> Visitor<'de> for Items<'_> {
    type Value = Audit;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a ledger export")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Audit, A::Error> {
        let mut audit = Audit::default();
        while let Some(item) = items.next_element()? {
            audit
                .read(&item, self.1)
                .map_err(|error| A::Error::custom(format!("{error:#}, in the item that ends")))?;
            self.0.set(LARGEST);
        }
        Ok(audit)
    }
}

pub(crate) fn verify(file: impl Read) -> Result<Findings> {
    read(file, &mut |_| Ok(()))
}

/// The same, with each contract as soon as it has been checked.
pub(crate) fn read(file: impl Read, each: Each) -> Result<Findings> {
    let left = Cell::new(LARGEST);
    let mut reader = serde_json::Deserializer::from_reader(Metered(file, &left));
    let audit = reader.deserialize_seq(Items(&left, each))?;
    reader.end()?;
    audit.conclude()
}
