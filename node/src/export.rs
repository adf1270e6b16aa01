//! A contract as a self-contained file, and the offline check of such a file.

pub(crate) mod ledger;

use anyhow::{Context, Result, ensure};
use intertie_protocol::{
    Agreement, Contract, Document, Ending, Evidence, Leg, Name, Receipt, Signed, SiteId,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const FORMAT: &str = "intertie-contract/1";
/// Many times the largest set of documents.
pub(crate) const LARGEST: u64 = 16 << 20;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Export {
    format: String,
    summary: Summary,
    certificates: Vec<String>,
    charter: String,
    offer: Option<String>,
    acceptance: Option<String>,
    proposal: String,
    grant: String,
    /// The proposal and the grant of each further contract.
    onward: Vec<[String; 2]>,
    /// The same of each reservation that it lies within.
    wholes: Vec<[String; 2]>,
    permit: Option<String>,
    original: Option<String>,
    receipt: Option<String>,
    received: Option<String>,
}

/// A contract in readable form. It follows from the signed documents alone, so both sites show the same.
/// Its fields are part of the export format.
#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Summary {
    pub(crate) id: String,
    pub(crate) state: String,
    pub(crate) consumer: String,
    pub(crate) consumer_id: String,
    pub(crate) provider: String,
    pub(crate) provider_id: String,
    /// Every site of its chain: the job's home first, the site that runs it last.
    pub(crate) path: Vec<String>,
    pub(crate) agreement: Option<String>,
    pub(crate) vo: String,
    pub(crate) user: String,
    pub(crate) job: String,
    pub(crate) attempt: u32,
    pub(crate) pool: String,
    pub(crate) nodes: u32,
    pub(crate) cpus: u64,
    pub(crate) memory_bytes: u64,
    pub(crate) gpus: u64,
    pub(crate) time_s: u64,
    pub(crate) granted: String,
    pub(crate) start_by: String,
    /// `job` or `reservation`.
    pub(crate) kind: String,
    /// Of an appointment.
    pub(crate) start: Option<String>,
    #[schemars(with = "Option<String>")]
    pub(crate) profile: Option<Name>,
    pub(crate) amends: Option<String>,
    /// The reservations that it lies within, from the innermost to the one that has the nodes from their owner.
    pub(crate) within: Vec<WholeSummary>,
    pub(crate) permit: Option<String>,
    pub(crate) receipt: Option<ReceiptSummary>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ReceiptSummary {
    pub(crate) id: String,
    pub(crate) ending: String,
    pub(crate) exit_code: Option<u8>,
    pub(crate) started: Option<String>,
    pub(crate) ended: String,
    pub(crate) cpu_ms: u64,
    pub(crate) peak_memory_bytes: u64,
    pub(crate) cost: u64,
}

#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct WholeSummary {
    pub(crate) id: String,
    pub(crate) holder: String,
    pub(crate) cpus: u64,
}

/// As a shell would give it.
pub(crate) fn exit_code(ending: Ending) -> Option<u8> {
    match ending {
        Ending::Exited(code) => Some(code),
        Ending::Signalled(signal) => Some(signal.saturating_add(128)),
        _ => None,
    }
}

pub(crate) fn contract_state(contract: &Contract) -> &'static str {
    match contract {
        Contract { received: Some(_), .. } => "settled",
        Contract { receipt: Some(_), .. } => "ended",
        Contract { permit: Some(_), .. } => "permitted",
        _ => "granted",
    }
}

impl Summary {
    pub(crate) fn of(contract: &Contract, vo: String, name_of: impl Fn(SiteId) -> String) -> Self {
        let (proposal, total) = (&contract.proposal, contract.proposal.shape.total());
        let whole = |Leg { proposal, .. }: &Leg| WholeSummary {
            id: proposal.id().to_string(),
            holder: name_of(proposal.path[0]),
            cpus: proposal.shape.total().cpus,
        };

        let receipt = |receipt: &Signed<Receipt>| ReceiptSummary {
            id: receipt.id().to_string(),
            ending: receipt.outcome.ending.name().into(),
            exit_code: exit_code(receipt.outcome.ending),
            started: receipt.outcome.started.map(|time| time.to_string()),
            ended: receipt.outcome.ended.to_string(),
            cpu_ms: receipt.outcome.cpu_time.0,
            peak_memory_bytes: receipt.outcome.peak_memory,
            cost: receipt.cost,
        };
        Self {
            id: contract.id().to_string(),
            state: contract_state(contract).into(),
            consumer: name_of(contract.consumer()),
            consumer_id: contract.consumer().to_string(),
            provider: name_of(contract.provider()),
            provider_id: contract.provider().to_string(),
            path: proposal.route().into_iter().map(&name_of).collect(),
            agreement: proposal.agreement.map(|id| id.to_string()),
            vo,
            user: proposal.user.clone(),
            job: proposal.job.to_string(),
            attempt: proposal.attempt,
            pool: proposal.pool.to_string(),
            nodes: proposal.shape.nodes,
            cpus: total.cpus,
            memory_bytes: total.memory,
            gpus: total.gpus,
            time_s: proposal.duration.0 / 1000,
            granted: contract.grant.issued.to_string(),
            start_by: proposal.start_by.to_string(),
            kind: if proposal.is_reservation() { "reservation" } else { "job" }.into(),
            start: proposal.appointment.as_ref().map(|_| proposal.not_before.to_string()),
            profile: proposal.profile().cloned(),
            amends: proposal.amends().map(|amendment| amendment.last.to_string()),
            within: contract.wholes.iter().map(whole).collect(),
            permit: contract.permit.as_ref().map(|permit| permit.id().to_string()),
            receipt: contract.receipt.as_ref().map(receipt),
        }
    }
}

