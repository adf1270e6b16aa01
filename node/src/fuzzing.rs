//! The parsers as `testnet/fuzz` calls them. Each function takes any bytes, opens no file or socket, and panics only
//! on a bug.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use intertie_jobfile::{Circumstances, JobFile, Way};
use intertie_protocol::{
    Acceptance, Card, Certificate, Charter, Contract, Decline, Delivery, Document, Endorsement, Grant,
    Invitation, Message, Offer, Opening, Permit, Proposal, Receipt, Received, Release, Revocation, Seal,
    Signed, Statement, Sublease, Termination, codec,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::{invitation_from_text, invitation_view};
use crate::{export, ganglia};

/// A frame of a stream.
pub fn wire(bytes: &[u8]) {
    decoded::<Opening>(bytes);
    decoded::<Delivery>(bytes);
    match decoded(bytes) {
        Some(Message::Latest(contracts)) => contracts.iter().for_each(summarise),
        Some(Message::Recollection(answer)) => answer.contracts.iter().for_each(|one| drop(one.verify())),
        Some(Message::Cards(cards)) => cards.iter().for_each(|listing| drop(listing.verify())),
        Some(Message::Gossip(gossip)) => drop(gossip.check()),
        _ => {}
    }
}

/// What a site makes of a contract once its signatures have held.
fn summarise(contract: &Contract) {
    let legs = contract.onward.iter().chain(&contract.wholes).map(|leg| &leg.proposal);
    if legs.chain([&contract.proposal]).all(|proposal| proposal.check().is_ok()) {
        let cost = contract.receipt.as_ref().map(|receipt| contract.proposal.cost(&receipt.outcome));
        let summary = export::Summary::of(contract, String::new(), |site| site.short());
        std::hint::black_box((cost, contract.proposal.end_by(), summary));
    }
}

fn decoded<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let value = codec::decode(bytes).ok()?;
    assert!(codec::encode(&value) == bytes, "a {} has two encodings", std::any::type_name::<T>());
    Some(value)
}

/// A signed document of any kind. A fuzzer cannot sign, but a partner can, so the signature is taken on trust.
pub fn document(bytes: &[u8]) {
    macro_rules! each {
        ($($kind:ty)*) => { $(checked::<$kind>(bytes);)* };
    }
    each!(Acceptance Card Certificate Charter Decline Endorsement Grant Invitation Offer Permit);
    each!(Proposal Receipt Received Release Revocation Seal Statement Sublease Termination);
}

fn checked<T: Document>(bytes: &[u8]) -> Option<Signed<T>> {
    let signed = Signed::<T>::from_bytes(bytes.into()).ok()?;
    signed.check().ok()?;
    let ((tag, body), header) = (signed.write(), codec::encode(&(signed.signer(), signed.key_serial())));
    assert!(bytes.starts_with(&[tag.as_bytes(), &[0], &header, &body].concat()), "{tag} has two encodings");
    Some(signed)
}

/// The line that a user pastes, or the bytes within it.
pub fn invitation(bytes: &[u8]) {
    for text in
        [String::from_utf8_lossy(bytes).into(), format!("intertie1-{}", URL_SAFE_NO_PAD.encode(bytes))]
    {
        drop(invitation_from_text(&text));
    }
    drop(checked(bytes).as_ref().map(invitation_view));
}

pub fn contract(bytes: &[u8]) {
    drop(str::from_utf8(bytes).map(export::verify));
}

pub fn ledger(bytes: &[u8]) {
    drop(export::ledger::verify(bytes));
}

/// JSDL or an sbatch script, as its first character says, and the jobs at both ends of its sweep or array.
pub fn job_file(bytes: &[u8]) {
    let circumstances = Circumstances::default();
    let Ok(file) = JobFile::parse(Path::new("job"), bytes, "user".into(), circumstances) else { return };
    for index in (0..file.count()).take(2).chain((2..file.count()).next_back()) {
        assert!(
            file.job(index, Way::Portable).ok().is_none_or(|job| !job.parts.is_empty()),
            "a job has no part"
        );
    }
}

/// The manifest of a tree, and the list of a single file's pieces.
pub fn manifest(bytes: &[u8]) {
    drop(intertie_trees::measure(bytes));
    drop(intertie_trees::Pieces::read(&mut { bytes }, 1 << 30));
}

pub fn ganglia(bytes: &[u8]) {
    if let Ok(readings) = ganglia::read(bytes) {
        ganglia::index(&readings)("node1");
    }
}