fn to_hex<T>(document: &Signed<T>) -> String {
    hex::encode(document.bytes())
}

fn leg_to_hex(leg: &Leg) -> [String; 2] {
    [to_hex(&leg.proposal), to_hex(&leg.grant)]
}

fn from_hex<T: Document>(text: &str) -> Result<Signed<T>> {
    let bytes = hex::decode(text).with_context(|| format!("{} is not hexadecimal", T::TAG))?;
    Signed::from_bytes(bytes).context(T::TAG)
}

impl Export {
    fn of(evidence: &Evidence) -> Result<Self> {
        let keys = evidence.verify()?;
        let Evidence { certificates, charter, agreement, contract } = evidence;
        let name_of = |site: SiteId| keys.name(site).map_or_else(|| site.short(), Name::to_string);
        Ok(Self {
            format: FORMAT.into(),
            summary: Summary::of(contract, charter.name.to_string(), name_of),
            certificates: certificates.iter().map(to_hex).collect(),
            charter: to_hex(charter),
            offer: agreement.as_ref().map(|agreement| to_hex(&agreement.offer)),
            acceptance: agreement.as_ref().map(|agreement| to_hex(&agreement.acceptance)),
            proposal: to_hex(&contract.proposal),
            grant: to_hex(&contract.grant),
            onward: contract.onward.iter().map(leg_to_hex).collect(),
            wholes: contract.wholes.iter().map(leg_to_hex).collect(),
            permit: contract.permit.as_ref().map(to_hex),
            original: contract.original.as_ref().map(to_hex),
            receipt: contract.receipt.as_ref().map(to_hex),
            received: contract.received.as_ref().map(to_hex),
        })
    }

    fn evidence(&self) -> Result<Evidence> {
        let agreement = match (&self.offer, &self.acceptance) {
            (Some(offer), Some(acceptance)) => {
                Some(Agreement { offer: from_hex(offer)?, acceptance: from_hex(acceptance)? })
            }
            _ => None,
        };
        let leg = |[proposal, grant]: &[String; 2]| {
            Ok(Leg { proposal: from_hex(proposal)?, grant: from_hex(grant)? })
        };
        Ok(Evidence {
            certificates: self.certificates.iter().map(|text| from_hex(text)).collect::<Result<_>>()?,
            charter: from_hex(&self.charter)?,
            agreement,
            contract: Contract {
                proposal: from_hex(&self.proposal)?,
                grant: from_hex(&self.grant)?,
                onward: self.onward.iter().map(leg).collect::<Result<_>>()?,
                wholes: self.wholes.iter().map(leg).collect::<Result<_>>()?,
                permit: self.permit.as_deref().map(from_hex).transpose()?,
                original: self.original.as_deref().map(from_hex).transpose()?,
                receipt: self.receipt.as_deref().map(from_hex).transpose()?,
                received: self.received.as_deref().map(from_hex).transpose()?,
            },
        })
    }
}

pub(crate) fn write(evidence: &Evidence) -> Result<String> {
    Ok(serde_json::to_string_pretty(&Export::of(evidence)?)? + "\n")
}

/// Accepts only what [`write`] gives for the same documents, apart from white space between the JSON's tokens.
pub(crate) fn verify(text: &str) -> Result<Summary> {
    let text = text.trim_start_matches('\u{feff}');
    let given: Export = serde_json::from_str(text).context("it is not a contract export")?;
    ensure!(given.format == FORMAT, "its format is {:?}, and this Intertie reads {FORMAT}", given.format);
    let expected = Export::of(&given.evidence()?)?;
    ensure!(given.summary == expected.summary, "its summary differs from what the signed documents say");
    let visible = |text: &str| text.split_ascii_whitespace().collect::<String>();
    let same = given == expected && visible(text) == visible(&serde_json::to_string(&expected)?);
    ensure!(same, "it has been edited: only white space may differ from the export");
    Ok(expected.summary)
}

#[cfg(test)]
mod tests {
    const SAMPLE: &str = include_str!("../../docs/sample-contract.json");

    #[test]
    fn a_change_to_any_visible_byte_is_refused() {
        assert_eq!(super::verify(SAMPLE).unwrap().state, "settled");
        for (index, byte) in SAMPLE.bytes().enumerate().filter(|(_, byte)| !byte.is_ascii_whitespace()) {
            // One change keeps a hexadecimal digit what it is but for its case, and one makes it another digit.
            let others = [byte.to_ascii_uppercase(), if byte == b'1' { b'2' } else { b'1' }];
            for other in others.into_iter().filter(|other| *other != byte) {
                let text = format!("{}{}{}", &SAMPLE[..index], char::from(other), &SAMPLE[index + 1..]);
                assert!(super::verify(&text).is_err(), "byte {index} as {:?}", char::from(other));
            }
        }
    }

    #[test]
    fn white_space_and_a_byte_order_mark_do_not_matter() {
        for text in
            [SAMPLE.replace('\n', "\r\n"), SAMPLE.replace(['\n', ' '], ""), format!("\u{feff}{SAMPLE}")]
        {
            assert_eq!(super::verify(&text).unwrap(), super::verify(SAMPLE).unwrap());
        }
    }
}
